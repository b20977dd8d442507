"""The work that every store of stores.py is given. Each function here is a contender."""

import os
import tempfile
import time

import numpy as np

from benchmarks.measure import (
    GIB,
    KIB,
    MIB,
    random_array,
    read_each_page,
    stopwatch,
    timed_loop,
    touch_and_free,
)
from benchmarks.stores import STORES, opened

COLD_SIZES = (MIB, 64 * MIB, GIB)
WARM_SIZES = (64, KIB, 4_099, 64 * KIB, 300_007, MIB, 5_000_011, 64 * MIB, GIB)
GET_SIZES = (64, KIB, 64 * KIB, 300_007, MIB, 5_000_011, 64 * MIB)
PROCESSES = 4


def compare(bench, workload, *args, labels=STORES, env=None):
    """Run a workload on each store in turn. Gives our result and a list of the peers'."""
    ours, *peers = (
        bench.run(label, workload, label, *args, needs=kind.needs, python=kind.python, env=env)
        for label, kind in STORES.items()
        if label == "pyobjstore" or label in labels
    )
    return ours, peers


def having(key, peers):
    """The peers' figures for one case, without the peers that cannot run it."""
    return [peer[key] for peer in peers if peer.data is None or key in peer.data]


def verify(client, handle, array):
    value = client.get(handle)
    assert (value.dtype, value.shape) == (array.dtype, array.shape)
    step = 64 * MIB
    assert all(
        np.array_equal(value[at : at + step], array[at : at + step]) for at in range(0, len(array), step)
    )


def cold_puts(client, array, handles):
    """Earlier objects stay in `handles`, so each put lands in memory that the store has never used."""
    samples = []
    for turn in range(min(50, max(3, 512 * MIB // array.nbytes))):
        if turn == 0 or array.nbytes >= GIB:
            touch_and_free(2 * GIB)
        seconds, handle = stopwatch(client.put, array)
        samples.append(seconds)
        handles.append(handle)
    verify(client, handle, array)
    return samples


def warm_puts(client, array, seconds=0.15):
    samples, deadline = [], time.monotonic() + seconds
    while len(samples) < 6 or (time.monotonic() < deadline and len(samples) < 2000):
        if array.nbytes >= GIB and not samples:
            touch_and_free()
        elapsed, handle = stopwatch(client.put, array)
        if not samples:
            verify(client, handle, array)
        samples.append(elapsed)
        client.free(handle)
        del handle
        if client.frees_later and array.nbytes > MIB:
            time.sleep(0.03)
    return samples[3:]  # LMDB reuses pages only two transactions after it frees them


def gets(client, array):
    handle = client.put(array)
    samples = [
        stopwatch(lambda: read_each_page(client.get(handle)))[0]
        for _ in range(7 if array.nbytes > MIB else 99)
    ]
    client.free(handle)
    return samples


def round_trip(client, array):
    put, get, free = client.put, client.get, client.free

    def put_get_and_free():
        handle = put(array)
        get(handle)
        free(handle)

    return put_get_and_free


def arrays(client, sizes):
    return ((size, random_array(size)) for size in sizes if size <= client.max_bytes)


def cold(label):
    with opened(label) as client:
        handles = []
        figures = {size: cold_puts(client, array, handles) for size, array in arrays(client, COLD_SIZES)}
        while handles:
            client.free(handles.pop())
        return figures


def warm(label):
    with opened(label) as client:
        figures = {"round trip": timed_loop(round_trip(client, random_array(KIB)), rounds=11)}
        figures |= {f"get {size}": gets(client, array) for size, array in arrays(client, GET_SIZES)}
        return figures | {size: warm_puts(client, array) for size, array in arrays(client, WARM_SIZES)}


def largest_put(label, nbytes):
    with opened(label) as client:
        array = np.tile(random_array(nbytes // 16), 16)
        touch_and_free(nbytes + GIB)
        seconds, handle = stopwatch(client.put, array)
        verify(client, handle, array)
        client.free(handle)
        return seconds


def first_read(client, handle, expected):
    seconds, total = stopwatch(lambda: read_each_page(client.get(handle)))
    assert total == expected
    return seconds


def meet(folder, count):
    """Wait until `count` processes have come here."""
    os.mkdir(f"{folder}/{os.getpid()}")
    while len(os.listdir(folder)) < count:
        time.sleep(0.001)


def round_trip_rates(client, folders, seconds=0.4):
    rates = []
    for nbytes, folder in zip((KIB, 16 * MIB), folders, strict=True):
        step = round_trip(client, random_array(nbytes))
        step()
        meet(folder, PROCESSES)
        count, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds:
            step()
            count += 1
        rates.append(count / elapsed)
    return rates


def several_processes(label):
    with opened(label) as client, tempfile.TemporaryDirectory() as folder:
        # The rates come first: a freed GiB leaves LMDB a free list that slows every later write.
        folders = [tempfile.mkdtemp(dir=folder) for _ in range(2)]
        small, large = np.sum(client.in_new_processes(PROCESSES, round_trip_rates, folders), axis=0)
        figures = {"small": small, "large": large * 16 * MIB}
        if client.max_bytes >= GIB:
            array = random_array(GIB)
            handle, expected = client.put(array), read_each_page(array)
            figures["read"] = [client.in_new_processes(1, first_read, handle, expected)[0] for _ in range(3)]
            client.free(handle)
        return figures
