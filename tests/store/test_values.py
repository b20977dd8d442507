import gc
import pickle
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import pyobjstore
from tests.store.helpers import MIB, SIZES, pattern
from tests.support import run_script


@pytest.mark.parametrize("size", [0, 1, 63, 16320, 16321, 256 * 1024, *SIZES])
def test_an_array_comes_back_equal_aligned_and_writable(store, size):
    array = pattern(size)
    ref = store.put(array, "data")
    for value in (store.get(ref), ref.get(), pyobjstore.get(ref), store.get("data")):
        assert np.array_equal(value, array)
        assert value.flags.writeable
        assert value.ctypes.data % 64 == 0
    assert size <= ref.nbytes <= size + 128


@settings(max_examples=150)
@given(hnp.arrays(hnp.scalar_dtypes(), hnp.array_shapes(min_dims=0, min_side=0)), st.booleans())
def test_dtype_shape_and_order_survive(array, fortran):
    array = np.array(array, order="F" if fortran else "C")
    value = pyobjstore.get(pyobjstore.put(array))
    assert (value.dtype, value.shape, value.tobytes()) == (array.dtype, array.shape, array.tobytes())
    assert value.flags.f_contiguous == array.flags.f_contiguous


def test_arrays_that_differ_only_in_order_or_metadata_are_not_confused(store):
    plain = np.arange(6.0).reshape(2, 3)
    tagged = plain.view(np.dtype(float, metadata={"unit": "m"}))
    for array in (plain, np.asfortranarray(plain), tagged, plain[::-1], plain):
        value = store.put(array).get()
        assert np.array_equal(value, array)
        assert value.dtype.metadata == array.dtype.metadata


@pytest.mark.parametrize("size", SIZES)
def test_no_write_is_seen_by_another_get(store, size):
    array = pattern(size)
    ref = store.put(array)
    first, second = ref.get(), ref.get()
    array[:] = 1
    first[:] = 2
    assert np.array_equal(second, pattern(size))
    assert np.array_equal(ref.get(), pattern(size))


@pytest.mark.parametrize("size", SIZES)
def test_readonly_flags_arrays_at_any_depth(store, size):
    array = pattern(size)
    bare, nested = store.get([store.put(array), store.put({"x": array})], readonly=True)
    for value in (bare, nested["x"]):
        with pytest.raises(ValueError, match="read-only"):
            value[0] = 1


@pytest.mark.parametrize("ending", ["drop", "delete", "close", "destroy"])
@pytest.mark.parametrize("size", SIZES[::3])
def test_a_slice_stays_valid_whatever_ends(size, ending):
    store = pyobjstore.Store()
    ref = store.put({"x": pattern(size)})
    part = ref.get()["x"][100:]
    if ending == "delete":
        store.delete(ref)
    del ref
    others = [store.put(pattern(size, seed)) for seed in (1, 2)]
    store.trim()
    if ending in ("close", "destroy"):
        getattr(store, ending)()
    del store, others
    gc.collect()
    assert np.array_equal(part, pattern(size)[100:])


def test_other_values_go_through_pickle(store):
    factor = 3
    value = store.put({"scale": lambda x: x * factor, "items": (None, "é", b"\0", {1.5})}).get()
    assert value["scale"](2) == 6
    assert value["items"] == (None, "é", b"\0", {1.5})


BUILT_INS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@given(BUILT_INS)
def test_built_in_values_read_the_same_by_get_and_by_their_frame(value):
    ref = pyobjstore.put(value)
    assert repr(ref.get()) == repr(pyobjstore.deserialize(ref.frame())) == repr(value)
    assert pyobjstore.describe(ref.frame()) == type(value).__name__


def test_built_in_containers_keep_their_cycles_buffers_and_refs(store):
    cycle = []
    cycle.append(cycle)
    result = store.put(cycle).get()
    assert result[0] is result
    for size in (10, 65_000, 66_000, MIB):
        value = ["first", bytes(pattern(size)), bytearray(size), "last"]
        assert store.put(value).get() == value
    outer = store.put([1, store.put(2)])
    assert (outer.get()[1].get(), store.stats().unloaded_pickles) == (2, 0)


@pytest.mark.parametrize("length", [0, 51, 52, 53, 4020, 16308, 16309, 70_000, 256 * 1024, 3 * MIB + 1])
def test_bytes_and_text_of_any_length_come_back_by_ref_name_and_frame(store, length):
    for value in (bytes(pattern(length)), "é\ud800"[: length % 3] + "x" * length):
        ref = store.put(value, "value", replace=True)
        assert ref.get() == store.get("value") == pyobjstore.deserialize(ref.frame()) == value
        assert ref.nbytes % 64 == 0


