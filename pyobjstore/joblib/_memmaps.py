"""An array that maps a file travels as the file's name. joblib's users write their results into one."""

from __future__ import annotations

import mmap
import os
from typing import Any

import numpy as np


def file_behind(array: Any) -> Any:
    """The np.memmap that `array` is a view of, if opening its file again gives the same data."""
    while (base := getattr(array, "base", None)) is not None and not isinstance(base, mmap.mmap):
        array = base
    if base is None or not isinstance(array, np.memmap) or array.mode == "c":  # its writes are in no file
        return None
    return array if array.filename and os.path.exists(array.filename) else None


def reduce_view(array: Any, whole: Any) -> tuple[Any, ...]:
    file = whole.filename, "r" if whole.mode == "r" else "r+", whole.offset, whole.nbytes
    start = array.ctypes.data - whole.ctypes.data
    return open_view, (*file, type(array), array.shape, array.dtype, start, array.strides)


def open_view(path: str, mode: Any, offset: int, nbytes: int, kind: Any, *layout: Any) -> Any:
    shape, dtype, start, strides = layout
    whole = np.memmap(path, np.uint8, mode, offset, (nbytes,))
    view = np.ndarray.__new__(kind, shape, dtype, whole, start, strides)
    if kind is np.memmap:
        view.__array_finalize__(whole)  # gives it the file's name, and something to flush
    return view
