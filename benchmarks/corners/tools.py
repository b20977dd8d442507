"""What stands on the store."""

import contextlib
import functools
import io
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


def fetch_case(name, make, *sizes):
    @case("Other machines", f"fetch {name}", *sizes)
    def fetch(size):
        from tests.remote.machines import Machine

        with Machine() as origin:
            code = f"server = pyobjstore.serve('127.0.0.1'); kept = {make}; send(kept)"
            message = bytes.fromhex(origin(code, size=size))
            yield lambda: pyobjstore.get(pickle.loads(message))  # the copy is freed, so each call fetches


fetch_case("an array of {} B", "put(data(size))", SMALL, MEDIUM, LARGE)
fetch_case("an object that holds {} Refs", "put([put(index) for index in range(size)])", 301)
fetch_case("a list of {} Refs", "[put(index) for index in range(size)]", 31)
