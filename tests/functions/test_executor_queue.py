"""Tasks are sent ahead to a queue that all workers share. No guarantee may suffer for it."""

import concurrent.futures as futures
import copy
import os
import random
import signal
import threading
import time
from collections import Counter

import numpy as np
import pytest

import pyobjstore
from pyobjstore import Executor, WorkerDiedError
from tests.support import eventually, run_script


@pytest.fixture(scope="module")
def pool():
    with Executor(2) as pool:
        yield pool


def record(path, number, crash=False):
    with open(path, "a") as log:
        log.write(f"{number}\n")
    if crash:
        os.kill(os.getpid(), signal.SIGKILL)
    return number


def recorded(path):
    return [int(line) for line in path.read_text().split()]


@pytest.mark.parametrize("padding", [0, 40_000])
def test_short_tasks_do_not_wait_behind_a_long_one(pool, gate, padding):
    long = pool.submit(gate.wait)
    short = [pool.submit(len, bytes(padding)) for _ in range(1000)]
    assert [task.result(30) for task in short] == [padding] * 1000
    assert long.running()


def test_large_calls_reach_every_idle_worker(tmp_path):
    def meet(number, _):
        record(tmp_path / "log", number)
        eventually(lambda: len(recorded(tmp_path / "log")) == 10, timeout=60)

    with Executor(10) as pool:
        assert not any(pool.map(meet, range(10), [bytes(120_000)] * 10))


def test_one_worker_runs_and_finishes_tasks_in_order_around_cancelled_ones(gate, tmp_path):
    def work(number):
        record(tmp_path / "log", number)
        return [number, range(number), np.zeros(20_000)][number % 7 % 3] if number % 5 else 1 / 0

    finished = []
    with Executor(1) as pool:
        pool.submit(gate.wait)
        tasks = [pool.submit(work, number) for number in range(600)]
        assert not any(task.running() for task in tasks)
        assert all(task.cancel() for task in tasks[::4])
        kept = [number for number in range(600) if number % 4]
        for number in kept:
            tasks[number].add_done_callback(lambda _, number=number: finished.append(number))
        gate.open()
    assert recorded(tmp_path / "log") == finished == kept


def test_a_task_runs_once_unless_cancel_said_that_it_would_not(pool, tmp_path):
    choose, tasks, cancelled = random.Random(0), [], set()
    for number in range(3000):
        tasks.append(pool.submit(record, str(tmp_path / "log"), number))
        victim = max(0, number - choose.randrange(8))
        if number % 2 and tasks[victim].cancel():
            cancelled.add(victim)
    assert not futures.wait(tasks, timeout=60).not_done
    assert sorted(recorded(tmp_path / "log")) == sorted(set(range(3000)) - cancelled)
    assert {number for number, task in enumerate(tasks) if task.cancelled()} == cancelled


def test_crashes_amid_queued_tasks_fail_only_their_own(pool, tmp_path):
    tasks = [pool.submit(record, str(tmp_path / "log"), number, number % 50 == 7) for number in range(600)]
    failed = [number for number, task in enumerate(tasks) if task.exception()]
    assert failed == list(range(7, 600, 50))
    assert sorted(recorded(tmp_path / "log")) == list(range(600))


def test_each_kill_from_outside_fails_at_most_one_task_and_repeats_none(tmp_path):
    tasks = []
    with Executor(2) as pool:
        for kill in range(25):
            victim = pool.submit(os.getpid).result()
            numbers = range(len(tasks), len(tasks) + kill * 4)
            tasks += [pool.submit(record, str(tmp_path / "log"), number) for number in numbers]
            os.kill(victim, signal.SIGKILL)
            assert not futures.wait(tasks, timeout=60).not_done
            eventually(lambda victim=victim: not os.path.exists(f"/proc/{victim}"))
    errors = [task.exception() for task in tasks if task.exception()]
    assert len(errors) < 25 and all(isinstance(error, WorkerDiedError) for error in errors)
    runs = Counter(recorded(tmp_path / "log"))
    assert max(runs.values()) == 1 and all(runs[task.result()] for task in tasks if not task.exception())


def test_a_task_that_is_submitted_just_after_a_kill_is_not_failed():
    with Executor(1) as pool:
        for _ in range(20):
            os.kill(pool.submit(os.getpid).result(), signal.SIGKILL)
        assert pool.submit(abs, -1).result() == 1


def test_retiring_workers_leave_the_queued_tasks_to_their_successors():
    with Executor(2, max_tasks_per_child=5) as pool:
        pids = Counter(task.result() for task in [pool.submit(os.getpid) for _ in range(100)])
    assert max(pids.values()) == 5


def test_a_finished_task_cannot_be_cancelled(pool):
    for _ in range(300):
        task = pool.submit(int)
        deadline = time.monotonic() + 30
        while not (task.running() or task.done()):
            assert time.monotonic() < deadline
        assert not task.cancel() and task.result() == 0


def test_callbacks_never_run_in_the_thread_that_waits(pool):
    threads = []
    for _ in range(50):
        task = pool.submit(time.sleep, 0.002)
        task.add_done_callback(lambda _: threads.append(threading.current_thread()))
        was_late = len(threads) > 0
        task.result()
        eventually(lambda: threads)
        assert threads.pop() is not threading.current_thread() or was_late


