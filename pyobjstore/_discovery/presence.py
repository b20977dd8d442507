"""Shows that a store or a job lives, to processes that cannot look into this one through /proc.

A presence is a shared lock on the byte that an id selects, in a file that the others can open too. That is
the PID namespace's own file for processes here, and the base of the spill folders for other containers.
Nothing is written, and the kernel drops the lock with the last process that inherited it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from pyobjstore._system import file_locks, procfs
from pyobjstore._system.descriptors import KeptFile
from pyobjstore.errors import StoreError


class Presence:
    """Lasts until `end`. It leaves out a file that cannot be opened or locked."""

    def __init__(self, ids: Iterable[str], spill_base: str) -> None:
        self._files: list[KeptFile] = []
        for path in (procfs.PID_NAMESPACE, spill_base):
            with contextlib.suppress(OSError, StoreError):
                self._files.append(file := KeptFile(path))
                for hex_id in ids:
                    file_locks.lock(file.fd, _byte_for(hex_id), shared=True)

    def end(self) -> None:
        while self._files:
            self._files.pop().close()


def is_in_namespace(hex_id: str) -> bool:
    """Whether a process of this PID namespace shows the id."""
    try:
        return file_locks.is_locked(procfs.PID_NAMESPACE, _byte_for(hex_id))
    except OSError:
        return False


def is_at(spill_base: str, hex_id: str) -> bool:
    """Whether a process of any container shows the id there. Raises OSError if that cannot be told."""
    return file_locks.is_locked(spill_base, _byte_for(hex_id))


def _byte_for(hex_id: str) -> int:
    return int(hex_id[:15], 16)
