"""The store, through the module and through Store."""

import contextlib
import itertools
import pickle
from multiprocessing.shared_memory import SharedMemory

import numpy as np

import pyobjstore
from benchmarks.corners.case import LARGE, MEDIUM, SMALL, case, named_objects, named_store
from benchmarks.corners.rival import lmdb_peer
from benchmarks.measure import random_array, read_each_page
from benchmarks.stores import opened


@contextlib.contextmanager
def pickles_in_lmdb():
    """The peer for general values: the fastest small store, with pickle."""
    with lmdb_peer() as lmdb:

        def round_trip(value):
            with lmdb.begin(write=True) as transaction:
                transaction.put(b"key", pickle.dumps(value, 5))
            with lmdb.begin(buffers=True) as transaction:
                loaded = pickle.loads(transaction.get(b"key"))
            with lmdb.begin(write=True) as transaction:
                transaction.delete(b"key")
            return loaded

        yield round_trip


@case("Module", "put and free, array of {} B", SMALL, MEDIUM, LARGE, peer="LMDB")
def put_array(size):
    array = random_array(size)
    with lmdb_peer() as lmdb:
        yield lambda: pyobjstore.put(array), lambda: lmdb.free(lmdb.put(array))


@case("Module", "get and sum, array of {} B", SMALL, MEDIUM, LARGE, peer="LMDB")
def get_array(size):
    array = random_array(size // 8 * 8)
    with lmdb_peer() as lmdb:
        ref, key = pyobjstore.put(array), lmdb.put(array)
        assert np.array_equal(ref.get(), array)
        yield lambda: pyobjstore.get(ref).sum(), lambda: lmdb.get(key).sum()


@case("Module", "get, change an item and sum, array of {} B", SMALL, MEDIUM, LARGE, peer="LMDB and a copy")
def get_and_change(size):
    def change_and_sum(array):
        array[0] = 1
        return array.sum()

    array = random_array(size // 8 * 8)
    with lmdb_peer() as lmdb:
        ref, key = pyobjstore.put(array), lmdb.put(array)
        yield lambda: change_and_sum(pyobjstore.get(ref)), lambda: change_and_sum(lmdb.get(key).copy())


def value_case(name, make, *sizes):
    @case("Module", f"put, get and free, {name}", *sizes, peer="LMDB and pickle")
    def round_trip(size):
        value = make(size)
        np.testing.assert_equal(pyobjstore.put(value).get(), value)
        with pickles_in_lmdb() as peer:
            yield lambda: pyobjstore.get(pyobjstore.put(value)), lambda: peer(value)


value_case("dict of {} floats", lambda size: {f"key{index}": index / 7 for index in range(size)}, 13, 7_001)
value_case("list of {} small arrays", lambda size: [np.arange(37.0) + index for index in range(size)], 3, 701)
value_case("bytes of {} B", lambda size: random_array(size).tobytes(), SMALL, 70_001, 2_300_003)
value_case("str of {} characters", lambda size: "é" * size, MEDIUM)
value_case("every third of {} floats", lambda size: random_array(8 * size)[::3], 1_000_003)


@case("Module", "put under a name, replacing, among {} names", 3_001)
def put_named(size):
    array = random_array(SMALL)
    with named_objects(size) as names:
        yield lambda: pyobjstore.put(array, names[0], replace=True)


@case("Module", "put under a name and delete, among {} names", 3_001, peer="LMDB")
def put_and_delete(size):
    array = random_array(SMALL)
    with named_objects(size), lmdb_peer() as lmdb:
        yield (
            lambda: (pyobjstore.put(array, "new"), pyobjstore.delete("new")),
            lambda: lmdb.free(lmdb.put(array)),
        )


@case("Module", "get by name, among {} names", 3_001, peer="LMDB")
def get_named(size):
    with named_objects(size) as names, lmdb_peer() as lmdb:
        keys = itertools.cycle([lmdb.put(np.arange(9)) for _ in names])
        wanted = itertools.cycle(names)
        yield lambda: pyobjstore.get(next(wanted)), lambda: lmdb.get(next(keys))


def among_names(name, call):
    @case("Module", name, 3_001)
    def with_names(size):
        with named_objects(size) as names:
            yield lambda: call(names)


among_names("find, among {} names", lambda names: pyobjstore.find(names[-1]))
among_names("get of a list of {} names", pyobjstore.get)
among_names("wait for {} names that exist", lambda names: pyobjstore.wait(names, len(names)))
among_names("names, {} of them", lambda _: pyobjstore.names())
among_names("get_or_put that finds it, among {} names", lambda names: pyobjstore.get_or_put(names[0], list))
among_names("stats, among {} objects", lambda _: pyobjstore.stats())
among_names("check, among {} objects", lambda _: pyobjstore.check())
among_names("trim, among {} objects", lambda _: pyobjstore.trim())


@case("Module", "get_or_put that loads {} B", SMALL)
def load_anew(size):
    array, versions = random_array(size), itertools.count()
    yield lambda: pyobjstore.get_or_put("loaded", lambda: array, next(versions))
    pyobjstore.delete("loaded")


def fill_a_segment(size):
    segment = SharedMemory(create=True, size=size)
    np.ndarray(size, "uint8", segment.buf).fill(7)
    segment.close()
    segment.unlink()


@case("Module", "create and fill {} B", SMALL, LARGE, peer="shared_memory")
def create(size):
    def fill():
        with pyobjstore.create(size, "uint8") as draft:
            draft.array.fill(7)

    yield fill, lambda: fill_a_segment(size)


@case("Module", "make and put an array of {} B under allocating", SMALL, 2_300_003, LARGE, peer="without it")
def born_in_the_store(size):
    def make_and_put():
        return pyobjstore.put(np.full(size, 7, "uint8"))

    def allocating():
        with pyobjstore.allocating():
            return make_and_put()

    yield allocating, make_and_put


def put_again_case(name, size, count_and_nbytes):
    @case("Module", f"get {name}, replace one and put", size, peer="a full put")
    def put_again(size):
        count, nbytes = count_and_nbytes(size)
        state = {index: random_array(nbytes, index) for index in range(count)}
        ref = pyobjstore.put(state)
        yield lambda: pyobjstore.put(ref.get() | {0: state[0]}), lambda: pyobjstore.put(state)


put_again_case("{} arrays of 190,003 B", 131, lambda size: (size, MEDIUM))
put_again_case("13 arrays of {} B", 2_300_003, lambda size: (13, size))


@case("Module", "pickle and load {} Refs", 301)
def pickle_refs(size):
    refs = [pyobjstore.put(index) for index in range(size)]
    yield lambda: pickle.loads(pickle.dumps(refs))


@case("Module", "put and get a list of {} Refs", 301)
def nest_refs(size):
    refs = [pyobjstore.put(index) for index in range(size)]
    yield lambda: pyobjstore.put(refs).get()


@case("Store", "private store: open, put {} B and close", SMALL, peer="LMDB")
def private_store(size):
    array = random_array(size)

    def use():
        with pyobjstore.Store() as store:
            store.put(array)

    def peer():
        with opened("LMDB") as lmdb:
            lmdb.put(array)

    yield use, peer


@case("Store", "named store: put, get and free {} B", SMALL, LARGE, peer="LMDB")
def named_round_trip(size):
    array = random_array(size)
    with named_store() as store, opened("LMDB") as lmdb:

        def peer():
            key = lmdb.put(array)
            read_each_page(lmdb.get(key))
            lmdb.free(key)

        yield lambda: read_each_page(store.get(store.put(array))), peer


@case("Store", "objects, {} of them", 3_001)
def list_objects(size):
    with named_store() as store, named_objects(size, store):
        yield store.objects
