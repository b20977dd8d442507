"""Runs one contender in a process of its own. Peers' environments import this, and have no pytest."""

import contextlib
import importlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from benchmarks.rows import Result

ROOT = Path(__file__).resolve().parent.parent


def peer_python(name):
    """The interpreter of a peer that needs its own environment. `make bench-peers` makes these."""
    return Path(os.environ.get("BENCH_PEERS", ROOT / ".venv-peers"), name, "bin", "python")


def run_contender(label, function, *args, needs=(), python=sys.executable, env=None, timeout=300):
    """Call `function(*args)` in a new process. `needs` names the packages and programs that it uses."""
    from tests import loopback, services

    needs = [needs] if isinstance(needs, str) else needs
    if not Path(python).exists() or not all(
        shutil.which(need) or ("/" not in need and find_spec(need)) for need in needs
    ):
        return Result(label, None)
    with tempfile.TemporaryDirectory(prefix="bench-", ignore_cleanup_errors=True) as scratch:
        answer, log = Path(scratch, "answer.json"), Path(scratch, "log")
        call = json.dumps([function.__module__, function.__name__, args, str(answer)])
        command = [str(python), "-m", "benchmarks.contender", call]
        if "ray" in needs and not loopback.obstacle():
            command = loopback.isolated(command)
        inherited = {key: value for key, value in os.environ.items() if "PYOBJSTORE_" not in key}
        environment = {**inherited, **services.offline_env(scratch), "PYTHONPATH": str(ROOT), **(env or {})}
        status = _run_to_end(command, environment, log, timeout)
        if status != 0:
            raise RuntimeError(
                f"{label} ended with status {status}:\n{log.read_text(errors='replace')[-6000:]}"
            )
        return Result(label, json.loads(answer.read_text()))


def _run_to_end(command, environment, log, timeout):
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, env=environment, cwd=ROOT, stdout=output, stderr=output, start_new_session=True
        )
    try:
        return process.wait(timeout)
    except subprocess.TimeoutExpired:
        return f"'no answer in {timeout} s'"
    finally:
        # Whatever it left running would slow down the next contender.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


if __name__ == "__main__":
    module, name, arguments, answer_path = json.loads(sys.argv[1])
    figures = getattr(importlib.import_module(module), name)(*arguments)
    Path(answer_path).write_text(json.dumps(figures, default=float))
