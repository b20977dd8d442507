"""The lock that a run holds on its folder. The kernel releases it when its holder dies.

filelock cannot ask whether a lock is held without taking it, which would turn away a run that is starting.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import struct

from pyobjstore.errors import ExperimentExistsError
from pyobjstore.trials._folder.files import open_to_write
from pyobjstore.trials._folder.layout import LOCK

_F_OFD_GETLK, _F_OFD_SETLK = 36, 37  # fcntl has these names only if its build's libc did
_FLOCK = struct.Struct("hhqqi4x")

_held: set[int] = set()


def acquire(directory: str) -> int:
    """Gives what `release` needs."""
    descriptor = open_to_write(f"{directory}/{LOCK}", 0)
    try:
        _command(descriptor, _F_OFD_SETLK, fcntl.F_WRLCK)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):  # otherwise a file system without locks
            os.close(descriptor)
            raise ExperimentExistsError(
                f"An experiment is running in {directory}. Wait for it, or give another directory."
            ) from None
    _held.add(descriptor)
    return descriptor


def release(descriptor: int) -> None:
    if descriptor in _held:
        _held.remove(descriptor)
        with contextlib.suppress(OSError):  # a child that native code has forked may share the descriptor
            _command(descriptor, _F_OFD_SETLK, fcntl.F_UNLCK)
        with contextlib.suppress(OSError):
            os.close(descriptor)


def is_held(directory: str) -> bool:
    try:
        with open(f"{directory}/{LOCK}", "rb") as file:
            return _command(file.fileno(), _F_OFD_GETLK, fcntl.F_RDLCK) != fcntl.F_UNLCK
    except OSError:
        return False


def _command(descriptor: int, command: int, kind: int) -> int:
    answer = fcntl.fcntl(descriptor, command, _FLOCK.pack(kind, os.SEEK_SET, 0, 0, 0))
    return int(_FLOCK.unpack(answer)[0])


def _leave_to_parent() -> None:
    """A forked child that outlives a killed run must not keep its lock."""
    while _held:
        with contextlib.suppress(OSError):
            os.close(_held.pop())


os.register_at_fork(after_in_child=_leave_to_parent)
