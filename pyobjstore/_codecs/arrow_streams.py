"""Stores a RecordBatchReader as it is read, in pieces that are objects of their own."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

import pyarrow as pa

from pyobjstore._codecs.builder import Call, FrameBuilder, Reduction

# Little to hold in memory, and few to map.
PIECE_BYTES = 16 << 20
# What an array costs in memory beside its buffers.
_ARRAY_BYTES = 512


def reduce_stream(builder: FrameBuilder, stream: Any) -> Reduction:
    pieces: list[Any] = []
    builder.has_read_stream = True
    try:
        for batches in _pieces(stream):
            pieces.append(Call(fetch, builder.put(batches)) if builder.put else list(batches))
            batches.clear()
    except BaseException:
        builder.source_failed = True
        pieces.clear()  # the traceback would keep them in the store
        raise
    return load_stream, (stream.schema, pieces)


def _pieces(stream: Any) -> Iterator[list[Any]]:
    schema = stream.schema
    batches: list[Any] = []
    nbytes = 0
    previous: dict[Hashable, int] = {}
    for batch in stream:
        if not batch.schema.equals(schema):
            raise pa.ArrowInvalid(f"a batch has the schema\n{batch.schema}\nbut its stream has\n{schema}")
        row_bytes, dictionaries = _measure(batch)
        nbytes += row_bytes + sum(
            size for key, size in dictionaries.items() if batches and key not in previous
        )
        previous = dictionaries
        batches.append(batch)
        del batch
        # Each piece repeats the dictionaries that its batches share, so it must be worth them.
        if nbytes >= max(PIECE_BYTES, sum(dictionaries.values())):
            yield batches
            batches, nbytes = [], 0
    if batches:
        yield batches


def _measure(batch: Any) -> tuple[int, dict[Hashable, int]]:
    """The size of a batch's own rows, and that of each of its dictionaries."""
    row_bytes, dictionaries = _ARRAY_BYTES, {}
    for column in batch.columns:
        if isinstance(column, pa.DictionaryArray):
            dictionaries[identity(column.dictionary)] = _own_bytes(column.dictionary)
            column = column.indices
        row_bytes += _own_bytes(column) + _ARRAY_BYTES
    return row_bytes, dictionaries


def _own_bytes(array: Any) -> int:
    try:
        return int(array.nbytes)
    except pa.ArrowException:  # pyarrow cannot measure a slice of every type
        return int(array.get_total_buffer_size())


def identity(array: Any) -> Hashable:
    """Equal for two living arrays that are the same rows of the same memory."""
    addresses = tuple(None if buffer is None else buffer.address for buffer in array.buffers())
    return str(array.type), array.offset, len(array), addresses


def fetch(ref: Any) -> Any:
    return ref.get()


def load_stream(schema: Any, pieces: list[list[Any]]) -> Any:
    return pa.Table.from_batches([batch for batches in pieces for batch in batches], schema)
