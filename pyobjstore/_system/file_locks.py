"""Locks on one byte of a file, which the kernel releases when their holder dies.

They are open file description locks: each belongs to one `open`, and so to its copies in forked children.
filelock is no use here, since it cannot ask whether a lock is held without taking it.
"""

import fcntl
import os
import struct

_F_OFD_GETLK, _F_OFD_SETLK = 36, 37  # conda's builds of Python do not name them
_FLOCK = struct.Struct("hhqqi4x")


def lock(fd: int, byte: int = 0, *, shared: bool = False) -> None:
    """Never waits: raises BlockingIOError if another has the lock."""
    _command(fd, _F_OFD_SETLK, fcntl.F_RDLCK if shared else fcntl.F_WRLCK, byte)


def unlock(fd: int, byte: int = 0) -> None:
    _command(fd, _F_OFD_SETLK, fcntl.F_UNLCK, byte)


def is_locked(path: str, byte: int = 0) -> bool:
    """Whether anyone has a lock of either kind, this process included."""
    fd = os.open(path, os.O_RDONLY)
    try:
        return _command(fd, _F_OFD_GETLK, fcntl.F_WRLCK, byte) != fcntl.F_UNLCK
    finally:
        os.close(fd)


def _command(fd: int, command: int, kind: int, byte: int) -> int:
    answer = fcntl.fcntl(fd, command, _FLOCK.pack(kind, os.SEEK_SET, byte, 1, 0))
    return int(_FLOCK.unpack(answer)[0])
