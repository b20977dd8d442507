"""pyarrow arrays, buffers, tensors and streams. Tables, batches and chunked arrays go as arrays.

pyarrow pickles a slice with all of its parent's buffers. Here an array is cut down to its own rows, one
level at a time: its children are slices again, and come back through the same reducer.
"""

from __future__ import annotations

import operator
from itertools import permutations
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from pyobjstore._codecs import arrow_streams, arrow_views, reader
from pyobjstore._codecs.builder import FrameBuilder, Reducer, Reduction

_SPARSE_TENSORS = (pa.SparseCOOTensor, pa.SparseCSRMatrix, pa.SparseCSCMatrix, pa.SparseCSFTensor)
_OFFSET_TYPES = {
    **dict.fromkeys((pa.string().id, pa.binary().id, pa.lib.Type_LIST, pa.lib.Type_MAP), np.int32),
    **dict.fromkeys((pa.large_string().id, pa.large_binary().id, pa.lib.Type_LARGE_LIST), np.int64),
}
_BYTE_VIEWS = (pa.string_view().id, pa.binary_view().id)
_LIST_VIEWS = (pa.lib.Type_LIST_VIEW, pa.lib.Type_LARGE_LIST_VIEW)
_UNIONS = (pa.lib.Type_SPARSE_UNION, pa.lib.Type_DENSE_UNION)


def find_reducer(cls: type) -> Reducer | None:
    if issubclass(cls, pa.Array):
        return _reduce_array
    if issubclass(cls, pa.Buffer):
        return _reduce_buffer
    if issubclass(cls, pa.RecordBatchReader):
        return arrow_streams.reduce_stream
    if cls is pa.Tensor:
        return lambda _builder, tensor: (load_tensor, (tensor.to_numpy(), tensor.dim_names))
    if cls in _SPARSE_TENSORS:
        return _reduce_sparse_tensor
    if cls in (pa.Table, pa.RecordBatch):
        return _reduce_table
    if issubclass(cls, pa.Scalar):
        return _reduce_scalar
    # pyarrow's own pickles of these types forget keys_sorted, and the field of the items.
    if cls is pa.MapType:
        return lambda _builder, kind: (pa.map_, (kind.key_field, kind.item_field, kind.keys_sorted))
    if cls is pa.FixedSizeListType:
        return lambda _builder, kind: (pa.list_, (kind.value_field, kind.list_size))
    return None


def _reduce_table(_builder: FrameBuilder, table: Any) -> Any:
    schema = table.schema
    if not table.num_columns:
        # pyarrow would count the rows by the columns, and find none.
        return load_bare_rows, (type(table), table.num_rows, schema.metadata)
    if type(table) is not pa.Table or not all(map(_is_implied_by_its_column, schema)):
        return NotImplemented
    # Fields and chunked arrays take longer to pickle than the arrays themselves.
    columns = [column.chunk(0) if column.num_chunks == 1 else column for column in table.columns]
    return pa.table, (columns, schema.names, None, schema.metadata)


def _is_implied_by_its_column(field: Any) -> bool:
    return field.nullable and field.metadata is None and type(field.type) is pa.DataType


def load_bare_rows(cls: Any, count: int, metadata: Any) -> Any:
    return cls.from_arrays([pa.nulls(count)], [""], metadata=metadata).select([])


def _reduce_scalar(_builder: FrameBuilder, scalar: Any) -> Any:
    # pyarrow pickles a scalar as a Python value, which cannot hold every time, union or run.
    if not (types.is_temporal(scalar.type) or scalar.type.num_fields):
        return NotImplemented
    try:
        return operator.getitem, (pa.repeat(scalar, 1), 0)
    except pa.ArrowNotImplementedError:
        return NotImplemented


def _reduce_buffer(builder: FrameBuilder, buffer: Any) -> Reduction:
    return load_buffer, (_add(builder, buffer, shared=False), buffer.is_mutable)


