"""Frames: the one serialized form, used in memory, in spill files, in saved files and on the network.

    offset 0   b"PO"
           2   format version, u8
           3   kind, u8
           4   header length, u32 little-endian
           8   header, msgpack; then zeros up to a multiple of 64
               body

An array's header is [dtype, shape, is Fortran order]. csrc/array.c reads and writes that kind for C.
"""

from __future__ import annotations

import pickle
import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import msgpack
import numpy as np

from pyobjstore._system.handle import Handle as Handle  # a frame names the Refs in its value by index
from pyobjstore.errors import StoreError

if TYPE_CHECKING:
    from numpy.typing import NDArray

ALIGNMENT = 64
VERSION = 2  # only a frame that needs it says so, and the others stay readable by earlier releases
KIND_ARRAY = 1
KIND_PICKLE = 2
KIND_PIECES = 3  # see pieces.py
PADDING = [bytes(count) for count in range(ALIGNMENT)]

_MAGIC = b"PO"
_PREFIX = struct.Struct("<2sBBI")


class FrameWriter(Protocol):
    """Where a frame is written."""

    def write(self, offset: int, buffer: Any) -> None: ...

    def write_many(self, offsets: Sequence[int], buffers: Sequence[Any]) -> None: ...

    def fill(self, function: Callable[[memoryview], object]) -> None: ...


def align(size: int) -> int:
    return (size + ALIGNMENT - 1) & -ALIGNMENT


def pack_head(kind: int, header: object, version: int = 1) -> bytes:
    packed: bytes = msgpack.packb(header)
    head = _PREFIX.pack(_MAGIC, version, kind, len(packed)) + packed
    return head.ljust(align(len(head)), b"\0")


def unpack_head(frame: bytes | memoryview) -> tuple[int, Any, int]:
    """Returns a frame's kind, its header and the offset of its body."""
    if len(frame) < _PREFIX.size or frame[:2] != _MAGIC:
        raise StoreError("these bytes are not a pyobjstore value: they do not start as a frame does")
    _, version, kind, length = _PREFIX.unpack_from(frame)
    if not 1 <= version <= VERSION:
        raise StoreError(
            f"this value has format version {version} and this pyobjstore reads up to {VERSION}: "
            "upgrade pyobjstore"
        )
    if kind == KIND_PIECES and version == VERSION:
        raise StoreError("these bytes are only some pieces of a value: Ref.frame() gives all of it")
    end = _PREFIX.size + length
    if align(end) > len(frame):
        raise StoreError(f"this value is truncated: its header needs {align(end)} bytes of {len(frame)}")
    try:
        # The cycle collector soon ignores tuples of numbers, and a header may have thousands.
        return kind, msgpack.unpackb(frame[_PREFIX.size : end], use_list=False), align(end)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise StoreError(f"this value's header is damaged: {error}") from error


def is_plain_dtype(dtype: np.dtype[Any]) -> bool:
    """Whether `dtype.str` says all there is to say about it."""
    return dtype.kind in "biufcSUMm" and dtype.isbuiltin != 2 and dtype.metadata is None and not dtype.names


def is_plain_array(value: object) -> bool:
    return type(value) is np.ndarray and is_plain_dtype(value.dtype)


def array_head(dtype: np.dtype[Any], shape: tuple[int, ...], fortran: bool) -> bytes:
    described = dtype.str if is_plain_dtype(dtype) else pickle.dumps(dtype, protocol=5)
    return pack_head(KIND_ARRAY, [described, shape, fortran])


def read_array(frame: bytes | memoryview, items: memoryview | None = None) -> NDArray[Any]:
    """The array in a frame, on the frame's own memory, or on `items` if they lie elsewhere."""
    kind, header, offset = unpack_head(frame)
    if kind != KIND_ARRAY:
        raise StoreError(f"this value is not an array: its kind is {kind}")
    try:
        described, shape, fortran = header
        dtype = np.dtype(pickle.loads(described) if isinstance(described, bytes) else described)
        if dtype.hasobject or not all(type(length) is int and length >= 0 for length in shape):
            raise ValueError(f"dtype {dtype} with shape {shape}")
    except Exception as error:
        raise StoreError(f"this array's header is damaged: {error}") from error
    if items is not None:
        frame, offset = items, 0
    try:
        return np.ndarray(shape, dtype, frame, offset, None, "F" if fortran else "C")
    except (TypeError, ValueError) as error:
        raise StoreError(f"this array is truncated or damaged: {error}") from error
