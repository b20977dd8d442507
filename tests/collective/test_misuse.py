"""Ranks that disagree, are late or never come."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pyobjstore import Group, InvalidArgumentError, WaitTimeoutError, WorkerDiedError
from tests.collective.support import leftovers, on_ranks
from tests.support import eventually


def still_works(group):
    array = np.ones(3)
    group.allreduce(array)
    return array.tolist() == [group.size] * 3


@pytest.mark.parametrize(
    ("odd_call", "message"),
    [
        (
            lambda g: g.allreduce(np.ones((3, 2))),
            r"shape \(2, 3\) on ranks 0, 2; float64 of shape \(3, 2\) on rank 1",
        ),
        (lambda g: g.allreduce(np.ones(10**6)), r"shape \(1000000,\) on rank 1"),
        (lambda g: g.allreduce(np.ones((2, 3), "i8")), "int64 of shape"),
        (lambda g: g.allreduce(np.ones((2, 3)), "max"), r"allreduce\(op='max'\) on rank 1"),
        (lambda g: g.allreduce([np.ones((2, 3))] * 2), "2 arrays on rank 1"),
        (lambda g: g.broadcast(np.ones((2, 3))), r"broadcast\(root=0\) on rank 1"),
        (lambda g: g.barrier(), r"barrier\(\) on rank 1"),
    ],
)
def test_a_mismatch_raises_on_every_rank_and_changes_nothing(store, odd_call, message):
    def call(group):
        array = np.ones((2, 3))
        with pytest.raises(InvalidArgumentError, match=message):
            odd_call(group) if group.rank == 1 else group.allreduce(array)
        return (array == 1).all() and still_works(group)

    assert on_ranks(store, 3, call) == [True] * 3


@pytest.mark.parametrize(
    ("bad_call", "error", "message"),
    [
        (lambda g: g.allreduce(np.ones(3), "product"), InvalidArgumentError, "op must be"),
        (lambda g: g.allreduce(np.ones(3), None), InvalidArgumentError, "op must be"),
        (lambda g: g.broadcast(np.ones(3), root=2), InvalidArgumentError, "root must be"),
        (lambda g: g.allreduce(np.ones(3, int), "mean"), TypeError, "would not be whole"),
        (lambda g: g.allreduce(np.ones(3, bool)), TypeError, "'max' for any"),
        (lambda g: g.allreduce(np.ones(3, complex), "min"), TypeError, "min of complex128"),
        (lambda g: g.allreduce(np.ones(3, np.dtype("f4").newbyteorder())), TypeError, "byte order"),
        (lambda g: g.allreduce(np.frombuffer(bytes(24))), TypeError, "read-only"),
        (lambda g: g.allreduce(np.ma.ones(3)), TypeError, "mask"),
        (lambda g: g.allreduce(1.0), TypeError, "not on float"),
        (lambda g: g.allreduce([np.ones(3), None]), TypeError, "not on NoneType"),
        (lambda g: g.broadcast(np.array([{}])), TypeError, "Python objects"),
    ],
)
def test_one_ranks_bad_argument_raises_on_every_rank(store, bad_call, error, message):
    def call(group):
        assert still_works(group)
        if group.rank == 1:
            with pytest.raises(error, match=message):
                bad_call(group)
        else:
            with pytest.raises(InvalidArgumentError, match="invalid argument on rank 1"):
                group.allreduce(np.ones(3))
        return still_works(group)

    assert on_ranks(store, 2, call) == [True] * 2


@pytest.mark.parametrize(
    "arguments",
    [(1, 0, 1), ("g", 2, 2), ("g", -1, 2), ("g", "0", 2), ("g", 0, 0), ("g", 0, 10**6), ("g", 0, 1, -1)],
)
def test_bad_group_arguments_are_refused(store, arguments):
    with pytest.raises(InvalidArgumentError, match="must be"):
        Group(*arguments, store=store)


@pytest.mark.parametrize(("present", "missing"), [((0, 2), "1, 3"), ((1, 2), "0, 3")])
def test_ranks_that_never_join_are_named_at_the_timeout(store, present, missing):
    with ThreadPoolExecutor(2) as pool:
        joins = [pool.submit(Group, "g", rank, 4, 1, store=store) for rank in present]
    for join in joins:
        with pytest.raises(WaitTimeoutError, match=f"ranks {missing} of 4 never joined.*this machine"):
            join.result()
    assert leftovers(store) == ([], 0)


def test_a_late_rank_is_named_and_then_learns_what_happened(store):
    given_up = threading.Event()

    def call(group):
        if group.rank == 0:
            group.timeout = 0.1
            with pytest.raises(WaitTimeoutError, match="waiting for rank 1"):
                group.barrier()
            given_up.set()
        else:
            given_up.wait(30)
        with pytest.raises(WaitTimeoutError, match="timed out"):
            group.barrier()
            group.barrier()

    on_ranks(store, 2, call)


def test_a_rank_that_leaves_early_is_named(store):
    def call(group):
        if group.rank != 1:
            with pytest.raises(WorkerDiedError, match="rank 1 left"):
                group.barrier()

    on_ranks(store, 3, call)


def test_a_taken_rank_or_another_size_is_refused_without_harm_to_the_group(store):
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(Group, "g", 0, 2, 30, store=store)
        eventually(lambda: store.names(".pyobjstore/"))
        with pytest.raises(InvalidArgumentError, match="has that rank"):
            Group("g", 0, 2, store=store)
        with pytest.raises(InvalidArgumentError, match="size 2, not 3"):
            Group("g", 2, 3, store=store)
        Group("g", 1, 2, store=store).close()
        first.result().close()
    assert leftovers(store) == ([], 0)


def test_a_name_can_be_used_again_at_once(store):
    def rejoin(rank):
        for _ in range(100):
            with Group("again", rank, 3, 30, store=store) as group:
                assert still_works(group)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(rejoin, range(3)))
    assert leftovers(store) == ([], 0)


def test_closing_from_another_thread_ends_a_wait(store):
    with ThreadPoolExecutor(1) as pool:
        joining = pool.submit(Group, "g", 0, 2, 30, store=store)
        with Group("g", 1, 2, 30, store=store):
            group = joining.result()
            waiting = pool.submit(group.barrier)
            eventually(group._busy.locked)
            with pytest.raises(InvalidArgumentError, match="another thread"):
                group.barrier()
            group.close()
            with pytest.raises(InvalidArgumentError, match="closed"):
                waiting.result()
    assert leftovers(store) == ([], 0)


def test_a_closed_or_copied_group_is_refused(store):
    with Group("g", 0, 1, store=store) as group:
        assert still_works(group)
        with pytest.raises(TypeError, match="each rank makes its own"):
            copy.copy(group)
    group.close()
    with pytest.raises(InvalidArgumentError, match="closed"):
        still_works(group)
