"""Descriptors that stay open for long, in a program that knows nothing of them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from pyobjstore._system.binding import call, lib

# Which KeptFile last had each number.
_owners: dict[int, object] = {}


@contextlib.contextmanager
def closing(fd: int) -> Iterator[int]:
    try:
        yield fd
    finally:
        os.close(fd)


def memory_file(name: str) -> int:
    # Not os.memfd_create, which conda's builds of Python lack.
    return call(lib.pos_memory_file, name.encode())


def set_aside(fd: int) -> int:
    """Exchanges `fd` for a high number, at which a stray read or write misses the file's content."""
    with closing(fd):
        return call(lib.pos_set_aside, fd)


class KeptFile:
    """A file or folder that is open for reading, and whose descriptor the program may close and reuse."""

    def __init__(self, path: str) -> None:
        self.fd = set_aside(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
        self._status = os.fstat(self.fd)
        _owners[self.fd] = self

    def close(self) -> None:
        if _owners.get(self.fd) is self:
            del _owners[self.fd]
            with contextlib.suppress(OSError):
                if os.path.samestat(os.fstat(self.fd), self._status):
                    os.close(self.fd)
