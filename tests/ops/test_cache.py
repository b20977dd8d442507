"""Damage, odd paths, unusable caches and compilers, listing and pruning."""

import ctypes
import hashlib
import json
import os
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

from pyobjstore import BuildError, InvalidArgumentError, ops
from tests.namespaces import unshare
from tests.ops.support import ASK, answer
from tests.support import run_script

DAMAGE = {
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path: os.truncate(path, 0),
    "one bit flipped": lambda path: path.write_bytes(
        bytes(b ^ (i == 99) for i, b in enumerate(path.read_bytes()))
    ),
    "deleted": os.unlink,
}


@pytest.mark.parametrize("file", ["op.so", "manifest"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_build_is_rebuilt_under_a_new_name(source, compiler, file, damage):
    damaged = ops.build([source])
    DAMAGE[damage](damaged.with_name(file))
    remains = {path: path.read_bytes() for path in damaged.parent.iterdir()}
    library = ops.load([source], "int answer(void);")
    assert library.answer() == 42
    assert library.path != damaged
    assert (ops.build([source]), compiler.runs) == (library.path, 2)
    assert {path: path.read_bytes() for path in damaged.parent.iterdir()} == remains
    assert [(entry.path, entry.state) for entry in ops.prune_cache()] == [(damaged, "damaged")]


def test_damaged_declarations_are_parsed_again(source, cache):
    answer(source)
    (record,) = cache.glob("*/declarations-*")
    DAMAGE["one bit flipped"](record)
    assert answer(source) == 42


def test_a_newer_format_gets_a_clear_error(source):
    body = json.dumps({"format": 2}).encode()
    manifest = ops.build([source]).with_name("manifest")
    manifest.write_bytes(hashlib.sha256(body).hexdigest().encode() + b"\n" + body)
    with pytest.raises(BuildError, match=r"format 2.*Upgrade"):
        ops.build([source])


@pytest.mark.parametrize(
    "name",
    [
        "a b  c",
        "$(touch x);`y`'\"&|*$$",
        "#%:=,@(z)",
        "-o",
        "$LIB",
        "@at",
        "naïve 路径",
        "back\\slash\\ x",
        "tab\tand\nnewline",
        os.fsdecode(b"\xff\xfe"),
    ],
    ids=ascii,
)
def test_paths_may_hold_any_character(tmp_path, compiler, name):
    folder = tmp_path / name
    folder.mkdir()
    source = folder / f"{name}.c"
    source.write_text('#include "answer.h"\nint answer(void) { return ANSWER; }\n')
    for value in (1, 1, 2):
        (folder / "answer.h").write_text(f"#define ANSWER {value}\n")
        assert answer(source, cache_dir=folder / name) == value
    assert compiler.runs == 2
    assert {entry.sources for entry in ops.list_cache(folder / name)} == {(str(source),)}
    with ops.loadable_path(ops.build([source], cache_dir=folder / name)) as path:
        assert ctypes.CDLL(path).answer() == 2


def test_a_source_saved_on_windows_builds(source):
    source.write_bytes(b"\xef\xbb\xbf// caf\xe9\r\n" + source.read_bytes().replace(b"\n", b"\r\n"))
    assert answer(source) == 42


def test_a_missing_header_can_be_supplied_afterwards(source):
    source.with_suffix(".h").unlink()
    with pytest.raises(BuildError, match=r"answer\.h"):
        answer(source)
    source.with_suffix(".h").write_text("#define ANSWER 5\n")
    assert answer(source) == 5


def test_warnings_are_logged(source, caplog):
    source.with_suffix(".h").write_text("#warning mind the gap\n#define ANSWER 1\n")
    assert answer(source) == 1
    assert "mind the gap" in caplog.text


def test_a_missing_compiler_gets_the_remedy(source, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BuildError, match=r"no C compiler.*Install one.*set CC"):
        ops.build([source])
    monkeypatch.setenv("CXX", "no-such-compiler -O2")
    with pytest.raises(BuildError, match=r"no-such-compiler.*unset CXX"):
        ops.build([source.rename(source.with_suffix(".cc"))])


def test_a_compiler_that_makes_no_library_publishes_nothing(source, monkeypatch):
    with pytest.raises(BuildError, match="no shared library"):
        ops.build([source], ["-c"])
    monkeypatch.setenv("CC", "true")
    with pytest.raises(BuildError, match="no shared library"):
        ops.build([source])
    assert ops.list_cache() == []


def test_bad_arguments_are_named(source):
    with pytest.raises(BuildError, match=r"nowhere\.c"):
        ops.build(["nowhere.c"])
    for arguments, message in [
        ([[]], "at least one"),
        ([[source.with_suffix(".h")]], "not named as a C or C"),
        ([[source], "-O2 -g"], "must be a list"),
        ([[source], ["-D\0"]], "NUL"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            ops.build(*arguments)


def test_a_cache_that_cannot_be_made_gets_the_remedy(source):
    with pytest.raises(BuildError, match=r"cannot write to the op cache.*cache_dir="):
        ops.build([source], cache_dir=source / "below-a-file")


def on_mount(cache, mounting):
    """A command prefix that changes how `cache` is mounted, for that command alone."""
    return [*unshare("--map-root-user", "--mount"), "sh", "-c", f'{mounting} "$0" && exec "$@"', str(cache)]


READ_ONLY = 'mount --bind "$0" "$0" && mount -o remount,bind,ro'


@pytest.mark.parametrize(
    ("mounting", "cause"),
    [
        ("mount -t tmpfs -o noexec none", "mounted noexec"),
        ("mount -t tmpfs -o ro none", "Read-only file system"),
    ],
)
def test_a_cache_on_an_unfit_mount_gets_the_remedy(source, cache, mounting, cause):
    cache.mkdir()
    script = """
        import sys
        from pyobjstore import BuildError, ops
        try:
            ops.build([sys.argv[1]], cache_dir=sys.argv[2])
        except BuildError as error:
            print(error)
    """
    message = run_script(script, source, cache, prefix=on_mount(cache, mounting))
    assert cause in message and "PYOBJSTORE_OP_CACHE" in message


def test_a_read_only_cache_serves_what_it_has(source, cache):
    ops.build([source])
    assert run_script(ASK, source, cache, prefix=on_mount(cache, READ_ONLY)) == "42\n"


def test_the_default_cache_is_private_and_refused_if_others_can_write(source, tmp_path, monkeypatch):
    monkeypatch.delenv("PYOBJSTORE_OP_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    default = ops.default_cache_dir()
    assert default == tmp_path / "xdg/pyobjstore/ops"
    assert ops.build([source]).is_relative_to(default)
    assert default.stat().st_mode & 0o777 == 0o700
    default.chmod(0o777)
    with pytest.raises(BuildError, match="not private"):
        ops.build([source])


def test_pruning_removes_stale_then_old_then_all_and_nothing_foreign(source, cache):
    assert ops.list_cache() == ops.prune_cache() == []
    stale = ops.build([source])
    source.with_suffix(".h").write_text("#define ANSWER 1\n")
    oldest, older, newest = (ops.build([source], [f"-O{n}"]) for n in range(3))
    os.utime(oldest.parent, (1, 1))
    os.utime(older.parent, (older.stat().st_mtime - 100,) * 2)
    loaded = ops.load([source], "int answer(void);", ["-O2"])
    foreign = cache / f"notes-{'0' * 32}"
    shutil.copytree(source.parent, foreign)

    entries = ops.list_cache()
    assert [entry.path for entry in entries] == [newest, stale, older, oldest]
    assert [entry.state for entry in entries] == ["ready", "stale", "ready", "ready"]
    assert [entry.path for entry in ops.prune_cache()] == [stale]
    assert [entry.path for entry in ops.prune_cache(older_than=3600)] == [oldest]
    assert [entry.path for entry in ops.prune_cache(max_size=entries[0].nbytes)] == [older]
    assert [entry.path for entry in ops.prune_cache(older_than=0)] == [newest]
    assert list(cache.iterdir()) == [foreign]
    assert len(list(foreign.iterdir())) == 2
    assert loaded.answer() == 1


def test_a_cache_written_by_version_0_1_0_is_read_whole(tmp_path):
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    (entry,) = ops.list_cache(tmp_path)
    # Not "damaged": its manifest and library pass their checks, and only its source is gone.
    assert (entry.sources, entry.state) == (("/tmp/released-op/answer.c",), "stale")
    assert ops.prune_cache(tmp_path) == [entry]
    assert list(tmp_path.iterdir()) == []


def test_declarations_parsed_by_version_0_1_0_are_used(source, cache, tmp_path):
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(tmp_path / "released", filter="data")
    source.write_text("int answer(const int *x) { return *x; }")
    ops.load([source], "")
    (released,), (empty,) = (folder.glob("*/declarations-*") for folder in (tmp_path / "released", cache))
    shutil.copy(released, empty)
    assert ops.load([source], "").answer(np.frombuffer(np.intc(42).tobytes(), np.intc)) == 42
