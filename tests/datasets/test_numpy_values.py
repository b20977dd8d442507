import array
import ctypes
import dataclasses
import io
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import pyobjstore
from tests.datasets.helpers import LARGE, is_shared, round_trip, store_mapping_of
from tests.support import run_script

DTYPES = st.one_of(
    hnp.scalar_dtypes(),
    hnp.byte_string_dtypes(),
    hnp.unicode_string_dtypes(),
    hnp.nested_dtypes(max_leaves=4, max_itemsize=256),
    st.sampled_from([np.dtype(np.longdouble), np.dtype("V3"), np.dtype("u1,f8", align=True)]),
)


@st.composite
def strided_arrays(draw):
    dtype, shape = draw(DTYPES), draw(hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5))
    noise = np.random.default_rng(draw(st.integers(0, 9))).bytes(dtype.itemsize * int(np.prod(shape)))
    whole = np.ndarray(shape, dtype, bytearray(noise), order=draw(st.sampled_from("CF")))
    view = whole[(*(draw(st.slices(side)) if draw(st.booleans()) else slice(None) for side in shape), ...)]
    view = view.transpose(draw(st.permutations(range(view.ndim))))
    return np.broadcast_to(view, (2, *view.shape)) if draw(st.integers(0, 5)) == 0 else view


def raw_items(values):
    return values.view(f"V{values.itemsize}").tobytes()


@settings(max_examples=300)
@given(strided_arrays(), st.booleans())
def test_every_dtype_shape_and_stride_comes_back_bit_for_bit(original, nested):
    result = round_trip([original])[0] if nested else round_trip(original)
    assert type(result) is np.ndarray
    assert (result.dtype, result.shape) == (original.dtype, original.shape)
    assert raw_items(result) == raw_items(original)
    assert result.flags.writeable
    assert not original.size or result.ctypes.data % 64 == 0
    assert not original.flags.f_contiguous or result.flags.f_contiguous
    assert not original.flags.c_contiguous or result.flags.c_contiguous


LARGE_ARRAYS = {
    "fortran": lambda base: np.asfortranarray(base.reshape(512, -1)),
    "flipped": lambda base: base[::-1],
    "columns": lambda base: base.reshape(-1, 4)[:, 1:3],
    "channels last": lambda base: base.reshape(16, 4, -1).transpose(0, 2, 1),
    "datetime": lambda base: base.view("M8[ns]"),
    "big-endian": lambda base: base.astype(">f4"),
    "records": lambda base: base.view("i4,f4"),
    "recarray": lambda base: base.view("i4,f4").view(np.recarray),
    "text": lambda base: base.astype("U4"),
}


@pytest.mark.parametrize("kind", LARGE_ARRAYS)
def test_large_arrays_are_shared_and_writes_stay_private(kind):
    original = LARGE_ARRAYS[kind](np.arange(LARGE))
    ref = pyobjstore.put(original)
    first = ref.get()
    assert type(first) is type(original)
    assert is_shared(first)
    first[...] = first[-1]
    np.testing.assert_array_equal(ref.get(), original)


@pytest.mark.parametrize("index", [np.s_[::-1], np.s_[:, ::2], np.s_[::3, 1:], np.s_[:1, ::-1]])
def test_a_strided_input_goes_into_the_store_without_a_temporary_copy(index):
    original = np.arange(4 * LARGE).reshape(4, -1)[index]
    round_trip(original)
    tracemalloc.start()
    try:
        ref = pyobjstore.put(original)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < original.nbytes / 10
    assert ref.nbytes < original.nbytes + 1024
    np.testing.assert_array_equal(ref.get(), original)


def test_dtype_metadata_and_titles_survive():
    tagged = np.zeros(3, np.dtype("f4", metadata={"unit": "m"}))
    titled = np.zeros(3, {"names": ["a"], "formats": ["i2"], "titles": ["Age"], "itemsize": 8})
    assert round_trip(tagged).dtype.metadata == {"unit": "m"}
    assert round_trip(titled).dtype.fields == titled.dtype.fields


