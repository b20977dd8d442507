import ctypes
import logging
import os
import pickle
import random

import numpy as np
import pytest

import pyobjstore
from tests.store.helpers import KIB, MIB, allocated_bytes, kill, pattern, spill_files, tmpfs, with_mounts
from tests.support import run_script, start_script

SPILLS = """
    import numpy as np, pyobjstore
    refs = [pyobjstore.put(np.full(1 << 17, n)) for n in range(8)]
    print(pyobjstore.stats().spilled_objects, flush=True)
    input()
"""


@pytest.mark.parametrize(("size", "count"), [(10 * KIB, 1200), (100 * KIB, 200), (3 * MIB, 10)])
def test_past_capacity_objects_spill_and_come_back_unnoticed(small_store, tmp_path, size, count):
    refs = [small_store.put(pattern(size, seed)) for seed in range(count)]
    stats = small_store.stats()
    assert stats.used_bytes + stats.warm_bytes <= stats.capacity
    assert stats.spilled_objects == len(spill_files(tmp_path)) > 0
    for seed, ref in enumerate(refs):
        ref.get()[:] = 0
        assert np.array_equal(ref.get(), pattern(size, seed))
    del refs, ref
    assert spill_files(tmp_path) == []


def test_what_is_in_use_stays_and_the_least_recently_used_goes(small_store):
    refs = [small_store.put(pattern(2 * MIB, seed), str(seed)) for seed in range(3)]
    in_use = refs[0].get()
    small_store.put(pattern(2 * MIB), "3")
    assert [info.name for info in small_store.objects() if info.state == "spilled"] == ["1"]
    assert np.array_equal(in_use, pattern(2 * MIB, 0))


def test_an_object_larger_than_the_capacity_works_and_evicts_nothing(small_store):
    small_store.put(pattern(MIB), "small")
    ref = small_store.put({"x": pattern(20 * MIB)})
    assert np.array_equal(ref.get()["x"], pattern(20 * MIB))
    assert small_store.stats().spilled_objects == 1


def test_a_few_scattered_small_objects_do_not_send_large_ones_to_disk(small_store):
    survivors = [small_store.put(np.zeros(KIB, np.uint8)) for _ in range(7000)][::64]
    small_store.put(pattern(2 * MIB), "large")
    assert [info.state for info in small_store.objects() if info.name] == ["memory"]
    assert not any(value.any() for value in small_store.get(survivors))


def test_thousands_of_small_files_are_not_written_for_one_large_object(small_store):
    refs = [small_store.put(np.zeros(KIB, np.uint8)) for _ in range(7000)]
    refs.append(small_store.put(pattern(4 * MIB)))
    assert small_store.stats().spilled_objects == 1


def test_spilling_what_only_unloaded_pickles_keep_is_logged(small_store, caplog):
    with caplog.at_level(logging.WARNING, "pyobjstore"):
        pickles = [pickle.dumps(small_store.put(pattern(3 * MIB, seed))) for seed in range(5)]
    assert len(caplog.messages) == 1
    assert "kept only by pickled Refs" in caplog.messages[0]
    assert np.array_equal(pickle.loads(pickles[0]).get(), pattern(3 * MIB, 0))


def test_only_a_full_disk_raises_and_nothing_is_lost(tmp_path):
    run_script(
        """
        import sys, numpy as np, pyobjstore, pytest
        store, refs = pyobjstore.Store(capacity="4MiB", spill_dir=sys.argv[1]), []
        with pytest.raises(MemoryError, match=r"1\\.0 MiB.*4\\.0 MiB of memory.*MiB free") as caught:
            while True:
                refs.append(store.put(np.full(1 << 17, len(refs))))
        assert isinstance(caught.value, pyobjstore.StoreFullError) and len(refs) >= 10
        with pytest.raises(pyobjstore.StoreFullError):
            store.create(1 << 40, "uint8")
        assert all((ref.get() == number).all() for number, ref in enumerate(refs))
        assert len(store.objects()) == len(refs)
        del refs[:2]
        store.put(np.ones(1 << 17))
        store.check()
        """,
        tmp_path,
        prefix=with_mounts(tmpfs(tmp_path, "8m")),
    )


