"""An edited op gives new results, whatever the compiler is called and wherever the edit is."""

import os
import shutil
import subprocess

import pytest

from pyobjstore import BuildError, ops
from pyobjstore.ops import _compiler
from tests.ops.support import ASK, answer
from tests.support import run_script


def installed(program):
    return shutil.which(program) or pytest.skip(f"{program} is not installed")


@pytest.fixture(params=["g++", "copied g++", "script", "ccache by link", "ccache by name", "clang++ as g++"])
def cxx(request, tmp_path, cache, monkeypatch):
    """Sets CXX to a compiler under some disguise."""
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("CCACHE_DIR", str(tmp_path / "ccache"))
    command = tmp_path / "bin/c++"
    if request.param == "g++":
        command = installed("g++")
    elif request.param == "copied g++":
        shutil.copy(installed("g++"), command)
        for folder in ("lib", "libexec"):  # GCC looks for its parts beside itself
            (tmp_path / folder).symlink_to(f"/usr/{folder}")
    elif request.param == "ccache by link":
        command.symlink_to(installed("ccache"))
    elif request.param == "ccache by name":
        command = f"{installed('ccache')} c++"
    else:
        command, real = (command, "g++") if request.param == "script" else (tmp_path / "bin/g++", "clang++")
        command.write_text(f'#!/bin/sh\nexec {installed(real)} "$@"\n')
        command.chmod(0o755)
    monkeypatch.setenv("CXX", str(command))


def with_statics(tmp_path, value, function="answer"):
    """A source that returns 111 times `value`, from three kinds of static that no other test names."""
    source = tmp_path / f"{function}.cc"
    source.write_text(f"""
        namespace test_{abs(hash(tmp_path))} {{
        inline int &in_function() {{ static int n = {value}; return n; }}
        inline int &in_thread() {{ static thread_local int n = {value}0; return n; }}
        template <class T> struct Box {{ static T n; }};
        template <class T> T Box<T>::n = {value}00;
        extern "C" int {function}() {{ return in_function() + in_thread() + Box<int>::n; }}
        }}
    """)
    return source


def test_a_rebuilt_op_shares_no_statics_with_its_older_self(tmp_path, cxx):
    assert [answer(with_statics(tmp_path, value)) for value in (1, 2)] == [111, 222]


def test_a_linked_system_folder_that_is_pointed_elsewhere_is_seen(tmp_path, cxx):
    source, link = tmp_path / "op.cc", tmp_path / "current"
    source.write_text('#include <answer.h>\nextern "C" int answer() { return ANSWER; }')
    for version in (1, 2):
        (tmp_path / f"v{version}").mkdir()
        (tmp_path / f"v{version}/answer.h").write_text(f"#define ANSWER {version}\n")
        link.unlink(missing_ok=True)
        link.symlink_to(f"v{version}")
        assert answer(source, flags=["-isystem", link]) == version


def test_ccache_does_not_hide_a_new_header(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CCACHE_DIR", str(tmp_path / "ccache"))
    monkeypatch.setenv("CC", f"{installed('ccache')} cc")
    source.with_suffix(".h").write_text("#include <deep.h>\n")
    (tmp_path / "other.cc").touch()  # so the C source is compiled by itself, which ccache can cache
    for value, folder in enumerate(["far", "near"]):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "deep.h").write_text(f"#define ANSWER {value}\n")
        assert answer(source, "other.cc", flags=["-Inear", "-Ifar"]) == value


def test_a_compiler_that_changes_behind_ccache_rebuilds(source, tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/cc").symlink_to(installed("ccache"))
    (tmp_path / "real").mkdir()
    monkeypatch.setenv("CC", str(tmp_path / "bin/cc"))
    monkeypatch.setenv("CCACHE_DIR", str(tmp_path / "ccache"))
    monkeypatch.setenv("CCACHE_PATH", str(tmp_path / "real"))
    source.write_text("int answer(void) {\n#ifdef __clang__\nreturn 1;\n#endif\nreturn 0; }")
    for is_clang, real in enumerate(["gcc", "clang"]):
        (tmp_path / "real/cc").unlink(missing_ok=True)
        (tmp_path / "real/cc").symlink_to(installed(real))
        assert answer(source) == is_clang


def test_the_statics_of_a_rebuilt_object_file_are_new_too(source, tmp_path):
    source.write_text("int helper(void); int answer(void) { return helper(); }")
    for value in (1, 2):
        helper = with_statics(tmp_path, value, "helper")
        subprocess.run([installed("g++"), "-fPIC", "-c", helper], cwd=tmp_path, check=True)
        assert answer(source, link_flags=[tmp_path / "helper.o"]) == 111 * value


def test_cached_builds_that_would_share_their_statics_are_built_again(tmp_path, cache, monkeypatch):
    monkeypatch.setenv("CXX", installed("g++"))
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(_compiler, "make_unique_symbols_ordinary", lambda library: None)
        for value in (1, 2):
            ops.build([with_statics(tmp_path, value)])
    assert [answer(with_statics(tmp_path, value)) for value in (1, 2)] == [111, 222]
    assert len(ops.prune_cache()) == 3  # both of those, and the build of the first source


def test_an_edited_shared_library_is_refused_where_its_old_code_is_loaded(
    source, tmp_path, cache, monkeypatch
):
    def build_helper(value):
        (tmp_path / "helper.c").write_text(f"int helper(void) {{ return {value}; }}")
        subprocess.run(["cc", "-fPIC", "-shared", "helper.c", "-o", "libedited.so"], cwd=tmp_path, check=True)

    source.write_text("int helper(void); int answer(void) { return helper(); }")
    monkeypatch.setenv("LDFLAGS", f"-L{tmp_path} -Wl,-rpath,{tmp_path} -ledited")
    build_helper(1)
    assert answer(source) == answer(source) == 1
    build_helper(2)
    with pytest.raises(BuildError, match=r"libedited\.so' has changed since this process loaded it"):
        answer(source)
    assert run_script(ASK, source, cache, env={"LDFLAGS": os.environ["LDFLAGS"]}) == "2\n"


def test_a_precompiled_header_that_is_made_again_is_seen(source, monkeypatch):
    monkeypatch.setenv("CC", installed("gcc"))
    header = source.with_suffix(".h")
    subprocess.run(["gcc", "-O3", "-fPIC", header], check=True)
    assert answer(source) == 42
    header.write_text("#define ANSWER 3\n")
    assert answer(source) == 42  # GCC prefers the precompiled header, however old
    subprocess.run(["gcc", "-O3", "-fPIC", header], check=True)
    assert answer(source) == 3
