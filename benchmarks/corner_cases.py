"""Every public call, on sizes that nothing was tuned for.

A case is a generator: given a size, it sets up, yields the call to time, and cleans up. With a peer, it
yields the pair of our call and the peer's.
"""

import contextlib
import functools
import io
import itertools
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path
from typing import NamedTuple

import cloudpickle
import numpy as np

import pyobjstore
from benchmarks.measure import random_array, read_each_page
from benchmarks.stores import folder_in_memory, opened

SMALL, MEDIUM, LARGE = 3_001, 190_003, 23_000_003


class Case(NamedTuple):
    interface: str
    name: str
    size: int
    peer: str | None
    prepare: Callable


CASES = []


def case(interface, name, *sizes, peer=None):
    def register(generator):
        prepare = contextlib.contextmanager(generator)
        CASES.extend(Case(interface, name.format(f"{size:,}"), size, peer, prepare) for size in sizes)
        return generator

    return register


@contextlib.contextmanager
def named_objects(count, store=pyobjstore):
    names = [f"item/{index}" for index in range(count)]
    for name in names:
        store.put(np.arange(9), name)
    yield names
    for name in names:
        store.delete(name)


@contextlib.contextmanager
def pickles_in_lmdb():
    """The peer for general values: the fastest small store, with pickle."""
    with opened("LMDB") as lmdb:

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
    with opened("LMDB") as lmdb:
        yield lambda: pyobjstore.put(array), lambda: lmdb.free(lmdb.put(array))


