"""The store's speed and memory, beside its peers and beside the hardware."""

import ctypes
import json
import multiprocessing
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks import store_workloads as workloads
from benchmarks import warm_turns
from benchmarks.measure import GIB, KIB, MIB, pss_bytes, random_array, stopwatch, timed, timed_loop
from benchmarks.report import quantity
from benchmarks.store_workloads import compare, having
from benchmarks.stores import STORES, opened


def size(nbytes):
    return f"{nbytes:,} B" if nbytes % 8 else quantity(nbytes, "B")


def labelled(label, results):
    return [result for result in results if result.label == label]


def bare_copy(nbytes):
    """One memcpy on each core, between pages that are already mapped."""
    source = random_array(nbytes)
    target = np.ones_like(source)
    cores = len(os.sched_getaffinity(0))
    parts = list(zip(np.array_split(target, cores), np.array_split(source, cores), strict=True))

    def copy(part):
        ctypes.memmove(part[0].ctypes.data, part[1].ctypes.data, part[1].nbytes)

    with ThreadPoolExecutor(cores) as pool:
        samples = timed(lambda: list(pool.map(copy, parts)), rounds=9)
    assert np.array_equal(target, source)
    return samples


def bare_copies():
    return {nbytes: bare_copy(nbytes) for nbytes in (64 * MIB, GIB)}


def put_rows(bench, kind, ours, peers, sizes, targets):
    for nbytes in reversed(sizes):
        name, key, target = f"{kind} put, {size(nbytes)}", str(nbytes), targets.get(nbytes, 1)
        bench.row(
            name, ours[key], having(key, peers), target=target, nbytes=nbytes if nbytes >= MIB else None
        )


def test_cold_memory(bench):
    put_rows(bench, "Cold", *compare(bench, workloads.cold), workloads.COLD_SIZES, {GIB: 2})


def test_large_warm_puts_in_turns(bench):
    for nbytes, target in ((GIB, 1), (64 * MIB, 1.8)):
        for label in ("Ray", "Plasma", "vineyard", "LMDB"):
            needs = [*STORES[label].needs, str(STORES[label].python)]
            both = bench.run(label, warm_turns.beside, label, nbytes, needs=needs)
            name = f"Warm put, {size(nbytes)}, in turns with {label}"
            bench.row(name, both["ours"], [both["peer"]], target=target, nbytes=nbytes)


def test_warm_memory(bench):
    bare = bench.run("memcpy on all cores", bare_copies)
    ours, peers = compare(bench, workloads.warm)
    for nbytes, target in ((GIB, 0.85), (64 * MIB, None)):
        name, key = f"Warm put, {size(nbytes)}, beside a bare copy", str(nbytes)
        bench.row(name, ours[key], [bare[key]], target=target, nbytes=nbytes)
    put_rows(bench, "Warm", ours, peers, workloads.WARM_SIZES, {64 * MIB: None, GIB: None})
    for nbytes in workloads.GET_SIZES:
        key = f"get {nbytes}"
        bench.row(f"Get and read each page, {size(nbytes)}", ours[key], having(key, peers))
    trip, trips = ours["round trip"], having("round trip", peers)
    bench.row("Put, get and free, 1 KiB", trip, trips, target=2)
    bench.row("Put, get and free, 1 KiB, beside Ray", trip, labelled("Ray", trips), target=100)


def test_largest_put(bench):
    able = [label for label, kind in STORES.items() if kind.max_bytes >= 4 * GIB]
    ours, peers = compare(bench, workloads.largest_put, 4 * GIB, labels=able)
    bench.row("Cold put, 4 GiB", ours, peers, target=1, nbytes=4 * GIB)


def test_several_processes(bench):
    ours, peers = compare(bench, workloads.several_processes, labels=set(STORES) - {"pipe"})
    name, reads = "New process: get 1 GiB and read each page", having("read", peers)
    bench.row(name, ours["read"], reads, target=1)
    bench.row(f"{name}, beside shared_memory", ours["read"], labelled("shared_memory", reads), target=4)
    name = f"{workloads.PROCESSES} processes: put, get and free"
    bench.row(f"{name}, 1 KiB", ours["small"], having("small", peers), unit="/s", target=1)
    bench.row(f"{name}, 16 MiB", ours["large"], having("large", peers), unit="B/s", target=1)


