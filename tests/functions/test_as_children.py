"""Workers are children of multiprocessing, with their own random state and the parent's pipes and locks."""

import multiprocessing
import os
import signal
import sys

import pytest

import pyobjstore
from pyobjstore import Executor
from tests.support import eventually, run_script

DRAWS = """
import random, sys, numpy as np, pyobjstore
from pyobjstore import trials
%s

def draws(config=None):
    found = {"draws": [str(each()) for each in SOURCES]}
    random.seed(0), np.random.seed(0)  # in a trial, this must not reach the next one
    return found

def distinct(results):
    return {len(set(column)) for column in zip(*(each["draws"] for each in results))}

def seeded():
    seed()
    return [str(each()) for each in SOURCES]

with pyobjstore.Executor(2) as pool:
    function = lambda: {"draws": [str(each()) for each in SOURCES]}
    for task in (function, pyobjstore.share(function)):
        assert distinct([pool.submit(task).result() for _ in range(6)]) == {6}
    assert pool.submit(seeded).result() == seeded()
results = trials.run(draws, [{}] * 6, directory=sys.argv[1], progress=False, raise_on_failure=True)
assert distinct([each.metrics for each in results]) == {6}
"""


def test_tasks_and_trials_draw_different_numbers_and_obey_a_seed(tmp_path):
    sources = """
shared = np.random.Generator(np.random.get_bit_generator())
SOURCES = [random.random, np.random.rand, lambda gauss=random.gauss: gauss(0, 1), shared.random]
seed = lambda: (random.seed(1), np.random.seed(1))
"""
    run_script(DRAWS % sources, tmp_path)


@pytest.mark.integration
def test_so_do_those_that_draw_through_scipy_and_torch(tmp_path):
    pytest.importorskip("torch")
    sources = """
import torch
from scipy.stats import norm, uniform
generator = torch.default_generator
SOURCES = [norm.rvs, uniform(0, 2).rvs, lambda: torch.rand(1, generator=generator).item()]
seed = lambda: (np.random.seed(1), torch.manual_seed(1))
"""
    run_script(DRAWS % sources, tmp_path, timeout=180)


def identity():
    me, parent = multiprocessing.current_process(), multiprocessing.parent_process()
    return (
        me.name,
        sys.argv,
        parent.pid,
        parent.is_alive(),
        bytes(me.authkey),
        multiprocessing.get_start_method(),
    )


def test_a_worker_knows_its_parent(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "--rate", "é 0.5"])
    monkeypatch.setattr(sys, "path", sys.path + [f"/nowhere/{n:0120}" for n in range(1200)])
    with Executor(1, max_tasks_per_child=1, mp_context=multiprocessing.get_context("spawn")) as pool:
        first, second = (pool.submit(identity).result() for _ in range(2))
    assert first[1:] == (sys.argv, os.getpid(), True, multiprocessing.current_process().authkey, "spawn")
    assert first[0].startswith("Worker-") and first[0] != second[0]


def test_pipes_sockets_and_proxies_work_as_arguments_params_and_results(tmp_path):
    run_script(
        """
        import multiprocessing, socket, sys, pyobjstore
        from pyobjstore import trials

        def tell(config, ends):
            ends["pipe"].send(config["n"]), ends["list"].append(config["n"]), ends["socket"].send(b"x")

        def open_pipe():
            reader, writer = multiprocessing.Pipe(False)
            writer.send("back")
            return reader

        (reader, writer), (near, far) = multiprocessing.Pipe(False), socket.socketpair()
        with multiprocessing.get_context("fork").Manager() as manager, pyobjstore.Executor(1) as pool:
            ends = {"pipe": writer, "list": manager.list(), "socket": far}
            pool.submit(tell, {"n": 0}, ends).result()
            list(pool.map(tell, [{"n": 1}, {"n": 2}], [ends] * 2, chunksize=2))
            configs = [{"n": n} for n in range(3, 7)]
            trials.run(tell, configs, params={"ends": ends}, directory=sys.argv[1], raise_on_failure=True)
            assert sorted(reader.recv() for _ in range(7)) == sorted(ends["list"]) == list(range(7))
            assert near.recv(9) == b"x" * 7 and pool.submit(open_pipe).result().recv() == "back"
        """,
        tmp_path,
    )


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_the_reader_of_a_pipe_sees_its_end_after_the_task(gate, is_cancelled):
    reader, writer = multiprocessing.Pipe(False)
    with Executor(1) as pool:
        pool.submit(gate.wait)
        task = pool.submit(id, writer)
        writer.close()
        assert not is_cancelled or task.cancel()
        gate.open()
        assert reader.poll(20)
        with pytest.raises(EOFError):
            reader.recv()


