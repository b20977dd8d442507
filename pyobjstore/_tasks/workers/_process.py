"""Starting interpreters, and keeping hold of a tree of processes."""

from __future__ import annotations

import contextlib
import ctypes
import marshal
import os
import signal
import subprocess
import sys
import time
from collections.abc import Collection, Sequence
from typing import Any

import pyobjstore
from pyobjstore._system.descriptors import memory_file

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
# Between SIGTERM and SIGKILL. The resource trackers of multiprocessing and joblib ignore SIGTERM, and
# use this time to remove their semaphores and files.
_GRACE_SECONDS = 0.5
_GIVE_UP_SECONDS = 5.0

_prctl = ctypes.CDLL(None).prctl
_prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]


def write_settings(argv: Sequence[str], parentage: tuple[Any, ...], logging: list[Any]) -> int:
    """A file for new interpreters. A command line is too short for sys.path, and too public for a key."""
    # This package may have been found by a path that has since been removed, or from another cwd.
    home = os.path.dirname(os.path.dirname(os.path.abspath(pyobjstore.__file__)))
    paths = [str.__str__(path) for path in sys.path if isinstance(path, str)]
    descriptor = memory_file("pyobjstore-settings")
    with open(descriptor, "wb", closefd=False) as file:
        file.write(marshal.dumps(([*paths, home], list(map(str, argv)), (tuple(parentage), logging))))
    return descriptor


def read_settings(settings: int) -> Any:
    """The parentage, and the description of logging."""
    return marshal.loads(os.pread(settings, os.fstat(settings).st_size, 0))[2]


def interpreter_command(entry_point: str, settings: int, *args: object) -> list[str]:
    """A command that calls a function of _launcher.py, with this process's flags and the settings' path."""
    read = f"posix.pread({settings}, {os.fstat(settings).st_size}, 0)"
    code = (
        f"import marshal, posix, sys; sys.path[:], sys.argv[:], _ = marshal.loads({read}); "
        f"from pyobjstore._tasks.workers._launcher import {entry_point} as run; run(*{(settings, *args)!a})"
    )
    flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    return [sys.executable, *(flag for flag in flags if flag != "-i"), "-c", code]


def adopt_orphans() -> None:
    """Become the parent of every descendant whose own parent ends, so that none can slip away."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with(parent: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != parent:
        os._exit(1)


def children() -> set[int]:
    me = os.getpid()
    try:
        with open(f"/proc/self/task/{me}/children") as listing:
            return set(map(int, listing.read().split()))
    except FileNotFoundError:  # a kernel without CONFIG_PROC_CHILDREN
        return {int(name) for name in os.listdir("/proc") if name.isdecimal() and _parent_of(name) == me}


def _parent_of(pid: str) -> int | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat:
            return int(stat.read().rpartition(b")")[2].split()[1])
    except (OSError, IndexError):
        return None


def end_children(spared: Collection[int]) -> None:
    """End and reap every other child, and then the descendants that this passes on to us."""
    started = time.monotonic()
    warned: set[int] = set()
    while (doomed := children().difference(spared)) and time.monotonic() - started < _GIVE_UP_SECONDS:
        for pid in doomed:
            with contextlib.suppress(OSError):
                if time.monotonic() - started > _GRACE_SECONDS:
                    os.kill(pid, signal.SIGKILL)
                elif pid not in warned:
                    warned.add(pid)
                    os.kill(pid, signal.SIGTERM)
                os.waitpid(pid, os.WNOHANG)
        time.sleep(0.002)


def describe_exit(exitcode: int | None) -> str:
    if exitcode is None:
        return "was killed by SIGKILL, because the process that launches workers ended"
    if exitcode >= 0:
        return f"exited with code {exitcode}"
    try:
        name = signal.Signals(-exitcode).name
    except ValueError:
        name = f"signal {-exitcode}"
    if name == "SIGKILL":
        return "was killed by SIGKILL. The usual cause is that memory ran out: run fewer workers at once"
    if name in ("SIGSEGV", "SIGBUS", "SIGABRT", "SIGILL", "SIGFPE"):
        return f"was killed by {name}, a crash in native code. Set PYTHONFAULTHANDLER=1 to see where"
    return f"was killed by {name}"
