"""A task's writes to a global on shared memory are seen, as in a direct call or a forked pool."""

import mmap
import multiprocessing
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import pytest

import pyobjstore
from pyobjstore import trials

LENGTH = 10_000  # enough for a task to store a copy apart


@pytest.fixture(scope="module")
def pool():
    with pyobjstore.Executor(1) as executor:
        yield executor


@pytest.fixture
def arrays(tmp_path):
    segment = SharedMemory(create=True, size=8 * LENGTH)
    made = {
        "memmap": np.lib.format.open_memmap(tmp_path / "a b.npy", "w+", "f8", (LENGTH,)),
        "view of a memmap": np.asarray(np.memmap(tmp_path / "plain", "f8", "w+", shape=LENGTH))[::-2],
        "SharedMemory": np.ndarray(LENGTH - 1, "f8", segment.buf, offset=8),
        "RawArray": np.frombuffer(multiprocessing.RawArray("d", LENGTH))[3:],
        "Array": np.ctypeslib.as_array(multiprocessing.Array("d", 5).get_obj()),
    }
    yield made
    made.clear()
    segment.unlink()


def test_tasks_write_to_the_memory_itself_and_each_trial_to_its_own_copy(pool, arrays, tmp_path):
    def write(config):
        for array in arrays.values():
            array[config["index"]] += 7
        arrays["memmap"].flush()

    pool.submit(write, {"index": 1}).result()
    trials.run(write, [{"index": 2}], directory=tmp_path / "run", progress=False, raise_on_failure=True)
    for name, array in arrays.items():
        assert array[:4].tolist() == [0, 7, 0, 0], name


def test_arguments_and_stored_functions_have_copies(pool, arrays):
    for array in arrays.values():
        pool.submit(np.copyto, array, 7).result()
        pool.submit(pyobjstore.share(lambda array=array: array.fill(7))).result()
        assert not array.any()


def test_a_file_that_is_mapped_for_reading_is_not_copied(pool, tmp_path):
    np.save(path := tmp_path / "ones.npy", np.ones(LENGTH))
    array = np.load(path, mmap_mode="r")
    assert pool.submit(lambda: (array.sum(), array.filename, array.mode)).result() == (LENGTH, path, "r")


def test_a_private_mapping_arrives_as_a_copy_with_its_writes(pool, tmp_path):
    np.save(path := tmp_path / "zeros.npy", np.zeros(3))
    array = np.load(path, mmap_mode="c")
    array[0] = 1
    assert pool.submit(lambda: np.add(array, 1, out=array).tolist()).result() == [2, 1, 1]
    assert array.tolist() == [1, 0, 0] and not np.load(path).any()


def test_shared_memory_without_a_name_is_refused(pool):
    results = np.frombuffer(mmap.mmap(-1, 80))
    with pytest.raises(pyobjstore.SerializationError, match=r"results .* writes would be lost"):
        pool.submit(lambda: results.fill(1)).result()
