"""How an object that borrows bytes is stored: as a list of the pieces that its frame consists of.

    offset 0   b"PO", version 2, kind 3
           4   number of pieces, u32
           8   size of the whole frame, u64
          16   for each piece its home, offset and size, u64 each; then zeros up to a multiple of 64
               the pieces that are its own

Home 0 is the object itself, and the others count those that it borrows from. The first piece is the frame up
to its first part (see builder.py), and the others are the parts. csrc/array.c reads this form for arrays.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pyobjstore._codecs.frames import ALIGNMENT, KIND_PIECES, PADDING, align
from pyobjstore.errors import StoreError

HOME_BIT = 1 << 62  # POS_BYTES: in an id, it stands for the object's bytes alone

_START = b"PO" + bytes([2, KIND_PIECES])
_PREFIX = struct.Struct("<4sIQ")
_PIECE = struct.Struct("<QQQ")


class Piece(NamedTuple):
    home: int
    offset: int
    nbytes: int


def is_in_pieces(stored: memoryview) -> bool:
    return stored[: len(_START)] == _START


def list_size(count: int) -> int:
    return align(_PREFIX.size + count * _PIECE.size)


def pack_list(pieces: Sequence[Piece], whole_nbytes: int) -> bytes:
    packed = _PREFIX.pack(_START, len(pieces), whole_nbytes) + b"".join(_PIECE.pack(*one) for one in pieces)
    return packed + PADDING[-len(packed) % ALIGNMENT]


def unpack_list(stored: memoryview) -> list[Piece]:
    count = int.from_bytes(stored[4:8], "little")
    if not count or list_size(count) > len(stored):
        raise _damaged()
    return list(map(Piece._make, _PIECE.iter_unpack(stored[_PREFIX.size :][: count * _PIECE.size])))


def first_piece(stored: memoryview) -> memoryview:
    return _cut(unpack_list(stored)[0], [stored])


def split(stored: memoryview, homes: Sequence[memoryview]) -> list[memoryview]:
    """The pieces, where they lie."""
    sources = [stored, *homes]
    return [_cut(piece, sources) for piece in unpack_list(stored)]


def padded(stored: memoryview, pieces: Sequence[memoryview]) -> list[memoryview]:
    """The pieces with what lies between them in the whole frame."""
    buffers = [each for piece in pieces for each in (piece, memoryview(PADDING[-len(piece) % ALIGNMENT]))]
    if sum(map(len, buffers)) > _PREFIX.unpack_from(stored)[2]:
        del buffers[-1]  # an array's frame ends with its last item
    return buffers


def joined(buffers: Sequence[memoryview]) -> memoryview:
    """An aligned, writable copy."""
    nbytes = sum(map(len, buffers))
    room = np.empty(nbytes + ALIGNMENT, np.uint8)
    frame = room.data[-room.ctypes.data % ALIGNMENT :][:nbytes]
    end = 0
    for buffer in buffers:
        start, end = end, end + len(buffer)
        frame[start:end] = buffer
    return frame


def _cut(piece: Piece, sources: Sequence[memoryview]) -> memoryview:
    if piece.home >= len(sources) or piece.offset + piece.nbytes > len(sources[piece.home]):
        raise _damaged()
    return sources[piece.home][piece.offset : piece.offset + piece.nbytes]


def _damaged() -> StoreError:
    return StoreError("this object is damaged: one of its pieces lies outside the bytes that it has")
