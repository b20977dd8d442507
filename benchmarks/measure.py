"""Tools for contenders: data, clocks, memory readings, and Ray started the same way everywhere."""

import contextlib
import mmap
import os
import time
from pathlib import Path

import numpy as np

KIB, MIB, GIB = 2**10, 2**20, 2**30
PAGE = 4 * KIB


def random_array(nbytes, seed=0):
    """Random float64, or uint8 for a size that 8 does not divide. Untouched zeros would be a single page."""
    generator = np.random.default_rng(seed)
    if nbytes % 8:
        return generator.random(nbytes // 8 + 1).view(np.uint8)[:nbytes]
    return generator.random(nbytes // 8)


def read_each_page(array):
    """Read one byte of each page of a contiguous array, and give their sum for checking."""
    return int(array.reshape(-1).view(np.uint8)[::PAGE].sum())


def touch_and_free(nbytes=3 * GIB):
    """Call just before a cold run. A virtual machine gives idle pages to its host, and they return slowly."""
    with mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE) as memory:
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        np.frombuffer(memory, np.uint8)[::PAGE] = 1


def stopwatch(function, *args):
    """The seconds that one call takes, and its result."""
    start = time.perf_counter()
    result = function(*args)
    return time.perf_counter() - start, result


def timed(function, rounds=5, setup=None):
    """One sample a call. `setup()` before each call, and freeing the call's result, are not counted."""
    samples = []
    for _ in range(rounds):
        if setup:
            setup()
        samples.append(stopwatch(function)[0])
    return samples


def timed_loop(function, rounds=7, seconds=0.02):
    """Samples of the time of one call, each from a loop of about `seconds`: for calls of microseconds."""

    def loop(count):
        start = time.perf_counter()
        for _ in range(count):
            function()
        return (time.perf_counter() - start) / count

    function()
    count = max(1, int(seconds / loop(3)))
    return [loop(count) for _ in range(rounds)]


def proc_bytes(path, *fields):
    lines = (line.split() for line in Path(path).read_text().splitlines())
    return sum(int(line[1]) * KIB for line in lines if line and line[0].rstrip(":") in fields)


def private_bytes(pid="self"):
    """A process's own memory: its heap and copied-on-write pages, without the store's."""
    return proc_bytes(f"/proc/{pid}/smaps_rollup", "Anonymous")


def pss_bytes(pid="self"):
    """A process's share of all that it maps. The sum over processes counts each page once."""
    return proc_bytes(f"/proc/{pid}/smaps_rollup", "Pss")


def shared_bytes():
    """The whole machine's shared memory, mapped or not."""
    return proc_bytes("/proc/meminfo", "Shmem")


def peak_growth(function):
    """How far this process's resident memory rose during the call, mapped store pages included."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = proc_bytes("/proc/self/status", "VmRSS")
    result = function()
    return proc_bytes("/proc/self/status", "VmHWM") - before, result


@contextlib.contextmanager
def local_ray(**options):
    """Start Ray for the block and give the module. Run the contender with needs=["ray"]."""
    from tests.services import offline

    with offline():
        import ray

        cpus = len(os.sched_getaffinity(0))
        defaults = {"num_cpus": cpus, "include_dashboard": False, "object_store_memory": 4 * GIB}
        ray.init(address="local", **{**defaults, "log_to_driver": False, **options})
        try:
            yield ray
        finally:
            ray.shutdown()
