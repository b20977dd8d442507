import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest

import pyobjstore
from pyobjstore._tasks.workers import Launcher
from tests.functions.conftest import MIB, is_gone
from tests.support import eventually


def serve(channel):
    for function, args in channel:
        channel.send(function(*args))
        del function, args


def call(worker, function, *args):
    worker.send((function, args))
    return worker.receive()


def blas_threads():
    import threadpoolctl

    return {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}


@pytest.fixture(scope="module")
def launcher():
    with Launcher(preload=[__name__, "numpy.random", "no_such_module"]) as launcher:
        yield launcher


def test_a_worker_has_its_own_environment_and_thread_limit(launcher):
    first = launcher.start(serve, env={"CUDA_VISIBLE_DEVICES": "3"}, threads=2)
    second = launcher.start(serve)
    assert call(first, os.getenv, "CUDA_VISIBLE_DEVICES") == "3"
    assert call(second, os.getenv, "CUDA_VISIBLE_DEVICES") == os.getenv("CUDA_VISIBLE_DEVICES")
    assert (call(first, blas_threads), call(second, blas_threads)) == ({2}, {1})
    assert call(first, os.getpid) == first.pid != second.pid


def test_forked_workers_draw_different_random_numbers(launcher):
    assert len({call(launcher.start(serve), lambda: np.random.random()) for _ in range(3)}) == 3


def test_large_values_and_many_refs_travel_without_tickets(launcher, ledger):
    worker = launcher.start(serve)
    array = np.random.default_rng(0).random(MIB)
    refs = [pyobjstore.put(number) for number in range(3000)]
    total, made = call(worker, lambda a, r: (a + sum(pyobjstore.get(r)), pyobjstore.put("new")), array, refs)
    assert np.array_equal(total, array + sum(range(3000)))
    assert not any(info.tickets for info in ledger.objects())
    worker.kill()
    assert made.get() == "new"
    del refs, total, made
    ledger.wait_until_empty()


def test_what_a_worker_sent_before_it_crashed_is_still_received(launcher):
    def send_and_crash(channel):
        channel.send(np.arange(MIB))
        channel.send("last")
        os.kill(os.getpid(), signal.SIGKILL)

    worker = launcher.start(send_and_crash)
    assert np.array_equal(worker.receive(), np.arange(MIB))
    eventually(lambda: is_gone(worker.pid))
    assert worker.receive() == "last"
    with pytest.raises(pyobjstore.WorkerDiedError, match="SIGKILL"):
        worker.receive()
    assert worker.exitcode == -signal.SIGKILL


def test_unread_messages_in_both_directions_strand_nothing(launcher, ledger):
    worker = launcher.start(lambda channel: channel.send(np.arange(MIB)))
    assert worker.poll(30)
    worker.send(np.arange(MIB))
    worker.kill()
    ledger.wait_until_empty()


def test_threads_of_a_task_can_send_while_another_receives(launcher):
    def chatter(channel):
        for _ in range(3):
            threading.Thread(target=lambda: [channel.send(np.ones(MIB // 8)) for _ in range(5)]).start()
        channel.send(channel.receive())

    worker = launcher.start(chatter)
    assert [worker.receive().sum() for _ in range(15)] == [MIB // 8] * 15
    worker.send("done")
    assert worker.receive() == "done"


def test_kill_ends_descendants_that_detached_and_ignore_sigterm(launcher):
    def detach():
        command = ["sh", "-c", "trap '' TERM; sleep 600 >/dev/null & echo $!"]
        return int(subprocess.check_output(command, start_new_session=True))

    victim, bystander = launcher.start(serve), launcher.start(serve)
    doomed, spared = call(victim, detach), call(bystander, detach)
    victim.kill()
    eventually(lambda: is_gone(doomed))
    assert not is_gone(spared)
    bystander.close()
    eventually(lambda: is_gone(spared))


def test_a_killed_launcher_is_replaced():
    with Launcher() as launcher:
        worker = launcher.start(serve)
        call(worker, int)
        os.kill(launcher.pid, signal.SIGKILL)
        with pytest.raises(pyobjstore.WorkerDiedError, match="SIGKILL"):
            worker.receive()
        assert call(launcher.start(serve), abs, -1) == 1


def test_libraries_that_one_worker_imported_are_preloaded_for_the_next(user_module):
    user_module("own_code", "")

    def report(channel):
        loaded = [name in sys.modules for name in ("colorsys", "own_code")]
        __import__("colorsys"), __import__("own_code")
        channel.send(loaded)

    with Launcher(learn_imports=True) as launcher:
        assert launcher.start(report).receive() == [False, False]
        assert launcher.start(report).receive() == [True, False]


def test_a_library_that_is_imported_after_the_user_sets_a_variable_is_not_preloaded():
    def report(channel):
        loaded = "colorsys" in sys.modules
        os.environ.setdefault("SOME_BACKEND", "torch")
        __import__("colorsys")
        channel.send(loaded)

    with Launcher(learn_imports=True) as launcher:
        assert [launcher.start(report).receive() for _ in range(2)] == [False, False]


def test_an_import_that_starts_a_thread_is_not_forked(tmp_path, monkeypatch):
    source = "import threading\nthread = threading.Timer(600, int)\nthread.daemon = True\nthread.start()"
    (tmp_path / "threaded.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with Launcher(preload=["threaded"]) as launcher:
        assert call(launcher.start(serve), lambda: __import__("threaded").thread.is_alive())


def test_closing_does_not_wait_for_a_slow_preload_and_leaks_no_descriptor(tmp_path, monkeypatch):
    (tmp_path / "slow.py").write_text("import time; time.sleep(600)")
    monkeypatch.syspath_prepend(tmp_path)
    before = psutil.Process().num_fds()
    started = time.monotonic()
    with Launcher(preload=["slow"]) as launcher:
        launcher.start(serve).kill()
        kept = launcher.start(serve)
    assert time.monotonic() - started < 60
    assert is_gone(launcher.pid) and kept.pid is None
    assert psutil.Process().num_fds() <= before


def test_a_launcher_that_ends_before_it_is_asked_gives_a_dead_worker(monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os; os._exit(1)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    class Slow(Launcher):
        def _spawn(self):
            super()._spawn()
            self._process.wait()

    with Slow(["json"]) as launcher, pytest.raises(pyobjstore.WorkerDiedError, match="its launcher ended"):
        launcher.start(print).receive()
