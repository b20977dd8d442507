"""A mapping that was never written to is used again. One that was must never be."""

import os
import re
import time

import numpy as np
import pytest

import pyobjstore
from tests.store.helpers import KIB, MIB, pattern
from tests.support import run_script

SIZE = 700 * KIB


def private_mapped_bytes(store):
    total = 0
    with open("/proc/self/maps", errors="replace") as maps:
        for line in maps:
            if " rw-p " in line and store.info().id in line:
                start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
                total += end - start
    return total


def write_by_the_kernel(array):
    with open("/dev/zero", "rb", buffering=0) as zeros:
        zeros.readinto(array[5000:5100])


def write_as_a_debugger(array):
    with open("/proc/self/mem", "r+b", buffering=0) as memory:
        os.pwrite(memory.fileno(), bytes(100), array.ctypes.data + 5000)


WRITES = [
    lambda array: array.fill(0),
    lambda array: array[:1].__iadd__(1),
    lambda array: array[-1:].__iadd__(1),
    write_by_the_kernel,
    write_as_a_debugger,
]


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("size", [SIZE, 5 * MIB + 3])
def test_no_write_outlives_its_value(store, write, size):
    original = pattern(size)
    ref = store.put(original)
    for _ in range(3):
        assert np.array_equal(ref.get(), original)
        value = ref.get()
        write(value)
        assert not np.array_equal(value, original)
        del value


@pytest.mark.parametrize("trim_elsewhere", [False, True])
def test_a_new_object_in_an_old_ones_place_shows_its_own_bytes(store_name, trim_elsewhere):
    store = pyobjstore.Store(store_name)
    for seed in range(3):
        assert np.array_equal(store.put(pattern(SIZE, seed)).get(), pattern(SIZE, seed))
        if trim_elsewhere:
            run_script(f"import pyobjstore; pyobjstore.Store({store_name!r}).trim()")


def test_idle_mappings_are_bounded_pin_nothing_and_end_with_trim(store):
    refs = [store.put(np.ones(3 * MIB, np.uint8)) for _ in range(60)]
    values = store.get(refs)
    assert private_mapped_bytes(store) >= 180 * MIB
    del values, refs
    assert private_mapped_bytes(store) <= 128 * MIB
    assert store.stats().used_bytes == 0
    store.trim()
    assert private_mapped_bytes(store) == 0


CHECK = f"""
    import os, numpy as np, pyobjstore
    ref = pyobjstore.put(np.ones({SIZE}, np.uint8))
    def check():
        for _ in range(3):
            assert ref.get().all()
            ref.get()[9] = 0
        assert ref.get().all()
    check()
"""


def test_a_forked_child_asks_about_its_own_writes():
    run_script(f"""{CHECK}
    if not os.fork():
        check()
        os._exit(0)
    assert os.wait()[1] == 0
    check()
    """)


def test_files_that_took_the_stores_descriptors_are_left_alone():
    run_script(f"""{CHECK}
    numbers = [fd for fd in range(3, 64) if "pagemap" in os.path.realpath("/proc/self/fd/%d" % fd)]
    for number in numbers:
        os.dup2(1, number)
    check()
    pyobjstore.trim()
    assert all(os.path.sameopenfile(1, number) for number in numbers)
    """)


def test_an_unwritten_mapping_is_kept_where_the_kernel_can_tell(store):
    values = store.get([store.put(pattern(SIZE))] * 5)
    time.sleep(0.05)  # a mapping is kept only if scanning it takes less time than it was used for
    del values
    can_scan = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (6, 7)
    assert (private_mapped_bytes(store) > 0) == can_scan


@pytest.mark.parametrize(
    "setting", ["libc.mprotect(*pages, mmap.PROT_READ)", "libc.madvise(*pages, mmap.MADV_DONTFORK)"]
)
def test_what_was_set_for_one_values_pages_does_not_reach_the_next(setting):
    run_script(f"""{CHECK}
    import ctypes, mmap, time
    libc, value = ctypes.CDLL(None), ref.get()
    pages = ctypes.c_void_p(value.ctypes.data & -mmap.PAGESIZE), ctypes.c_size_t(value.nbytes)
    assert {setting} == 0
    time.sleep(0.05)
    del value
    if not os.fork():
        ref.get()[9] = 0
        check()
        os._exit(0)
    assert os.wait()[1] == 0
    """)
