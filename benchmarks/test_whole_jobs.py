"""Four whole jobs, each beside what people use today, with time and peak memory.

BENCH_SCALE=0.05 shrinks them, to check that they work. Memory is read for the whole machine, so run nothing
else meanwhile.
"""

import os
import tempfile
import threading

import numpy as np
import pytest

from benchmarks.measure import GIB, MIB, proc_bytes, touch_and_free
from benchmarks.rows import Result
from benchmarks.whole_jobs import rollouts, search, serving, training

ROUNDS = 3
SCALE = float(os.environ.get("BENCH_SCALE", 1))
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def scaled(size):
    return int(size * SCALE)


def memory_in_use():
    """Each page once, whoever maps it: all heaps, and all shared memory, which includes stores."""
    return proc_bytes("/proc/meminfo", "AnonPages", "Shmem", "PageTables")


def with_peak_memory(bench, label, function, *args, **options):
    touch_and_free(scaled(6 * GIB))
    readings, finished = [memory_in_use()], threading.Event()

    def watch():
        while not finished.wait(0.01):
            readings.append(memory_in_use())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        result = bench.run(label, function, *args, **options)
    finally:
        finished.set()
        watcher.join()
    if result.data:
        result.data["memory"] = max(readings) - readings[0]
    return result


def in_turns(measure, ways):
    """For each way, a Result with a sample of each figure from each round."""
    rounds = [[measure(way) for way in ways] for _ in range(ROUNDS)]
    return [
        Result(first.label, first.data and {key: [run.data[key] for run in runs] for key in first.data})
        for first, runs in zip(rounds[0], zip(*rounds, strict=True), strict=True)
    ]


def add_rows(bench, job, us, peers):
    bench.row(job, us["seconds"], [peer["seconds"] for peer in peers])
    bench.row(f"{job}: peak memory", us["memory"], [peer["memory"] for peer in peers], unit="B")


def in_memory_folder():
    """A peer's files are quickest here, and count as memory just as a store does."""
    return tempfile.TemporaryDirectory(dir="/dev/shm")


@pytest.fixture
def inputs():
    with tempfile.TemporaryDirectory() as folder:
        yield folder


def test_training(bench, inputs):
    def measure(way):
        with in_memory_folder() as scratch:
            return with_peak_memory(bench, way, training.run, way, inputs, scratch, env=ONE_THREAD)

    training.write_images(inputs, scaled(5120))
    us, *peers = in_turns(measure, ["pyobjstore", "torch", "torch, decoded first"])
    for peer in peers:
        np.testing.assert_allclose(us.data["losses"], peer.data["losses"], rtol=1e-5)
    add_rows(bench, "Three epochs on JPEG files, two ranks", us, peers)


def test_search(bench, inputs):
    path = f"{inputs}/x.npy"
    search.write_data(path, scaled(10**9))
    us, loky = in_turns(
        lambda way: with_peak_memory(bench, way, search.run, way, path), ["pyobjstore", "loky"]
    )
    np.testing.assert_allclose(us.data["scores"], loky.data["scores"], rtol=1e-6)
    add_rows(bench, "A scikit-learn search on 1 GB", us, [loky])


def test_rollouts(bench):
    def measure(way):
        needs = ["ray"] if way == "Ray" else []
        return with_peak_memory(bench, way, rollouts.WAYS[way], scaled(3000), needs=needs, env=ONE_THREAD)

    us, *peers = in_turns(measure, rollouts.WAYS)
    add_rows(bench, "Actors stream rollouts to a learner", us, peers)


def test_serving(bench):
    def measure(way):
        with in_memory_folder() as folder:
            arguments = way, folder, scaled(512 * MIB), scaled(15_000)
            return with_peak_memory(bench, way, serving.run, *arguments, env=ONE_THREAD)

    us, *peers = in_turns(measure, serving.WAYS)
    job = "Four gunicorn workers, model swapped five times"
    add_rows(bench, job, us, peers)
    bench.row(f"{job}: slowest request", us["slowest"], [peer["slowest"] for peer in peers])
