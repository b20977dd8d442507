"""The Executor in whole programs: scripts without a guard, signals, and tasks with children."""

import os
import signal
import subprocess
import sys

import pytest

from tests.functions.conftest import is_gone
from tests.support import eventually, fresh_env, run_script, start_script

UNGUARDED = """
import dataclasses, pyobjstore
print("top")
SCALE = 2

@dataclasses.dataclass
class Point:
    x: int

def scaled(point):
    return Point(point.x * SCALE)

pool = pyobjstore.Executor(1)
assert pool.submit(scaled, Point(2)).result() == Point(4)
SCALE = 3
assert pool.submit(lambda: scaled(Point(2))).result() == Point(6)
pool.submit(print, "finished at exit")
"""


def test_a_script_needs_no_guard_and_its_tasks_finish_at_exit():
    assert sorted(run_script(UNGUARDED).splitlines()) == ["finished at exit", "top"]


def test_functions_without_a_file_work_as_in_a_notebook():
    output = subprocess.check_output(
        [sys.executable], input=UNGUARDED, text=True, env=fresh_env(), timeout=60
    )
    assert "finished at exit" in output


def test_tasks_of_a_script_see_the_globals_that_its_initializer_set():
    run_script("""
        import pyobjstore
        MODEL, CACHE, CALLS = None, {}, 0

        def load(name):
            global MODEL, CALLS
            MODEL, CACHE["ready"], CALLS = name, True, 10

        def predict():
            global CALLS
            CALLS += 1
            return MODEL, CACHE, CALLS

        with pyobjstore.Executor(1, load, ["m"]) as pool:
            assert pool.submit(predict).result() == ("m", {"ready": True}, 11)
            assert pool.submit(predict).result() == ("m", {"ready": True}, 12)
        assert (MODEL, CACHE, CALLS) == (None, {}, 0)
    """)


def test_a_scripts_large_global_is_current_for_each_task_and_then_released():
    run_script("""
        import numpy as np, pyobjstore, time
        DATA = np.zeros(2**18)

        def total():
            return DATA.sum()

        with pyobjstore.Executor(1) as pool:
            for value in range(3):
                DATA[5] = value
                assert pool.submit(total).result() == value
            while pyobjstore.stats().objects:
                time.sleep(0.01)
    """)


def test_tasks_can_use_joblib_multiprocessing_and_executors_of_their_own():
    output = run_script("""
        import multiprocessing, os, joblib, pyobjstore

        def square(n):
            return n * n

        def nested():
            with multiprocessing.get_context("fork").Pool(1) as forked:
                assert forked.map(square, [3]) == [9]
            with pyobjstore.Executor(1) as inner:
                assert inner.submit(square, pyobjstore.put(4)).result() == 16
            return joblib.Parallel(2)(joblib.delayed(os.getpid)() for _ in range(4))

        with pyobjstore.Executor(1) as pool:
            print(*pool.submit(nested).result())
    """)
    assert len(output.split()) == 4 and all(is_gone(int(pid)) for pid in output.split())


@pytest.mark.integration
def test_a_task_can_run_a_data_loader():
    pytest.importorskip("torch")
    run_script("""
        import pyobjstore

        def epoch():
            import torch
            loader = torch.utils.data.DataLoader(range(10), batch_size=2, num_workers=1)
            return sum(int(batch.sum()) for batch in loader), torch.get_num_threads()

        with pyobjstore.Executor(threads_per_worker=1) as pool:
            assert pool.submit(epoch).result() == (45, 1)
    """)


BUSY = """
    import os, subprocess, sys, time, pyobjstore

    def work():
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        print(os.getppid(), os.getpid(), child.pid)
        time.sleep(600)

    if sys.argv[1] == "bare":
        pool = pyobjstore.Executor(1)
        pool.submit(work).result()
    with pyobjstore.Executor(1) as pool:
        tasks = [pool.submit(work) for _ in range(3)]
        if sys.argv[1] == "result":
            tasks[0].result()
"""


@pytest.mark.parametrize(
    ("number", "waits_in"),
    [(signal.SIGKILL, "result"), (signal.SIGINT, "result"), (signal.SIGINT, "exit"), (signal.SIGINT, "bare")],
)
def test_workers_and_their_children_end_with_the_parent(number, waits_in):
    def allow_ctrl_c():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    options = {"start_new_session": True, "stderr": subprocess.PIPE, "preexec_fn": allow_ctrl_c}
    with start_script(BUSY, waits_in, **options) as parent:
        try:
            pids = [int(pid) for pid in parent.stdout.readline().split()]
            os.killpg(parent.pid, number)
            errors = parent.communicate(timeout=30)[1]
        finally:
            parent.kill()
    assert len(pids) == 3
    eventually(lambda: all(map(is_gone, pids)))
    assert errors.count("Traceback") == (number == signal.SIGINT)


def test_a_forked_child_neither_uses_nor_ends_its_parents_executor():
    run_script("""
        import os, sys, pyobjstore
        with pyobjstore.Executor(1) as pool:
            worker = pool.submit(os.getpid).result()
            if not (child := os.fork()):
                try:
                    pool.submit(int)
                except RuntimeError as error:
                    sys.exit("fork" not in str(error))
            assert os.waitpid(child, 0)[1] == 0
            assert pool.submit(os.getpid).result() == worker
    """)


def test_every_change_to_a_scripts_function_reaches_the_next_task():
    run_script("""
        import pyobjstore
        BASE, ITEMS = 1, (0, [0])

        def helper(step=1):
            return BASE + step

        def task():
            return helper()

        def counter():
            count = 0
            def add():
                nonlocal count
                count += 1
                return count
            return add

        with pyobjstore.Executor(1) as pool:
            def run(*call):
                return pool.submit(*call).result()

            assert run(task) == run(task) == 2
            BASE = 10
            assert run(task) == 11
            helper.__defaults__ = (5,)
            assert run(task) == 15
            def helper():
                return ITEMS[1][0]
            assert run(task) == 0
            ITEMS[1][0] = 7
            assert run(task) == 7
            def bump():
                global BASE
                BASE += 1
                return BASE
            assert [run(bump) for _ in range(3)] == [11] * 3
            add = counter()
            assert (run(add), run(add), add(), run(add)) == (1, 1, 1, 2)
    """)


def test_a_scripts_cached_functions_and_properties_reach_workers():
    output = run_script("""
        import functools, pyobjstore

        @functools.lru_cache(maxsize=50)
        def fibonacci(n):
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

        class Model:
            @functools.cached_property
            def size(self):
                return fibonacci(80), fibonacci.cache_info().maxsize

            @functools.cache
            def twice(self, x):
                return 2 * x

        def task():
            model = Model()
            return model.size is model.size, *model.size, model.twice(2)

        with pyobjstore.Executor(1) as pool:
            print(pool.submit(fibonacci, 10).result(), pool.submit(pyobjstore.share(fibonacci), 10).result())
            print(*pool.submit(task).result())
            print(*pool.submit(pyobjstore.share(task)).result())
    """)
    assert output.splitlines() == ["55 55", *["True 23416728348467685 50 4"] * 2]
