"""Arguments and results on their way through the store."""

import concurrent.futures as futures
import functools
import os
import signal
import time

import numpy as np
import pytest

import pyobjstore
from pyobjstore import Executor
from tests.functions.conftest import MIB
from tests.support import eventually


@pytest.fixture(scope="module")
def pool():
    with Executor(1) as pool:
        yield pool


def big(seed=0):
    return np.random.default_rng(seed).random(MIB // 8)


def test_a_large_result_stays_in_the_store_until_it_is_dropped(pool, ledger):
    result = pool.submit(np.negative, big()).result()
    assert np.array_equal(result, -big()) and result.flags.writeable
    eventually(lambda: len(ledger.objects()) == 1)
    del result
    ledger.wait_until_empty()


def test_a_ref_arrives_as_a_fresh_value_for_each_task(pool):
    def spoil(data):
        total = data.sum()
        data[:] = 0
        return total

    ref = pyobjstore.put(big())
    totals = [pool.submit(spoil, ref).result(), pool.submit(spoil, data=ref).result()]
    totals += pool.map(spoil, [ref] * 4, chunksize=2)
    totals += pool.map(spoil, [big()] * 3)
    assert totals == [big().sum()] * 9


def test_nested_and_returned_refs_stay_refs_and_need_no_keeper(pool, gate, ledger):
    pool.submit(gate.wait)
    task = pool.submit(lambda refs: pyobjstore.put(refs[0].get() + 1), [pyobjstore.put(1)])
    gate.open()
    assert task.result().get() == 2
    del task
    ledger.wait_until_empty()


def test_a_ref_of_another_store_is_not_copied(pool, store, gate, ledger):
    task = pool.submit(lambda data, _: gate.wait(data.sum()), store.put(big()), bytes(200_000))
    assert ledger.nbytes() < MIB / 2
    gate.open()
    assert task.result() == (big().sum(),)


@pytest.mark.parametrize("size", [10, 10_000, MIB])
@pytest.mark.parametrize("make", [functools.partial(np.zeros, dtype="u1"), bytearray, lambda n: [0] * n])
def test_a_refilled_buffer_is_never_served_stale(pool, gate, make, size):
    pool.submit(gate.wait)
    buffer, tasks = make(size), []
    for value in (1, 2, 2, 3):
        buffer[size // 2 + 1] = value
        tasks.append(pool.submit(max, buffer))
    buffer[0] = 9
    gate.open()
    assert [task.result() for task in tasks] == [1, 2, 2, 3]


def test_arrays_with_equal_bytes_keep_their_own_shape_and_type(pool, gate):
    pool.submit(gate.wait)
    base = np.zeros(MIB)
    arrays = [base, base.view("i8"), base.reshape(2, -1), base.reshape(2, -1).T]
    tasks = [pool.submit(lambda a: (a.shape, a.dtype), array) for array in arrays]
    gate.open()
    assert [task.result() for task in tasks] == [(array.shape, array.dtype) for array in arrays]


ARRAY, BYTES, STRIDED = big(), big().tobytes(), np.tile(big(), 2)[::2]
NUMBERS = [float(number) for number in range(MIB // 9)]


@pytest.mark.parametrize(
    "call",
    [
        lambda n: (slice, ARRAY, n),
        lambda n: (slice, ARRAY.copy(), n),
        lambda n: (slice, {"data": ARRAY, "n": n}),
        lambda n: (lambda: ARRAY[n],),
        lambda n: (functools.partial(slice, ARRAY, n),),
        lambda n: (slice, BYTES, n),
        lambda n: (slice, STRIDED, {"n": n}),
        lambda n: (slice, NUMBERS, [n]),
    ],
)
def test_an_unchanged_argument_is_stored_once(pool, gate, ledger, call):
    pool.submit(gate.wait)
    tasks = [pool.submit(*call(n)) for n in range(8)]
    assert 0.9 * MIB < ledger.nbytes() < 1.5 * MIB
    gate.open()
    assert not any(task.exception() for task in tasks)
    del tasks
    ledger.wait_until_empty()


@pytest.mark.integration
def test_an_unchanged_tensor_or_frame_is_stored_once(pool, gate, ledger):
    tensor = pytest.importorskip("torch").from_numpy(big())
    frame = pytest.importorskip("pandas").DataFrame({"x": big(1)})
    pool.submit(gate.wait)
    tasks = [pool.submit(lambda t, f, n: t[n].item() + f.x[n], tensor, frame, n) for n in range(6)]
    assert ledger.nbytes() < 2.5 * MIB
    gate.open()
    assert [task.result() for task in tasks] == list((big() + big(1))[:6])


@pytest.mark.parametrize("shared", [ARRAY, NUMBERS, bytearray(BYTES)], ids=type)
def test_what_arguments_share_stays_shared(pool, shared):
    assert pool.submit(lambda model, optimizer: model[0] is optimizer["p"], [shared], {"p": shared}).result()


def test_submit_waits_past_the_bound_of_queued_bytes(gate, ledger):
    with Executor(1, max_queued_bytes="3.5MiB") as pool, futures.ThreadPoolExecutor(1) as thread:
        tasks = []

        def submit_all():
            for seed in range(10):
                tasks.append(pool.submit(lambda data: gate.wait(data[0]), big(seed)))

        submitting = thread.submit(submit_all)
        try:
            eventually(lambda: len(tasks) == 3)
            time.sleep(0.2)
            assert len(tasks) == 3 and ledger.nbytes() < 3.5 * MIB
        finally:
            gate.open()
        submitting.result()
    assert [task.result() for task in tasks] == [(big(seed)[0],) for seed in range(10)]


def test_arguments_larger_than_the_bound_still_run_and_callbacks_can_submit():
    with Executor(1, max_queued_bytes=1) as pool:
        followers = []
        first = pool.submit(len, big())
        first.add_done_callback(lambda _: followers.extend(pool.submit(len, big(n)) for n in range(3)))
        eventually(lambda: len(followers) == 3)
        assert {task.result() for task in followers} == {MIB // 8}


def test_cancelled_crashed_and_failed_tasks_leave_nothing(pool, gate, ledger):
    def crash(data):
        kept = pyobjstore.put(data)
        os.kill(os.getpid(), signal.SIGKILL)
        return kept

    pool.submit(gate.wait)
    cancelled = pool.submit(slice, big(), pyobjstore.put(big()))
    assert cancelled.cancel()
    assert not ledger.objects()
    failed = [pool.submit(crash, big()), pool.submit(int, big()), pool.submit(id, [big(), (n for n in "a")])]
    gate.open()
    assert all(task.exception() for task in failed)
    ledger.wait_until_empty()


def spoil_one(data, index):
    array = data["array"] if isinstance(data, dict) else data
    total = array.sum()
    array[index * 997] = array[-1] = 5
    return total


@pytest.mark.parametrize("wrap", [np.asarray, lambda array: {"array": array}])
@pytest.mark.parametrize("chunksize", [1, 20])
def test_a_ref_that_many_tasks_in_a_row_write_to_is_fresh_for_each(pool, ledger, wrap, chunksize):
    ref = pyobjstore.put(wrap(np.ones(MIB)))
    assert list(pool.map(spoil_one, [ref] * 100, range(100), chunksize=chunksize)) == [MIB] * 100
    del ref
    ledger.wait_until_empty()


def test_a_view_that_a_task_keeps_is_not_changed_by_later_tasks():
    def keep(data, index):
        kept = vars(os).setdefault("kept_views", {})
        data[0] = index
        if index % 15 == 14:
            kept[index] = data[:1]
        return all(view[0] == key for key, view in kept.items())

    with Executor(1) as pool:
        assert all(pool.map(keep, [pyobjstore.put(np.ones(MIB))] * 100, range(100)))


def test_a_ref_deleted_during_a_run_of_tasks_fails_the_later_ones(pool):
    ref = pyobjstore.put(np.ones(MIB))
    tasks = [
        pool.submit(lambda _, n, refs: n == 30 and pyobjstore.delete(refs[0]), ref, n, [ref])
        for n in range(33)
    ]
    assert [type(task.exception()) for task in tasks[30:]] == [type(None)] + [
        pyobjstore.ObjectNotFoundError
    ] * 2


def test_a_mutable_object_is_read_anew_for_each_task(pool):
    with pyobjstore.create((MIB,), "f8", mutable=True) as draft:
        pass

    def count(data, refs):
        refs[0].get(shared=True)[0] += 1
        return data[0]

    assert list(pool.map(count, [draft.ref] * 30, [[draft.ref]] * 30)) == list(range(30))