def test_a_frame_that_is_cut_short_is_refused(store):
    whole = store.put(np.arange(100))
    assert pyobjstore.Ref.from_token(whole.token).get()[-1] == 99
    with store.create_frame(whole.nbytes - 8, name="cut") as draft:
        draft.write(0, whole.frame()[:-8])
    for key in (draft.ref, "cut"):
        with pytest.raises(pyobjstore.StoreError, match="truncated"):
            store.get(key)


def test_an_object_whose_name_is_removed_lives_while_it_is_held(store):
    held = store.put(1, "held")
    store.put(2, "alone")
    for name in store.names():
        store.remove_name(name)
    assert (held.get(), store.names(), store.stats().objects) == (1, [], 1)


def test_reprs_say_what_an_object_is(store):
    assert "'state', dict, 128 B" in repr(store.put({"a": 1}, "state"))
    store.put(np.ones((2, 3), "float32"), "x")
    ref = store.find("x")
    assert "float32[2, 3]" in repr(ref)
    store.delete("x")
    assert "gone" in repr(ref)
    with store.create(3) as draft:
        assert repr(draft) == "<Draft: 88 B, open>"
    assert "sealed" in repr(draft)


def test_the_modules_functions_pickle_as_the_loaders_own():
    pickled = pickle.dumps((pyobjstore.put, pyobjstore.names)).hex()
    run_script(f"""
        import pickle, pyobjstore
        put, names = pickle.loads(bytes.fromhex("{pickled}"))
        put(1, "from another job")
        assert names() == pyobjstore.names() == ["from another job"]
    """)
    assert "from another job" not in pyobjstore.names()


def test_renaming_a_values_fields_changes_no_other(store):
    with store.create(3, [("a", "f4"), ("b", "i8")]) as draft:
        pass
    for _ in range(3):
        value = draft.ref.get()
        assert value.dtype.names == ("a", "b")
        value.dtype.names = "x", "y"


@pytest.mark.parametrize("part", ["value", "value.base", "value.data"])
def test_a_finalizer_in_a_cycle_can_still_read_a_value(part):
    run_script(f"""
        import gc, numpy as np, pyobjstore
        seen = []
        class Owner:
            def __del__(self):
                other = pyobjstore.put(np.full({MIB}, 2, "u1"))
                seen.append(bytes(self.held)[-1])
        value, owner = pyobjstore.put(np.ones({MIB}, "u1")).get(), Owner()
        owner.held, owner.cycle = {part}, owner
        del value, owner
        gc.collect()
        assert seen == [1]
    """)


def test_an_array_over_4_gib_works():
    size = (4 << 30) + 12345
    store = pyobjstore.Store()
    # Untouched zeros are one shared page, so only the store's copy takes memory.
    array = np.zeros(size, np.uint8)
    marks = [0, (1 << 31) - 1, 1 << 31, (1 << 32) - 1, 1 << 32, size - 1]
    array[marks] = range(1, 7)
    value = store.put(array).get()
    assert value.shape == (size,)
    assert value[marks].tolist() == [1, 2, 3, 4, 5, 6]
    assert np.count_nonzero(value) == 6


def test_threads_share_a_store(store):
    failures = []

    def work(seed):
        arrays = [pattern(size, seed) for size in SIZES[:4]]
        for array in arrays * 30:
            store.put(array, f"thread {seed}", replace=True)
            if not np.array_equal(store.get(f"thread {seed}"), array):
                failures.append(seed)
        store.delete(f"thread {seed}")

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not failures
    assert store.stats().used_bytes == 0


def test_a_copy_lets_other_threads_run():
    # With so long a switch interval, the watcher runs only if put gives the GIL up.
    run_script(f"""
        import sys, threading, time, numpy as np, pyobjstore
        array, seen = np.ones({200 * MIB}, np.uint8), []
        store = pyobjstore.Store()
        def watch():
            while not seen:
                seen.extend(info for info in store.objects() if info.state == "draft")
                time.sleep(0.0001)
        sys.setswitchinterval(1000)
        threading.Thread(target=watch, daemon=True).start()
        for _ in range(50):
            if not seen:
                store.put(array)
        assert seen
    """)


def test_it_works_where_huge_pages_are_refused():
    run_script(f"""
        import ctypes, numpy as np, pyobjstore
        assert ctypes.CDLL(None).prctl(41, 1, 0, 0, 0) == 0  # PR_SET_THP_DISABLE
        for size in {SIZES} * 2:
            array = np.random.randint(0, 255, size, np.uint8)
            assert np.array_equal(pyobjstore.put(array).get(), array)
        pyobjstore.check()
    """)


def test_importing_loads_no_heavy_library():
    loaded = run_script("import sys, pyobjstore; print(*sys.modules)").split()
    assert not {"pyarrow", "cloudpickle", "rich", "torch", "pandas"} & set(loaded)


def test_every_exported_name_exists():
    assert all(getattr(pyobjstore, name) is not None for name in pyobjstore.__all__)
