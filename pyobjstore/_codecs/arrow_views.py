"""Cuts Arrow's view layouts, whose rows may point anywhere, down to the data that their rows use."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pyobjstore._codecs.builder import FrameBuilder

# A string or binary view is four int32. Up to _INLINE bytes lie in the view itself.
_LENGTH, _BUFFER, _OFFSET = 0, 2, 3
_INLINE = 12
_BLOCK_ROWS = 1 << 15
_SAMPLE_ROWS = 4096
# Unused bytes are worth leaving behind once the used ones fall below this share.
_DENSE = 0.9


def add_byte_views(builder: FrameBuilder, array: Any) -> tuple[tuple[int, int], list[Any]]:
    """Place the views of a string_view or binary_view array. Returns their span and their data buffers."""
    _, view_buffer, *data = array.buffers()
    views = np.frombuffer(view_buffer, np.int32, 4 * len(array), 16 * array.offset).reshape(-1, 4)
    data = [pa.py_buffer(b"") if buffer is None else buffer for buffer in data]
    if views.nbytes == view_buffer.size and _seems_dense(views, sum(buffer.size for buffer in data)):
        return (builder.add_buffer(views, views.nbytes), views.nbytes), data

    starts = np.array([buffer.size for buffer in data], np.int32)
    ends = np.zeros(len(data), np.int32)
    used = 0
    for block, outside in _blocks(array, views):
        lengths, numbers, offsets = (block[:, field][outside].copy() for field in (_LENGTH, _BUFFER, _OFFSET))
        # Neighbouring rows nearly always share a buffer, and a reduction over runs is far quicker.
        runs = np.flatnonzero(np.diff(numbers, prepend=np.int32(-1)) != 0)
        np.minimum.at(starts, numbers[runs], np.minimum.reduceat(offsets, runs))
        np.maximum.at(ends, numbers[runs], np.maximum.reduceat(offsets + lengths, runs))
        used += int(lengths.sum())
    sizes = np.maximum(ends - starts, 0)
    if used < _DENSE * sizes.sum():
        # The rows are scattered, as after a filter.
        packed = array.view(pa.binary_view()).cast(pa.large_binary()).cast(pa.binary_view())
        _, view_buffer, *data = packed.buffers()
        return (builder.add_buffer(view_buffer.slice(0, views.nbytes), views.nbytes), views.nbytes), data

    def rebase(destination: NDArray[np.uint8]) -> None:
        copy = destination.view(np.int32).reshape(-1, 4)
        copy[:] = views
        for block, outside in _blocks(array, copy):
            block[:, _OFFSET][outside] -= starts.take(block[:, _BUFFER][outside])

    data = [buffer.slice(start, size) for buffer, start, size in zip(data, starts, sizes, strict=True)]
    is_moved = starts[sizes > 0].any()
    offset = builder.add_fill(rebase, views.nbytes) if is_moved else builder.add_buffer(views, views.nbytes)
    return (offset, views.nbytes), data


def _seems_dense(views: NDArray[np.int32], data_nbytes: int) -> bool:
    """Judged from a sample, as reading every view would take as long as the put itself."""
    lengths = views[:: len(views) // _SAMPLE_ROWS | 1, _LENGTH]
    return bool(lengths[lengths > _INLINE].sum() / len(lengths) * len(views) >= _DENSE * data_nbytes)


def _blocks(array: Any, views: NDArray[np.int32]) -> Iterator[tuple[NDArray[np.int32], Any]]:
    """The views, a block at a time, each with an index of the rows that point into a data buffer."""
    for start in range(0, len(views), _BLOCK_ROWS):
        block = views[start : start + _BLOCK_ROWS]
        outside = block[:, _LENGTH] > _INLINE
        if array.null_count:
            outside &= array.slice(start, len(block)).is_valid().to_numpy(zero_copy_only=False)
        yield block, slice(None) if outside.all() else outside


def trim_list_views(array: Any) -> tuple[NDArray[Any], NDArray[Any], Any]:
    """The offsets, sizes and values of a list_view array, without values before or after its rows'."""
    dtype = np.dtype(np.int64 if pa.types.is_large_list_view(array.type) else np.int32)
    offsets, sizes = (
        np.frombuffer(buffer, dtype, len(array), array.offset * dtype.itemsize)
        for buffer in array.buffers()[1:3]
    )
    filled = sizes > 0
    first = offsets.min(where=filled, initial=len(array.values))
    end = (offsets + sizes).max(where=filled, initial=first)
    if first or end < len(array.values):
        offsets = np.where(filled, offsets - first, 0).astype(dtype, copy=False)
    return offsets, sizes, array.values[int(first) : int(end)]
