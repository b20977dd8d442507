import collections
import copyreg
import functools
import io
import pickle
import sys
import threading

import cloudpickle
import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pyobjstore
from tests.datasets.helpers import LARGE, is_shared, round_trip
from tests.support import run_script

PLAIN_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


@given(PLAIN_VALUES)
def test_ordinary_values_round_trip(value):
    assert round_trip(value) == value


def test_large_bytes_text_and_cycles_round_trip():
    value = [b"b" * LARGE, bytearray(b"a" * LARGE), "é" * LARGE, list(range(100_000))]
    value.append(value)
    result = round_trip(value)
    assert result[:4] == value[:4]
    assert result[4] is result


def test_lambdas_and_local_classes_reach_another_program():
    class Local:
        scale = 3

    ref = pyobjstore.put((Local(), lambda x: x + Local.scale, {1: 2}.keys()))
    code = """
        import sys, pyobjstore
        obj, function, keys = pyobjstore.Ref.from_token(sys.argv[1]).get()
        print(obj.scale, function(1), list(keys))
    """
    assert run_script(code, ref.token) == "3 4 [1]\n"


def test_a_get_leaves_the_callers_own_class_as_it_is():
    code = """
        import pyobjstore

        SCALE = 1

        class Model:
            version = 1

            def predict(self):
                return SCALE

        ref = pyobjstore.put(Model())
        SCALE = Model.version = 2
        print(type(ref.get()) is Model, Model.version, Model().predict())
    """
    assert run_script(code) == "True 2 2\n"


def test_a_module_that_cloudpickle_was_told_to_send_by_value_is():
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    try:
        assert (
            round_trip(test_large_bytes_text_and_cycles_round_trip)
            is not test_large_bytes_text_and_cycles_round_trip
        )
    finally:
        cloudpickle.unregister_pickle_by_value(sys.modules[__name__])


def test_an_ordered_dict_keeps_its_order_attributes_and_cycles():
    value = collections.OrderedDict(a=1, b=2)
    value["self"], value.note = value, "kept"
    value.move_to_end("a")
    result = round_trip(value)
    assert (type(result), list(result), result.note) == (type(value), ["b", "self", "a"], "kept")
    assert result["self"] is result


def test_describe_names_the_type_without_loading_the_value():
    class Explodes:
        def __reduce__(self):
            return divmod, (1, 0)

    values = [np.ones((3, 4))[::-1], {}, np.ma.masked_array([1]), Explodes()]
    names = [pyobjstore.describe(pyobjstore.put(value).frame()) for value in values]
    assert names == ["float64[3, 4]", "dict", "numpy.MaskedArray", "tests.Explodes"]
    with pytest.raises(pyobjstore.StoreError):
        pyobjstore.describe(b"raw bytes")


def test_a_function_stored_by_value_keeps_its_file_name():
    assert round_trip(lambda: lambda: 1)().__code__.co_filename == __file__


class Blob:
    """Speaks protocol 5, as a third party's type would."""

    def __init__(self, data):
        self.data = data

    def __reduce_ex__(self, protocol):
        return Blob, (pickle.PickleBuffer(self.data),)


def test_out_of_band_buffers_of_any_type_are_shared_and_aligned():
    first, second = round_trip([Blob(bytearray(b"odd")), Blob(b"x" * LARGE)])
    assert (first.data, first.data.readonly) == (b"odd", False)
    assert (second.data, second.data.readonly) == (b"x" * LARGE, True)
    assert is_shared(second.data)
    assert np.asarray(second.data).ctypes.data % 64 == 0


def test_refs_are_named_by_index_once_each_and_take_no_ticket(store):
    first, second = store.put(1), store.put(2)
    serialized = pyobjstore.serialize([first, second, pyobjstore.Ref.from_token(first.token)])
    assert serialized.refs == [first, second]
    assert not any(info.tickets for info in store.objects())
    frame = bytearray(serialized.tobytes())
    assert pyobjstore.deserialize(frame, ["a", "b"]) == ["a", "b", "a"]
    with pytest.raises(pyobjstore.StoreError, match="holds 2 Refs, but only 1"):
        pyobjstore.deserialize(frame, ["a"])


@pytest.mark.parametrize("rows", [3, 100_001])
@pytest.mark.parametrize("bare", [False, True])
def test_a_frame_has_the_same_bytes_whatever_memory_it_lands_on(store, rows, bare):
    strided = np.arange(2 * rows, dtype="u1")[::2]
    value = (
        strided
        if bare
        else [np.ones(rows, "u1"), strided, np.zeros(rows, np.dtype("u1,f8", align=True))[::-1]]
    )
    serialized = pyobjstore.serialize(value)
    store.put(np.full(serialized.nbytes - 64, 255, "u1"))
    ref = store.put(serialized)
    assert ref.frame() == serialized.tobytes()
    assert serialized.matches(ref)
    strided[-1] += 1
    assert not serialized.matches(ref)
    assert not pyobjstore.serialize("other").matches(ref)


def test_a_strided_array_is_stored_as_its_contiguous_copy_would_be():
    strided = np.arange(LARGE).reshape(-1, 4)[:, 1:]
    assert pyobjstore.put(strided).frame() == pyobjstore.put(strided.copy()).frame()


