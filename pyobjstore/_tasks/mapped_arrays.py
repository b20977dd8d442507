"""Arrays on memory that other processes can map. They can travel as their place, so that writes are seen."""

from __future__ import annotations

import mmap
import os
import pickle
from typing import Any

import numpy as np

from pyobjstore._codecs.builder import Call, Reduction
from pyobjstore._system import procfs
from pyobjstore._tasks.for_multiprocessing import is_shared_value


def file_behind(array: Any) -> Any:
    """The np.memmap that `array` is a view of, if opening its file again gives the same data."""
    while (base := getattr(array, "base", None)) is not None and not isinstance(base, mmap.mmap):
        array = base
    if base is None or not isinstance(array, np.memmap) or array.mode == "c":  # its writes are in no file
        return None
    return array if array.filename and os.path.exists(array.filename) else None


def reduce_file_view(array: Any, whole: Any) -> Reduction:
    """`whole` comes from `file_behind`."""
    file = Call(
        np.memmap, whole.filename, "B", "r" if whole.mode == "r" else "r+", whole.offset, whole.nbytes
    )
    return _reduce_view(array, file, whole.ctypes.data)


def reduce_if_shared(array: Any) -> Reduction | None:
    """For an array on an np.memmap, a SharedMemory or one of multiprocessing's shared arrays."""
    if array.flags.owndata or not array.size:
        return None
    if (whole := file_behind(array)) is not None:
        return reduce_file_view(array, whole)
    if not array.flags.writeable:
        return None
    owner = array
    while isinstance(owner, (np.ndarray, memoryview)):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    if is_shared_value(owner):
        return _reduce_view(array, owner, np.frombuffer(owner, "B").ctypes.data)
    if not isinstance(owner, mmap.mmap):
        return None
    address = np.frombuffer(owner, "B").ctypes.data
    if (place := procfs.shared_mapping_at(address)) is None:
        return None
    path, offset = place
    if not os.path.isfile(path):
        raise pickle.PicklingError(
            "this array is on shared memory that has no name, so a task's writes would be lost. Use a "
            "pyobjstore.SharedArray, or send a copy"
        )
    return _reduce_view(array, Call(np.memmap, path, "B", "r+", offset, len(owner)), address)


def _reduce_view(array: Any, whole: Any, address: int) -> Reduction:
    return open_view, (
        type(array),
        array.shape,
        array.dtype,
        whole,
        array.ctypes.data - address,
        array.strides,
    )


def open_view(kind: Any, shape: Any, dtype: Any, whole: Any, start: int, strides: Any) -> Any:
    view = np.ndarray.__new__(kind, shape, dtype, whole, start, strides)
    if kind is np.memmap:
        view.__array_finalize__(whole)  # gives it the file's name, and something to flush
    return view