def test_arrays_of_objects_and_of_variable_width_strings_round_trip():
    ref = pyobjstore.put("inside")
    objects = np.array([[{"a": 1}, None], [ref, "text"]], dtype=object).T
    records = np.array([(1, [2])], dtype=[("n", "i4"), ("o", "O")])
    assert round_trip(objects).tolist() == objects.tolist()
    assert round_trip(records).tolist() == records.tolist()
    assert round_trip(np.zeros(2, [])).shape == (2,)
    if hasattr(np.dtypes, "StringDType"):
        strings = np.array(["é" * 100, None, ""], dtype=np.dtypes.StringDType(na_object=None))[::-1]
        result = round_trip(strings)
        assert (result.dtype, result.tolist()) == (strings.dtype, strings.tolist())


@pytest.mark.parametrize("readonly", [False, True])
def test_a_masked_array_keeps_its_mask_fill_value_and_hardness(readonly):
    original = np.ma.masked_array(np.arange(LARGE), np.arange(LARGE) % 3 == 0, fill_value=-7, hard_mask=True)
    result = round_trip(original[::-1], readonly=readonly)
    assert type(result) is np.ma.MaskedArray
    assert result.hardmask
    assert is_shared(result.data)
    assert is_shared(result.mask)
    np.testing.assert_array_equal(result.filled(), original.filled()[::-1])


def test_unusual_masked_arrays_round_trip():
    unmasked = round_trip(np.ma.masked_array([1.0, 2.0]))
    assert unmasked.mask is np.ma.nomask
    unmasked[0] = np.ma.masked
    assert unmasked.tolist() == [None, 2.0]
    records = np.ma.masked_array(np.ones(2, "i4,f4"), [(0, 1), (1, 0)])
    assert round_trip(records).tolist() == [(1, None), (None, 1.0)]
    assert round_trip(records[0]).tolist() == (1, None)
    assert round_trip(np.ma.masked) is np.ma.masked


class WithUnit(np.ndarray):
    def __array_finalize__(self, source):
        self.unit = getattr(source, "unit", None)


class WithOwnPickle(WithUnit):
    def __reduce__(self):
        rebuild, arguments, state = super().__reduce__()
        return rebuild, arguments, (state, self.unit.upper())

    def __setstate__(self, state):
        super().__setstate__(state[0])
        self.unit = state[1]


def test_a_subclass_is_shared_and_keeps_its_attributes():
    original = np.arange(LARGE).view(WithUnit)
    original.unit = "m"
    result = round_trip(original[::2])
    assert (type(result), result.unit, result[5]) == (WithUnit, "m", 10)
    assert is_shared(result)


def test_a_subclass_that_pickles_itself_has_the_last_word():
    original = np.arange(4).view(WithOwnPickle)
    original.unit = "m"
    result = round_trip(original)
    assert (type(result), result.unit, result.tolist()) == (WithOwnPickle, "M", [0, 1, 2, 3])


def test_a_memory_mapped_input_is_cut_loose_from_its_file(tmp_path):
    np.save(tmp_path / "data.npy", np.arange(LARGE))
    result = round_trip(np.load(tmp_path / "data.npy", mmap_mode="r"))
    assert type(result) is np.memmap
    assert result.filename is None
    assert is_shared(result)
    result += 1
    result.flush()
    assert np.load(tmp_path / "data.npy")[0] == 0
    np.testing.assert_array_equal(result[:3], [1, 2, 3])
    masked = np.ma.masked_less(np.load(tmp_path / "data.npy", mmap_mode="r"), 1, copy=False)
    assert round_trip(masked)[:3].tolist() == [None, 1, 2]


@pytest.mark.parametrize(
    "view",
    [
        memoryview(b"abc"),
        memoryview(b""),
        memoryview(array.array("d")),
        memoryview(bytearray(b"abcdef"))[::2],
        memoryview(array.array("i", range(6))),
        memoryview(bytes(range(48))).cast("q", (2, 3)),
        memoryview(np.arange(6.0).reshape(2, 3).T),
        memoryview(np.arange(3, dtype=">i4")),
        memoryview(np.zeros((0, 2))),
        memoryview(np.float64(2).reshape(())),
    ],
)
def test_a_memoryview_keeps_its_format_shape_and_writability(view):
    result = round_trip(view)
    assert type(result) is memoryview
    assert (result.format, result.shape, result.readonly) == (view.format, view.shape, view.readonly)
    assert result.tobytes() == view.tobytes()


