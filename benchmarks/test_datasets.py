"""Each type of value against Ray and a plain array; what is copied against pickle; and PackedList."""

import concurrent.futures
import multiprocessing
import os
import pickle
import random
import threading
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

from benchmarks.dataset_values import COPIED, MANY_PARTS, SHARED
from benchmarks.measure import (
    KIB,
    MIB,
    local_ray,
    private_bytes,
    random_array,
    stopwatch,
    timed,
    timed_loop,
    touch_and_free,
)
from benchmarks.rows import Result

SMALL, LARGE = MIB, 256 * MIB
OBJECTS_READ = {SMALL: 9, LARGE: 3}
PATHS = 5_000_000
WORKERS = 4


def temporary_bytes(function):
    """The peak of private memory during a call. Copies release the GIL, so a thread can watch."""

    def anonymous():
        return int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]) * KIB

    def watch():
        while not done.wait(0.0005):
            readings.append(anonymous())

    readings, done = [anonymous()], threading.Event()
    watcher = threading.Thread(target=watch)
    watcher.start()
    function()
    done.set()
    watcher.join()
    return max(readings) - readings[0]


def read_in_new_process(group, label, library, refs_by_size):
    """Get and read objects that this process has never mapped. One small get first does the imports."""
    get, kind = import_module(library).get, SHARED[group][label]
    import_module(kind.package)

    def get_and_read(ref):
        value = get(ref)
        return value, kind.read(value)

    get_and_read(refs_by_size[SMALL].pop())
    touch_and_free(OBJECTS_READ[LARGE] * LARGE)  # for a get that copies
    figures = {}
    for size, refs in refs_by_size.items():
        before = private_bytes()
        runs = [stopwatch(get_and_read, ref) for ref in refs]
        growth = (private_bytes() - before) / len(refs) / size
        figures[size] = [seconds for seconds, _ in runs], growth, runs[0][1][1]
        del runs
    return figures


def measure_kind(group, label, library, in_new_process, with_plain):
    put, kind = import_module(library).put, SHARED[group][label]
    figures, refs, checksums = {}, {}, {}
    for size in (SMALL, LARGE):
        value = kind.make(import_module(kind.package), size)
        checksums[size] = kind.read(value)
        figures[f"temporary {size}"] = temporary_bytes(lambda value=value: put(value)) / size
        # In turns with a plain array, so that both meet the same state of the machine.
        rivals = {"put": value, "plain": random_array(size)} if with_plain else {"put": value}
        for _ in range(51 if size == SMALL else 21 if with_plain else 3):
            for name, each in rivals.items():
                figures.setdefault(f"{name} {size}", []).append(stopwatch(put, each)[0])
        refs[size] = [put(value) for _ in range(OBJECTS_READ[size] + (size == SMALL))]
    for size, (seconds, growth, checksum) in in_new_process(group, label, library, refs).items():
        assert checksum == checksums[size], label
        figures |= {f"get {size}": seconds, f"private {size}": max(growth, 0)}
    return {f"{label}: {name}": figure for name, figure in figures.items()}


def shared_ours(group):
    def in_new_process(*args):
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(read_in_new_process, *args).result()

    figures = {}
    for label in SHARED[group]:
        figures |= measure_kind(group, label, "pyobjstore", in_new_process, True)
    return figures


