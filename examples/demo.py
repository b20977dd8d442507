"""Several workers compute on one large array: first by handle, then by pickling it to each of them."""

import argparse
import multiprocessing
import os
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


def memory_of(pids):
    """PSS counts a shared page once, however many processes map it."""
    return sum(psutil.Process(pid).memory_full_info().pss for pid in pids)


def start_worker(barrier):
    global all_workers
    all_workers = barrier


def worker_pid(_):
    all_workers.wait()
    return os.getpid()


def task(data, seed, pids):
    if isinstance(data, pyobjstore.Ref):
        data = data.get()
    score, finished = best_score(data, seed), time.monotonic()
    # Memory is read while every worker has its data.
    all_workers.wait()
    memory = memory_of(pids)
    all_workers.wait()
    return score, finished, memory


def run(data, expected, send):
    """Give `send(data)` to each worker. Returns the seconds and the memory that the job took."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(WORKERS, spawn, start_worker, (spawn.Barrier(WORKERS, timeout=300),)) as pool:
        pids = [os.getpid(), *pool.map(worker_pid, range(WORKERS))]
        memory_before, start = memory_of(pids), time.monotonic()
        argument = send(data)
        tasks = [pool.submit(task, argument, seed, pids) for seed in range(WORKERS)]
        scores, finished, memory = zip(*(each.result() for each in tasks), strict=True)
    np.testing.assert_allclose(scores, expected)
    return max(finished) - start, max(memory) - memory_before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="1GiB", type=parse_size, help="of the array (default: 1GiB)")
    wanted = parser.parse_args().size
    nbytes = min(wanted, memory_limit() // COPIES_WHILE_PICKLING)
    if nbytes < wanted:
        print(
            f"Pickling {format_size(wanted)} would not fit in this machine's memory, so the array is smaller."
        )

    data = np.random.default_rng(0).random((max(1, nbytes // (8 * COLUMNS)), COLUMNS))
    expected = [best_score(data, seed) for seed in range(WORKERS)]
    print(f"{WORKERS} workers each read all of a {format_size(data.nbytes)} array.\n")
    print(f"{'':12}{'time':>10}{'added memory':>16}")
    figures = []
    for label, send in (("pyobjstore", pyobjstore.put), ("pickling", lambda array: array)):
        seconds, memory = run(data, expected, send)
        print(f"{label:12}{seconds:>8.2f} s{format_size(memory):>16}", flush=True)
        figures.append((seconds, memory))
    time_ratio, memory_ratio = np.divide(figures[1], figures[0])
    print(f"\nResults verified. Pickling took {time_ratio:.1f}x the time and {memory_ratio:.1f}x the memory.")


if __name__ == "__main__":
    main()
