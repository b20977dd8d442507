import gzip
import io
import os
import struct
import tempfile
import threading
import tracemalloc
import zlib

import numpy as np
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

import pyobjstore
from pyobjstore import StoreError, load, save
from tests.datasets.helpers import LARGE, is_shared
from tests.datasets.released_values import RELEASED
from tests.support import run_script


def saved(ref):
    stream = io.BytesIO()
    save(ref, stream)
    return stream.getvalue()


def test_a_file_carries_a_value_and_its_children_to_a_later_job(tmp_path):
    code = """
        import sys, numpy as np, pyobjstore
        out = pyobjstore.SharedArray(2)
        out.array[0] = 5
        value = [pyobjstore.put(np.arange(10**6)), pyobjstore.PackedList("ab"), out]
        pyobjstore.put(value, name="value")
        pyobjstore.save("value", sys.argv[1])
    """
    run_script(code, tmp_path / "é value.pos")
    child, letters, out = load(tmp_path / "é value.pos").get()
    np.testing.assert_array_equal(child.get(), np.arange(10**6))
    assert is_shared(child.get())
    assert list(letters) == ["a", "b"]
    out.array[1] = 6
    assert out.array.tolist() == [5, 6]
    assert load(tmp_path / "é value.pos").get()[2].array.tolist() == [5, 0]


def test_a_child_with_many_parents_is_saved_and_loaded_once(store):
    ref = store.put(np.ones(LARGE, "u1"))
    for _ in range(40):
        ref = store.put([store.put([ref]), store.put((ref,))])
    data = saved(ref)
    assert len(data) < 1.1 * LARGE
    left, right = load(io.BytesIO(data), store=store).get()
    assert left.get()[0] == right.get()[0]


def test_a_long_chain_of_refs_is_saved_and_loaded(store):
    ref = None
    for index in range(5000):
        ref = store.put((index, ref))
    ref = load(io.BytesIO(saved(ref)), store=store)
    for expected in reversed(range(5000)):
        index, ref = ref.get()
        assert index == expected
    assert ref is None


def test_save_and_load_stream_through_a_pipe_in_little_memory(store):
    ref = store.put(np.arange(8 * LARGE))
    read_end, write_end = os.pipe()

    def send():
        with open(write_end, "wb", buffering=0) as stream:
            save(ref, stream)

    sender = threading.Thread(target=send)
    tracemalloc.start()
    try:
        sender.start()
        with open(read_end, "rb", buffering=0) as stream:
            result = load(stream, store=store)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        sender.join()
    assert peak < ref.nbytes / 10
    np.testing.assert_array_equal(result.get(), ref.get())


def test_several_saves_share_one_compressed_stream(tmp_path, store):
    with gzip.open(tmp_path / "all.gz", "wb") as stream:
        save(store.put("first"), stream)
        save(store.put("second"), stream)
    with gzip.open(tmp_path / "all.gz") as stream:
        assert load(stream).get() == "first"
        load(stream, name="named", store=store)
    assert store.get("named") == "second"


@pytest.mark.parametrize("version", [1, 2])
def test_a_file_cut_or_changed_at_any_byte_is_refused_and_leaves_nothing(store, version):
    data = saved(store.put([store.put("child"), store.put(np.arange(3))]))
    if version == 1:
        data = gzip.decompress((RELEASED / "0.1.0" / "numpy.pos.gz").read_bytes())
    assert data[8] == version
    for position in range(len(data)):
        with pytest.raises(StoreError, match="truncated"):
            load(io.BytesIO(data[:position]), name="value", store=store)
        changed = data[:position] + bytes([data[position] ^ 0x10]) + data[position + 1 :]
        with pytest.raises(StoreError, match=r"corrupted|not written by|upgrade") as caught:
            load(io.BytesIO(changed), name="value", store=store)
        assert store.stats().objects == 0, caught


def with_checksums(version, sections):
    """As docs/formats/values.md says, for sections of one block."""
    data, checksum = b"", 0
    for section in sections:
        if version == 1:
            checksum = zlib.crc32(section, checksum)
        else:
            checksum = (checksum + xxhash.xxh3_64_intdigest(section, len(data))) % 2**64
        data += section + struct.pack("<I" if version == 1 else "<Q", checksum)
    return data


def sections_of(version, ref):
    start = b"\x89POS\r\n\x1a\n" + struct.pack("<IQ", version, 1)
    return [start, struct.pack("<QQB", ref.nbytes, 0, 0), bytes(ref.frame())]


def test_a_file_has_the_documented_bytes():
    ref = pyobjstore.put(np.arange(99))
    assert saved(ref) == with_checksums(2, sections_of(2, ref))


def test_a_large_file_of_version_1_loads_and_is_saved_again_as_version_2(tmp_path):
    array = np.arange(LARGE + 3)
    (tmp_path / "old").write_bytes(with_checksums(1, sections_of(1, pyobjstore.put(array))))
    save(load(tmp_path / "old"), tmp_path / "new")
    assert (tmp_path / "new").read_bytes()[8] == 2
    np.testing.assert_array_equal(load(tmp_path / "new").get(), array)


def test_damage_to_a_file_that_threads_read_is_found(tmp_path, store):
    data = saved(pyobjstore.put([pyobjstore.put(np.arange(LARGE + 3))]))
    first, second, third = (53 + index * LARGE // 2 for index in (1, 2, 3))
    swapped = data[:first] + data[second:third] + data[first:second] + data[third:]
    flipped = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in (99, 5 * LARGE, 8 * LARGE + 99)]
    for damaged in (swapped, *flipped, data[: 7 * LARGE], data[:-1]):
        (tmp_path / "value").write_bytes(damaged)
        with pytest.raises(
            StoreError, match="truncated" if len(damaged) < len(data) else "corrupted"
        ) as caught:
            load(tmp_path / "value", store=store)
        assert store.stats().objects == 0, caught