def get_alone(client, refs):
    """With earlier values kept, each get needs a new mapping. With them dropped, it may reuse one."""
    kept = [[stopwatch(ref.get) for ref in refs] for _ in range(499)]
    first = [[seconds for seconds, _ in samples] for samples in zip(*kept, strict=True)]
    del kept
    return first + [timed(ref.get, rounds=499) for ref in refs]


def gets_by_size():
    with opened("pyobjstore") as client:
        block = random_array(16 * MIB)
        refs = [client.put(block), client.put(np.tile(block, 256))]
        return dict(
            zip(
                ("small", "large", "small again", "large again"),
                client.in_new_processes(1, get_alone, refs)[0],
                strict=True,
            )
        )


def test_a_get_does_not_depend_on_size(bench):
    ours = bench.run("pyobjstore", gets_by_size)
    bench.row("Get alone, 4 GiB", ours["large"], [ours["small"].named("ours at 16 MiB")], target=1 / 1.2)
    bench.row(
        "Get alone, 4 GiB, after one was dropped",
        ours["large again"],
        [ours["small again"].named("ours at 16 MiB")],
    )


def among_live_objects(count):
    with opened("pyobjstore") as client:
        array = random_array(KIB)
        live = [client.put(array) for _ in range(count)]
        picks = iter(random.Random(0).choices(live, k=10**6))
        trip = timed_loop(workloads.round_trip(client, array), rounds=11)
        return {"trip": trip, "get": timed_loop(lambda: client.get(next(picks)))}


def test_a_million_live_objects(bench):
    many = bench.run("pyobjstore", among_live_objects, 10**6)
    few = bench.run("ours among 1,000", among_live_objects, 1000)
    bench.row("Put, get and free among a million objects", many["trip"], [few["trip"]], target=0.5)
    bench.row("Get of a random one of a million objects", many["get"], [few["get"]], target=0.5)


# A bare interpreter, because the harness has already imported much of what pyobjstore would.
START = """
import os, time
import numpy
array = numpy.arange(128.0)
start = time.perf_counter()
import pyobjstore
imported = time.perf_counter()
ref = pyobjstore.put(array)
stored = time.perf_counter()
assert (ref.get() == array).all()
del ref
paths = [f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd")]
files = [os.stat(path) for path in paths if os.path.exists(path) and "memfd:" in os.readlink(path)]
assert files
blocks = sum({file.st_ino: file.st_blocks for file in files}.values())
print([imported - start, stored - imported, 512 * blocks])
"""


def starts():
    runs = [json.loads(subprocess.check_output([sys.executable, "-c", START])) for _ in range(7)]
    return dict(zip(("import", "put", "memory"), zip(*runs, strict=True), strict=True))


def test_start(bench):
    ours = bench.run("pyobjstore", starts)
    bench.row("Import, after numpy's", ours["import"], limit=0.030)
    bench.row("First put", ours["put"], limit=0.010)
    bench.row("Memory of an empty store", ours["memory"], unit="B", limit=2 * MIB)


def read_and_stay(connection):
    import pyobjstore

    connection.send("ready")
    array = pyobjstore.get(connection.recv())
    connection.send(array.sum())
    connection.recv()


def memory_of_readers(count, nbytes):
    """The growth of everyone's PSS beyond one copy of the array, in percent of the array."""
    import pyobjstore

    pipes = [multiprocessing.Pipe() for _ in range(count)]
    spawn = multiprocessing.get_context("spawn")
    readers = [spawn.Process(target=read_and_stay, args=(theirs,), daemon=True) for _, theirs in pipes]
    for reader, (ours, _) in zip(readers, pipes, strict=True):
        reader.start()
        ours.recv()

    def total():
        return pss_bytes() + sum(pss_bytes(reader.pid) for reader in readers)

    before = total()
    array = random_array(nbytes)
    ref, expected = pyobjstore.put(array), array.sum()
    del array
    for ours, _ in pipes:
        ours.send(ref)
    assert all(np.isclose(ours.recv(), expected, rtol=1e-12) for ours, _ in pipes)
    return 100 * (total() - before - nbytes) / nbytes


def test_eight_readers(bench):
    ours = bench.run("pyobjstore", memory_of_readers, 8, 2 * GIB)
    bench.row("Memory that eight readers add to a 2 GiB array", ours, unit="%", limit=2)