@pytest.mark.parametrize("damage", ["removed", "truncated"])
def test_a_spill_file_that_another_program_harmed_is_an_error_not_a_crash(small_store, tmp_path, damage):
    ref = small_store.put(pattern(9 * MIB))
    (path,) = spill_files(tmp_path)
    path.unlink() if damage == "removed" else os.truncate(path, MIB)
    with pytest.raises(pyobjstore.StoreError, match=damage):
        ref.get()


@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_an_ended_job_leaves_nothing_and_a_live_one_is_left_alone(tmp_path, ending):
    process = start_script(SPILLS, env={"PYOBJSTORE_CAPACITY": "3MiB", "PYOBJSTORE_SPILL_DIR": tmp_path})
    spilled = int(process.stdout.readline())
    pyobjstore.Store(spill_dir=tmp_path)
    assert len(spill_files(tmp_path)) == spilled > 0
    if ending == "kill":
        kill(process)
        pyobjstore.Store(spill_dir=tmp_path)
    else:
        process.communicate("\n")
    assert list(tmp_path.iterdir()) == []


def test_a_parent_that_only_imported_keeps_its_workers_spilled_results(tmp_path):
    run_script(
        """
        import subprocess, sys, pyobjstore
        work = "import numpy, pyobjstore; pyobjstore.put(numpy.ones(1 << 20), 'result')"
        subprocess.run([sys.executable, "-c", work], check=True)
        pyobjstore.Store()
        assert pyobjstore.get("result").all() and pyobjstore.stats().spilled_objects == 1
        """,
        env={"PYOBJSTORE_CAPACITY": "1MiB", "PYOBJSTORE_SPILL_DIR": tmp_path},
    )
    assert list(tmp_path.iterdir()) == []


def test_warm_memory_is_bounded_and_trim_returns_it():
    store = pyobjstore.Store(capacity="100MiB")
    refs = [store.put(pattern(9 * MIB)) for _ in range(10)]
    del refs
    stats = store.stats()
    assert 0 < stats.warm_bytes <= stats.warm_limit == 40 * MIB
    assert allocated_bytes(store) <= 41 * MIB
    store.trim()
    assert allocated_bytes(store) < MIB


def test_a_huge_page_that_the_kernel_cannot_split_goes_with_its_last_object():
    store = pyobjstore.Store()
    first, second = store.put(pattern(MIB // 2)), store.put(pattern(MIB // 2))
    # A pipe that has been spliced a page keeps a reference to it, which forbids a split.
    reader, writer = os.pipe()
    address = np.frombuffer(second.frame(shared=True), np.uint8).ctypes.data
    assert ctypes.CDLL(None).vmsplice(writer, (ctypes.c_size_t * 2)(address, 64), 1, 0) == 64
    del first
    store.trim()
    os.close(reader)
    os.close(writer)
    del second
    store.trim()
    assert allocated_bytes(store) < 200 * KIB


def test_churn_with_mixed_sizes_does_not_fragment_the_store(tmp_path):
    store, rng = pyobjstore.Store(capacity="64MiB", spill_dir=tmp_path), random.Random(1)
    source, live, total = pattern(8 * MIB), [], 0
    for _ in range(30_000):
        size = int(2 ** rng.uniform(4, 23))
        while total + size > 48 * MIB:
            total -= live.pop(rng.randrange(len(live)))[0]
        live.append((size, store.put(source[:size])))
        total += size
    assert store.stats().spilled_objects == 0
    assert allocated_bytes(store) <= 65 * MIB
    assert all(np.array_equal(ref.get(), source[:size]) for size, ref in live)
    store.check()
