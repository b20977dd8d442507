"""pandas, polars and scipy.sparse."""

import datetime
import decimal

import numpy as np
import pyarrow as pa
import pytest

import pyobjstore
from tests.datasets.helpers import copied_share, is_shared, round_trip

pytestmark = pytest.mark.integration

ROWS = 100_000
NUMBERS = np.arange(ROWS)
WORDS = [f"a word of some length {row}" for row in range(ROWS)]


@pytest.fixture
def pd():
    return pytest.importorskip("pandas")


@pytest.fixture
def pl():
    return pytest.importorskip("polars")


PANDAS_COLUMNS = {
    "float": lambda pd: NUMBERS / 2,
    "datetime": lambda pd: pd.date_range("2020", periods=ROWS, freq="s"),
    "zoned": lambda pd: pd.date_range("2020", periods=ROWS, freq="s", tz="Europe/Paris"),
    "timedelta": lambda pd: pd.to_timedelta(NUMBERS),
    "period": lambda pd: pd.period_range("2020", periods=ROWS, freq="min"),
    "interval": lambda pd: pd.interval_range(0, ROWS),
    "nullable": lambda pd: pd.arrays.IntegerArray(NUMBERS, NUMBERS % 3 == 0),
    "categorical": lambda pd: pd.Categorical.from_codes(NUMBERS % 3, ["c", "b", "a"], ordered=True),
    "sparse": lambda pd: pd.arrays.SparseArray(NUMBERS % 2),
    "string": lambda pd: pd.array(WORDS, "string[pyarrow]"),
    "chunked": lambda pd: pd.arrays.ArrowExtensionArray(pa.chunked_array([NUMBERS[:9], NUMBERS[9:]])),
}


@pytest.mark.parametrize("kind", PANDAS_COLUMNS)
def test_pandas_columns_and_indexes_are_shared(pd, kind):
    values = PANDAS_COLUMNS[kind](pd)
    index = None if kind == "sparse" else pd.Index(values, name="key")
    frame = pd.DataFrame({name: pd.Series(values).array.copy() for name in "abcd"}, index=index)
    frame.attrs["source"] = "test"
    result = round_trip(frame)
    pd.testing.assert_frame_equal(result, frame)
    assert result.attrs == {"source": "test"}
    assert copied_share(frame) < 0.02
    piece = pyobjstore.put(frame["a"].iloc[500:510])
    assert piece.nbytes < 5000
    pd.testing.assert_series_equal(piece.get(), frame["a"].iloc[500:510])


def test_a_multiindex_and_an_object_column_round_trip(pd):
    index = pd.MultiIndex.from_arrays([NUMBERS, NUMBERS % 7], names=["row", "day"])
    frame = pd.DataFrame({"n": NUMBERS, "o": pd.array([{}, *WORDS[1:]], object)}, index=index)
    result = round_trip(frame)
    pd.testing.assert_frame_equal(result, frame)
    assert is_shared(result.index.codes[0])
    assert is_shared(result["n"].to_numpy())


def test_a_fetched_pandas_frame_can_be_changed_privately(pd):
    frame = pd.DataFrame({"n": NUMBERS, "x": NUMBERS / 2, "s": pd.array(WORDS, "string[pyarrow]")})
    ref = pyobjstore.put(frame)
    result = ref.get()
    result.loc[0] = (-1, -1.0, "changed")
    result["n"] += 1
    assert result.loc[0].tolist() == [0, -1.0, "changed"]
    pd.testing.assert_frame_equal(ref.get(), frame)


