import shlex

import pytest


class CountingCompiler:
    """A script that stands in for CC or CXX, and notes each run that compiles."""

    def __init__(self, folder, real="cc"):
        self.path, self._log, self._real = folder / f"counting-{real}", folder / f"{real}.log", real
        self._log.touch()
        self.rewrite()

    def rewrite(self, before="", after=""):
        note = f"echo $$ >> {shlex.quote(str(self._log))}"
        answer = f'case " $* " in *" -### "*) exec {self._real} "$@";; esac'
        self.path.write_text(
            f'#!/bin/sh\n{answer}\n{note}\n{before}\n{self._real} "$@"\ns=$?\n{after}\nexit $s\n'
        )
        self.path.chmod(0o755)

    @property
    def runs(self):
        return len(self._log.read_text().split())


@pytest.fixture
def cache(tmp_path, monkeypatch):
    for name in ("CC", "CXX", "CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PYOBJSTORE_OP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiler(tmp_path, cache, monkeypatch):
    counting = CountingCompiler(tmp_path)
    monkeypatch.setenv("CC", str(counting.path))
    return counting


@pytest.fixture
def source(tmp_path, cache):
    """A source whose answer, 42, comes from a header beside it."""
    (tmp_path / "src").mkdir()
    (tmp_path / "src/answer.h").write_text("#define ANSWER 42\n")
    (tmp_path / "src/answer.c").write_text('#include "answer.h"\nint answer(void) { return ANSWER; }\n')
    return tmp_path / "src/answer.c"
