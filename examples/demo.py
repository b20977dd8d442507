"""Several workers compute on one large array: by handle, with and without a copy, and then by pickling it."""

import argparse
import contextlib
import multiprocessing
import os
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import psutil

import pyobjstore
from pyobjstore.limits import format_size, memory_limit, parse_size

WORKERS = 3
COLUMNS = 256
COPIES_WHILE_PICKLING = 8


def best_score(data, seed):
    """The job: score every row with one random linear model."""
    weights = np.random.default_rng(seed).standard_normal(COLUMNS)
    return float(np.einsum("rc,c->r", data, weights).max())


@contextlib.contextmanager
def watching_memory(pids):
    """Gives a list of readings, which grows. PSS counts a shared page once, however many processes map it."""
    processes, readings, done = list(map(psutil.Process, pids)), [], threading.Event()

    def read():
        readings.append(sum(process.memory_full_info().pss for process in processes))

    def watch():
        while not done.wait(0.1):
            read()

    read()
    (watcher := threading.Thread(target=watch)).start()
    try:
        yield readings
    finally:
        done.set()
        watcher.join()
    read()


def start_worker(barrier):
    global all_workers
    all_workers = barrier


def worker_pid(_):
    all_workers.wait()
    return os.getpid()


def task(data, seed):
    global kept  # until memory has been read
    kept = data.get() if isinstance(data, pyobjstore.Ref) else data
    score = best_score(kept, seed)
    all_workers.wait()
    return score


def run(rows, place, send):
    """Makes the data within `place`, and sends it to each worker. Returns two times and the peak memory."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(WORKERS, spawn, start_worker, (spawn.Barrier(WORKERS, timeout=300),)) as pool:
        pids = [os.getpid(), *pool.map(worker_pid, range(WORKERS))]
        with watching_memory(pids) as memory:
            with place():
                data = np.random.default_rng(0).random((rows, COLUMNS))
            start = time.monotonic()
            argument = send(data)
            sent = time.monotonic()
            scores = list(pool.map(task, [argument] * WORKERS, range(WORKERS)))
            finished = time.monotonic()
    np.testing.assert_allclose(scores, [best_score(data, seed) for seed in range(WORKERS)])
    return sent - start, finished - start, max(memory) - memory[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="1GiB", type=parse_size, help="of the array (default: 1GiB)")
    wanted = parser.parse_args().size
    nbytes = min(wanted, memory_limit() // COPIES_WHILE_PICKLING)
    if nbytes < wanted:
        print(
            f"Pickling {format_size(wanted)} would not fit in this machine's memory, so the array is smaller."
        )

    rows = max(1, nbytes // (8 * COLUMNS))
    print(f"{WORKERS} workers each read all of a {format_size(rows * 8 * COLUMNS)} array.\n")
    print(f"{'':24}{'in all':>10}{'put':>12}{'peak memory':>14}")
    pyobjstore.put(None)  # opens the store
    figures = []
    for label, place, send in (
        ("pyobjstore, allocating", pyobjstore.allocating, pyobjstore.put),
        ("pyobjstore", contextlib.nullcontext, pyobjstore.put),
        ("pickling", contextlib.nullcontext, lambda array: array),
    ):
        put_seconds, seconds, memory = run(rows, place, send)
        put_time = f"{put_seconds * 1000:.1f} ms" if send is pyobjstore.put else "-"
        print(f"{label:24}{seconds:>8.2f} s{put_time:>12}{format_size(memory):>14}", flush=True)
        figures.append((seconds, memory))
        pyobjstore.trim()  # or the next run would find its memory ready
    time_ratio, memory_ratio = np.divide(figures[-1], figures[0])
    print(f"\nResults verified. Pickling took {time_ratio:.1f}x the time and {memory_ratio:.1f}x the memory.")


if __name__ == "__main__":
    main()
