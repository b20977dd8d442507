"""From an object's bytes to its value. Small values are bound by the interpreter, so the common kinds
take short cuts past the codecs."""

from __future__ import annotations

import pickle
from typing import TYPE_CHECKING, Any

import numpy as np

from pyobjstore._codecs import frames
from pyobjstore._codecs import plain as _plain
from pyobjstore._system import lazy
from pyobjstore._system.binding import CHARS, ffi, lib

if TYPE_CHECKING:
    from pyobjstore._store.ref import Ref

NOT_READ: Any = object()
_PLAIN = object()
allocate = ffi.new_allocator(should_clear_after_alloc=False)

_buffer = ffi.buffer
_loads = pickle.loads
_ndarray = np.ndarray
_read_named = lib.pos_read_named

# The first 64 bytes of a frame -> its size, and its array's layout or _PLAIN
_known_heads: dict[bytes, tuple[int, Any]] = {}
_UNKNOWN = -1, None
# Objects that are read by name one after another are often of one size.
_last_named_size = 0


def value_in(buffer: Any, start: int, size: int, readonly: bool, ref: Ref[Any] | None) -> Any:
    """The value of the frame at `start` in a buffer. `ref` is its object, if that may have children."""
    head = buffer[start : start + 64]
    known_size, layout = _known_heads.get(head if type(head) is bytes else bytes(head), _UNKNOWN)
    if known_size != size:
        frame = memoryview(buffer)[start : start + size]
        if (layout := _learn(frame)) is None:
            deserialize = lazy.module("pyobjstore._codecs.reader").deserialize
            return deserialize(frame, ref.refs if ref else (), readonly=readonly)
    if layout is _PLAIN:
        # Copying a short pickle is quicker than making a view of it.
        return _loads((buffer if size < 4096 else memoryview(buffer))[start + 64 : start + size])
    shape, dtype, offset, order = layout
    if ref is not None and not dtype.names:  # the names of a dtype can be changed in place
        ref._layout = layout
    if order == "C":
        array: Any = _ndarray(shape, dtype, buffer, start + offset)
    else:
        array = _ndarray(shape, dtype, buffer, start + offset, None, order)
    if readonly:
        array.setflags(False)
    return array


def _learn(frame: memoryview) -> Any:
    """An array's layout, _PLAIN, or None for a value that needs the codecs."""
    head = bytes(frame[:64])
    layout: Any = frames.array_layout(frame)
    if layout is not None:
        frames.array_at(frame, layout)  # raises unless the array fits
    elif _plain.is_head(head):
        layout = _PLAIN
    if layout and frames.head_size(head) == 64:
        frames.remember(_known_heads, head, (len(frame), layout))
    return layout


def small_value_named(handle: Any, name: bytes, readonly: bool, is_last_try: bool = False) -> Any:
    """NOT_READ if that takes more than a visit to the lock: the object is large, say, or not there."""
    global _last_named_size
    size = _last_named_size
    memory = allocate(CHARS, size + 63)
    found = _read_named(handle, name, memory, size)
    if found <= 0:
        return NOT_READ
    found_size, start = found // 64, found % 64
    if found_size == size:
        return value_in(_buffer(memory), start, size, readonly, None)
    _last_named_size = found_size
    return NOT_READ if is_last_try else small_value_named(handle, name, readonly, True)
