import contextlib
import fcntl
import json
import os
import struct
import subprocess
import sys
import termios

import pytest

import pyobjstore
from pyobjstore.cli import main
from tests.support import fresh_env


@pytest.fixture
def named(tmp_path, monkeypatch):
    """A named store, "demo", in a folder of its own."""
    monkeypatch.setenv("PYOBJSTORE_DIR", str(tmp_path))
    monkeypatch.setenv("PYOBJSTORE_SPILL_DIR", str(tmp_path / "spill"))
    with pyobjstore.Store("demo", capacity="64MiB") as store:
        yield store


class Cli:
    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, *arguments, status=0):
        """Standard output, or standard error too if the command should fail."""
        self._capsys.readouterr()
        returned = main(list(map(str, arguments)))
        output, errors = self._capsys.readouterr()
        assert returned == status, output + errors
        return output + errors if status else output

    def json(self, *arguments, status=0):
        return json.loads(self(*arguments, "--json", status=status), parse_constant=pytest.fail)

    @staticmethod
    def process(*arguments, env=None, **options):
        command = [sys.executable, "-m", "pyobjstore", *map(str, arguments)]
        return subprocess.run(
            command, env=fresh_env(**(env or {})), capture_output=True, text=True, timeout=120, **options
        )

    @staticmethod
    def in_terminal(columns, *arguments, env=None):
        """The lines that a terminal of that width receives."""
        screen, terminal = os.openpty()
        size = struct.pack("4H", 24, columns, 0, 0)
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, size)
        command, output = [sys.executable, "-m", "pyobjstore", *map(str, arguments)], b""
        with subprocess.Popen(command, stdout=terminal, env=fresh_env(COLUMNS="", **(env or {}))) as process:
            os.close(terminal)
            with contextlib.suppress(OSError):  # how a terminal says that its writer has gone
                while chunk := os.read(screen, 4096):
                    output += chunk
        os.close(screen)
        assert process.returncode == 0
        return output.decode().splitlines()


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))  # doctor builds an op there
    return Cli(capsys)
