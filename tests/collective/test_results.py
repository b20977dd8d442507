"""What the collectives compute. The ranks here are threads; test_processes.py has processes."""

import functools
import time
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.collective.support import leftovers, on_ranks

INTEGERS = ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]
FLOATS = ["f2", "f4", "f8"]
CASES = [
    *((dtype, op) for dtype in INTEGERS for op in ("sum", "min", "max")),
    *((dtype, op) for dtype in FLOATS for op in ("sum", "mean", "min", "max")),
    *((dtype, op) for dtype in ("c8", "c16") for op in ("sum", "mean")),
    ("?", "min"),
    ("?", "max"),
]


def values(dtype, count, seed):
    random, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind in "iu":
        return np.frombuffer(random.bytes(count * dtype.itemsize), dtype).copy()
    if dtype.kind == "c":
        return random.normal(size=2 * count).view(complex).astype(dtype)
    return random.random(count) < 0.5 if dtype.kind == "b" else random.normal(size=count).astype(dtype)


def reference(arrays, op):
    """Combined in rank order; 16-bit floats in float32, and rounded once."""
    dtype = arrays[0].dtype
    if dtype.kind == "c":
        return reference([array.view(array.real.dtype) for array in arrays], op).view(dtype)
    with np.errstate(all="ignore"):
        wide = [array.astype("f4") if dtype == "f2" else array for array in arrays]
        result = functools.reduce({"min": np.minimum, "max": np.maximum}.get(op, np.add), wide)
        return (result / len(arrays) if op == "mean" else result).astype(dtype)


@pytest.mark.parametrize("size", [1, 2, 3, 8])
def test_every_rank_gets_the_same_bits_as_numpy_in_rank_order(store, size):
    cases = [(dtype, op, count) for dtype, op in CASES for count in (0, 77, 40_001)]

    def reduce_all(group):
        arrays = [values(dtype, count, group.rank) for dtype, _, count in cases]
        for array, (_, op, _) in zip(arrays, cases, strict=True):
            group.allreduce(array, op)
        return arrays

    for (dtype, op, count), *results in zip(cases, *on_ranks(store, size, reduce_all), strict=True):
        expected = reference([values(dtype, count, rank) for rank in range(size)], op)
        assert {result.tobytes() for result in results} == {expected.tobytes()}, (dtype, op, count)
    assert leftovers(store) == ([], 0)


@pytest.mark.parametrize("op", ["sum", "mean", "min", "max"])
def test_every_float16_with_its_nans_infinities_and_subnormals(store, op):
    every = np.arange(1 << 16, dtype="u2")
    partners = [every, np.roll(every, 1), np.random.default_rng(0).permutation(every)]
    inputs = [np.tile(every, 3).view("f2"), np.concatenate(partners).view("f2")]

    def reduce(group):
        array = inputs[group.rank].copy()
        group.allreduce(array, op)
        return array

    first, second = on_ranks(store, 2, reduce)
    np.testing.assert_array_equal(first, reference(inputs, op))
    assert first.tobytes() == second.tobytes()


@settings(max_examples=30)
@given(
    size=st.integers(2, 5),
    specs=st.lists(
        st.tuples(st.sampled_from(["f4", "f8", "i2"]), st.integers(0, 40) | st.integers(0, 150_000)),
        max_size=6,
    ),
)
def test_lists_of_any_lengths_and_dtypes(store, size, specs):
    def arrays_of(rank):
        return [values(dtype, count, [rank, index]) for index, (dtype, count) in enumerate(specs)]

    def exchange(group):
        summed, received = arrays_of(group.rank), arrays_of(group.rank)
        group.allreduce(summed)
        group.broadcast(iter(received), root=size - 1)
        return [array.tobytes() for array in summed + received]

    sums = [reference(arrays, "sum") for arrays in zip(*map(arrays_of, range(size)), strict=True)]
    assert on_ranks(store, size, exchange) == [[a.tobytes() for a in sums + arrays_of(size - 1)]] * size


