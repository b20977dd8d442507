import datetime
import decimal
import io

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

import pyobjstore
from tests.datasets.helpers import LARGE, copied_share, is_shared, round_trip

DECIMALS = st.integers(-9999, 9999).map(lambda n: decimal.Decimal(n).scaleb(-2))
FLAT = [
    (pa.null(), st.none()),
    (pa.bool_(), st.booleans()),
    *((kind, st.integers(0, 100)) for kind in (pa.int8(), pa.uint16(), pa.int32(), pa.uint64())),
    *((kind, st.floats(allow_nan=False, width=32)) for kind in (pa.float32(), pa.float64())),
    *((kind, st.text(max_size=30)) for kind in (pa.string(), pa.large_string(), pa.string_view())),
    *((kind, st.binary(max_size=30)) for kind in (pa.binary(), pa.large_binary(), pa.binary_view())),
    *((kind, DECIMALS) for kind in (pa.decimal128(6, 2), pa.decimal256(50, 2))),
    *((kind, st.dates(min_value=datetime.date(1900, 1, 1))) for kind in (pa.date32(), pa.date64())),
    *((kind, st.integers(0, 999)) for kind in (pa.timestamp("s", "UTC"), pa.duration("ms"), pa.time32("s"))),
    (pa.binary(3), st.binary(min_size=3, max_size=3)),
    (pa.month_day_nano_interval(), st.tuples(*[st.integers(0, 9)] * 3)),
    (pa.dictionary(pa.int8(), pa.string()), st.sampled_from("abc")),
]


def nest(inner):
    def containers(child):
        kind, values = child
        items = st.none() | values
        lists = (pa.list_, pa.large_list, pa.list_view, pa.large_list_view)
        return st.sampled_from(
            [
                *((make(kind), st.lists(items, max_size=3)) for make in lists),
                (pa.list_(kind, 2), st.lists(items, min_size=2, max_size=2)),
                (pa.struct({"a": kind, "b": pa.bool_()}), st.fixed_dictionaries({"a": items})),
                (pa.map_(pa.int8(), kind), st.lists(st.tuples(st.integers(0, 9), items), max_size=3)),
            ]
        )

    return inner.flatmap(containers)


@st.composite
def arrow_slices(draw):
    kind, values = draw(st.one_of(flat := st.sampled_from(FLAT), nest(flat), nest(nest(flat))))
    whole = pa.array(draw(st.lists(st.none() | values, max_size=20)), kind)
    try:
        whole.validate(full=True)
    except pa.ArrowInvalid:  # pyarrow 19 fills a null struct with an index into an empty dictionary
        reject()
    start = draw(st.integers(0, len(whole)))
    return draw(st.sampled_from([whole, whole[start:], whole[:start], whole[start : start + 3]]))


def assert_same(result, original):
    assert type(result) is type(original)
    result.validate(full=True)
    assert result.equals(original)


@settings(max_examples=400)
@given(arrow_slices())
def test_arrays_and_slices_of_every_type_round_trip(original):
    result = round_trip(original)
    assert_same(result, original)
    assert result.null_count == original.null_count
    assert all(buffer.address % 64 == 0 for buffer in result.buffers() if buffer and buffer.size)


class Celsius(pa.ExtensionType):
    def __init__(self):
        super().__init__(pa.float64(), "tests.celsius")

    def __arrow_ext_serialize__(self):
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type, serialized):
        return cls()


ROWS = 200_000


