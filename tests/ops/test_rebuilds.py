"""What makes a build stale, and what does not."""

import os
import subprocess

import pytest

from pyobjstore import ops
from pyobjstore.ops import _inputs, _request
from tests.ops.support import answer
from tests.support import run_script


def test_a_running_process_picks_up_edits_of_sources_and_headers(source, compiler):
    old = ops.load([source], "int answer(void);")
    source.with_suffix(".h").write_text("#define ANSWER 43\n")
    assert answer(source) == 43
    source.write_text(source.read_text().replace("ANSWER;", "-ANSWER;"))
    assert answer(source) == -43
    assert (old.answer(), compiler.runs) == (42, 3)


@pytest.mark.parametrize("trust_stamps_at_once", [False, True])
def test_an_edit_that_keeps_size_and_time_is_seen(source, monkeypatch, trust_stamps_at_once):
    if trust_stamps_at_once:
        monkeypatch.setattr(_inputs, "_COARSEST_TICK", 0)
    header = source.with_suffix(".h")
    before = header.stat()
    assert answer(source) == 42
    header.write_text("#define ANSWER 24\n")
    os.utime(header, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert answer(source) == 24


def test_touching_files_or_undoing_an_edit_does_not_rebuild(source, compiler):
    first, header = ops.build([source]), source.with_suffix(".h")
    for path in (source, header, compiler.path):
        os.utime(path, (1, 1))
    assert (ops.build([source]), compiler.runs) == (first, 1)
    header.write_text("#define ANSWER 1\n")
    assert answer(source) == 1
    header.write_text("#define ANSWER 42\n")
    assert (ops.build([source]), compiler.runs) == (first, 2)


def test_large_inputs_with_new_stamps_are_read_once_and_a_later_edit_is_seen(source, compiler):
    """As a compiler's are, on each machine that shares a cache."""
    header, padding = source.with_suffix(".h"), " " * (2 << 20)
    script = """
        import sys
        from pyobjstore import ops
        from pyobjstore.ops import _inputs

        _inputs._COARSEST_TICK = int(sys.argv[2])
        opened = []
        sys.addaudithook(lambda event, arguments: event == "open" and opened.append(str(arguments[0])))
        answer = ops.load([sys.argv[1]], "int answer(void);").answer()
        print(answer, sum(path.endswith("answer.h") for path in opened))
    """
    settings = {name: os.environ[name] for name in ("CC", "PYOBJSTORE_OP_CACHE")}

    def load(settling_ns):
        return run_script(script, source, settling_ns, env=settings).split()

    header.write_text(f"#define ANSWER 1\n{padding}")
    assert answer(source) == 1
    os.utime(header)
    assert [load(10**12), load(10**12)] == [["1", "1"]] * 2  # too young for its stamp to be trusted
    assert [load(0), load(0)] == [["1", "1"], ["1", "0"]]
    header.write_text(f"#define ANSWER 2\n{padding}")
    assert (load(0)[0], compiler.runs) == ("2", 2)


def test_system_headers_count_and_so_does_a_new_header_that_hides_one(source, tmp_path, monkeypatch):
    monkeypatch.setenv("CFLAGS", "-MMD")
    near, system = tmp_path / "near", tmp_path / "system"
    system.mkdir()
    flags = [f"-I{near}", "-isystem", system]
    source.with_suffix(".h").write_text("#include <deep.h>\n")
    for value in (1, 2):
        (system / "deep.h").write_text(f"#define ANSWER {value}\n")
        assert answer(source, flags=flags) == value
    near.mkdir()
    (near / "deep.h").write_text("#define ANSWER 3\n")
    assert answer(source, flags=flags) == 3


def test_relative_include_folders_follow_the_working_folder(source, tmp_path, monkeypatch):
    source.with_suffix(".h").write_text("#include <deep.h>\n")
    for value in (1, 2):
        (tmp_path / f"{value}/inc").mkdir(parents=True)
        (tmp_path / f"{value}/inc/deep.h").write_text(f"#define ANSWER {value}\n")
        monkeypatch.chdir(tmp_path / str(value))
        assert answer(source, flags=["-Iinc"]) == value


@pytest.mark.parametrize(("variable", "suffix"), [("CFLAGS", ".c"), ("CPPFLAGS", ".c"), ("CXXFLAGS", ".cc")])
def test_flags_variables_are_used_and_keyed(tmp_path, cache, monkeypatch, variable, suffix):
    source = tmp_path / f"op{suffix}"
    source.write_text(f"""{'extern "C"' * (suffix == ".cc")} int answer(void) {{ return VALUE; }}""")
    for value in (1, 2):
        monkeypatch.setenv(variable, f"'-DVALUE={value} + 10'")
        assert answer(source) == value + 10


def test_flags_and_response_files_are_keyed(source, tmp_path):
    source.with_suffix(".h").write_text("")
    for value in (1, 2):
        assert answer(source, flags=[f"-DANSWER={value}"]) == value
        (tmp_path / "flags").write_text(f"-DANSWER={value}0")
        assert answer(source, flags=[f"@{tmp_path}/flags"]) == value * 10


def test_a_changed_static_library_is_linked_again(source, tmp_path, monkeypatch):
    source.write_text("int helper(void); int answer(void) { return helper(); }")
    monkeypatch.setenv("LDFLAGS", f"-L{tmp_path}")
    for value in (1, 2):
        (tmp_path / "helper.c").write_text(f"int helper(void) {{ return {value}; }}")
        subprocess.run(["cc", "-fPIC", "-c", "helper.c"], cwd=tmp_path, check=True)
        subprocess.run(["ar", "rcs", "libhelper.a", "helper.o"], cwd=tmp_path, check=True)
        assert answer(source, link_flags=["-lhelper"]) == value


@pytest.mark.parametrize("launcher", ["", "env "])
def test_a_compiler_replaced_in_place_rebuilds(source, compiler, monkeypatch, launcher):
    monkeypatch.setenv("CC", f"{launcher}{compiler.path}")
    source.with_suffix(".h").write_text("")
    for value in (1, 2):
        compiler.rewrite(before=f'set -- -DANSWER={value} "$@"')
        assert answer(source) == value


def test_cpu_features_count_only_for_native_builds(source, compiler, monkeypatch):
    native = ["-mtune=native"]
    assert _request._cpu_features()
    here = ops.build([source]), ops.build([source], native)
    monkeypatch.setattr(_request, "_cpu_features", lambda: ["flags: another processor's"])
    assert ops.build([source]) == here[0]
    assert ops.build([source], native) != here[1]


def test_another_platform_gets_a_build_of_its_own(source, monkeypatch):
    here = ops.build([source])
    other = os.uname_result((*os.uname()[:4], "riscv64"))
    monkeypatch.setattr(os, "uname", lambda: other)
    assert ops.build([source]) != here


@pytest.mark.parametrize("suffix", [".c", ".cc"])
def test_the_headers_of_every_source_are_followed(source, suffix):
    other = source.with_name(f"other{suffix}")
    linkage = 'extern "C"' * (suffix == ".cc")
    other.write_text(
        f'#include "other.h"\n{linkage} int answer(void);\n'
        f"{linkage} int sum(void) {{ return answer() + MORE; }}"
    )
    flags = ["-Werror", "-std=c++17"] if linkage else []
    for first, second in [(1, 10), (2, 10), (2, 20)]:
        source.with_suffix(".h").write_text(f"#define ANSWER {first}\n")
        other.with_suffix(".h").write_text(f"#define MORE {second}\n")
        assert ops.load([source, other], "int sum(void);", flags).sum() == first + second


def test_loading_a_built_op_starts_no_process_and_parses_no_c(source, cache):
    assert answer(source) == 42
    script = """
        import sys
        from pyobjstore import ops
        events = []
        sys.addaudithook(lambda event, _: events.append(event))
        print(ops.load([sys.argv[1]], "int answer(void);", cache_dir=sys.argv[2]).answer())
        starts = {"subprocess.Popen", "os.fork", "os.posix_spawn", "os.system", "os.exec"}
        print(sorted(starts.intersection(events)), "pycparser" in sys.modules)
    """
    assert run_script(script, source, cache) == "42\n[] False\n"


def test_a_new_header_beside_the_header_that_includes_it_is_seen(source):
    inner = source.parent / "inner"
    inner.mkdir()
    (inner / "all.h").write_text('#include "answer.h"\n')
    source.write_text(source.read_text().replace("answer.h", "inner/all.h"))
    flags = [f"-I{source.parent}"]
    assert ops.load([source], "int answer(void);", flags).answer() == 42
    (inner / "answer.h").write_text("#define ANSWER 7\n")
    assert ops.load([source], "int answer(void);", flags).answer() == 7


def test_an_optional_header_that_appears_is_seen(source, compiler):
    source.with_suffix(".h").write_text(
        '#if __has_include("local.h")\n#include "local.h"\n#else\n#define ANSWER 42\n#endif\n'
    )
    assert (answer(source), answer(source), compiler.runs) == (42, 42, 1)
    source.with_name("local.h").write_text("#define ANSWER 7\n")
    assert answer(source) == 7
