import gc
import importlib
import sys
import textwrap
import time

import psutil
import pytest

import pyobjstore
from tests.support import eventually

MIB = 2**20


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Gate:
    """Holds tasks up until the test opens it."""

    def __init__(self, path):
        self.path = path

    def wait(self, *values):
        while not self.path.exists():
            time.sleep(0.005)
        return values

    def open(self):
        self.path.touch()


class Ledger:
    """The objects that have appeared in the job's store since the test began."""

    def __init__(self):
        self._before = {info.id for info in pyobjstore.job_store().objects()}

    def objects(self):
        return [info for info in pyobjstore.job_store().objects() if info.id not in self._before]

    def nbytes(self):
        return sum(info.nbytes for info in self.objects())

    def wait_until_empty(self):
        eventually(lambda: not self.objects() or (gc.collect() < 0))


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path / "gate")
    yield gate
    gate.open()


@pytest.fixture
def ledger():
    return Ledger()


@pytest.fixture
def user_module(tmp_path, monkeypatch):
    """Writes and imports one of the user's own modules."""
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def write(name, source):
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        importlib.invalidate_caches()
        names.append(name)
        return importlib.import_module(name)

    yield write
    for name in names:
        sys.modules.pop(name, None)