def large_arrays():
    numbers = pa.array(np.arange(ROWS), mask=np.arange(ROWS) % 7 == 0)
    text = pa.array([None if row % 5 == 0 else f"row {row} " * (row % 4) for row in range(ROWS)])
    steps = pa.array(np.arange(ROWS + 1, dtype=np.int32))
    codes = pa.array(np.arange(ROWS, dtype=np.int8) % 2)
    return {
        "numbers": numbers,
        "half": pa.array(np.ones(ROWS, np.float16)),
        "text": text,
        "text view": text.cast(pa.string_view()),
        "list": pa.ListArray.from_arrays(steps, text),
        "list view": pa.ListViewArray.from_arrays(steps[:-1], np.ones(ROWS, np.int32), numbers),
        "fixed list": pa.FixedSizeListArray.from_arrays(numbers, 1),
        "struct": pa.StructArray.from_arrays([numbers, text], ["n", "t"], mask=numbers.is_null()),
        "map": pa.MapArray.from_arrays(steps, steps[:-1], text),
        "dictionary": pa.DictionaryArray.from_arrays(codes.cast("int32"), ["a", "b"], ordered=True),
        "sparse union": pa.UnionArray.from_sparse(codes, [numbers, text]),
        "dense union": pa.UnionArray.from_dense(codes, steps[:-1], [numbers, text]),
        "runs": pa.RunEndEncodedArray.from_arrays(np.arange(2, ROWS + 2, 2), numbers[: ROWS // 2]),
        "extension": pa.ExtensionArray.from_storage(Celsius(), numbers.cast(pa.float64())),
        "tensors": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((ROWS, 2, 2), np.int8)),
    }


@pytest.fixture(scope="module")
def table():
    return pa.table(large_arrays(), metadata={"source": "test"})


@pytest.mark.parametrize("rows", [np.s_[:10], np.s_[100_003:100_020], np.s_[-9:], np.s_[5:5]])
def test_a_slice_stores_only_its_own_rows(table, rows):
    for name in table.column_names:
        original = table[name].chunk(0)[rows]
        ref = pyobjstore.put(original)
        assert ref.nbytes < 2500, name
        assert_same(ref.get(), original)


@pytest.mark.parametrize("rows", [np.s_[:], np.s_[77_777:]])
def test_a_table_of_every_layout_is_shared_with_its_metadata(table, rows):
    result = round_trip(table[rows])
    assert_same(result, table[rows])
    assert result.schema.equals(table.schema, check_metadata=True)
    for column in result.columns:
        assert all(is_shared(buffer) for buffer in column.chunk(0).buffers() if buffer and buffer.size)


def test_scattered_string_views_leave_the_other_rows_behind():
    whole = pa.array(
        [f"a string that is too long to be inlined {row}" for row in range(ROWS)], pa.string_view()
    )
    _, views, *data = whole.buffers()
    picked = np.frombuffer(views, "V16")[::1000].copy()
    scattered = pa.Array.from_buffers(whole.type, len(picked), [None, pa.py_buffer(picked), *data])
    ref = pyobjstore.put(scattered)
    assert ref.nbytes < 20_000
    assert_same(ref.get(), scattered)


def test_batches_and_chunked_arrays_keep_their_chunks(table):
    batch = table.to_batches()[0][10:20]
    assert_same(round_trip(batch), batch)
    chunked = pa.chunked_array([[1, 2], [], [3]], pa.int8())
    assert [chunk.to_pylist() for chunk in round_trip(chunked).chunks] == [[1, 2], [], [3]]
    assert_same(round_trip(pa.chunked_array([], pa.string())), pa.chunked_array([], pa.string()))


@pytest.mark.parametrize("options", [{}, {"nullable": False}, {"metadata": {"unit": "m"}}])
@pytest.mark.parametrize("chunks", [[], [[]], [[1]], [[1], [2]]])
def test_a_flat_table_keeps_its_fields_and_chunks(options, chunks):
    schema = pa.schema([pa.field("n", pa.int8(), **options)] * 2, {"source": "test"})
    original = pa.table([pa.chunked_array(chunks, pa.int8())] * 2, schema=schema)
    result = round_trip(original)
    assert result.equals(original, check_metadata=True)
    assert [chunk.to_pylist() for chunk in result.column(1).chunks] == chunks


def test_a_dictionary_that_chunks_share_is_stored_once():
    encoded = pa.array([f"word {row}" for row in range(20_000)]).dictionary_encode()
    chunked = pa.chunked_array([encoded[start : start + 200] for start in range(0, 20_000, 200)])
    ref = pyobjstore.put(chunked)
    assert ref.nbytes < 1.2 * encoded.nbytes
    assert_same(ref.get(), chunked)


def test_tensors_and_buffers_are_shared():
    tensor = pa.Tensor.from_numpy(np.arange(LARGE).reshape(4, -1).T, ["row", "column"])
    result = round_trip(tensor)
    assert result.equals(tensor)
    assert result.dim_names == ["row", "column"]
    assert is_shared(result.to_numpy())
    buffer = round_trip(pa.py_buffer(b"x" * LARGE))
    assert is_shared(buffer)
    assert (buffer.to_pybytes(), buffer.is_mutable) == (b"x" * LARGE, False)


@pytest.mark.parametrize(
    "cls", [pa.SparseCOOTensor, pa.SparseCSRMatrix, pa.SparseCSCMatrix, pa.SparseCSFTensor]
)
def test_sparse_tensors_round_trip(cls):
    original = cls.from_tensor(pa.Tensor.from_numpy(np.eye(5, 3), ["a", "b"]))
    result = round_trip(original)
    assert result.equals(original)
    assert result.dim_names == original.dim_names


def test_a_stream_is_stored_without_ever_being_in_memory_whole(store):
    schema = pa.schema({"n": pa.int64()}, metadata={"source": "test"})
    in_use = []

    def batches():
        for start in range(100):
            in_use.append(pa.total_allocated_bytes())
            yield pa.record_batch([pa.repeat(start, LARGE // 8)], schema=schema)

    ref = store.put({"data": pa.RecordBatchReader.from_batches(schema, batches())})
    assert max(in_use) - in_use[0] < 20 * LARGE
    result = ref.get()["data"]
    assert type(result) is pa.Table
    assert result.schema.equals(schema, check_metadata=True)
    np.testing.assert_array_equal(result["n"], np.arange(100).repeat(LARGE // 8))
    assert copied_share(ref) < 0.01
    del ref, result
    assert store.stats().objects == 0


def test_small_batches_of_one_large_table_and_dictionary_are_stored_together(store):
    words = pa.array([letter * 9 * LARGE for letter in "ab"])
    column = pa.DictionaryArray.from_arrays(np.arange(3 * LARGE, dtype=np.int32) % 2, words)
    original = pa.table({"n": np.arange(3 * LARGE), "word": column})
    ref = store.put(original.to_reader(max_chunksize=100_000))
    assert len(ref.refs()) <= 3
    assert ref.get()["n"] == original["n"]
    assert ref.get()["word"][-1].as_py() == words[1].as_py()


def test_a_stream_of_every_layout_round_trips(table):
    assert_same(round_trip(table[:999].to_reader(max_chunksize=100)), table[:999])


def test_parquet_and_csv_files_stream_in(tmp_path):
    original = pa.table({"n": range(5000), "text": [f"row {row}" for row in range(5000)]})
    pyarrow.parquet.write_table(original, tmp_path / "data.parquet")
    pyarrow.csv.write_csv(original, tmp_path / "data.csv")
    parquet = pyarrow.parquet.ParquetFile(tmp_path / "data.parquet")
    assert (
        round_trip(pa.RecordBatchReader.from_batches(original.schema, parquet.iter_batches(99))) == original
    )
    assert round_trip(pyarrow.csv.open_csv(tmp_path / "data.csv")) == original
    assert round_trip(pa.RecordBatchReader.from_batches(original.schema, [])) == original[:0]
    assert pyobjstore.deserialize(bytearray(pyobjstore.serialize(original.to_reader()).tobytes())) == original


def test_a_stream_that_fails_raises_its_own_error_and_leaves_nothing(store):
    batch = pa.record_batch({"n": np.arange(3 * LARGE)})

    def batches():
        yield from (batch, batch)
        raise OSError("the disk went away")

    with pytest.raises(OSError, match="the disk went away") as caught:
        store.put(pa.RecordBatchReader.from_batches(batch.schema, batches()))
    assert store.stats().objects == 0, caught

    text = io.BytesIO(b"n\n" + b"1\n" * 1000 + b"oops\n")
    with pytest.raises(pa.ArrowInvalid, match="oops"):
        store.put(pyarrow.csv.open_csv(text, pyarrow.csv.ReadOptions(block_size=64)))


@pytest.mark.parametrize(
    ("kind", "row"),
    [
        (pa.map_(pa.string(), pa.int8(), keys_sorted=True), [("a", 1), ("b", 2)]),
        (pa.list_(pa.field("element", pa.float32(), nullable=False, metadata={"unit": "m"}), 2), [1, 2]),
    ],
    ids=["sorted map", "fixed-size list"],
)
def test_a_nested_type_keeps_what_its_own_pickle_forgets(kind, row):
    table = pa.table({"flat": pa.array([row], kind), "nested": pa.array([[row]], pa.list_(kind))})
    assert round_trip(table).equals(table, check_metadata=True)
    assert round_trip(table.to_reader()).equals(table, check_metadata=True)
    assert round_trip(kind).equals(kind, check_metadata=True)


def test_rows_without_columns_keep_their_number():
    table = pa.table({"x": range(5)}, metadata={"split": "train"})
    for value in (table.select([]), table.to_batches()[0].select([])):
        result = round_trip(value)
        assert (type(result), result.shape) == (type(value), (5, 0))
        assert result.schema.metadata == {b"split": b"train"}
    assert round_trip(table.select([]).to_reader()).shape == (5, 0)


@pytest.mark.parametrize(
    "array",
    [
        pa.array([1, None], pa.time64("ns")),
        pa.array([2**62, None], pa.timestamp("s")),
        pa.array([[1], None], pa.list_(pa.time64("ns"))),
        pa.array([{"a": "b"}, None]),
        pa.array([1.5, None]),
        pa.UnionArray.from_sparse(pa.array([1], "int8"), [pa.array([1]), pa.array(["a"])]),
    ],
    ids=lambda array: str(array.type),
)
def test_scalars_come_back_equal_even_if_python_cannot_hold_them(array):
    for scalar in array:
        result = round_trip(scalar)
        assert type(result) is type(scalar)
        assert result.equals(scalar)
