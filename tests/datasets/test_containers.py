import collections.abc
import copy
import multiprocessing
import pathlib
import pickle
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pyobjstore
from pyobjstore import PackedList, SharedArray
from tests.datasets.helpers import LARGE, is_shared, round_trip
from tests.support import run_script

ITEMS = st.one_of(
    st.text(st.characters()),
    st.binary(),
    st.none(),
    st.integers(),
    st.dictionaries(st.text(), st.lists(st.integers())),
    st.fractions(),
    st.builds(pathlib.PurePath, st.text()),
)


@given(st.lists(ITEMS, max_size=8), st.data())
def test_a_packed_list_reads_as_the_list_it_was_made_from(items, data):
    packed = PackedList(iter(items))
    assert isinstance(packed, collections.abc.Sequence)
    assert len(packed) == len(items)
    assert [(type(item), item) for item in packed] == [(type(item), item) for item in items]
    assert [packed[np.int64(index)] for index in range(-len(items), 0)] == items
    part = data.draw(st.slices(len(items)))
    assert packed[part] == items[part]
    for index in (len(items), -len(items) - 1):
        with pytest.raises(IndexError):
            packed[index]


def test_a_packed_list_is_read_only_and_takes_only_integers():
    packed = PackedList(["a", "\udcff", np.str_("c")])
    assert (packed[1], type(packed[2]), packed.index("c")) == ("\udcff", np.str_, 2)
    with pytest.raises(TypeError):
        packed[0] = "b"
    with pytest.raises(TypeError):
        packed[1.0]


def test_a_long_packed_list_spans_objects_and_pickles_as_a_handle(store):
    packed = PackedList((f"{index:01000}" for index in range(40_000)), store=store)
    assert store.stats().objects > 2
    pickled = pickle.dumps(packed)
    assert len(pickled) < 300
    del packed
    loaded = pickle.loads(pickled)
    assert list(map(int, loaded)) == list(range(40_000))
    del loaded
    assert store.stats().objects == 0


def test_each_index_gives_a_new_item():
    packed = PackedList([{"boxes": [1]}, np.arange(3), np.arange(LARGE)])
    packed[0]["boxes"].append(2)
    packed[1][0] = packed[2][0] = 9
    assert (packed[0], packed[1][0], packed[2][0]) == ({"boxes": [1]}, 0, 0)
    assert packed[1].ctypes.data % 64 == 0
    assert is_shared(packed[2])


def test_an_item_is_packed_before_its_generator_changes_it():
    def reusing():
        item = np.zeros(1)
        for item[0] in range(3):
            yield item

    assert [item[0] for item in PackedList(reusing())] == [0, 1, 2]


def test_refs_among_the_items_stay_alive_and_take_no_ticket(store):
    packed = PackedList(({"image": store.put(index)} for index in range(3)), store=store)
    assert [item["image"].get() for item in packed] == [0, 1, 2]
    del packed
    assert store.stats().objects == 0


def test_a_class_that_is_pickled_by_value_is_stored_once():
    code = """
        import dataclasses, pyobjstore

        @dataclasses.dataclass
        class Box:
            x: int

        boxes = pyobjstore.PackedList(map(Box, range(1000)))
        print(boxes[7] == Box(7), boxes.nbytes < 300 * 1000)
    """
    assert run_script(code) == "True True\n"


def test_an_unpicklable_item_is_refused_and_leaves_nothing(store):
    with pytest.raises(pyobjstore.SerializationError, match="lock") as caught:
        PackedList([b"x" * 20 * LARGE, np.ones(LARGE), threading.Lock()], store=store)
    assert store.stats().objects == 0, caught


def fill_row(job):
    out, names, row = job
    out.array[row] = len(names[row])


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_workers_read_a_packed_list_and_fill_a_shared_array(method):
    out, names = SharedArray((4, 3), "int32"), PackedList("x" * length for length in range(4))
    seen_before = out.array
    with multiprocessing.get_context(method).Pool(2) as pool:
        pool.map(fill_row, [(out, names, row) for row in range(4)])
    assert seen_before.tolist() == [[row] * 3 for row in range(4)]


def test_a_forked_child_writes_through_the_array_that_it_inherited():
    out = SharedArray(LARGE, "u1")
    child = multiprocessing.get_context("fork").Process(target=out.array.fill, args=(7,))
    child.start()
    child.join()
    assert out.array.min() == 7


@pytest.mark.parametrize("length", [0, 3, LARGE])
def test_a_shared_array_starts_as_zeros_even_on_used_memory(store, length):
    store.put(np.ones(length))
    out = SharedArray(length, store=store)
    assert (out.shape, out.dtype, len(out)) == ((length,), np.float64, length)
    assert not np.asarray(out).any()


def test_every_copy_of_a_shared_array_is_the_same_memory():
    out = SharedArray(2, [("reward", "f4"), ("done", "?")])
    for number, other in enumerate(
        [round_trip([out])[0], pickle.loads(pickle.dumps(out)), copy.deepcopy(out)]
    ):
        other["reward"][1] = number + 1
        assert out[1]["reward"] == number + 1
    assert len(pickle.dumps(out)) < 300


def test_a_shared_array_can_be_updated_in_place_but_not_rebound():
    out = SharedArray(2, int)
    out.array += 2
    with pytest.raises(AttributeError, match="keeps its memory"):
        out.array = np.zeros(2)
    assert out.array.tolist() == [2, 2]


def test_a_shared_array_lives_as_long_as_a_handle_or_a_view(store):
    view = SharedArray(LARGE, "u1", store=store).array[5:]
    view[:] = 1
    store.put(np.zeros(LARGE, "u1"))
    assert view.all()
    del view
    assert (store.stats().objects, store.stats().used_bytes) == (0, 0)


@pytest.mark.parametrize(("shape", "dtype"), [(-1, "f4"), (3, object), (3, "nonsense")])
def test_a_shared_array_refuses_a_bad_shape_or_dtype(shape, dtype):
    with pytest.raises(pyobjstore.InvalidArgumentError):
        SharedArray(shape, dtype)


def test_packed_lists_are_equal_if_their_items_are():
    arrays = PackedList([np.ones(3)])
    assert round_trip(arrays) == arrays
    assert len({PackedList("ab"), PackedList(["a", "b"])}) == 1
    assert PackedList("ab") not in (PackedList("ac"), PackedList("abc"), "ab")