def test_threads_that_each_wait_for_one_task_get_their_own_results(pool):
    def one_by_one(offset):
        return all(pool.submit(abs, -n).result(30) == n for n in range(offset, offset + 500))

    with futures.ThreadPoolExecutor(3) as threads:
        assert all(threads.map(one_by_one, (0, 1000, 2000)))


def test_interrupts_in_submit_and_result_lose_no_task():
    run_script("""
        import inspect, os, random, signal, pyobjstore
        folder = os.path.dirname(inspect.getfile(pyobjstore.Executor))
        is_armed = False

        def interrupt(_, frame):
            global is_armed
            # No Future survives an interrupt inside its Condition.
            if is_armed and frame.f_code.co_filename.startswith(folder):
                is_armed = False
                raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, interrupt)
        choose, interrupts = random.Random(0), 0
        with pyobjstore.Executor(1) as pool:
            pool.submit(int).result()
            while interrupts < 1000:
                task = None
                try:
                    is_armed = True
                    signal.setitimer(signal.ITIMER_REAL, choose.uniform(1e-6, 1e-4))
                    task = pool.submit(abs, -7)
                    task.result()
                    is_armed = False
                except KeyboardInterrupt:
                    interrupts += 1
                assert task is None or task.result(20) == 7
    """)


def test_a_forked_child_cannot_cancel_its_parents_task(gate):
    run_script(f"""
        import os, time, pyobjstore
        with pyobjstore.Executor(1) as pool:
            pool.submit(lambda: [time.sleep(0.01) for _ in iter(lambda: os.path.exists("{gate.path}"), True)])
            task = pool.submit(abs, -1)
            if not os.fork():
                os._exit(task.cancel())
            status = os.wait()[1]
            open("{gate.path}", "w").close()
            assert (status, task.result()) == (0, 1)
    """)


def test_a_call_with_thousands_of_refs_arrives(pool):
    refs = [pyobjstore.put(number) for number in range(3000)]
    assert pool.submit(lambda refs: sum(pyobjstore.get(refs)), refs).result() == sum(range(3000))


@pytest.mark.parametrize("make", [bytes, bytearray, "x".__mul__, lambda size: np.ones(size, "u1")])
def test_every_size_around_the_largest_packet_goes_both_ways(pool, make):
    for size in range(120 * 1024 - 400, 120 * 1024 + 20, 3):
        assert len(pool.submit(copy.copy, make(size)).result()) == size


ARRAYS = [
    *(np.arange(6).astype(code).reshape(2, 3) for code in [*"?bBhHiIlLqQefdgFDG", ">i4", "M8[s]", "U2", "O"]),
    np.arange(6).reshape(2, 3).T,
    np.arange(6)[::2],
    np.array(3),
    np.zeros((0, 2)),
    np.frombuffer(bytes(16)),
    np.zeros(2, np.dtype("f8", metadata={"unit": "m"})),
]


@pytest.mark.parametrize("array", ARRAYS, ids=lambda array: f"{array.dtype}{array.shape}")
def test_small_arrays_and_numbers_come_back_as_they_went(pool, array):
    item = array.flat[0] if array.size else None
    first, second, number = pool.submit(tuple, [array, array, item]).result()
    assert first is second and first.flags.writeable and first.flags.aligned
    assert np.array_equal(first, array) and (type(number), number) == (type(item), item)
    assert (first.dtype, first.dtype.metadata or None) == (array.dtype, array.dtype.metadata)
    assert first.flags.fnc == array.flags.fnc


def test_a_module_that_is_registered_to_go_by_value_is_current_for_each_task(pool, user_module):
    import cloudpickle

    module = user_module("sent_by_value", "RATE = 0\ndef rate(): return RATE")
    cloudpickle.register_pickle_by_value(module)
    try:
        for module.RATE in (1, 2):
            assert pool.submit(module.rate).result() == module.RATE
            assert pool.submit(lambda: module.RATE).result() == module.RATE
    finally:
        cloudpickle.unregister_pickle_by_value(module)


def test_reprs_say_what_is_running(gate):
    with Executor(1) as pool:
        running, waiting = pool.submit(gate.wait), pool.submit(int)
        eventually(running.running)
        texts = repr(pool), repr(running), repr(waiting)
        gate.open()
    assert texts[0] == "<Executor: 1 of 1 workers started, tasks: 1 running and 1 waiting>"
    assert "running" in texts[1] and "pending" in texts[2] and repr(pool) == "<Executor: shut down>"


def test_calls_and_results_fit_a_kernel_that_allows_only_small_socket_buffers(monkeypatch):
    monkeypatch.setattr("pyobjstore._tasks.executor._queue._SOCKET_BYTES", 8192)  # as net.core.wmem_max would
    sizes = [*range(16_200, 16_400, 5), 40_000, 100_000]
    with Executor(2) as pool:
        assert [len(result) for result in pool.map(bytes, sizes, timeout=30)] == sizes
        assert list(pool.map(len, map(bytes, sizes), timeout=30)) == sizes
        assert pool.submit(lambda _, data: len(data), range(1), bytes(40_000)).result(30) == 40_000


def test_shutdown_ends_workers_that_are_stopped(monkeypatch):
    monkeypatch.setattr("pyobjstore._tasks.executor._manager._EXIT_SECONDS", 0.2)
    with Executor(3) as pool:
        pids = set(pool.map(lambda _: time.sleep(0.02) or os.getpid(), range(9)))
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
    assert not any(os.path.exists(f"/proc/{pid}") for pid in pids)