def test_a_file_larger_than_the_store_loads(tmp_path):
    array = np.arange(2 * LARGE)
    save(pyobjstore.put(array), tmp_path / "value")
    with pyobjstore.Store(capacity="4MiB", spill_dir=tmp_path) as store:
        save(load(tmp_path / "value", store=store), tmp_path / "again")
    np.testing.assert_array_equal(load(tmp_path / "again").get(), array)


def test_a_large_file_loads_while_python_exits(tmp_path):
    save(pyobjstore.put(np.arange(2 * LARGE)), tmp_path / "value")
    code = """
        import atexit, sys, pyobjstore
        atexit.register(lambda: print(pyobjstore.load(sys.argv[1]).get()[-1]))
    """
    assert run_script(code, tmp_path / "value") == f"{2 * LARGE - 1}\n"


def test_a_path_may_name_a_pipe_or_an_open_file(tmp_path):
    array = np.arange(2 * LARGE)
    os.mkfifo(tmp_path / "pipe")
    sender = threading.Thread(target=save, args=(pyobjstore.put(array), tmp_path / "pipe"))
    sender.start()
    ref = load(tmp_path / "pipe")
    sender.join()
    with tempfile.TemporaryFile(dir=tmp_path) as nameless:
        save(ref, f"/proc/self/fd/{nameless.fileno()}")
        np.testing.assert_array_equal(load(nameless).get(), array)
    assert os.listdir(tmp_path) == ["pipe"]


def test_a_shared_array_that_changes_during_the_save_gives_a_sound_file():
    out = pyobjstore.SharedArray(LARGE)

    class Meddling(io.BytesIO):
        def write(self, data):
            out.array += 1
            return super().write(data)

    save(pyobjstore.put(out), stream := Meddling())
    assert load(io.BytesIO(stream.getvalue())).get()[-1] > 0


COUNTS = st.integers(0, 3) | st.integers(0, 2**64 - 1)


@settings(max_examples=300)
@given(
    st.integers(1, 2),
    COUNTS,
    st.lists(st.tuples(COUNTS, COUNTS, st.integers(0, 255), st.binary(max_size=20)), max_size=3),
)
def test_nonsense_with_right_checksums_gives_a_ref_or_a_clear_error(version, count, records):
    sections = [b"\x89POS\r\n\x1a\n" + struct.pack("<IQ", version, count)]
    for nbytes, children, flags, body in records:
        sections += [struct.pack("<QQB", nbytes, children, flags), body]
    with pyobjstore.Store(capacity="4MiB") as store:
        try:
            assert load(io.BytesIO(with_checksums(version, sections)), store=store).exists()
        except (StoreError, pyobjstore.StoreFullError):
            assert store.stats().objects == 0


def test_a_foreign_or_newer_file_is_refused_by_name(tmp_path):
    np.save(tmp_path / "array.npy", np.arange(3))
    with pytest.raises(StoreError, match=r"array\.npy' was not written by pyobjstore\.save"):
        load(tmp_path / "array.npy")
    data = saved(pyobjstore.put(1))
    with pytest.raises(StoreError, match=r"version 4.*upgrade"):
        load(io.BytesIO(data[:8] + b"\4" + data[9:]))


def test_a_failed_save_keeps_the_old_file(tmp_path):
    code = """
        import resource, signal, sys, numpy as np, pyobjstore
        pyobjstore.save(pyobjstore.put("old"), sys.argv[1])
        new = pyobjstore.put(np.ones(10**6))
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5))
        try:
            pyobjstore.save(new, sys.argv[1])
        except OSError as error:
            print(error.strerror)
    """
    assert run_script(code, tmp_path / "value") == "File too large\n"
    assert os.listdir(tmp_path) == ["value"]
    assert load(tmp_path / "value").get() == "old"


def test_saving_over_a_link_keeps_the_link_and_the_files_mode(tmp_path):
    (tmp_path / "target").touch(0o600)
    (tmp_path / "link").symlink_to("target")
    save(pyobjstore.put(1), str(tmp_path / "link"))
    assert load(tmp_path / "target").get() == 1
    assert (tmp_path / "target").stat().st_mode & 0o777 == 0o600


def test_bad_arguments_get_clear_errors(tmp_path, store):
    with pytest.raises(pyobjstore.InvalidArgumentError, match="binary mode"):
        save(store.put(1), io.StringIO())
    with pytest.raises(pyobjstore.InvalidArgumentError, match=r"save\(put\(value\)"):
        save([1], tmp_path / "value")
    with pytest.raises(FileNotFoundError, match="missing/value"):
        save(store.put(1), tmp_path / "missing" / "value")
    child = store.put(1)
    parent = store.put([child])
    store.delete(child)
    with pytest.raises(pyobjstore.ObjectNotFoundError, match="deleted"):
        save(parent, tmp_path / "value")
    assert not os.listdir(tmp_path)


def test_a_path_that_names_a_folder_does_not_become_a_file(tmp_path):
    with pytest.raises(pyobjstore.InvalidArgumentError, match="add a file name"):
        save(pyobjstore.put(1), f"{tmp_path}/checkpoints/")
    assert not list(tmp_path.iterdir())
