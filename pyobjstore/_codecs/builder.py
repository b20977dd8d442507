"""Collects what goes into one frame while a value is pickled. Nothing large is copied here.

A large buffer that lies in the store already is a *part*. Parts come last in the frame, so that an object can
leave them out and borrow them. Until then only their order is known, so part n goes by the offset ~n.
"""

from __future__ import annotations

from collections.abc import Callable
from pickle import PickleBuffer
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyobjstore._codecs.frames import ALIGNMENT, PADDING
from pyobjstore._system.handle import BORROW_MIN

Reduction = tuple[Any, ...]
Reducer = Callable[["FrameBuilder", Any], Any]
Fill = Callable[[NDArray[np.uint8]], None]

_PICKLE_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__")


class FrameBuilder:
    """The pickle stream, and the layout of the data area that follows it."""

    def __init__(self, put: Callable[[Any], Any] | None, store: Any = None) -> None:
        self.put = put
        self.store = store
        self.parts: list[Any] = []
        self.stream: list[Any] = []
        # The pickler's "file". Large bytes objects arrive in it as they are, uncopied.
        self.write = self.stream.append
        self.data_nbytes = 0
        self.offsets: list[int] = []
        self.buffers: list[Any] = []
        self.fills: list[tuple[int, int, Fill]] = []
        self.pickle_buffers: list[int] = []
        self.refs: dict[Any, int] = {}
        # What a codec keeps for the length of one value, by codec.
        self.scratch: dict[str, Any] = {}
        # By the id of a cell or of a module's globals: that object, and the call that makes it again.
        self.stand_ins: dict[int, tuple[object, Call]] = {}
        # By the id of a module's globals: those values that the reader has already, and is not sent.
        self.workers_globals: dict[int, dict[str, Any]] = {}
        # Classes whose attributes are being pickled, and (namespace, values) pairs that wait for them.
        self.unfilled_classes = 0
        self.postponed_globals: list[tuple[Call, dict[str, Any]]] = []
        # The variables of code that are yet to be searched, by id what was found in them, and their arrays.
        self.variables: list[Any] = []
        self.in_variables: dict[int, Any] = {}
        self.later_arrays: list[Any] = []
        # Layouts that can be settled only once the whole value was seen. Results go in the header.
        self.planners: dict[str, Callable[[FrameBuilder], Any]] = {}
        # The error of a stream's source is no fault of pickling, and passes unchanged.
        self.source_failed = False
        self.has_read_stream = False  # then the value cannot be pickled a second time

    def add_buffer(self, buffer: Any, nbytes: int) -> int:
        """Place C-contiguous memory in the frame, and return the offset for `reader.data_slice`."""
        if nbytes >= BORROW_MIN and self.store is not None and self.store._locate(buffer):
            self.parts.append(buffer if isinstance(buffer, np.ndarray) else np.frombuffer(buffer, np.uint8))
            return -len(self.parts)
        return self.append(buffer, nbytes)

    def append(self, buffer: Any, nbytes: int) -> int:
        """Like `add_buffer`, but always right after what came before."""
        offset = self.data_nbytes
        if nbytes:
            self.offsets.append(offset)
            self.buffers.append(buffer)
            self._close_buffer(offset + nbytes)
        return offset

    def add_fill(self, fill: Fill, nbytes: int) -> int:
        """Reserve bytes that `fill` writes straight into the frame, and return their offset."""
        offset = self.data_nbytes
        if nbytes:
            self.fills.append((offset, nbytes, fill))
            self._close_buffer(offset + nbytes)
        return offset

    def add_pickle_buffer(self, buffer: PickleBuffer) -> None:
        """Take an out-of-band buffer from a type that speaks pickle protocol 5 itself."""
        raw = buffer.raw()
        self.pickle_buffers += (self.add_buffer(raw, raw.nbytes), raw.nbytes)

    def with_buffers(self, buffers: list[Any]) -> tuple[FrameBuilder, list[int]]:
        """A copy of the layout with these arrays at its end, and their offsets."""
        other = FrameBuilder(None)
        other.offsets, other.buffers = self.offsets.copy(), self.buffers.copy()
        other.data_nbytes, other.fills, other.refs = self.data_nbytes, self.fills, self.refs
        return other, [other.append(buffer, buffer.nbytes) for buffer in buffers]

    def drop_last_padding(self, end: int) -> None:
        """End the data area at `end`, where its last buffer ends."""
        if end < self.data_nbytes:
            del self.offsets[-1], self.buffers[-1]
            self.data_nbytes = end

    def _close_buffer(self, end: int) -> None:
        gap = -end % ALIGNMENT
        if gap:
            self.offsets.append(end)
            self.buffers.append(PADDING[gap])
        self.data_nbytes = end + gap


class Call:
    """Stands in a reduction for the result of `function(*args)`, computed on loading."""

    __slots__ = ("reduction",)

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self.reduction = (function, args)

    def __reduce__(self) -> Reduction:
        return self.reduction


def pickles_like(cls: type, base: type) -> bool:
    """Whether `cls` leaves pickling to `base`, so that a reducer written for `base` loses nothing."""
    return all(getattr(cls, hook, None) is getattr(base, hook, None) for hook in _PICKLE_HOOKS)


def set_attributes(obj: Any, attributes: dict[str, Any]) -> None:
    """A state setter for reductions, which goes round the class's own __setstate__."""
    for name, value in attributes.items():
        object.__setattr__(obj, name, value)
