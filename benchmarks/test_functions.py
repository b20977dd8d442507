"""The Executor beside ProcessPoolExecutor, loky, joblib and Ray tasks. Every pool has one worker a core."""

import contextlib
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

from benchmarks.measure import GIB, MIB, local_ray, random_array, stopwatch, timed, timed_loop, touch_and_free

WORKERS = len(os.sched_getaffinity(0))
SMALL_TASKS, SLICE = 2000, 1000
LARGE_TASKS = 8
EMPTY_TASKS = 5000


def slice_sum(data, index):
    start = index * (len(data) // SMALL_TASKS)
    return float(data[start : start + SLICE].sum())


def negate(data):
    return -data


def nothing():
    pass


def start_up(_):
    time.sleep(0.2)  # long enough for every worker to get one


@contextlib.contextmanager
def started(library):
    """Gives run(function, calls) -> results, and share(array) -> what to pass for it. Workers are up."""
    with contextlib.ExitStack() as stack:
        if library == "joblib":
            import joblib

            # It dumps a large array once, and passes the workers a memory map.
            parallel = stack.enter_context(joblib.Parallel(WORKERS))
            share = np.asarray

            def run(function, calls):
                return parallel(joblib.delayed(function)(*call) for call in calls)

        elif library == "Ray":
            ray = stack.enter_context(local_ray())
            share = ray.put

            def run(function, calls):
                remote = ray.remote(function)
                return ray.get([remote.remote(*call) for call in calls])

        else:
            import pyobjstore

            kind = pyobjstore.Executor if library == "pyobjstore" else ProcessPoolExecutor
            if library == "loky":
                from loky import ProcessPoolExecutor as kind
            pool = stack.enter_context(kind(WORKERS))
            share = pyobjstore.put

            def run(function, calls):
                return [task.result() for task in [pool.submit(function, *call) for call in calls]]

        run(start_up, [(0,)] * 2 * WORKERS)
        yield run, share


def release_warm_memory(library):
    if library == "pyobjstore":
        sys.modules["pyobjstore"].trim()


def small_tasks(library):
    samples = []
    with started(library) as (run, share):

        def put_and_run(data):
            handle = share(data)
            return run(slice_sum, [(handle, index) for index in range(SMALL_TASKS)])

        data = random_array(GIB)
        for _ in range(5 if library == "pyobjstore" else 3):
            data = data + 1  # joblib would recognise the last round's array
            release_warm_memory(library)
            touch_and_free(2 * GIB)
            seconds, results = stopwatch(put_and_run, data)
            assert results == [slice_sum(data, index) for index in range(SMALL_TASKS)]
            samples.append(seconds)
    return samples


def large_tasks(library, distinct):
    samples = []
    with started(library) as (run, _):
        for round_number in range(3 if library == "pyobjstore" else 1):  # the peers take seconds
            arrays = [random_array(64 * MIB, seed=round_number * 100 + n) for n in range(distinct)]
            arrays *= LARGE_TASKS // distinct
            touch_and_free(2 * GIB)
            seconds, results = stopwatch(run, negate, [(array,) for array in arrays])
            assert all(np.array_equal(result, -array) for result, array in zip(results, arrays, strict=True))
            samples.append(seconds / LARGE_TASKS)
            del arrays, results
    return samples


def empty_tasks(library, in_script):
    function = nothing
    if in_script:  # such a function goes by value
        script = vars(sys.modules["__main__"])
        exec("import numpy as np\ndef nothing(): np.ndarray", script)
        function = script["nothing"]
    with started(library) as (run, _):
        return [EMPTY_TASKS / seconds for seconds in timed(lambda: run(function, [()] * EMPTY_TASKS), 5)]


def one_task(library, nbytes):
    function, call = (negate, (random_array(nbytes),)) if nbytes else (nothing, ())
    with started(library) as (run, _):
        assert np.array_equal(run(function, [call])[0], function(*call))
        return timed_loop(lambda: run(function, [call]), rounds=9, seconds=0.1)


def tasks_with_a_scripts_class(library, is_dataclass):
    """ProcessPoolExecutor sends only its name, and finds it because its workers were forked."""
    script = vars(sys.modules["__main__"])
    decorator = "import dataclasses\n@dataclasses.dataclass\n" * is_dataclass
    exec(decorator + "class Point:\n    x: int = 0\n    def norm(self): return 1", script)
    calls = [(script["Point"](),)] * (EMPTY_TASKS // 2)
    with started(library) as (run, _):
        return [len(calls) / seconds for seconds in timed(lambda: run(script["Point"].norm, calls), 3)]


def first_result():
    code = """
import time, numpy
start = time.perf_counter()
import pyobjstore
assert pyobjstore.Executor().submit(abs, -1).result() == 1
print(time.perf_counter() - start)
"""
    return [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5)]


def contend(bench, library, function, *args):
    needs = {"joblib": ["joblib"], "loky": ["loky"], "Ray": ["ray"]}.get(library, [])
    return bench.run(library, function, library, *args, needs=needs)


def test_small_tasks_on_one_array(bench):
    ours = contend(bench, "pyobjstore", small_tasks)
    for peer, target in (("joblib", 2), ("Ray", 5)):
        name = f"2,000 small tasks on 1 GiB, put included, beside {peer}"
        bench.row(name, ours, [contend(bench, peer, small_tasks)], target=target)


def test_tasks_that_take_and_return_64_mib(bench):
    ours = contend(bench, "pyobjstore", large_tasks, LARGE_TASKS)
    for peer, target in (("ProcessPoolExecutor", 10), ("joblib", 2)):
        name = f"A task that takes and returns 64 MiB, beside {peer}"
        bench.row(name, ours, [contend(bench, peer, large_tasks, LARGE_TASKS)], target=target)
    ours, peer = (contend(bench, library, large_tasks, 1) for library in ("pyobjstore", "joblib"))
    bench.row("The same, with one array for every task", ours, [peer], target=2)


def test_empty_tasks(bench):
    kinds = "pyobjstore", "ProcessPoolExecutor"
    ours, peer = (contend(bench, kind, empty_tasks, False) for kind in kinds)
    bench.row("Empty tasks", ours, [peer], unit="/s", target=2.5)


@pytest.mark.parametrize(
    ("name", "workload"),
    [
        ("Empty tasks, defined in a script", (empty_tasks, True)),
        ("Empty tasks that carry a script's class", (tasks_with_a_scripts_class, False)),
        ("Empty tasks that carry a script's dataclass", (tasks_with_a_scripts_class, True)),
    ],
)
def test_a_scripts_definitions(bench, name, workload):
    """loky sends them by value too. ProcessPoolExecutor's forked workers have them already."""
    ours = contend(bench, "pyobjstore", *workload)
    bench.row(f"{name}, beside loky", ours, [contend(bench, "loky", *workload)], unit="/s", target=1.5)
    peer = contend(bench, "ProcessPoolExecutor", *workload)
    bench.row(f"{name}, beside ProcessPoolExecutor", ours, [peer], unit="/s")


def test_one_task_on_an_idle_pool(bench):
    for name, nbytes in (("no argument", 0), ("3 KB each way", 3_000), ("30 KB each way", 30_000)):
        ours, peer = (
            contend(bench, kind, one_task, nbytes) for kind in ("pyobjstore", "ProcessPoolExecutor")
        )
        bench.row(f"Submit one task and wait, {name}", ours, [peer], target=2)


def test_first_result(bench):
    bench.row(
        "Import to first result, beyond numpy's import", bench.run("pyobjstore", first_result), limit=0.3
    )
