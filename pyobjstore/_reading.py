"""From an object's bytes to its value. Small values are bound by the interpreter, so the common kinds
take short cuts past the codecs."""

from __future__ import annotations

import pickle
from typing import TYPE_CHECKING, Any

import numpy as np

from pyobjstore import _frames, _lazy, _plain
from pyobjstore._binding import ffi, lib

if TYPE_CHECKING:
    from pyobjstore._ref import Ref

NOT_READ: Any = object()
CHARS = ffi.typeof("char[]")
allocate = ffi.new_allocator(should_clear_after_alloc=False)

_buffer = ffi.buffer
_ndarray = np.ndarray
_read_named = lib.pos_read_named

# (the first 64 bytes of a frame, its size) -> the layout of its array
_known_arrays: dict[tuple[bytes, int], _frames.ArrayLayout] = {}
# Objects that are read by name one after another are often of one size.
_last_named_size = 0


def value_in(buffer: Any, start: int, size: int, readonly: bool, ref: Ref[Any] | None) -> Any:
    """The value of the frame at `start` in a cffi buffer. `ref` is its object, if that may have children."""
    head = buffer[start : start + (64 if size > 64 else size)]
    layout = _known_arrays.get((head, size))
    if layout is None:
        if _plain.is_head(head):
            # Copying a short pickle is quicker than making a view of it.
            return pickle.loads((buffer if size < 4096 else memoryview(buffer))[start + 64 : start + size])
        frame = _frames.view_of(buffer, start, size)
        if (layout := _frames.array_layout(frame)) is None:
            deserialize = _lazy.module("pyobjstore._codecs").deserialize
            return deserialize(frame, ref.refs() if ref else (), readonly=readonly)
        _frames.array_at(frame, layout)  # raises unless the array fits
        if layout[2] == 64:
            _frames.remember(_known_arrays, (head, size), layout)
    if ref is not None:
        ref._layout = layout
    shape, dtype, offset, order = layout
    array: Any = _ndarray(shape, dtype, buffer, start + offset, None, order)
    if readonly:
        array.setflags(False)
    return array


def small_value_named(handle: Any, name: bytes, readonly: bool) -> Any:
    """NOT_READ if that takes more than a visit to the lock: the object is large, say, or not there."""
    global _last_named_size
    size = _last_named_size
    for _attempt in (1, 2):
        memory = allocate(CHARS, size + 63)
        found = _read_named(handle, name, memory, size)
        if found <= 0:
            break
        if found >> 6 == size:
            return value_in(_buffer(memory), found & 63, size, readonly, None)
        size = _last_named_size = found >> 6
    return NOT_READ