def shared_ray(group):
    figures = {}
    with local_ray(object_store_memory=6 * LARGE) as ray:
        # Ray frees objects a little later, so its puts move about its store. All of that should be warm.
        touch_and_free(6 * LARGE)
        ray.put(np.zeros(23 * LARGE // 4, np.uint8))
        task = ray.remote(max_calls=1)(read_in_new_process)
        for label in SHARED[group]:
            figures |= measure_kind(group, label, "ray", lambda *args: ray.get(task.remote(*args)), False)
    return figures


@pytest.mark.parametrize("group", SHARED)
def test_shared_types(bench, group):
    for kind in SHARED[group].values():
        pytest.importorskip(kind.package)
    us, ray = bench.run("pyobjstore", shared_ours, group), bench.run("Ray", shared_ray, group, needs=["ray"])
    for label, kind in SHARED[group].items():
        ray_copies = (ray[f"{label}: private {LARGE}"].value or 0) > 0.5
        for size in (SMALL, LARGE):
            title, get, put = f"{label}, {size // MIB} MiB", f"{label}: get {size}", f"{label}: put {size}"
            target = 20 if ray_copies and size == LARGE else 1
            bench.row(f"{title}: get and read", us[get], [ray[get]], target=target)
            bench.row(f"{title}: put", us[put], [ray[put]], target=None if kind.contiguous else 2)
            if kind.contiguous:
                plain = Result("a plain array", us[f"{label}: plain {size}"].value)
                bench.row(f"{title}: put, against a plain array", us[put], [plain], target=0.7)
        for title, name, limit in (
            ("private after get", "private", 2),
            ("temporary in put", "temporary", 10),
        ):
            share = Result("pyobjstore", 100 * us[f"{label}: {name} {LARGE}"].value)
            bench.row(f"{label}, 256 MiB: {title}", share, unit="%", limit=limit)


def against_pickle(label):
    import pyobjstore

    package, make = (COPIED | MANY_PARTS)[label]
    value = make(import_module(package))
    ways = {
        "ours": lambda: pyobjstore.put(value).get(),
        "pickle": lambda: pickle.loads(pickle.dumps(value, protocol=5)),
    }
    seconds, result = stopwatch(ways["ours"])
    assert (type(result), len(result)) == (type(value), len(value))
    del result
    figures = {name: [] for name in ways}
    for _ in range(2 if seconds > 0.5 else 15):
        for name, way in ways.items():
            figures[name] += timed(way, 1)
    return figures


@pytest.mark.parametrize("label", COPIED | MANY_PARTS)
def test_against_pickle(bench, label):
    pytest.importorskip((COPIED | MANY_PARTS)[label][0])
    figures = bench.run("pyobjstore", against_pickle, label)
    bench.row(
        f"{label}: put and get", figures["ours"], [Result("pickle", figures["pickle"].value)], target=1 / 1.2
    )


def paths():
    return (f"/data/train/class_{index % 1000:04}/image_{index:09}.jpg" for index in range(PATHS))


class Epoch:
    """A dataset of one sample for each worker: its growth in private memory over reading every item."""

    def __init__(self, items):
        self.items = items

    def __len__(self):
        return WORKERS

    def __getitem__(self, _):
        before = own_bytes()
        items = self.items
        assert sum(len(items[index]) for index in range(PATHS)) == PATHS * len(items[0])
        return own_bytes() - before, os.getpid()


def own_bytes():
    """The pages that only this process has: a forked worker's copies, and not what it inherited."""
    return int(Path("/proc/self/smaps_rollup").read_text().partition("Private_Dirty:")[2].split()[0]) * KIB


def loader_growth(packed):
    from torch.utils.data import DataLoader

    import pyobjstore

    items = pyobjstore.PackedList(paths()) if packed else list(paths())
    loader = DataLoader(Epoch(items), batch_size=None, num_workers=WORKERS, multiprocessing_context="fork")
    growths, pids = zip(*loader, strict=True)
    assert len(set(pids)) == WORKERS
    figures = {"growth": sum(growths)}
    indexes = random.Random(0).choices(range(PATHS), k=200_000)
    figures["index"] = [each / len(indexes) for each in timed(lambda: any(items[i] is None for i in indexes))]
    return figures


def test_packed_list(bench):
    pytest.importorskip("torch")
    us, plain = bench.run("pyobjstore", loader_growth, True), bench.run("list", loader_growth, False)
    bench.row("PackedList of 5 million strings: a random index", us["index"], limit=1e-6)
    title = "PackedList of 5 million strings: growth of 4 DataLoader workers"
    bench.row(title, us["growth"], [plain["growth"]], unit="B", target=20)


def small_value():
    import pyobjstore

    value = {"learning_rate": 0.01, "layers": (64, 64), "name": "trial"}
    assert pyobjstore.put(value).get() == value
    return timed_loop(lambda: pyobjstore.put(value).get())


def test_small_value(bench):
    bench.row("A dict of three settings: put and get", bench.run("pyobjstore", small_value))


def save_and_load(path):
    import pyobjstore

    array = random_array(LARGE)
    ref = pyobjstore.put(array)
    figures = {
        "save": timed(lambda: pyobjstore.save(ref, path), 3),
        "load": timed(lambda: pyobjstore.load(path), 3),
    }
    assert (pyobjstore.load(path).get() == array).all()
    return figures


def test_save_and_load(bench, tmp_path):
    us = bench.run("pyobjstore", save_and_load, str(tmp_path / "array.pos"))
    for name in ("save", "load"):
        bench.row(f"{name}, 256 MiB", us[name], nbytes=LARGE)