def polars_frame(pl):
    numbers = pl.Series(NUMBERS).scatter(3, None)
    return pl.DataFrame(
        {
            "number": numbers,
            "sorted": pl.Series(NUMBERS).sort(descending=True),
            "flag": numbers > 5,
            "text": WORDS,
            "bytes": pl.Series(WORDS).cast(pl.Binary),
            "date": numbers.cast(pl.Date),
            "zoned": numbers.cast(pl.Datetime("ms", "UTC")),
            "duration": numbers.cast(pl.Duration("ns")),
            "decimal": numbers.cast(pl.Decimal(20, 2)),
            "array": NUMBERS.repeat(2).reshape(-1, 2),
            "list": numbers.reshape((-1, 1)).arr.to_list(),
            "struct": pl.DataFrame({"n": numbers, "t": WORDS}).to_struct(),
            "enum": pl.Series(["b", "a"] * (ROWS // 2), dtype=pl.Enum(["b", "c", "a"])),
            "": NUMBERS,
        }
    )


def assert_same_polars(result, original):
    assert type(result) is type(original)
    assert result.schema == original.schema
    assert result.equals(original)


@pytest.mark.parametrize("shape", ["whole", "slice", "chunks"])
def test_a_polars_frame_is_shared(pl, shape):
    whole = polars_frame(pl)
    frame = {"whole": whole, "slice": whole[33_333:], "chunks": pl.concat([whole[9:], whole], rechunk=False)}
    result = round_trip(frame[shape])
    assert_same_polars(result, frame[shape])
    assert result["sorted"].flags == frame[shape]["sorted"].flags
    assert copied_share(frame[shape]) < 0.02
    if hasattr(whole["enum"].cat, "to"):
        assert is_shared(result["enum"].get_chunks()[0].to_physical().to_numpy())


@pytest.mark.parametrize("rows", [10, 5000])
def test_part_of_a_polars_frame_stores_only_its_own_rows(pl, rows):
    whole = polars_frame(pl)
    for part in (whole[50_000 : 50_000 + rows], whole[:rows], whole.gather_every(ROWS // rows)):
        ref = pyobjstore.put(part)
        assert ref.nbytes < 20_000 + 300 * rows
        assert_same_polars(ref.get(), part)


def test_polars_types_that_cannot_be_shared_round_trip(pl):
    frame = pl.DataFrame(
        {
            "category": pl.Series(["b", None] * (ROWS // 2), dtype=pl.Categorical),
            "wide": pl.Series(NUMBERS, dtype=pl.Int128),
            "time": [datetime.time(1, 2)] * ROWS,
            "null": [None] * ROWS,
            "decimal": [decimal.Decimal("1.5")] * ROWS,
        }
    )
    assert_same_polars(round_trip(frame), frame)
    assert_same_polars(round_trip(frame.clear()), frame.clear())
    assert_same_polars(round_trip(pl.DataFrame()), pl.DataFrame())


@pytest.mark.parametrize("dtype", ["i1", "u2", "i4", "u8", "f4", "f8"])
@pytest.mark.parametrize("readonly", [False, True])
def test_polars_numbers_keep_their_type_and_are_shared(pl, dtype, readonly):
    numbers = np.arange(4 * ROWS).astype(dtype)
    numbers[1] = np.nan if dtype[0] == "f" else 0
    original = pl.Series("n", numbers)[1:]
    result = round_trip(original, readonly=readonly)
    assert result.equals(original, check_dtypes=True, check_names=True)
    assert is_shared(result.to_numpy())


def test_a_fetched_polars_series_can_be_changed_privately(pl):
    ref = pyobjstore.put(pl.Series("n", NUMBERS))
    result = ref.get()
    assert result.name == "n"
    assert is_shared(result.to_numpy())
    result[0] = -1
    assert (result[0], ref.get()[0]) == (-1, 0)


@pytest.mark.parametrize("flavour", ["array", "matrix"])
@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "dia", "lil", "dok"])
def test_scipy_sparse_round_trips_and_is_shared_if_it_is_made_of_arrays(layout, flavour):
    sparse = pytest.importorskip("scipy.sparse")
    of_arrays = layout not in ("lil", "dok")
    original = getattr(sparse, f"{layout}_{flavour}")(sparse.diags(NUMBERS[: ROWS if of_arrays else 9] + 1.0))
    result = round_trip(original)
    assert type(result) is type(original)
    assert (result != original).nnz == 0
    assert not of_arrays or copied_share(original) < 0.01


@pytest.mark.parametrize("rows", [0, 1, 3])
def test_a_polars_column_of_objects_round_trips(pl, rows):
    objects = [{"a": 1}, None, range(3)][:rows]
    result = round_trip(pl.DataFrame({"n": NUMBERS[:rows], "o": pl.Series(objects, dtype=pl.Object)}))
    assert result.schema == {"n": pl.Int64, "o": pl.Object}
    assert result["o"].to_list() == objects
