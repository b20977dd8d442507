"""Queue: what its messages are, how long they live, and how its callers wait."""

import contextlib
import copy
import datetime
import logging
import multiprocessing
import os
import pickle
import queue
import random
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import pytest

import pyobjstore
from pyobjstore import Queue, ShutDown
from pyobjstore._system.binding import lib
from tests.crash import payloads
from tests.crash.lock import die_in_lock, stopped_in_lock
from tests.store.helpers import KIB, MIB, SIZES, ask, kill, pattern, spill_files, tmpfs, with_mounts
from tests.support import eventually, run_script, start_script


def is_empty(store):
    stats = store.stats()
    return stats.objects == stats.used_bytes == stats.spilled_objects == 0


def test_any_value_comes_out_as_it_went_in_and_in_order(store):
    values = [None, 7, "text", b"", b"x" * 50_000, list(range(9000)), {"a": (1.5, {2})}, Fraction(1, 3)]
    values += [datetime.date(2020, 2, 29), ValueError]
    arrays = [*map(pattern, SIZES), np.arange(60).reshape(6, 10)[::2, ::3], np.empty((0, 3)), np.float32(2)]
    q = Queue(store=store)
    for value in [*values, *arrays, {"arrays": arrays}]:
        q.put(value)
    assert q.qsize() == len(values) + len(arrays) + 1
    assert [q.get() for _ in values] == values
    for got in [[q.get() for _ in arrays], q.get()["arrays"]]:
        assert all(a.dtype == b.dtype and np.array_equal(a, b) for a, b in zip(got, arrays, strict=True))
    assert q.empty()


@pytest.mark.parametrize("size", SIZES[:4])
def test_a_message_is_a_snapshot_and_outlives_its_queue(store, size):
    q, array = Queue(store=store), pattern(size)
    q.put(array)
    q.put(array)
    array[:] = 0
    first, second = q.get(), q.get()
    first[:] = 1
    del q
    store.put(pattern(size, 1))
    assert np.array_equal(second, pattern(size)) and (first == 1).all()


def test_a_message_keeps_the_refs_and_queues_inside_it(store):
    requests, replies = Queue(store=store), Queue(store=store)
    replies.put("early")
    requests.put((store.put("inner"), replies))
    del replies
    ref, replies = requests.get()
    assert (ref.get(), replies.get()) == ("inner", "early")
    del ref, replies, requests
    assert is_empty(store)


def test_messages_are_freed_with_the_last_handle(store):
    q = Queue(store=store)
    for size in SIZES[:4]:
        q.put(pattern(size))
    pickled = pickle.dumps(q)
    del q
    assert pickle.loads(pickled).qsize() == 4
    assert is_empty(store)
    with pytest.raises(pyobjstore.ObjectNotFoundError, match="gone"):
        pickle.loads(pickled).get()


def test_a_value_that_cannot_be_stored_leaves_the_queue_as_it_was(store):
    q = Queue(1, store)
    with pytest.raises(pyobjstore.SerializationError):
        q.put([1, threading.Lock()])
    assert q.empty() and store.stats().objects == 1


class CountsItsPickles:
    count = 0

    def __reduce__(self):
        self.count += 1
        return int, ()


def test_a_put_that_waits_pickles_its_value_once(store):
    q, value = Queue(1, store), CountsItsPickles()
    q.put("first")
    threading.Timer(0.15, q.get).start()
    q.put(value)
    assert value.count == 1 and q.get() == 0


def test_it_behaves_like_a_deque_whatever_the_calls(small_store):
    draw = random.Random(0)
    q, expected = Queue(9, small_store), deque()
    for seed in range(1, 1500):
        if draw.random() < 0.52:
            with pytest.raises(queue.Full) if len(expected) == 9 else contextlib.nullcontext():
                q.put_nowait(payloads.make(seed, payloads.draw_length(draw)))
                expected.append(seed)
        else:
            with contextlib.nullcontext() if expected else pytest.raises(queue.Empty):
                assert payloads.seed_of(q.get_nowait()) == expected.popleft()
        assert (q.qsize(), q.empty(), q.full()) == (len(expected), not expected, len(expected) == 9)


