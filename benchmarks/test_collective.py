"""Collectives against MPICH and gloo: float32, in place, one process a rank."""

import functools
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest

from benchmarks.measure import KIB, MIB

SIZES = {"1 KiB": KIB, "1 MiB": MIB, "100 MiB": 100 * MIB}
ROUNDS = 7
ROUND_SECONDS = 0.05


class Calls(NamedTuple):
    """A contender's collectives. The first two take an array, and give the call to time."""

    allreduce: Callable
    broadcast: Callable
    barrier: Callable


def measure(rank, size, calls):
    """Seconds a call, by call and size."""

    def total(value):
        array = np.array([value], np.float32)
        calls.allreduce(array)()
        return float(array[0])

    def loop(call, count, reset):
        reset()
        total(0)  # starts the ranks together
        start = time.perf_counter()
        for _ in range(count):
            call()
        return total((time.perf_counter() - start) / count) / size

    def sample(call, reset=lambda: None):
        count = 1
        while (seconds := loop(call, count, reset)) * count < ROUND_SECONDS / 4:
            count *= 4
        count = max(1, int(ROUND_SECONDS / seconds))
        return [loop(call, count, reset) for _ in range(ROUNDS if seconds < 0.3 else 3)]

    samples = {"Barrier": sample(calls.barrier)}
    for label, nbytes in SIZES.items():
        # Whole numbers, so that any order of addition gives the same sum. Long loops overflow
        # to infinity, which costs the processor nothing extra.
        base = np.random.default_rng(0).integers(1, 100, nbytes // 4, np.uint8)
        array = np.empty(len(base), np.float32)
        reset = functools.partial(np.add, base, np.uint8(rank), out=array)
        for name, call, expected in (
            ("All-reduce", calls.allreduce(array), base * np.float32(size) + np.float32(sum(range(size)))),
            ("Broadcast", calls.broadcast(array), base),
        ):
            loop(call, 1, reset)
            assert np.array_equal(array, expected)
            samples[f"{name}, {label}"] = sample(call, reset)
    return samples


def on_ranks(function, size, *args):
    with ProcessPoolExecutor(size, multiprocessing.get_context("fork")) as pool:
        jobs = [pool.submit(function, rank, size, *args) for rank in range(size)]
        return jobs[0].result()


def our_rank(rank, size, as_tensor):
    import pyobjstore

    def binder(method):
        return lambda array: functools.partial(
            method, sys.modules["torch"].from_numpy(array) if as_tensor else array
        )

    with pyobjstore.Group("bench", rank, size) as group:
        return measure(rank, size, Calls(binder(group.allreduce), binder(group.broadcast), group.barrier))


def ours(size, as_tensor):
    import pyobjstore  # noqa: F401 - makes the ranks one job

    if as_tensor:
        import torch  # noqa: F401

    return on_ranks(our_rank, size, as_tensor)


def gloo_rank(rank, size, folder):
    import torch
    import torch.distributed as dist

    calls = Calls(
        lambda array: functools.partial(dist.all_reduce, torch.from_numpy(array)),
        lambda array: functools.partial(dist.broadcast, torch.from_numpy(array), 0),
        dist.barrier,
    )
    dist.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=size)
    samples = measure(rank, size, calls)
    dist.destroy_process_group()
    return samples


def gloo(size):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    import torch.distributed  # noqa: F401 - imported once, for all the ranks

    with tempfile.TemporaryDirectory() as folder:
        return on_ranks(gloo_rank, size, folder)


def mpich_rank():
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    calls = Calls(
        lambda array: functools.partial(world.Allreduce, MPI.IN_PLACE, array),
        lambda array: functools.partial(world.Bcast, array),
        world.Barrier,
    )
    samples = measure(world.rank, world.size, calls)
    if world.rank == 0:
        print(json.dumps(samples))


def mpich(size):
    # Shared memory carries the data. Whatever else it opens stays on loopback.
    os.environ.update(FI_PROVIDER="tcp", FI_TCP_IFACE="lo", UCX_TLS="self,sm")
    launch = f"mpiexec -launcher fork -hosts 127.0.0.1 -localhost 127.0.0.1 -n {size}".split()
    if size <= len(os.sched_getaffinity(0)):
        launch += ["-bind-to", "core"]
    program = [sys.executable, "-c", "from benchmarks.test_collective import mpich_rank; mpich_rank()"]
    return json.loads(subprocess.check_output([*launch, *program]).splitlines()[-1])


@pytest.mark.parametrize("size", [2, 8])
def test_collectives(bench, size):
    us = bench.run("pyobjstore", ours, size, False)
    tensors = bench.run("pyobjstore", ours, size, True, needs=["torch"])
    mpi = bench.run("MPICH", mpich, size, needs=["mpi4py", "mpiexec"])
    torch = bench.run("gloo", gloo, size, needs=["torch"])
    for label in SIZES:
        mpi_target, gloo_target = (1 if label == "1 KiB" else 2, 3) if size == 2 else (None, None)
        for call, targets in (("All-reduce", (mpi_target, gloo_target)), ("Broadcast", (1, 1))):
            name, key = f"{call}, {size} ranks, {label}", f"{call}, {label}"
            bench.row(f"{name} array", us[key], [mpi[key]], target=targets[0])
            bench.row(f"{name} tensor", tensors[key], [torch[key]], target=targets[1])
    bench.row(f"Barrier, {size} ranks", us["Barrier"], [mpi["Barrier"], torch["Barrier"]], target=1)


def failing_rank(rank, size, failure):
    import pyobjstore

    array = np.zeros(KIB)
    with pyobjstore.Group("bench", rank, size) as group:
        group.barrier()
        start = time.monotonic()
        if rank == size - 1 and failure == "death":
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            group.allreduce(array[: -1 if rank == size - 1 else None])
        except pyobjstore.Error:
            pyobjstore.put(time.monotonic() - start, name=f"{failure}/{rank}")


def seconds_to_raise(size):
    import pyobjstore

    slowest = {}
    for failure in ("death", "mismatch"):
        context = multiprocessing.get_context("fork")
        ranks = [context.Process(target=failing_rank, args=(rank, size, failure)) for rank in range(size)]
        for process in ranks:
            process.start()
        slowest[failure] = max(pyobjstore.get([f"{failure}/{rank}" for rank in range(size - 1)], timeout=60))
        for process in ranks:
            process.join()
    return slowest


def test_failures(bench):
    us = bench.run("pyobjstore", seconds_to_raise, 8)
    bench.row("Last of 8 ranks raises after one dies", us["death"], limit=1)
    bench.row("Last of 8 ranks raises after a mismatch", us["mismatch"], limit=1)
