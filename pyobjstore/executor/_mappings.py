"""Turns a task's Ref arguments into fresh values, reusing the mapping of one that task after task is given.

Mapping and unmapping a large object costs more than the rest of a small task. MADV_DONTNEED makes a private
mapping as good as new, by dropping the pages that were written to. That is done only if the last task's
value has left no view behind.
"""

from __future__ import annotations

import ctypes
import mmap
import weakref
from typing import Any

import numpy as np

from pyobjstore import Ref, deserialize

_MIN_BYTES = 1 << 20
_PLAIN_USES = 8  # before it is worth reading /proc/self/maps

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class _Mapping:
    def __init__(self, ref: Ref[Any]) -> None:
        self._frame = ref.frame()
        self._refs = ref.refs()
        address = np.frombuffer(self._frame, np.uint8).ctypes.data
        self._start = address - address % mmap.PAGESIZE
        self._length = address + len(self._frame) - self._start
        self._lease: weakref.ref[Any] | None = None
        # The store may hand out a copy instead, which MADV_DONTNEED would fill with zeros.
        self.is_reusable = _is_private_file_mapping(self._start, self._length)

    def value(self) -> Any:
        lease = np.frombuffer(self._frame, np.uint8)  # every view in the value keeps this alive
        self._lease = weakref.ref(lease)
        return deserialize(lease, self._refs)

    def reset(self) -> bool:
        in_use = self._lease is not None and self._lease() is not None
        return not in_use and _madvise(self._start, self._length, mmap.MADV_DONTNEED) == 0


class Mappings:
    def __init__(self) -> None:
        # By token, which holds nothing. A number counts the tasks in a row that had the object.
        self._last_task: dict[str, _Mapping | int] = {}
        self._this_task: dict[str, _Mapping | int] = {}

    def value_of(self, ref: Ref[Any]) -> Any:
        if ref.nbytes < _MIN_BYTES or (token := ref.token) in self._this_task:
            return ref.get()
        known = self._last_task.get(token, 0)
        if isinstance(known, _Mapping):
            if not (ref.exists() and known.reset()):
                return ref.get()
        elif known == _PLAIN_USES and (mapping := _Mapping(ref)).is_reusable:
            known = mapping
        else:
            self._this_task[token] = known + 1
            return ref.get()
        self._this_task[token] = known
        return known.value()

    def end_task(self) -> bool:
        """Forget what this task did not use, and say whether anything is still held."""
        self._last_task, self._this_task = self._this_task, {}
        return _Mapping in map(type, self._last_task.values())


def _is_private_file_mapping(start: int, length: int) -> bool:
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            span, permissions, _, _, inode = line.split(maxsplit=5)[:5]
            low, high = (int(bound, 16) for bound in span.split(b"-"))
            if start < high:
                return low <= start and start + length <= high and permissions == b"rw-p" and inode != b"0"
    return False
