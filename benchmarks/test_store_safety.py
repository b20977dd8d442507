"""What the guarantees cost: recovery after a kill inside the lock, and spilling."""

import os
import tempfile
import time

import numpy as np

from benchmarks.measure import GIB, KIB, MIB, random_array, timed, touch_and_free

SPILLED = GIB
DISK = "/var/tmp"


def recoveries(count):
    """Times the first put after a process was killed inside the lock."""
    import pyobjstore
    from tests.crash.lock import die_in_lock

    array, store = random_array(KIB), pyobjstore.job_store()
    live = [store.put(array, name=str(index) if index % 2 else None) for index in range(count)]
    samples = timed(lambda: store.put(array), rounds=3, setup=lambda: die_in_lock(store))
    assert store.stats().recoveries == len(samples)
    store.check()
    assert all(np.array_equal(ref.get(), array) for ref in live[::997])
    return samples


def test_recovery(bench):
    ours = bench.run("pyobjstore", recoveries, 10**6)
    bench.row("Recovery with a million objects, half of them named", ours, limit=1)


def spills(nbytes):
    """Puts into a full store, so each one also writes as many bytes to disk."""
    import pyobjstore

    array, figures = random_array(nbytes), {"write": [], "read": []}
    for _ in range(3):
        with (
            tempfile.TemporaryDirectory(dir=DISK) as folder,
            pyobjstore.Store(capacity=512 * MIB, spill_dir=folder) as store,
        ):
            refs = []
            while not (before := store.stats().spilled_bytes):
                refs.append(store.put(array))
            touch_and_free(2 * SPILLED)
            start = time.perf_counter()
            refs += [store.put(array) for _ in range(SPILLED // nbytes)]
            seconds = time.perf_counter() - start
            figures["write"].append((store.stats().spilled_bytes - before) / seconds)
            oldest = refs[: SPILLED // nbytes // 2]
            start = time.perf_counter()
            assert all(np.array_equal(ref.get(), array) for ref in oldest)
            figures["read"].append(len(oldest) * nbytes / (time.perf_counter() - start))
            del refs, oldest
    return figures


def file_writes(nbytes):
    """Neither this nor a spill calls fsync: a store does not outlive its machine's uptime."""
    array, figures = random_array(nbytes), {"write": [], "read": []}
    for _ in range(3):
        with tempfile.TemporaryDirectory(dir=DISK) as folder:
            paths = [os.path.join(folder, str(index)) for index in range(SPILLED // nbytes)]
            touch_and_free(2 * SPILLED)
            start = time.perf_counter()
            for path in paths:
                with open(path, "wb", buffering=0) as file:
                    file.write(array)
            figures["write"].append(SPILLED / (time.perf_counter() - start))
            start = time.perf_counter()
            assert all(np.array_equal(np.fromfile(path), array) for path in paths)
            figures["read"].append(SPILLED / (time.perf_counter() - start))
    return figures


def test_spilling(bench):
    for nbytes in (64 * MIB, MIB):
        ours, plain = bench.run("pyobjstore", spills, nbytes), bench.run("plain files", file_writes, nbytes)
        objects = f"objects of {nbytes // MIB} MiB"
        bench.row(f"Puts that spill, {objects}", ours["write"], [plain["write"]], unit="B/s", target=0.8)
        bench.row(f"Get and read spilled {objects}", ours["read"], [plain["read"]], unit="B/s")
