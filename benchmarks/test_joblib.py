"""The joblib backend beside loky, joblib's default. Each has one worker a core, already started."""

import os
import sys
import time

import numpy as np
import pytest

from benchmarks.measure import MIB, random_array, stopwatch

WORKERS = len(os.sched_getaffinity(0))
SLICE = 1000


def slice_sum(data, index):
    return float(data[index * SLICE : (index + 1) * SLICE].sum())


def in_parallel(function, calls):
    import joblib

    return joblib.Parallel()(joblib.delayed(function)(*call) for call in calls)


def large_both_ways():
    arrays = [random_array(8 * MIB, seed) for seed in range(16)]
    return lambda: in_parallel(np.negative, zip(arrays)), [-array for array in arrays]


def on_one_array(count):
    data = random_array(256 * MIB)
    calls = [(data, index) for index in range(count)]
    return lambda: in_parallel(slice_sum, calls), [slice_sum(*call) for call in calls]


def on_a_captured_array(count):
    data = random_array(256 * MIB)
    expected = [slice_sum(data, index) for index in range(count)]
    return lambda: in_parallel(lambda index: slice_sum(data, index), zip(range(count))), expected


def tiny(count):
    return lambda: in_parallel(lambda number: -number, zip(range(count))), [-n for n in range(count)]


def grid_search():
    from sklearn.linear_model import Ridge
    from sklearn.model_selection import GridSearchCV

    x = random_array(80_000_000).reshape(-1, 100)
    search = GridSearchCV(Ridge(), {"alpha": [1e4, 0.1, 1e5]}, cv=3, refit=False)
    y = x.sum(axis=1)
    return lambda: [search.fit(x, y).best_params_["alpha"]], [0.1]


def timed_with(backend, workload, *arguments):
    import joblib

    import pyobjstore.joblib

    pyobjstore.joblib.register()
    run, expected = getattr(sys.modules[__name__], workload)(*arguments)
    samples = []
    with joblib.parallel_config(backend, n_jobs=WORKERS):
        in_parallel(time.sleep, [(0.2,)] * 2 * WORKERS)
        for _ in range(6):
            seconds, results = stopwatch(run)
            assert all(np.array_equal(*pair) for pair in zip(results, expected, strict=True))
            samples.append(seconds)
            del results
    return samples[1:]  # the first has the workers' imports


@pytest.mark.parametrize(
    ("name", "workload", "target"),
    [
        ("16 tasks with 8 MiB in and out", ["large_both_ways"], 8),
        ("32 short tasks on one 256 MiB array", ["on_one_array", 32], 2),
        ("2,000 short tasks on one 256 MiB array", ["on_one_array", 2000], 2),
        ("2,000 short tasks whose function captures that array", ["on_a_captured_array", 2000], 1),
        ("20,000 empty tasks", ["tiny", 20_000], 1),
        ("2 empty tasks", ["tiny", 2], 1),
        ("GridSearchCV of Ridge on 80 MB", ["grid_search"], 1),
    ],
    ids=["large", "32", "2000", "captured", "tiny", "latency", "search"],
)
def test_beside_loky(bench, name, workload, target):
    us, loky = (bench.run(backend, timed_with, backend, *workload) for backend in ("pyobjstore", "loky"))
    bench.row(f"joblib: {name}", us, [loky], target=target)
