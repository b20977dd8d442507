"""Rebuilds a value on the memory of its frame."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyobjstore._codecs import pieces
from pyobjstore._codecs.frames import KIND_ARRAY, KIND_PICKLE, align, read_array, unpack_head
from pyobjstore.errors import StoreError

_BYTE = np.dtype(np.uint8)


class Loading:
    """The frame that is being unpickled, as the functions named in its pickle see it."""

    __slots__ = ("data", "parts", "plans", "readonly", "refs", "scratch")

    def __init__(
        self,
        data: memoryview,
        parts: Sequence[memoryview],
        refs: Sequence[Any],
        plans: dict[str, Any],
        readonly: bool,
    ) -> None:
        self.data = data
        self.parts = parts
        self.refs = refs
        self.plans = plans
        self.readonly = readonly
        self.scratch: dict[Any, Any] = {}

    def buffer(self, offset: Any, nbytes: Any) -> memoryview:
        if type(offset) is int and -len(self.parts) <= offset < 0:
            return _slice(self.parts[~offset], 0, nbytes)
        return _slice(self.data, offset, nbytes)

    def array_base(self, offset: Any, nbytes: Any) -> NDArray[np.uint8]:
        buffer = self.buffer(offset, nbytes)
        return np.frombuffer(buffer.toreadonly() if self.readonly else buffer, _BYTE)


loading: ContextVar[Loading] = ContextVar("pyobjstore.loading")


def data_area() -> NDArray[np.uint8]:
    """The frame's data area, as the array that numpy values are views of. It keeps the frame alive."""
    frame = loading.get()
    return np.frombuffer(frame.data.toreadonly() if frame.readonly else frame.data, _BYTE)


def data_slice(offset: int, nbytes: int) -> memoryview:
    """A writable buffer, by the offset that the builder gave it."""
    return loading.get().buffer(offset, nbytes)


def array_base(offset: int, nbytes: int) -> NDArray[np.uint8]:
    """Like `data_area`, for one buffer."""
    return loading.get().array_base(offset, nbytes)


def ref_at(index: int) -> Any:
    return loading.get().refs[index]


def deserialize(
    frame: Any, refs: Sequence[Any] | Callable[[], Sequence[Any]] = (), *, readonly: bool = False
) -> Any:
    """Return the value in `frame`. Its large buffers are views of the frame, and keep it alive.

    `refs` are the Refs that the frame names by index, or a function that is called for them if it names
    any. Like any unpickling, this can run code.
    """
    return load_pieces([memoryview(frame)], refs, readonly)


def load_pieces(
    frame_pieces: Sequence[memoryview],
    refs: Sequence[Any] | Callable[[], Sequence[Any]] = (),
    readonly: bool = False,
) -> Any:
    """Like `deserialize`, for a whole frame, or for one that ends before its parts, followed by those."""
    frame, *parts = frame_pieces
    kind, header, start = unpack_head(frame)
    if kind == KIND_ARRAY:
        array = read_array(frame, *parts[:1])
        if readonly:
            array.flags.writeable = False
        return array
    if kind != KIND_PICKLE:
        raise _newer_kind(kind)

    stream_nbytes, data_nbytes, ref_count, spans, plans, _ = _check_header(header)
    end = start + stream_nbytes
    data_end = align(end) + data_nbytes
    if data_end > len(frame) and not parts:
        raise StoreError(f"this object is truncated: {len(frame)} of {data_end} bytes")
    if callable(refs):
        refs = refs() if ref_count else ()
    if ref_count > len(refs):
        raise StoreError(f"this object holds {ref_count} Refs, but only {len(refs)} came with it")
    data = frame[align(end) : data_end]
    if "parts" in plans and not parts:
        parts = [_slice(data, *span) for span in plans["parts"]]
    state = Loading(data, parts, refs, plans, readonly)
    buffers = None
    if spans:
        # A type may rebuild itself from memoryview(buffer).obj, which must not be the whole frame.
        buffers = [state.array_base(*span).data for span in zip(spans[::2], spans[1::2], strict=True)]

    # No token: Ctrl-C could come between `set` and `try`, and the variable would keep the frame for ever.
    outer: Any = loading.get(None)
    try:
        loading.set(state)
        return pickle.loads(frame[start:end], buffers=buffers)
    except (pickle.UnpicklingError, EOFError) as error:
        if error.__traceback__ and error.__traceback__.tb_next:  # raised by the value's own code
            raise
        raise StoreError(f"this object's pickle is damaged: {error}") from error
    finally:
        loading.set(outer)


def describe(frame: Any) -> str:
    """The type of a frame's value, such as "float64[3, 4]" or "pandas.DataFrame". Unpickles nothing."""
    frame = memoryview(frame)
    kind, header, _ = unpack_head(pieces.first_piece(frame) if pieces.is_in_pieces(frame) else frame)
    if kind == KIND_PICKLE:
        return _check_header(header)[-1]
    if kind != KIND_ARRAY:
        raise _newer_kind(kind)
    try:
        dtype, shape, _ = header
        # Any other dtype is pickled.
        return f"{np.dtype(dtype) if isinstance(dtype, str) else 'record'}{list(shape)}"
    except (TypeError, ValueError, SyntaxError) as error:
        raise StoreError(f"this array's header is damaged: {error}") from error


def _newer_kind(kind: int) -> StoreError:
    return StoreError(f"this object is of kind {kind}, which needs a newer pyobjstore")


def _check_header(header: Any) -> tuple[int, int, int, Sequence[int], dict[str, Any], str]:
    try:
        stream_nbytes, data_nbytes, ref_count, spans, plans, type_name = header
        # A bitwise or is negative if any operand is, and refuses anything but integers.
        sound = stream_nbytes | data_nbytes | ref_count >= 0 and len(spans) % 2 == 0
        sound = sound and type(spans) is tuple and type(plans) is dict and type(type_name) is str
    except (TypeError, ValueError):
        sound = False
    if not sound:
        raise StoreError("this object's header is damaged")
    return stream_nbytes, data_nbytes, ref_count, spans, plans, type_name


def _slice(data: memoryview, offset: Any, nbytes: Any) -> memoryview:
    if not (type(offset) is type(nbytes) is int and 0 <= offset <= offset + nbytes <= len(data)):
        raise StoreError("this object is damaged: one of its buffers lies outside it")
    return data[offset : offset + nbytes]
