"""The Executor as a concurrent.futures.Executor, and when things go wrong."""

import asyncio
import concurrent.futures as futures
import ctypes
import faulthandler
import gc
import os
import signal
import sys
import threading
import time
import traceback

import psutil
import pytest

import pyobjstore
from pyobjstore import Executor, WorkerDiedError
from tests.functions.conftest import is_gone
from tests.functions.test_workers import blas_threads
from tests.support import eventually


@pytest.fixture(scope="module")
def pool():
    with Executor(2) as pool:
        yield pool


def segfault():
    faulthandler.disable()
    ctypes.string_at(0)


class Calls:
    """Calls one function when it is pickled, and another when it is loaded."""

    def __init__(self, on_dump=int, on_load=int):
        self.on_dump, self.on_load = on_dump, on_load

    def __reduce__(self):
        self.on_dump()
        return self.on_load, ()


def fail(error):
    raise error


def test_submit_passes_arguments_and_keywords(pool):
    assert pool.submit(lambda a, fn, self: (a, fn, self), 1, fn=2, self=3).result() == (1, 2, 3)


@pytest.mark.parametrize("chunksize", [1, 7])
def test_map_keeps_order(pool, chunksize):
    assert list(pool.map(pow, range(50), [2] * 60, chunksize=chunksize)) == [n * n for n in range(50)]


def test_map_times_out(pool, gate):
    with pytest.raises(futures.TimeoutError):
        next(pool.map(gate.wait, [1], timeout=0.05))


def test_it_works_from_asyncio(pool):
    async def main():
        loop = asyncio.get_running_loop()
        return await asyncio.gather(*(loop.run_in_executor(pool, abs, -n) for n in range(5)))

    assert asyncio.run(main()) == list(range(5))


def test_many_threads_can_submit_and_cancel(pool):
    def submit_some(offset):
        tasks = {n: pool.submit(abs, -n) for n in range(offset, offset + 200)}
        kept = {n: task for n, task in tasks.items() if n % 2 or not task.cancel()}
        assert not futures.wait(tasks.values(), timeout=60).not_done
        return all(task.result() == n for n, task in kept.items())

    with futures.ThreadPoolExecutor(4) as threads:
        assert all(threads.map(submit_some, range(0, 4000, 1000)))


def test_waiting_tasks_can_be_cancelled_and_running_ones_cannot(gate):
    pool = Executor(1)
    running, second, third = (pool.submit(gate.wait, n) for n in range(3))
    eventually(running.running)
    assert second.cancel() and second.cancel() and not running.cancel()
    assert futures.wait([second], timeout=0).done == {second}
    pool.shutdown(wait=False, cancel_futures=True)
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(int)
    gate.open()
    pool.shutdown()
    assert running.result(0) == (0,) and third.cancelled()


def test_shutdown_finishes_the_queue_and_leaves_no_process_thread_or_descriptor():
    pyobjstore.stats()
    me = psutil.Process()
    before = set(me.children(recursive=True)), threading.active_count(), me.num_fds()
    with Executor(2) as pool:
        tasks = [pool.submit(abs, -n) for n in range(20)]
    assert [task.result(0) for task in tasks] == list(range(20))
    assert set(me.children(recursive=True)) <= before[0]
    assert threading.active_count() <= before[1] and me.num_fds() <= before[2]


def test_a_dropped_executor_finishes_its_tasks_and_ends():
    task = Executor(1).submit(os.getpid)
    gc.collect()
    eventually(lambda: is_gone(task.result()))


def test_kill_workers_fails_running_tasks_and_cancels_the_rest(gate):
    pool = Executor(1)
    running, waiting = pool.submit(gate.wait), pool.submit(int)
    eventually(running.running)
    pool.kill_workers()
    assert isinstance(running.exception(0), WorkerDiedError) and waiting.cancelled()


def test_every_new_worker_runs_the_initializer():
    with Executor(1, lambda text: os.environ.update(WORD=text), ["hello"], max_tasks_per_child=2) as pool:
        seen = list(pool.map(lambda _: (os.getpid(), os.environ["WORD"]), range(6)))
    assert len(set(seen)) == 3 and {word for _, word in seen} == {"hello"}


@pytest.mark.parametrize(("initializer", "cause"), [(lambda: 1 / 0, "ZeroDivision"), (segfault, "SIGSEGV")])
def test_a_failing_initializer_breaks_the_executor(initializer, cause):
    with Executor(1, initializer) as pool:
        with pytest.raises(futures.BrokenExecutor, match=cause):
            pool.submit(int).result()
        with pytest.raises(futures.BrokenExecutor):
            pool.submit(int)


@pytest.mark.parametrize("option", ["max_workers", "max_tasks_per_child", "threads_per_worker"])
@pytest.mark.parametrize("value", [0, -1, 1.5, "2"])
def test_a_bad_count_is_refused(option, value):
    with pytest.raises(ValueError, match=option):
        Executor(**{option: value})


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        ((segfault,), "SIGSEGV"),
        ((lambda: os.kill(os.getpid(), signal.SIGKILL),), "SIGKILL"),
        ((lambda: os.kill(os.getpid(), signal.SIGTERM),), "SIGTERM"),
        ((os._exit, 3), "code 3"),
        ((id, Calls(on_load=segfault)), "SIGSEGV"),
        ((lambda: Calls(on_dump=segfault),), "SIGSEGV"),
    ],
)
def test_a_crash_fails_only_its_own_task(pool, gate, task, cause):
    bystander = pool.submit(gate.wait, "safe")
    crashing, later = pool.submit(*task), pool.submit(abs, -1)
    with pytest.raises(WorkerDiedError, match=cause):
        crashing.result()
    assert later.result() == 1
    gate.open()
    assert bystander.result() == ("safe",)