@case("Module", "get and sum, array of {} B", SMALL, MEDIUM, LARGE, peer="LMDB")
def get_array(size):
    array = random_array(size // 8 * 8)
    with opened("LMDB") as lmdb:
        ref, key = pyobjstore.put(array), lmdb.put(array)
        assert np.array_equal(ref.get(), array)
        yield lambda: pyobjstore.get(ref).sum(), lambda: lmdb.get(key).sum()


@case("Module", "get, change an item and sum, array of {} B", SMALL, MEDIUM, LARGE, peer="LMDB and a copy")
def get_and_change(size):
    def change_and_sum(array):
        array[0] = 1
        return array.sum()

    array = random_array(size // 8 * 8)
    with opened("LMDB") as lmdb:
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
    with named_objects(size), opened("LMDB") as lmdb:
        yield (
            lambda: (pyobjstore.put(array, "new"), pyobjstore.delete("new")),
            lambda: lmdb.free(lmdb.put(array)),
        )


@case("Module", "get by name, among {} names", 3_001, peer="LMDB")
def get_named(size):
    with named_objects(size) as names, opened("LMDB") as lmdb:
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


@case("Module", "pickle and load {} Refs", 301)
def pickle_refs(size):
    refs = [pyobjstore.put(index) for index in range(size)]
    yield lambda: pickle.loads(pickle.dumps(refs))


@case("Module", "put and get a list of {} Refs", 301)
def nest_refs(size):
    refs = [pyobjstore.put(index) for index in range(size)]
    yield lambda: pyobjstore.put(refs).get()


@case("Module", "PackedList of {} strings, made and read", 7_001)
def packed_list(size):
    items = [f"path/{index}.png" for index in range(size)]
    yield lambda: list(pyobjstore.PackedList(items))


@case("Module", "SharedArray of {} B, made and filled", SMALL, LARGE, peer="shared_memory")
def shared_array(size):
    yield lambda: pyobjstore.SharedArray((size,), "uint8").array.fill(7), lambda: fill_a_segment(size)


@case("Module", "save and load {} B", SMALL, LARGE, peer="np.save")
def save_and_load(size):
    array = random_array(size)
    ref = pyobjstore.put(array)
    with folder_in_memory() as folder:
        path = Path(folder, "saved.npy")
        yield (
            lambda: (pyobjstore.save(ref, path), pyobjstore.load(path)),
            lambda: (np.save(path, array), np.load(path)),
        )


@case("Module", "explain a dict of {} arrays", 31)
def explain(size):
    value = {index: random_array(80_008) for index in range(size)}
    yield lambda: pyobjstore.explain(value)


@case("Module", "share, pickle, load and call, with {} B", SMALL, LARGE, peer="cloudpickle")
def share(size):
    array = random_array(size)
    yield (
        lambda: pickle.loads(pickle.dumps(pyobjstore.share(len, array)))(),
        lambda: pickle.loads(cloudpickle.dumps(functools.partial(len, array)))(),
    )


@case("Module", "Registry: register and look up {} B", SMALL, LARGE)
def registry(size):
    array, names = random_array(size), pyobjstore.Registry()
    yield lambda: (names.register("value", array), names.lookup("value"))


@case("Module", "ops.load from the cache and call, {} functions", 7)
def load_op(size):
    from pyobjstore import ops

    declarations = [f"float first{index}(const float *x)" for index in range(size)]
    array = np.ones(3, "float32")
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "op.c")
        source.write_text("".join(f"{line} {{ return *x; }}\n" for line in declarations))
        yield lambda: ops.load([source], ";".join(declarations) + ";", cache_dir=folder).first0(array)


def collective_step(group, array, last):
    """Returns whether any rank wants to stop."""
    array[0] = last
    group.allreduce(array, op="max")
    group.broadcast(array, root=0)
    group.barrier()
    return array[0]


def second_rank(name, size):
    array = random_array(8 * size)
    with pyobjstore.Group(name, 1, 2) as group:
        while not collective_step(group, array, False):
            pass


@case("Module", "Group of 2: allreduce, broadcast and barrier, {} floats", 301, 290_003)
def collectives(size):
    name, array = f"corner{size}", random_array(8 * size)
    partner = multiprocessing.get_context("spawn").Process(target=second_rank, args=(name, size))
    partner.start()
    with pyobjstore.Group(name, 0, 2) as group:
        yield lambda: collective_step(group, array, False)
        collective_step(group, array, True)
    partner.join()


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


@contextlib.contextmanager
def named_store():
    store = pyobjstore.Store(f"bench-{os.getpid()}")
    try:
        yield store
    finally:
        store.destroy()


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


@contextlib.contextmanager
def both_pools():
    with (
        pyobjstore.Executor(2) as ours,
        ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as theirs,
    ):
        yield ours, theirs


@case("Executor", "map over {} small tasks", 131, peer="ProcessPoolExecutor")
def small_tasks(size):
    with both_pools() as pools:
        yield tuple(lambda pool=pool: list(pool.map(abs, range(size))) for pool in pools)


@case("Executor", "submit and wait, {} B each way", SMALL, MEDIUM, 2_300_003, peer="ProcessPoolExecutor")
def one_task(size):
    array = random_array(size)
    with both_pools() as pools:
        yield tuple(lambda pool=pool: pool.submit(np.negative, array).result() for pool in pools)


def train(config, data):
    from pyobjstore import trials

    for step in range(config["steps"]):
        trials.report({"step": step, "loss": float(data[step])}, checkpoint={"step": step})


def run_trials(folder, count, steps, engine="local"):
    from pyobjstore import trials

    configs, directory = [{"steps": steps}] * count, tempfile.mkdtemp(dir=folder)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        results = trials.run(
            train, configs, params={"data": np.arange(1e5)}, directory=directory, engine=engine
        )
    assert [trial.status for trial in results] == ["done"] * count
    return directory


def trials_cases(interface, engine):
    @case(interface, "run {} trials of 3 reports with checkpoints", 31)
    def many_trials(size):
        with tempfile.TemporaryDirectory() as folder:
            yield lambda: run_trials(folder, size, 3, engine)

    @case(interface, "run 1 trial of {} reports with checkpoints", 131)
    def many_reports(size):
        with tempfile.TemporaryDirectory() as folder:
            yield lambda: run_trials(folder, 1, size, engine)


trials_cases("Trials", "local")
trials_cases("Trials on Ray", "ray")


@case("Trials", "load {} trials, and to_arrow", 31)
def load_trials(size):
    from pyobjstore import trials

    with tempfile.TemporaryDirectory() as folder:
        directory = run_trials(folder, size, 3)
        yield lambda: trials.load(directory).to_arrow()


def command(*arguments):
    return lambda: subprocess.run(
        [sys.executable, "-m", "pyobjstore", *arguments], check=True, capture_output=True
    )


def store_command(*arguments):
    @case("Command line", f"{' '.join(arguments)}, {{}} objects", 3_001)
    def on_a_store(size):
        with named_store() as store, named_objects(size, store):
            yield command(*arguments, store.info().name)


store_command("ls")
store_command("ls", "--json")
store_command("check")
store_command("rm", "--stranded")


@case("Command line", "trials, {} of them", 31)
def trials_command(size):
    with tempfile.TemporaryDirectory() as folder:
        yield command("trials", run_trials(folder, size, 3))
