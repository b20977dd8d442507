"""Runs real processes for tests."""

import os
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

_scripts = tempfile.TemporaryDirectory(prefix="test-scripts-")


def fresh_env(**extra):
    """An environment whose process starts a job of its own."""
    kept = {key: value for key, value in os.environ.items() if "PYOBJSTORE_" not in key}
    return kept | {key: str(value) for key, value in extra.items()}


def script_command(code, *args):
    folder = Path(tempfile.mkdtemp(dir=_scripts.name))
    (folder / "script.py").write_text(textwrap.dedent(code))
    return [sys.executable, str(folder / "script.py"), *map(str, args)]


def start_script(code, *args, env=None, prefix=(), **options):
    """Starts `code` as a new job. `env` adds to the environment, and `prefix` wraps the command."""
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True} | options
    return subprocess.Popen([*prefix, *script_command(code, *args)], env=fresh_env(**(env or {})), **options)


def run_script(code, *args, env=None, timeout=60, **options):
    """Runs `code` as a new job, requires that it succeeds, and returns what it printed."""
    with start_script(code, *args, env=env, stderr=subprocess.PIPE, **options) as process:
        try:
            output, errors = process.communicate(timeout=timeout)
        finally:
            process.kill()
    assert process.returncode == 0, f"exit status {process.returncode}\n{output}\n{errors}"
    return output


def eventually(predicate, timeout=10):
    """Returns the predicate's first true result."""
    deadline = time.monotonic() + timeout
    while not (result := predicate()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(0.01)
    return result