def test_a_worker_killed_while_idle_fails_no_task():
    with Executor(1) as pool:
        pid = pool.submit(os.getpid).result()
        for _ in range(5):
            os.kill(pid, signal.SIGSTOP)
            eventually(lambda pid=pid: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
            task = pool.submit(os.getpid)
            os.kill(pid, signal.SIGKILL)
            assert task.result() != pid
            pid = task.result()


def test_an_exception_carries_the_remote_traceback(pool):
    with pytest.raises(KeyError, match="lost") as caught:
        pool.submit(fail, KeyError("lost")).result()
    assert "in fail\n    raise error" in "".join(traceback.format_exception(caught.value))


class NeedsTwo(Exception):
    def __init__(self, code, reason):
        super().__init__(f"{code}: {reason}")
        self.code, self.lock = code, threading.Lock() if code else None


class Prefixed(Exception):
    def __init__(self, what):
        super().__init__(f"bad {what}")


@pytest.mark.parametrize("code", [0, 7])
def test_an_unpicklable_exception_keeps_its_class_message_and_traceback(pool, code):
    error = pool.submit(lambda: fail(NeedsTwo(code, "no"))).exception()
    assert (type(error), str(error), error.code) == (NeedsTwo, f"{code}: no", code)
    assert "in fail" in str(error.__cause__)


def test_an_exception_that_formats_its_message_does_so_once(pool):
    assert str(pool.submit(lambda: fail(Prefixed("luck"))).exception()) == "bad luck"


def test_an_exception_whose_class_cannot_travel_is_described(pool):
    error = pool.submit(
        lambda: fail(type("Odd", (Exception,), {"lock": threading.Lock()})("why"))
    ).exception()
    assert isinstance(error, pyobjstore.Error) and "Odd: why" in str(error)
    assert "in fail" in str(error.__cause__)


@pytest.mark.parametrize(
    ("task", "kind"),
    [
        ((id, threading.Lock()), pyobjstore.SerializationError),
        ((threading.Lock,), pyobjstore.SerializationError),
        ((id, Calls(on_load=lambda: 1 / 0)), ZeroDivisionError),
        ((lambda: Calls(on_load=lambda: 1 / 0),), ZeroDivisionError),
        ((lambda: Calls(on_load=sys.exit),), SystemExit),
        ((sys.exit, 2), SystemExit),
        ((fail, EOFError()), EOFError),
    ],
)
def test_trouble_on_the_way_fails_only_that_task(pool, task, kind):
    assert isinstance(pool.submit(*task).exception(), kind)
    assert pool.submit(abs, -1).result() == 1


def test_workers_share_the_cores_between_their_thread_pools(monkeypatch):
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    cores = pyobjstore.limits.cpu_count()
    with Executor(cores) as crowded, Executor(1) as alone:
        assert crowded.submit(lambda: (__import__("sklearn"), blas_threads())[1]).result() == {1}
        assert alone.submit(os.getenv, "OMP_NUM_THREADS").result() == str(cores)


def test_a_new_executor_sees_an_edited_module(user_module, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    module = user_module("edited", "def value(): return 1")
    with Executor(1) as pool:
        assert pool.submit(module.value).result() == 1
    before = os.stat(module.__file__).st_mtime_ns
    user_module("edited", "def value(): return 2")
    # In the same second, which is all that Python's bytecode cache looks at.
    os.utime(module.__file__, ns=(time.time_ns(), before // 10**9 * 10**9 + 999_999_999))
    if os.path.exists(module.__spec__.cached):
        os.utime(module.__spec__.cached, ns=(before, before))
    with Executor(1) as pool:
        assert pool.submit(module.value).result() == 2


@pytest.mark.parametrize("preload", ["nmupy", ["json", "nmupy.linalg"], [os], [""], [".json"]])
def test_a_preload_that_names_no_module_is_refused(preload):
    with pytest.raises(pyobjstore.InvalidArgumentError, match="preload"):
        Executor(preload=preload)


@pytest.mark.parametrize(("name", "cause"), [("json.decodre", "decodre"), ("faulty", "ZeroDivision")])
def test_a_preload_that_cannot_be_imported_breaks_the_executor(tmp_path, monkeypatch, name, cause):
    (tmp_path / "faulty.py").write_text("1 / 0")
    monkeypatch.syspath_prepend(tmp_path)
    with Executor(1, preload=[name]) as pool, pytest.raises(futures.BrokenExecutor, match=cause):
        pool.submit(int).result()


def test_preloaded_modules_are_there_before_the_first_task():
    with Executor(1, preload=iter(["colorsys"])) as pool:
        assert pool.submit(lambda: "colorsys" in sys.modules).result()