def test_a_descriptor_is_never_stored(tmp_path):
    with open(tmp_path / "log", "w+") as log:
        for value, cause in ((multiprocessing.Pipe()[0], "end of a pipe"), (log, "open for writing")):
            for store in (pyobjstore.put, lambda value: pyobjstore.share(id, value)):
                with pytest.raises(pyobjstore.SerializationError, match=f"the item 'it'.*{cause}"):
                    store({"it": value})


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_locks_queues_events_and_values_work_in_initargs(method):
    output = run_script(f"""
        import atexit, multiprocessing, os, pyobjstore
        atexit.register(print, "only the parent runs this")
        context = multiprocessing.get_context({method!r})

        def keep(*given):
            global lock, queue, event, count, cells, ready
            (lock, queue, event, count, cells), ready = given, True

        class Job:
            def work(self, n):
                event.wait()
                with lock:
                    count.value += ready
                cells[n] = n
                queue.put(n)

        pyobjstore.serialize(Job)  # a fork of this process then knows the class
        lock, queue, event, count = context.Lock(), context.Queue(), context.Event(), context.Value("i")
        cells = context.RawArray("d", 20)
        with pyobjstore.Executor(2, keep, (lock, queue, event, count, cells), max_tasks_per_child=7) as pool:
            results = pool.map(Job().work, range(20))
            event.set()
            list(results)
        assert count.value == 20 and list(cells) == [*range(20)]
        assert sorted(queue.get(timeout=20) for _ in cells) == [*range(20)]
    """)
    assert output == "only the parent runs this\n"


def test_a_lock_that_only_a_fork_can_have_is_refused_as_an_argument():
    with Executor(1) as pool, pytest.raises(TypeError, match=r'argument 1 of id: .*get_context\("spawn"\)'):
        pool.submit(id, multiprocessing.get_context("fork").Lock()).result()


def test_a_worker_does_not_remove_the_parents_shared_memory():
    run_script("""
        import pyobjstore
        from multiprocessing.shared_memory import SharedMemory
        memory = SharedMemory(create=True, size=1)
        with pyobjstore.Executor(1) as pool:
            pool.submit(lambda memory: memory.buf.__setitem__(0, 7), memory).result()
        again = SharedMemory(memory.name)
        assert again.buf[0] == 7
        memory.unlink()
    """)


def test_a_spawned_child_finds_the_script_without_running_it_again():
    output = run_script("""
        import multiprocessing, sqlite3, pyobjstore
        print("top")

        def connect():
            global DATABASE
            DATABASE = sqlite3.connect(":memory:")

        def set_scale(scale):
            global SCALE
            SCALE = scale

        def scaled(n):
            return SCALE * n

        def task():
            with multiprocessing.get_context("spawn").Pool(1, set_scale, [3]) as pool:
                return pool.map(scaled, DATABASE.execute("select 2").fetchone())

        with pyobjstore.Executor(1, connect) as pool:
            print(pool.submit(task).result())
    """)
    assert output == "top\n[6]\n"


def test_a_stopped_idle_worker_holds_nothing_up():
    with Executor(2) as pool:
        stopped = pool.submit(os.getpid).result()
        os.kill(stopped, signal.SIGSTOP)
        assert stopped not in {pool.submit(os.getpid).result(20) for _ in range(20)}
        os.kill(stopped, signal.SIGCONT)
        assert list(pool.map(abs, range(-50, 0))) == list(range(50, 0, -1))


def test_terminate_workers_sends_sigterm_and_cancels_the_rest(gate):
    with Executor(1) as pool:
        running, waiting = pool.submit(gate.wait), pool.submit(int)
        eventually(running.running)
        pool.terminate_workers()
        assert "SIGTERM" in str(running.exception(20)) and waiting.cancelled()
        with pytest.raises(RuntimeError, match="after shutdown"):
            pool.submit(int)


def test_tasks_and_trials_run_under_gevent_and_let_other_greenlets_run(tmp_path):
    run_script(
        """
        from gevent import monkey; monkey.patch_all()
        import gevent, multiprocessing, os, sys, numpy as np, pyobjstore
        from pyobjstore import trials
        gate = sys.argv[1] + "/gate"

        def wait():
            while not os.path.exists(gate):
                pass

        with pyobjstore.Executor(2) as pool:
            gevent.spawn_later(0.5, os.mkdir, gate)
            pool.submit(wait).result()
            greenlets = [gevent.spawn(lambda n=n: pool.submit(np.full, 10**n, n).result()) for n in range(7)]
            assert [each.get()[-1] for each in greenlets] == list(range(7))
        train = lambda config: trials.report({"a": 1}, checkpoint=np.ones(10**5))
        results = trials.run(train, [{}] * 20, directory=sys.argv[1] + "/run", raise_on_failure=True)
        assert [each.checkpoint.sum() for each in results] == [10**5] * 20
        """,
        tmp_path,
    )