@pytest.mark.parametrize("value", [1, [1], Fraction(1), pattern(MIB)], ids=lambda value: type(value).__name__)
def test_timeouts_raise_the_standard_errors_and_leave_nothing(store, value):
    q, began = Queue(1, store), time.monotonic()
    for options in [{"timeout": 0}, {"timeout": 0.06}, {"block": False, "timeout": 100}]:
        with pytest.raises(queue.Empty):
            q.get(**options)
        q.put(value, **options)
        with pytest.raises(queue.Full):
            q.put(value, **options)
        q.get(timeout=datetime.timedelta(seconds=1))
    assert time.monotonic() - began >= 0.12
    assert store.stats().objects == 1


def test_bad_arguments_are_named_and_change_nothing(store):
    q = Queue(store=store)
    q.put(1)
    for timeout in [-1, float("nan"), "1"]:
        with pytest.raises(pyobjstore.InvalidArgumentError, match="timeout"):
            q.get(timeout=timeout)
        with pytest.raises(pyobjstore.InvalidArgumentError, match="timeout"):
            q.put(2, timeout=timeout)
    with pytest.raises(pyobjstore.InvalidArgumentError, match="maxsize"):
        Queue(1.5)
    with pytest.raises(pyobjstore.InvalidArgumentError, match="store must be a Store"):
        Queue(store="name")
    with pytest.raises(pyobjstore.InvalidArgumentError, match="Queue cannot go into another store"):
        pyobjstore.put(q)
    assert q.qsize() == 1
    assert Queue(-1, store).maxsize == 0 and not Queue(2**40, store).full()


def test_after_a_shutdown_gets_drain_the_queue_and_puts_fail(store):
    q = Queue(3, store)
    for value in [1, pattern(MIB), 3]:
        q.put(value)
    q.shutdown()
    for put in [q.put, q.put_nowait]:
        for value in [4, [4], Fraction(4)]:
            with pytest.raises(ShutDown):
                put(value)
    assert repr(q).endswith(": 3 of 3 messages, shut down>")
    assert [np.size(value) for value in q] == [1, MIB, 1]
    for get in [q.get, q.get_nowait]:
        with pytest.raises(queue.ShutDown if sys.version_info >= (3, 13) else ShutDown):
            get()


def test_an_immediate_shutdown_frees_the_messages_and_ends_every_wait(store):
    full, empty = Queue(1, store), Queue(store=store)
    full.put(pattern(MIB))
    with ThreadPoolExecutor(6) as pool:
        waits = [pool.submit(*call) for call in [(full.put, 1), (empty.get,)] * 3]
        time.sleep(0.1)
        full.shutdown(immediate=True)
        empty.shutdown()
        assert all(isinstance(wait.exception(10), ShutDown) for wait in waits)
    assert list(full) == [] and store.stats().used_bytes < MIB


def test_a_destroyed_store_ends_a_wait():
    store = pyobjstore.Store()
    q = Queue(store=store)
    threading.Timer(0.1, store.destroy).start()
    with pytest.raises(pyobjstore.StoreError, match="destroyed"):
        q.get()


def test_a_deleted_message_is_passed_over(store):
    q = Queue(store=store)
    for value in range(3):
        q.put(value)
    store.delete(pyobjstore.Ref.from_token(store.objects()[1].token))
    store.check()
    q.shutdown()
    assert list(q) == [1, 2]


class Labelled(Queue):
    def __init__(self, label, store):
        super().__init__(store=store)
        self.label = label


def test_copies_and_pickles_are_the_same_queue(store):
    q = Labelled("mine", store)
    same = [pickle.loads(pickle.dumps(q, protocol)) for protocol in range(6)]
    same += [copy.copy(q), copy.deepcopy(q), store.put([q]).get()[0]]
    for index, other in enumerate(same):
        other.put(index)
        assert (type(other), other.label, q.get_nowait()) == (Labelled, "mine", index)
    assert set(same) == {q} != {Queue(store=store)}


