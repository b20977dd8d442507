"""Catches a launcher inside a trial that runs the script again, as Lightning does with devices=2.

That copy of the script would start a sweep of its own, and its rank would train on another config.
"""

from __future__ import annotations

import contextlib
import json
import multiprocessing
import os
import signal
import sys
import zlib
from typing import TYPE_CHECKING

from pyobjstore import InvalidArgumentError

if TYPE_CHECKING:
    from pyobjstore._tasks.workers import Worker

VARIABLE = "_PYOBJSTORE_TRIAL"
# Ends the worker, which may be waiting in native code for that rank. Its exit code then tells why.
_SIGNAL = signal.SIGRTMAX - 3
_EXPLANATION = (
    "A trial started this script again, as Lightning does for devices=2, and that would start a second "
    "sweep. Give trials.run ranks=2, or as many as there are devices: it starts those processes."
)


def mark(*, is_worker: bool) -> None:
    """Tells the programs that this process starts that they come from a trial."""
    worker = os.getpid() if is_worker else None
    os.environ[VARIABLE] = json.dumps([*_command(), os.environ.get("LOCAL_RANK"), worker])


def refuse() -> None:
    """Raises if this process is such a copy. A trial may run a sweep itself, or by another command."""
    if VARIABLE not in os.environ or multiprocessing.parent_process() is not None:
        return
    script, arguments, rank, worker = json.loads(os.environ[VARIABLE])
    own_script, own_arguments = _command()
    if (
        script
        and script == own_script
        and (arguments == own_arguments or rank != os.environ.get("LOCAL_RANK"))
    ):
        if worker is not None:
            with contextlib.suppress(OSError):
                os.kill(worker, _SIGNAL)
        raise InvalidArgumentError(_EXPLANATION)


def explain(worker: Worker, death: Exception) -> str:
    return _EXPLANATION if worker.exitcode == -_SIGNAL else str(death)


def _command() -> tuple[str, int]:
    """The script, and a checksum of its arguments, which may be too long for a variable."""
    script = os.path.realpath(sys.argv[0]) if sys.argv and os.path.isfile(sys.argv[0]) else ""
    return script, zlib.crc32(ascii(sys.argv[1:]).encode())