def test_large_memoryviews_are_shared():
    assert is_shared(round_trip(memoryview(bytes(LARGE))))
    foreign = memoryview((ctypes.c_int * LARGE)(7))
    result = round_trip(foreign)
    assert is_shared(result)
    assert result == foreign


@dataclasses.dataclass
class Batch:
    images: np.ndarray
    extras: dict


def test_arrays_are_shared_at_any_depth_and_take_one_mapping():
    arrays = [np.full(LARGE // 8, index) for index in range(3)]
    captured = arrays[2]
    result = round_trip([Batch(arrays[0], {"deep": ({"er": arrays[1]},)}), lambda: captured, arrays[0]])
    found = [result[0].images, result[0].extras["deep"][0]["er"], result[1]()]
    assert [each[-1] for each in found] == [0, 1, 2]
    assert result[2] is result[0].images
    (mapping,) = {store_mapping_of(each.ctypes.data) for each in found}
    assert mapping


def test_readonly_flags_every_array_in_the_value():
    value = {"plain": np.arange(3), "strided": np.arange(LARGE)[::2], "sub": np.arange(3).view(WithUnit)}
    for result in round_trip(value, readonly=True).values():
        with pytest.raises(ValueError, match="read-only"):
            result[0] = 1


def test_one_nested_array_outlives_the_rest_of_its_value(store):
    ref = store.put({"kept": np.arange(LARGE), "dropped": np.ones(LARGE)})
    kept = ref.get()["kept"][10:]
    del ref
    filler = [store.put(np.zeros(2 * LARGE) - 1) for _ in range(3)]
    np.testing.assert_array_equal(kept, np.arange(10, LARGE))
    assert filler[0].get()[0] == -1


class Strict(np.ndarray):
    """Made only by its constructor or from its own kind, which is all that pickle asks of it."""

    def __array_finalize__(self, parent):
        self.unit = None if parent is None else parent.unit


@pytest.mark.parametrize("dtype", ["f8", "M8[s]", "i4,f4", "O"])
@pytest.mark.parametrize("rows", [0, 2, LARGE // 48])
def test_a_subclass_is_never_shown_a_plain_array_as_its_parent(dtype, rows):
    original = Strict((rows, 3, 2), dtype)
    np.asarray(original)[...] = np.arange(original.size).reshape(original.shape).astype(dtype)
    original.unit = "m"
    for value in (original, original.transpose(1, 0, 2), original[::-1]):
        result = round_trip(value)
        assert (type(result), result.unit, result.dtype) == (Strict, "m", value.dtype)
        assert np.array_equal(np.asarray(result), np.asarray(value))
        assert result.flags.writeable
        if rows > 2 and dtype != "O":
            assert is_shared(result)
            assert not round_trip(value, readonly=True).flags.writeable


def test_a_class_whose_module_numpy_has_not_imported_yet_arrives_as_itself():
    code = """
        import sys, numpy as np, pyobjstore
        pyobjstore.save(pyobjstore.put(np.ones(2, "i4,f4").view(np.recarray)), sys.stdout.buffer)
    """
    assert type(pyobjstore.load(io.BytesIO(run_script(code, text=False))).get()) is np.recarray


def test_batches_that_differ_in_any_way_are_not_mistaken_for_each_other():
    x, y = np.arange(6).reshape(2, 3), np.arange(6, 12).reshape(2, 3)
    tagged = x.astype(np.dtype("i8", metadata={"unit": "m"}))
    pairs = [(x, y), (y, x), (x, x), (x, y.reshape(3, 2)), (x, y.view("f8")), (x, y.astype(">i8"))]
    pairs += [(x, y.T.copy().T), (x, tagged), (x, y.view(WithUnit)), (x[:0], y), (x, y[0, 0, ...]), ()]
    keys = ["ab", "ba", (1, 0), (True, False)]
    for pair in pairs * 2:
        for batch in (pair, list(pair), *(dict(zip(names, pair, strict=False)) for names in keys)):
            result = round_trip(batch)
            assert repr(result) == repr(batch)
            arrays = list(result.values() if type(batch) is dict else result)
            assert [each.dtype.metadata for each in arrays] == [each.dtype.metadata for each in pair]
            assert len(set(map(id, arrays))) == len(set(map(id, pair)))