@pytest.mark.parametrize(("size", "count"), [(300 * KIB, 100), (8 * KIB, 1500)])
def test_a_backlog_spills_and_its_files_go_with_it(small_store, tmp_path, caplog, size, count):
    q = Queue(store=small_store)
    for seed in range(1, count + 1):
        q.put(payloads.make(seed, size // 8))
    assert small_store.stats().used_bytes <= 8 * MIB and len(spill_files(tmp_path)) > count // 4
    small_store.check()
    assert [payloads.seed_of(q.get()) for _ in range(count // 8)] == list(range(1, count // 8 + 1))
    del q
    assert is_empty(small_store) and not spill_files(tmp_path)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def produce(q, who, count):
    for index in range(count):
        q.put((who, index, pattern(300 * KIB) if index % 50 == 0 else None))


def consume(q, results):
    results.put([(who, index) for who, index, _ in q])


@pytest.mark.parametrize("kind", ["threads", "fork", "spawn"])
def test_many_producers_and_consumers_pass_each_message_once_and_in_order(store, kind):
    start = threading.Thread if kind == "threads" else multiprocessing.get_context(kind).Process
    q, results, sides = Queue(4, store), Queue(store=store), 2 if kind == "spawn" else 4
    producers = [start(target=produce, args=(q, who, 1000), daemon=True) for who in range(sides)]
    consumers = [start(target=consume, args=(q, results), daemon=True) for _ in range(sides)]
    for worker in producers + consumers:
        worker.start()
    for worker in producers:
        worker.join()
    q.shutdown()
    taken = [results.get(timeout=60) for _ in consumers]
    for worker in consumers:
        worker.join()
    assert sorted(chain(*taken)) == [(who, index) for who in range(sides) for index in range(1000)]
    for messages in taken:
        assert sorted(messages) == sorted(messages, key=lambda message: message[0])


def test_a_queue_goes_to_tasks_and_by_name_to_other_programs(store_name):
    run_script(
        """
        import sys, pyobjstore
        store = pyobjstore.Store(sys.argv[1])
        q = pyobjstore.Queue(store=store)
        store.put(q, "jobs")
        with pyobjstore.Executor(1) as pool:
            pool.submit(lambda: q.put("global")).result()
            pool.submit(lambda given: given.put("argument"), q).result()
            pool.submit(q.put, "method").result()
        """,
        store_name,
    )
    q = pyobjstore.Store(store_name).get("jobs")
    assert [q.get_nowait() for _ in range(3)] == ["global", "argument", "method"]


def test_a_store_of_format_version_1_takes_queues(tmp_path):
    subprocess.run(["tar", "-xf", Path(__file__).with_name("format-1.tar.xz"), "-C", tmp_path], check=True)
    (tmp_path / "store").rename(tmp_path / f"pyobjstore-{os.geteuid()}-released")
    code = """
        import pyobjstore
        store = pyobjstore.Store("released")
        q = store.get_or_put("q", lambda: pyobjstore.Queue(store=store)).get()
        q.put(store.get("small"))
        store.check()
        print(q.qsize())
    """
    assert [int(run_script(code, env={"PYOBJSTORE_DIR": tmp_path})) for _ in range(2)] == [1, 2]


def test_a_saved_copy_says_that_it_is_no_queue(tmp_path):
    pyobjstore.save(pyobjstore.put([Queue()]), tmp_path / "saved")
    [copied] = pyobjstore.load(tmp_path / "saved").get()
    with pytest.raises(pyobjstore.InvalidArgumentError, match="only a copy"):
        copied.put(1)


def test_no_sleeper_is_passed_over(store):
    """A sleeper that nobody wakes gets POS_TIMEOUT, as its nap ends. That may also happen by chance."""
    q, outcomes = Queue(store=store), []
    with ThreadPoolExecutor(3) as pool:
        for _ in range(30):
            waits = [pool.submit(lib.pos_queue_wait, store._open().handle, q._ref._id, 0, -1) for _ in "abc"]
            time.sleep(0.003)
            for value in range(3):
                q.put(value)
            outcomes.append([wait.result() for wait in waits])
            assert [q.get() for _ in range(3)] == [0, 1, 2]
    assert outcomes.count([lib.POS_OK] * 3) > 20


WAITER = """
    import pickle, resource, sys, pyobjstore
    empty, full = pickle.loads(bytes.fromhex(input()))
    for wait in [empty.get, lambda: full.put(2)]:
        before = resource.getrusage(resource.RUSAGE_SELF)
        try:
            print("waiting", flush=True)
            wait()
        except KeyboardInterrupt:
            after = resource.getrusage(resource.RUSAGE_SELF)
            print(sum(after[:2]) - sum(before[:2]), flush=True)
        input()
"""


def test_a_waiter_is_idle_and_ctrl_c_ends_its_wait_without_a_loss(store):
    empty, full = Queue(store=store), Queue(1, store)
    full.put(1)
    waiter = start_script(WAITER, env={"OPENBLAS_NUM_THREADS": 1})
    try:
        for line in [pickle.dumps((empty, full)).hex(), ""]:
            assert ask(waiter, line) == "waiting"
            time.sleep(0.5)
            waiter.send_signal(signal.SIGINT)
            empty.put("too late")
            assert float(waiter.stdout.readline()) < 0.05
    finally:
        kill(waiter)
    assert (empty.qsize(), full.get(), full.qsize()) == (2, 1, 0)


def test_killed_sleepers_keep_nobody_waiting(store):
    q, answers = Queue(store=store), Queue(store=store)

    def echo():
        answers.put("ready")
        answers.put(q.get())

    sleepers = [multiprocessing.get_context("fork").Process(target=echo, daemon=True) for _ in range(3)]
    for sleeper in sleepers:
        sleeper.start()
        assert answers.get(timeout=30) == "ready"
    for sleeper in sleepers[:2]:
        os.kill(sleeper.pid, signal.SIGKILL)
        sleeper.join()
    q.put("for the last")
    assert answers.get(timeout=30) == "for the last"
    sleepers[2].join()
    del sleepers, sleeper
    q = answers = None
    eventually(lambda: is_empty(store))


def test_timeouts_hold_behind_a_stopped_process_and_its_death_keeps_the_order(store):
    q = Queue(store=store)
    for value in range(300):
        q.put(value)
        if value % 3 == 0:
            q.get()
    with stopped_in_lock(store) as pid:
        for call in [q.get, *(partial(q.put, value) for value in [b"", [1], Fraction(1), pattern(MIB)])]:
            with pytest.raises(queue.Empty if call == q.get else queue.Full, match=str(pid)):
                call(timeout=0.01)
    assert q.get() == 100
    die_in_lock(store)
    q.shutdown()
    assert list(q) == list(range(101, 300))


def test_a_fork_on_a_full_file_system_neither_drops_nor_doubles_a_message(tmp_path):
    (memory := tmp_path / "memory").mkdir()
    run_script(
        """
        import contextlib, os, sys, pyobjstore
        q = pyobjstore.Queue(store=pyobjstore.Store("full", spill_dir=sys.argv[1]))
        for value in range(3):
            q.put(value)
        with contextlib.suppress(OSError), open(os.environ["PYOBJSTORE_DIR"] + "/filler", "wb", 0) as filler:
            while True:
                filler.write(bytes(4096))
        q.qsize()  # does the chores, so that the next call may be a quick one
        if not os.fork():
            os._exit(0)
        assert (q.get(), q.qsize()) == (0, 2)
        """,
        tmp_path,
        env={"PYOBJSTORE_DIR": memory},
        prefix=with_mounts(tmpfs(memory, "16m")),
    )


def test_under_gevent_a_wait_lets_other_greenlets_run():
    run_script(
        """
        from gevent import monkey
        monkey.patch_all()
        import gevent, pyobjstore
        q = pyobjstore.Queue(1)
        consumer = gevent.spawn(list, q)
        gevent.sleep(0.01)
        for value in range(5):
            q.put(value)
        q.shutdown()
        assert consumer.get() == [0, 1, 2, 3, 4]
        """
    )
