"""The lock that a run holds on its folder. The kernel releases it when its holder dies."""

from __future__ import annotations

import contextlib
import errno
import os

from pyobjstore._system import file_locks
from pyobjstore.errors import ExperimentExistsError
from pyobjstore.trials._folder.files import open_to_write
from pyobjstore.trials._folder.layout import LOCK

_held: set[int] = set()


def acquire(directory: str) -> int:
    """Gives what `release` needs."""
    descriptor = open_to_write(f"{directory}/{LOCK}", 0)
    try:
        file_locks.lock(descriptor)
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
            file_locks.unlock(descriptor)
        with contextlib.suppress(OSError):
            os.close(descriptor)


def is_held(directory: str) -> bool:
    try:
        return file_locks.is_locked(f"{directory}/{LOCK}")
    except OSError:
        return False


def _leave_to_parent() -> None:
    """A forked child that outlives a killed run must not keep its lock."""
    while _held:
        with contextlib.suppress(OSError):
            os.close(_held.pop())


os.register_at_fork(after_in_child=_leave_to_parent)
