"""Four whole jobs, each beside what people use today, with time and peak memory.

BENCH_SCALE=0.05 shrinks them, to check that they work. Memory is read for the whole machine, so run nothing
else meanwhile.
"""

import os
import tempfile
import threading

import pytest

from benchmarks.measure import MIB, proc_bytes, touch_and_free
from benchmarks.whole_jobs import rollouts, search, serving, training

SCALE = float(os.environ.get("BENCH_SCALE", 1))
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def scaled(size):
    return int(size * SCALE)


def memory_in_use():
    """Each page once, whoever maps it: all heaps, and all shared memory, which includes stores."""
    return proc_bytes("/proc/meminfo", "AnonPages", "Shmem", "PageTables")


def with_peak_memory(bench, label, function, *args, **options):
    touch_and_free(scaled(4096 * MIB))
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
    def measure(label, way):
        with in_memory_folder() as scratch:
            return with_peak_memory(bench, label, training.run, way, inputs, scratch, env=ONE_THREAD)

    training.write_images(inputs, scaled(5120))
    us = measure("pyobjstore", "pyobjstore")
    peers = [measure("torch", "torch"), measure("torch, decoded first", "decoded first")]
    for peer in peers:
        assert us.data["losses"] == pytest.approx(peer.data["losses"], rel=1e-5)
    add_rows(bench, "Three epochs on JPEG files, two ranks", us, peers)


def test_search(bench, inputs):
    path = f"{inputs}/x.npy"
    search.write_data(path, scaled(10**9))
    us, loky = (with_peak_memory(bench, name, search.run, name, path) for name in ("pyobjstore", "loky"))
    assert us.data["scores"] == pytest.approx(loky.data["scores"])
    add_rows(bench, "A scikit-learn search on 1 GB", us, [loky])


def test_rollouts(bench):
    def measure(label, function, needs=()):
        return with_peak_memory(bench, label, function, scaled(3000), needs=needs, env=ONE_THREAD)

    us = measure("pyobjstore", rollouts.with_pyobjstore)
    peers = [
        measure("multiprocessing", rollouts.with_multiprocessing),
        measure("Ray", rollouts.with_ray, needs=["ray"]),
    ]
    add_rows(bench, "Actors stream rollouts to a learner", us, peers)


def test_serving(bench):
    def measure(way):
        with in_memory_folder() as folder:
            arguments = way, folder, scaled(512 * MIB), scaled(15_000)
            return with_peak_memory(bench, way, serving.run, *arguments, env=ONE_THREAD)

    us, *peers = map(measure, serving.WAYS)
    job = "Four gunicorn workers, model swapped five times"
    add_rows(bench, job, us, peers)
    bench.row(f"{job}: slowest request", us["slowest"], [peer["slowest"] for peer in peers])