def _reduce_array(builder: FrameBuilder, array: Any) -> Any:
    kind, length = array.type, len(array)
    kind_id = kind.id
    if isinstance(kind, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage, (kind, array.storage)
    if kind_id == pa.lib.Type_DICTIONARY:
        return load_dictionary, (kind, array.indices, _one_per_dictionary(builder, array.dictionary))
    if kind_id == pa.lib.Type_NA:
        return pa.nulls, (length,)
    if not length:
        return pa.nulls, (0, kind)
    if kind_id == pa.lib.Type_RUN_END_ENCODED:
        return _reduce_runs(array)
    if kind_id in _UNIONS:
        return _reduce_union(builder, array)

    buffers = array.buffers()
    start, null_count = array.offset, array.null_count
    spans = [_add_bits(builder, buffers[0], start, length) if null_count else None]
    children = None
    if kind_id in _OFFSET_TYPES:
        offsets = _items(buffers[1], _OFFSET_TYPES[kind_id], start, length + 1)
        first, count = int(offsets[0]), int(offsets[-1] - offsets[0])
        spans.append(_add_shifted(builder, offsets, first))
        if kind.num_fields:
            children = [array.values.slice(first, count)]
        else:
            spans.append(_add(builder, buffers[2].slice(first, count)) if count else (0, 0))
    elif kind_id in _BYTE_VIEWS:
        views, data = arrow_views.add_byte_views(builder, array)
        spans += [views, *(_add(builder, buffer) for buffer in data)]
    elif kind_id == pa.lib.Type_STRUCT:
        children = [array.field(index) for index in range(kind.num_fields)]
    elif kind_id == pa.lib.Type_FIXED_SIZE_LIST:
        children = [array.values.slice(start * kind.list_size, length * kind.list_size)]
    elif kind_id in _LIST_VIEWS:
        offsets, sizes, values = arrow_views.trim_list_views(array)
        spans += [_add_shifted(builder, offsets, 0), _add_shifted(builder, sizes, 0)]
        children = [values]
    elif kind_id == pa.lib.Type_BOOL:
        spans.append(_add_bits(builder, buffers[1], start, length))
    else:
        width = kind.bit_width // 8
        spans.append(_add(builder, buffers[1].slice(start * width, length * width)) if width else (0, 0))
    return load_array, (_one_per_type(builder, kind), length, null_count, spans, children)


def _reduce_runs(array: Any) -> Reduction:
    first, count = array.find_physical_offset(), array.find_physical_length()
    ends = array.run_ends.slice(first, count)
    if array.offset or ends[-1].as_py() != len(array):
        ends = pa.array(np.minimum(_items_of(ends) - array.offset, len(array)), ends.type)
    return load_array, (array.type, len(array), 0, [None], [ends, array.values.slice(first, count)])


def _items_of(integers: Any) -> NDArray[Any]:
    return _items(integers.buffers()[1], f"i{integers.type.bit_width // 8}", integers.offset, len(integers))


def _reduce_union(builder: FrameBuilder, array: Any) -> Reduction:
    kind, buffers = array.type, array.buffers()
    codes = _items(buffers[1], np.int8, array.offset, len(array))
    spans = [None, _add_shifted(builder, codes, 0)]
    children = [array.field(index) for index in range(kind.num_fields)]
    if kind.mode == "dense":
        offsets = _items(buffers[2], np.int32, array.offset, len(array))
        firsts = np.zeros(128, np.int32)
        for index, code in enumerate(kind.type_codes):
            used = offsets[codes == code]
            firsts[code], end = (used.min(), used.max() + 1) if len(used) else (0, 0)
            children[index] = children[index][firsts[code] : end]
        spans.append(_add_shifted(builder, offsets - firsts[codes] if firsts.any() else offsets, 0))
    return load_array, (kind, len(array), 0, spans, children)


def _one_per_type(builder: FrameBuilder, kind: Any) -> Any:
    """The same object for equal simple types, so that the pickle holds each once."""
    if type(kind) is not pa.DataType:
        return kind
    return builder.scratch.setdefault("arrow types", {}).setdefault(kind.id, kind)


def _one_per_dictionary(builder: FrameBuilder, dictionary: Any) -> Any:
    """The same object for a dictionary that many chunks share, so that it is stored once."""
    if dictionary.type.num_fields or types.is_dictionary(dictionary.type):
        return dictionary
    key = arrow_streams.identity(dictionary)
    return builder.scratch.setdefault("arrow dictionaries", {}).setdefault(key, dictionary)


def _items(buffer: Any, dtype: Any, start: int, count: int) -> NDArray[Any]:
    return np.frombuffer(buffer, dtype, count, start * np.dtype(dtype).itemsize)


def _add(builder: FrameBuilder, buffer: Any, shared: bool = True) -> tuple[int, int]:
    """Place a buffer. Arrays are immutable, so those that share one can go on doing so."""
    if not buffer.is_cpu:
        raise ValueError("Arrow data on a device cannot be stored; copy it to the CPU first")
    placed = builder.scratch.setdefault("arrow buffers", {}) if shared else {}
    key = (buffer.address, buffer.size)
    if key not in placed:
        placed[key] = (builder.add_buffer(buffer, buffer.size), buffer.size)
    span: tuple[int, int] = placed[key]
    return span


def _add_bits(builder: FrameBuilder, buffer: Any, start: int, length: int) -> tuple[int, int]:
    if start % 8:
        bits = pa.Array.from_buffers(pa.bool_(), length, [None, buffer], 0, start)
        buffer, start = pa.concat_arrays([bits]).buffers()[1], 0
    return _add(builder, buffer.slice(start // 8, (length + 7) // 8))


def _add_shifted(builder: FrameBuilder, items: NDArray[Any], shift: int) -> tuple[int, int]:
    if not shift:
        return builder.add_buffer(items, items.nbytes), items.nbytes

    def subtract(destination: NDArray[np.uint8]) -> None:
        np.subtract(items, shift, out=destination.view(items.dtype))

    return builder.add_fill(subtract, items.nbytes), items.nbytes


def load_buffer(span: tuple[int, int], mutable: bool) -> Any:
    view = reader.data_slice(*span)
    return pa.py_buffer(view if mutable and not reader.loading.get().readonly else view.toreadonly())


def load_array(kind: Any, length: int, null_count: int, spans: list[Any], children: list[Any] | None) -> Any:
    buffers = [span and pa.py_buffer(reader.data_slice(*span)) for span in spans]
    return pa.Array.from_buffers(kind, length, buffers, null_count, 0, children)


def load_dictionary(kind: Any, indices: Any, dictionary: Any) -> Any:
    return pa.DictionaryArray.from_buffers(
        kind, len(indices), indices.buffers(), dictionary, indices.null_count
    )


def load_tensor(array: NDArray[Any], dim_names: list[str]) -> Any:
    return pa.Tensor.from_numpy(array, dim_names or None)


def _reduce_sparse_tensor(_builder: FrameBuilder, tensor: Any) -> Reduction:
    parts = list(tensor.to_numpy())
    parts[0] = parts[0].reshape(-1)
    names = tensor.dim_names or None
    if not isinstance(tensor, pa.SparseCSFTensor):
        return load_sparse_tensor, (type(tensor), (*parts, tensor.shape, names))
    # pyarrow does not tell the order of the axes, but it does compare it.
    for order in permutations(range(tensor.ndim)):
        arguments = (*parts, tensor.shape, list(order), names)
        if load_sparse_tensor(type(tensor), arguments).equals(tensor):
            return load_sparse_tensor, (type(tensor), arguments)
    raise ValueError("the order of this SparseCSFTensor's axes cannot be told; store it in another form")


def load_sparse_tensor(cls: Any, arguments: tuple[Any, ...]) -> Any:
    return cls.from_numpy(*arguments)