def test_ranks_may_lay_the_same_shape_out_differently(store):
    base = np.arange(12.0).reshape(3, 4)

    def reduce(group):
        wide, unaligned = np.zeros((3, 8)), np.zeros(97, "u1")[1:].view("f8").reshape(3, 4)
        array = [base.copy(), np.zeros((4, 3)).T, wide[:, ::2], unaligned][group.rank]
        array[...] = base
        group.allreduce(base.copy())  # from now on the group knows this shape
        group.allreduce(array)
        return array.tolist(), wide[:, 1::2].any()

    assert on_ranks(store, 4, reduce) == [((4 * base).tolist(), False)] * 4


def test_tied_and_overlapping_arrays_are_reduced_once(store):
    def reduce(group):
        array, scalar = np.ones(200_000), np.array(1.0)
        group.allreduce([array, scalar, array, array[5:50]])
        return set(array.tolist()), scalar.item()

    assert on_ranks(store, 3, reduce) == [({3.0}, 3.0)] * 3


def test_broadcast_takes_any_flat_dtype_and_a_read_only_root(store):
    sent = [np.array(["ab", "c"]), np.array(["2020-01-01"], "M8[D]"), np.ones(3, [("x", "f4"), ("y", "i1")])]
    for array in sent:
        array.flags.writeable = False

    def receive(group):
        arrays = sent if group.rank == 1 else [np.zeros_like(array) for array in sent]
        group.broadcast(arrays, root=1)
        return [array.tolist() for array in arrays]

    assert on_ranks(store, 3, receive) == [[array.tolist() for array in sent]] * 3


def test_a_repeated_broadcast_still_heeds_its_root_and_its_arrays(store):
    def receive(group):
        received = []
        for root, step in [(0, 1), (0, 1), (1, 1), (1, 1), (0, -1), (1, 2)]:
            array = (np.arange(8.0) + 10 * group.rank)[::step][:4]
            array.flags.writeable = group.rank != root
            group.broadcast(array, root)
            received.append(array[1])
        array = np.frombuffer(bytes(32))  # read-only, which only the root's may be
        with pytest.raises(TypeError if group.rank else ValueError):
            group.broadcast(array, 0)
        with pytest.raises(ValueError, match="root must be"):
            group.broadcast(np.ones(4), 0.0)
        return received

    assert on_ranks(store, 2, receive) == [[1, 1, 11, 11, 6, 12]] * 2


def test_nobody_passes_a_barrier_before_all_have_reached_it(store):
    reached = []

    def meet(group):
        time.sleep(0.1 * group.rank)
        reached.append(group.rank)
        group.barrier()
        return len(reached)

    assert on_ranks(store, 3, meet) == [3] * 3


@pytest.mark.integration
def test_tensors_parameters_and_bfloat16(store):
    torch = pytest.importorskip("torch")
    halves = [torch.from_numpy(values("f4", 5000, rank)).bfloat16() for rank in range(3)]

    def reduce(group):
        plain = np.ones(4, "f4") if group.rank else torch.ones(4)
        tensors = [
            plain,
            torch.nn.Parameter(torch.ones(2, 3).T),
            halves[group.rank].clone(),
            torch.tensor(1j).conj(),
        ]
        group.allreduce(tensors)
        return tensors

    for plain, parameter, half, conjugate in on_ranks(store, 3, reduce):
        assert plain.tolist() == [3] * 4
        assert parameter.tolist() == [[3, 3]] * 3
        assert torch.equal(half, sum(half.float() for half in halves).bfloat16())
        assert conjugate.item() == -3j

    def repeat(group):
        dense, spaced = torch.ones(2), torch.ones(4)
        for tensor in (dense, dense, spaced[::2]):
            group.allreduce(tensor)
        for tensor in (torch.zeros(2), torch.zeros(2), torch.zeros(4)[::2]):
            group.broadcast(tensor.add_(group.rank), root=1)
            assert tensor.tolist() == [1, 1]
        return dense.tolist(), spaced.tolist()

    assert on_ranks(store, 2, repeat) == [([4, 4], [2, 1, 2, 1])] * 2

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch calls these a prototype
        nested = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])

    def refuse(group):
        group.allreduce(torch.ones(2))
        for unfit in (torch.ones(2, device="meta"), torch.ones(2).to_sparse(), torch.ones(1).expand(2)):
            with pytest.raises(TypeError, match="tensor"):
                group.allreduce(unfit)
        with pytest.raises(TypeError, match="nested"):
            group.allreduce(nested)

    on_ranks(store, 2, refuse)
