"""How the items of a PackedList become bytes, a piece at a time, and items again.

A piece is one stored object: (bounds, data, table). Item i is data[bounds[i]:bounds[i + 1]], and its
first byte says how it is encoded. The table has what items name by index: Refs, and the classes and
functions that are pickled by value, which would otherwise be repeated in every item.
"""

from __future__ import annotations

import pickle
from array import array
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

import pyobjstore
from pyobjstore._codecs import plain
from pyobjstore._codecs.pieces import joined

TEXT, BYTES, BUILTIN, FRAME, OBJECT = range(5)

# Bounds the memory that packing needs, whatever the length of the list.
PIECE_BYTES = 16 << 20
# From this size an item is an object of its own, which indexing maps instead of copying.
OBJECT_BYTES = 1 << 20

_table: ContextVar[list[Any]] = ContextVar("pyobjstore.packed_table")


def pack(items: Iterable[Any], store: pyobjstore.Store) -> tuple[pyobjstore.Ref[Any], int]:
    """Store the items. Returns their number, after a Ref to (where each piece ends, the pieces' Refs)."""
    remaining = iter(items)
    ends: list[int] = []
    pieces: list[pyobjstore.Ref[Any]] = []
    length = 0
    try:
        while count := _pack_piece(remaining, store, pieces):
            length += count
            ends.append(length)
        return store.put((ends, pieces)), length
    finally:
        pieces.clear()  # after an error, the traceback would keep them in the store


def _pack_piece(items: Iterator[Any], store: pyobjstore.Store, pieces: list[pyobjstore.Ref[Any]]) -> int:
    encoder = _Encoder(store)
    bounds, data = array("q", [0]), bytearray()
    try:
        for item in items:
            if type(item) is str:
                data.append(TEXT)
                data += item.encode("utf-8", "surrogatepass")
            else:
                encoder.append(item, data)
            bounds.append(len(data))
            if len(data) >= PIECE_BYTES:
                break
        if data:
            pieces.append(
                store.put((np.frombuffer(bounds, np.int64), np.frombuffer(data, np.uint8), encoder.table))
            )
    finally:
        encoder.table.clear()
    return len(bounds) - 1


def decode(kind: int, payload: memoryview, table: list[Any]) -> Any:
    """A new copy of an item that is not TEXT."""
    if kind == BUILTIN:
        return pickle.loads(payload)
    if kind == BYTES:
        return payload.tobytes()
    outer = _table.get([])
    try:
        _table.set(table)  # inside the try, or Ctrl-C could leave the table's Refs here for ever
        if kind == OBJECT:
            return table[int.from_bytes(payload, "little")].get()
        return pyobjstore.deserialize(joined([payload]))
    finally:
        _table.set(outer)


def table_entry(index: int) -> Any:
    return _table.get()[index]


class _TablePickler(pyobjstore.Pickler):
    def __init__(self, encoder: _Encoder, *args: Any) -> None:
        super().__init__(*args)
        self._encoder = encoder

    def reducer_override(self, obj: Any) -> Any:
        if id(obj) not in self._encoder.indexes and not isinstance(obj, pyobjstore.Ref):
            reduction = super().reducer_override(obj)
            if reduction is NotImplemented or not isinstance(obj, (type, FunctionType)):
                return reduction
        return table_entry, (self._encoder.enter(obj),)


class _Encoder:
    """Encodes the items of one piece, and collects its table."""

    def __init__(self, store: pyobjstore.Store) -> None:
        self.table: list[Any] = []
        self.indexes: dict[int, int] = {}
        self._store = store

    def enter(self, entry: Any) -> int:
        """The index of `entry` in the table."""
        index = self.indexes.setdefault(id(entry), len(self.table))
        if index == len(self.table):
            self.table.append(entry)
        return index

    def append(self, item: Any, data: bytearray) -> None:
        if type(item) is bytes:
            data.append(BYTES)
            data += item
        elif (payload := plain.dumps(item)) is not None:
            data.append(BUILTIN)
            data += payload
        elif (
            frame := pyobjstore.serialize(item, pickler=partial(_TablePickler, self))
        ).nbytes < OBJECT_BYTES:
            data.append(FRAME)
            data += frame.tobytes()
        else:
            data.append(OBJECT)
            data += self.enter(self._store.put(frame)).to_bytes(8, "little")