@pytest.mark.parametrize(
    ("part", "cause"),
    [(threading.Lock(), "lock"), ((n for n in ()), "generator"), (io.FileIO(__file__), "FileIO")],
)
def test_an_unpicklable_value_is_refused_by_name_and_stores_nothing(store, part, cause):
    with pytest.raises(pyobjstore.SerializationError, match=f"cannot store this dict: .*{cause}"):
        store.put({"data": np.ones(LARGE), "bad": part}, name="value")
    assert store.stats().objects == 0


def test_a_value_nested_too_deeply_is_refused():
    value = []
    for _ in range(200_000):
        value = [value]
    with pytest.raises(pyobjstore.SerializationError, match="recursion"):
        pyobjstore.put(value)


def test_a_registered_type_is_shared_and_needs_no_registration_to_be_read():
    class Handle:
        def __init__(self, data):
            self.data, self.lock = data, threading.Lock()

    class Derived(Handle):
        pass

    with pytest.raises(pyobjstore.SerializationError, match="register_type"):
        pyobjstore.put(Handle(np.arange(LARGE)))
    pyobjstore.register_type(Handle, lambda handle: handle.data, Handle)
    ref = pyobjstore.put([Handle(np.arange(LARGE))])
    assert is_shared(ref.get()[0].data)
    code = "import sys, pyobjstore; print(pyobjstore.Ref.from_token(sys.argv[1]).get()[0].data[9])"
    assert run_script(code, ref.token) == "9\n"

    with pytest.raises(pyobjstore.SerializationError):
        pyobjstore.put(Derived(1))
    pyobjstore.register_type(Handle, lambda h: (type(h), h.data), lambda p: p[0](p[1]), subclasses=True)
    assert type(round_trip(Derived(1))) is Derived


@pytest.mark.parametrize("cls", [dict, np.ndarray, pyobjstore.Ref, "name"])
def test_types_whose_form_is_fixed_cannot_be_registered(cls):
    with pytest.raises(pyobjstore.InvalidArgumentError):
        pyobjstore.register_type(cls, str, str)


def test_copyreg_is_respected_even_after_the_type_was_seen(monkeypatch):
    assert type(round_trip(Blob(b"x"))) is Blob
    monkeypatch.setitem(copyreg.dispatch_table, Blob, lambda blob: (str, ("reduced",)))
    assert round_trip(Blob(b"x")) == "reduced"


def test_no_optional_library_is_imported_for_values_that_do_not_need_it():
    code = """
        import sys, numpy as np, pyobjstore
        value = {"a": np.arange(10**6)[::2], "f": lambda: 1, "l": pyobjstore.PackedList(["x", 1])}
        pyobjstore.put(value).get()
        pyobjstore.explain(value)
        print(*sorted({"pyarrow", "pandas", "polars", "scipy", "torch", "numpy.ma"} & set(sys.modules)))
    """
    assert run_script(code).strip() in ("", "numpy.ma" if np.__version__ < "2" else "")


SOUND_FRAME = pyobjstore.serialize([np.arange(5), Blob(b"abc"), memoryview(b"de")]).tobytes()


def test_a_frame_cut_anywhere_is_refused():
    for length in range(len(SOUND_FRAME)):
        with pytest.raises(pyobjstore.StoreError):
            pyobjstore.deserialize(bytearray(SOUND_FRAME[:length]))


@pytest.mark.parametrize(("offset", "message"), [(0, "not a pyobjstore"), (2, "upgrade"), (3, "newer")])
def test_a_foreign_or_newer_frame_is_refused(offset, message):
    frame = bytearray(SOUND_FRAME)
    frame[offset] = 99
    with pytest.raises(pyobjstore.StoreError, match=message):
        pyobjstore.deserialize(frame)


HEADER_VALUES = st.recursive(
    st.none() | st.integers(-(2**63), 2**64 - 1) | st.integers(0, 400) | st.floats() | st.text(max_size=2),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=2), inner, max_size=1),
    max_leaves=4,
)


@settings(max_examples=400)
@given(st.integers(0, 6), HEADER_VALUES)
def test_a_damaged_header_gives_a_value_or_a_store_error(field, replacement):
    header = msgpack.unpackb(SOUND_FRAME[8 : 8 + SOUND_FRAME[4]])
    packed = msgpack.packb([*header[:field], replacement, *header[field + 1 :]] if field < 6 else replacement)
    head = SOUND_FRAME[:4] + len(packed).to_bytes(4, "little") + packed
    frame = bytearray(head + bytes(-len(head) % 64) + SOUND_FRAME[64:])
    try:
        assert len(pyobjstore.deserialize(frame)) == 3
    except pyobjstore.StoreError as error:
        assert "this " in str(error)


def test_cached_functions_and_properties_are_stored_by_value():
    @functools.lru_cache(maxsize=7)
    def double(number):
        return 2 * number

    class Model:
        @functools.cached_property
        def size(self):
            return double(4)

    function, model = pyobjstore.put((double, Model())).get()
    assert (function(2), function.cache_parameters()["maxsize"], model.size) == (4, 7, 8)
