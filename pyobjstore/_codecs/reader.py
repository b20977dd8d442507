"""Rebuilds a value on the memory of its frame."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyobjstore._codecs.frames import (
    ALIGNMENT,
    KIND_ARRAY,
    KIND_PICKLE,
    align,
    head_size,
    read_array,
    unpack_head,
)
from pyobjstore.errors import StoreError

# Where the pickle starts and ends, where the data area does, the number of Refs, the spans and the plans.
_Layout = tuple[int, int, int, int, int, Sequence[int], dict[str, Any]]
_BYTE = np.dtype(np.uint8)


class Loading:
    """The frame that is being unpickled, as the functions named in its pickle see it."""

    __slots__ = ("data", "plans", "readonly", "refs", "scratch")

    def __init__(self, data: memoryview, refs: Sequence[Any], plans: dict[str, Any], readonly: bool) -> None:
        self.data = data
        self.refs = refs
        self.plans = plans
        self.readonly = readonly
        self.scratch: dict[Any, Any] = {}


loading: ContextVar[Loading] = ContextVar("pyobjstore.loading")


def data_area() -> NDArray[np.uint8]:
    """The frame's data area, as the array that numpy values are views of. It keeps the frame alive."""
    frame = loading.get()
    return np.frombuffer(frame.data.toreadonly() if frame.readonly else frame.data, _BYTE)


def data_slice(offset: int, nbytes: int) -> memoryview:
    """A writable part of the frame's data area."""
    return _slice(loading.get().data, offset, nbytes)


def ref_at(index: int) -> Any:
    return loading.get().refs[index]


def deserialize(
    frame: Any, refs: Sequence[Any] | Callable[[], Sequence[Any]] = (), *, readonly: bool = False
) -> Any:
    """Return the value in `frame`. Its large buffers are views of the frame, and keep it alive.

    `refs` are the Refs that the frame names by index, or a function that is called for them if it names
    any. Like any unpickling, this can run code.
    """
    frame = memoryview(frame)
    layout = _short_layout(frame[:ALIGNMENT].tobytes()) or _layout(frame)
    if layout is None:
        array = read_array(frame)
        if readonly:
            array.flags.writeable = False
        return array

    start, end, data_start, data_end, ref_count, spans, plans = layout
    if data_end > len(frame):
        raise StoreError(f"this object is truncated: {len(frame)} of {data_end} bytes")
    if callable(refs):
        refs = refs() if ref_count else ()
    if ref_count > len(refs):
        raise StoreError(f"this object holds {ref_count} Refs, but only {len(refs)} came with it")
    data = frame[data_start:data_end]
    buffers = None
    if spans:
        source = data.toreadonly() if readonly else data
        # A type may rebuild itself from memoryview(buffer).obj, which must not be the whole frame.
        parts = (_slice(source, *span) for span in zip(spans[::2], spans[1::2], strict=True))
        buffers = [np.frombuffer(part, _BYTE).data for part in parts]

    # No token: Ctrl-C could come between `set` and `try`, and the variable would keep the frame for ever.
    outer: Any = loading.get(None)
    try:
        loading.set(Loading(data, refs, plans, readonly))
        return pickle.loads(frame[start:end], buffers=buffers)
    except (pickle.UnpicklingError, EOFError) as error:
        if error.__traceback__ and error.__traceback__.tb_next:  # raised by the value's own code
            raise
        raise StoreError(f"this object's pickle is damaged: {error}") from error
    finally:
        loading.set(outer)


def describe(frame: Any) -> str:
    """The type of a frame's value, such as "float64[3, 4]" or "pandas.DataFrame". Unpickles nothing."""
    kind, header, _ = unpack_head(memoryview(frame))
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


def _layout(frame: bytes | memoryview) -> _Layout | None:
    """None for an array."""
    kind, header, start = unpack_head(frame)
    if kind == KIND_ARRAY:
        return None
    if kind != KIND_PICKLE:
        raise _newer_kind(kind)
    stream_nbytes, data_nbytes, ref_count, spans, plans, _ = _check_header(header)
    data_start = align(start + stream_nbytes)
    return start, start + stream_nbytes, data_start, data_start + data_nbytes, ref_count, spans, plans


@functools.lru_cache(maxsize=1024)
def _short_layout(start: bytes) -> _Layout | None:
    """The layout, if the start of a frame holds its whole head. Most do, and many are alike."""
    return _layout(start) if head_size(start) <= len(start) else None


def _newer_kind(kind: int) -> StoreError:
    return StoreError(f"this object is of kind {kind}, which needs a newer pyobjstore")


def _check_header(header: Any) -> tuple[int, int, int, Sequence[int], dict[str, Any], str]:
    try:
        stream_nbytes, data_nbytes, ref_count, spans, plans, type_name = header
        # A bitwise or is negative if any operand is, and refuses anything but integers.
        sound = stream_nbytes | data_nbytes | ref_count >= 0 and len(spans) % 2 == 0
        sound = sound and type(spans) is list and type(plans) is dict and type(type_name) is str
    except (TypeError, ValueError):
        sound = False
    if not sound:
        raise StoreError("this object's header is damaged")
    return stream_nbytes, data_nbytes, ref_count, spans, plans, type_name


def _slice(data: memoryview, offset: Any, nbytes: Any) -> memoryview:
    if not (type(offset) is type(nbytes) is int and 0 <= offset <= offset + nbytes <= len(data)):
        raise StoreError("this object is damaged: one of its buffers lies outside it")
    return data[offset : offset + nbytes]
