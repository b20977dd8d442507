"""What stands on the store."""

import contextlib
import functools
import multiprocessing
import pickle
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import cloudpickle
import numpy as np

import pyobjstore
from benchmarks.corners.case import LARGE, MEDIUM, SMALL, case
from benchmarks.corners.store import fill_a_segment
from benchmarks.measure import random_array
from benchmarks.stores import folder_in_memory
from pyobjstore import ops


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


def op_with(functions):
    """Its source, and its declarations."""
    declarations = [f"float first{index}(const float *x)" for index in range(functions)]
    return "".join(f"{line} {{ return *x; }}\n" for line in declarations), ";".join(declarations) + ";"


@case("Ops", "load from the cache and call, {} functions", 7)
def load_op(size):
    (text, declarations), array = op_with(size), np.ones(3, "float32")
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "op.c")).write_text(text)
        yield lambda: ops.load([source], declarations, cache_dir=folder).first0(array)


@case("Ops", "load_inline from the cache and call, {} functions", 7, 71)
def load_inline_op(size):
    op, array = op_with(size), np.ones(3, "float32")
    with tempfile.TemporaryDirectory() as folder:
        yield lambda: ops.load_inline(*op, cache_dir=folder).first0(array)


@case("Ops", "load_inline from a cold cache, {} functions", 7, 71)
def compile_inline_op(size):
    with tempfile.TemporaryDirectory() as folder:
        yield lambda: ops.load_inline(*op_with(size), cache_dir=tempfile.mkdtemp(dir=folder))


@case("Ops", "pickle a Library, load and call, {} functions", 7, 71)
def pickle_op(size):
    array = np.ones(3, "float32")
    with tempfile.TemporaryDirectory() as folder:
        library = ops.load_inline(*op_with(size), cache_dir=folder)
        yield lambda: pickle.loads(pickle.dumps(library)).first0(array)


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


def on_both_backends(function, arguments):
    import joblib

    from pyobjstore.joblib import register

    register()
    calls = [joblib.delayed(function)(argument) for argument in arguments]
    return tuple(lambda name=name: joblib.Parallel(2, name)(calls) for name in ("pyobjstore", "loky"))


@case("joblib", "{} small tasks", 7, 1_301, peer="loky")
def small_joblib_tasks(size):
    yield on_both_backends(abs, range(size))


@case("joblib", "7 tasks, {} B each way", SMALL, MEDIUM, 2_300_003, peer="loky")
def joblib_arrays(size):
    yield on_both_backends(np.negative, [random_array(size, seed) for seed in range(7)])
