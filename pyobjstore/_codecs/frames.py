"""Frames: the one serialized form, used in memory, in spill files, in saved files and on the network.

    offset 0   b"PO"
           2   format version, u8
           3   kind, u8
           4   header length, u32 little-endian
           8   header, msgpack; then zeros up to a multiple of 64
               body

An array's header is [dtype, shape, is Fortran order]. csrc/array.c reads and writes that kind for ops.
"""

from __future__ import annotations

import functools
import pickle
import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import msgpack
import numpy as np

from pyobjstore.errors import StoreError

if TYPE_CHECKING:
    from numpy.typing import NDArray

ALIGNMENT = 64
VERSION = 1
KIND_ARRAY = 1
KIND_PICKLE = 2
PADDING = [bytes(count) for count in range(ALIGNMENT)]

_MAGIC = b"PO"
_PREFIX = struct.Struct("<2sBBI")
_ARRAY_START = _MAGIC + bytes([VERSION, KIND_ARRAY])


# Shape, dtype, offset in the frame, and order. A plain tuple, since those unpack fastest.
ArrayLayout = tuple[tuple[int, ...], "np.dtype[Any]", int, Any]


class Handle:
    """The base of Ref. A frame names the handles inside its value by index."""

    __slots__ = ()


class FrameWriter(Protocol):
    """Where a frame is written."""

    def write(self, offset: int, buffer: Any) -> None: ...

    def write_many(self, offsets: Sequence[int], buffers: Sequence[Any]) -> None: ...

    def fill(self, function: Callable[[memoryview], object]) -> None: ...


def remember(cache: dict[Any, Any], key: object, value: object) -> None:
    """Adds to a bounded cache, for paths so hot that even functools.lru_cache shows."""
    if len(cache) >= 4096:
        cache.clear()
    cache[key] = value


def align(size: int) -> int:
    return (size + ALIGNMENT - 1) & -ALIGNMENT


def pack_head(kind: int, header: object) -> bytes:
    packed: bytes = msgpack.packb(header)
    head = _PREFIX.pack(_MAGIC, VERSION, kind, len(packed)) + packed
    return head.ljust(align(len(head)), b"\0")


def head_size(frame: bytes | memoryview) -> int:
    """Where a frame says that its body starts. Checks nothing."""
    return align(_PREFIX.size + int.from_bytes(frame[4:8], "little"))


def unpack_head(frame: bytes | memoryview) -> tuple[int, Any, int]:
    """Returns a frame's kind, its header and the offset of its body."""
    if len(frame) < _PREFIX.size or frame[:2] != _MAGIC:
        raise StoreError("these bytes are not a pyobjstore value: they do not start as a frame does")
    _, version, kind, length = _PREFIX.unpack_from(frame)
    if version != VERSION:
        raise StoreError(
            f"this value has format version {version} and this pyobjstore reads version {VERSION}: "
            "upgrade pyobjstore"
        )
    end = _PREFIX.size + length
    if align(end) > len(frame):
        raise StoreError(f"this value is truncated: its header needs {align(end)} bytes of {len(frame)}")
    try:
        return kind, msgpack.unpackb(frame[_PREFIX.size : end]), align(end)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise StoreError(f"this value's header is damaged: {error}") from error


def is_plain_dtype(dtype: np.dtype[Any]) -> bool:
    """Whether `dtype.str` says all there is to say about it."""
    return dtype.kind in "biufcSUMm" and dtype.isbuiltin != 2 and dtype.metadata is None and not dtype.names


def is_plain_array(value: object) -> bool:
    return type(value) is np.ndarray and is_plain_dtype(value.dtype)


def array_head(dtype: np.dtype[Any], shape: tuple[int, ...], fortran: bool) -> bytes:
    if is_plain_dtype(dtype):
        return plain_array_head(dtype, shape, fortran)[0]
    return pack_head(KIND_ARRAY, [pickle.dumps(dtype, protocol=5), shape, fortran])


@functools.lru_cache(maxsize=4096)
def plain_array_head(
    dtype: np.dtype[Any], shape: tuple[int, ...], fortran: bool
) -> tuple[bytes, ArrayLayout]:
    head = pack_head(KIND_ARRAY, [dtype.str, shape, fortran])
    return head, (shape, dtype, len(head), "F" if fortran else "C")


def array_layout(frame: bytes | memoryview) -> ArrayLayout | None:
    """The layout of the array in a frame, or None if it holds another kind of value."""
    if frame[:4] != _ARRAY_START:
        return None
    head = bytes(frame[: head_size(frame)])
    layout = _parse_array_head(head)
    # The names of a dtype can be changed in place, so each value gets its own.
    return _parse_array_head.__wrapped__(head) if layout[1].names else layout


@functools.lru_cache(maxsize=4096)
def _parse_array_head(head: bytes) -> ArrayLayout:
    _, header, offset = unpack_head(head)
    try:
        described, shape, fortran = header
        if isinstance(described, bytes):
            described = pickle.loads(described)
        dtype = np.dtype(described)
        if dtype.hasobject or not all(type(length) is int and length >= 0 for length in shape):
            raise ValueError(f"dtype {dtype} with shape {shape}")
    except Exception as error:
        raise StoreError(f"this array's header is damaged: {error}") from error
    return tuple(shape), dtype, offset, "F" if fortran else "C"


def read_array(frame: bytes | memoryview) -> NDArray[Any]:
    """The array in a frame, on the frame's own memory."""
    layout = array_layout(frame)
    if layout is None:
        raise StoreError(f"this value is not an array: its kind is {unpack_head(frame)[0]}")
    return array_at(frame, layout)


def array_at(frame: bytes | memoryview, layout: ArrayLayout) -> NDArray[Any]:
    shape, dtype, offset, order = layout
    try:
        return np.ndarray(shape, dtype, frame, offset, None, order)
    except (TypeError, ValueError) as error:
        raise StoreError(f"this array is truncated or damaged: {error}") from error
