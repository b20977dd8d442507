"""A put does not copy bytes that are in the store already, and nobody can tell but by its size."""

import contextvars
import inspect
import io
import os
import pickle
import subprocess
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import pyobjstore
from pyobjstore._system.binding import ffi, lib
from pyobjstore.datasets._files import homes_apart, save_with_homes_apart
from tests.store.helpers import KIB, MIB, pattern, spill_files
from tests.support import run_script

SIZE = 2 * MIB


@pytest.fixture
def store(tmp_path):
    made = pyobjstore.Store(capacity="256MiB", spill_dir=tmp_path)
    yield made
    made.check()
    made.destroy()


def born(store, size=SIZE, seed=0):
    items = pattern(size, seed)
    with pyobjstore.allocating(store):
        return items.copy()


def fetched(store, size=SIZE, seed=0):
    return store.put(pattern(size, seed)).get()


sources = pytest.mark.parametrize("source", [born, fetched])


def used(store):
    return store.stats().used_bytes


def put_and_growth(store, value):
    before = used(store)
    ref = store.put(value)
    return ref, used(store) - before


def same(array, size=SIZE, seed=0):
    return np.array_equal(array, pattern(size, seed))


@sources
@pytest.mark.parametrize(
    "wrap",
    [
        lambda array: (array, lambda value: value),
        lambda array: ({"a": [1, (array,)], "b": np.arange(5)}, lambda value: value["a"][1][0]),
        lambda array: (array.reshape(1024, -1).T, lambda value: value.T.ravel()),
        lambda array: ([array.reshape(8, 16, -1).swapaxes(0, 2)], lambda value: value[0].T.ravel()),
        lambda array: ([array.view("M8[s]")], lambda value: value[0].view(np.uint8)),
        lambda array: ([array.data], lambda value: np.asarray(value[0])),
        lambda array: ([pickle.PickleBuffer(array)], lambda value: np.asarray(value[0])),
        lambda array: (np.ma.array(array), lambda value: value.data),
    ],
)
def test_an_array_in_the_store_is_not_copied_at_any_depth(store, source, wrap):
    value, unwrap = wrap(source(store))
    ref, growth = put_and_growth(store, value)
    assert growth <= 64 * KIB < SIZE <= ref.nbytes == len(ref.frame())
    assert ref.refs() == []
    assert same(unwrap(ref.get()))
    assert same(unwrap(pyobjstore.deserialize(ref.frame())))
    assert not unwrap(ref.get(readonly=True)).flags.writeable
    assert pyobjstore.describe(ref.frame()) in repr(ref)


def write_by_numpy(array, at):
    array[at] += 1


def write_by_the_kernel(array, at):
    reading, writing = os.pipe()
    os.write(writing, bytes([int(array[at]) ^ 1]))
    os.readv(reading, [array[at : at + 1]])
    os.close(reading), os.close(writing)


def write_in_a_thread(array, at):
    (thread := threading.Thread(target=write_by_numpy, args=(array, at))).start()
    thread.join()


@sources
@pytest.mark.parametrize("write", [write_by_numpy, write_by_the_kernel, write_in_a_thread])
@pytest.mark.parametrize("at", [0, SIZE // 2, SIZE - 1])
def test_a_put_has_the_writes_before_it_and_none_after_it(store, source, write, at):
    array, snapshots = source(store), []
    for _ in range(3):
        snapshots.append((store.put(array), store.put([array]), array.copy()))
        write(array, at)
    for bare, nested, expected in snapshots:
        assert np.array_equal(bare.get(), expected) and np.array_equal(nested.get()[0], expected)


def test_only_what_was_written_to_is_copied_not_its_neighbours(store):
    state = store.put({index: pattern(256 * KIB + 64, index) for index in range(16)}).get()
    state[5][:] = 7
    ref, growth = put_and_growth(store, state)
    assert 256 * KIB < growth < 300 * KIB
    assert all(np.array_equal(ref.get()[index], state[index]) for index in state)


@sources
def test_overlapping_arrays_come_back_apart(store, source):
    array = source(store)
    ref = store.put([array, array[:], array[64:]])
    first, second, third = ref.get()
    first[:] = 0
    assert same(second) and np.array_equal(third, second[64:]) and same(ref.get()[0])


@sources
def test_what_get_returns_stays_aligned(store, source):
    array = source(store)[3:]
    value = store.put([array]).get()[0]
    assert np.array_equal(value, array) and value.ctypes.data % 64 == 0


def test_deleting_a_home_ends_it_and_its_refs_but_harms_no_borrower(store):
    home = store.put((pattern(SIZE), store.put(pattern(SIZE, 1))), "home")
    borrower = store.put(home.get()[0], "borrower")
    store.delete("home")
    assert not home.exists() and store.stats().objects == 1 and used(store) < SIZE + 256 * KIB
    store.put(pattern(SIZE, 2))  # would take the home's memory, if that were free
    assert same(borrower.get())
    assert store.find("borrower").nbytes == pickle.loads(pickle.dumps(store.find("borrower"))).nbytes > SIZE
    store.delete("borrower")
    assert used(store) < 256 * KIB


@sources
def test_shared_bytes_are_spilled_once(tmp_path, source):
    store = pyobjstore.Store(capacity="5MiB", spill_dir=tmp_path)
    array = source(store)
    refs = [store.put([array, index]) for index in range(5)]
    del array
    pressure = [store.put(pattern(SIZE, 1)).get() for _ in range(2)]
    assert store.stats().spilled_bytes // MIB == 2 and len(spill_files(tmp_path)) == 1
    assert all(same(ref.get()[0]) for ref in refs)
    refs.append(store.put(refs[0].get()))
    assert len(spill_files(tmp_path)) == 1 and same(refs[-1].get()[0])
    store.check()
    del refs, pressure
    assert not spill_files(tmp_path)


def test_a_home_that_has_lost_its_spill_file_is_not_borrowed_from_and_its_borrowers_are_gone(tmp_path):
    store = pyobjstore.Store(capacity="1MiB", spill_dir=tmp_path)
    array = fetched(store)
    borrower = store.put(array)
    for path in spill_files(tmp_path):
        path.unlink()
    assert not borrower.exists() and same(store.put(array).get())


@sources
def test_a_small_object_does_not_keep_a_large_one(store, source):
    array = source(store, 8 * MIB)
    ref = store.put(array[: 4 * MIB - 64 * KIB])
    del array
    assert used(store) < 4 * MIB + 128 * KIB
    assert np.array_equal(ref.get(), pattern(8 * MIB)[: 4 * MIB - 64 * KIB])


def test_a_thousand_rounds_of_get_change_and_put_do_not_grow(store):
    ref = store.put([pattern(320 * KIB, index) for index in range(8)])
    for count in range(1000):
        state = ref.get()
        state[count * count % 7][0] = count % 256
        ref = store.put(state)
        assert used(store) < 4 * ref.nbytes
    expected = [array.copy() for array in state]
    del state
    assert used(store) < 2 * ref.nbytes and len(store.objects()) <= 9
    assert all(map(np.array_equal, ref.get(), expected))


def test_a_mutable_object_is_never_borrowed_from(store):
    with store.create(SIZE, "uint8", mutable=True) as draft:
        pass
    refs = [store.put([draft.ref.get(shared=shared)]) for shared in (False, True)]
    draft.ref.get(shared=True)[:] = 1
    assert not any(ref.get()[0].any() for ref in refs)


def test_another_store_gets_whole_copies(store):
    other, array = pyobjstore.Store(), born(store)
    refs = other.put([array]), other.put([store.put([array])])
    settled = other.put(pyobjstore.serialize([array], store=store))
    del array
    assert used(store) < MIB
    assert same(refs[0].get()[0]) and same(refs[1].get()[0].get()[0]) and same(settled.get()[0])


def test_an_op_reads_a_borrowed_array(store):
    store.put(born(store)[64:].view("f4").reshape(-1, 16), "x")
    array, view = ffi.new("pos_array *"), ffi.new("pos_view **")
    assert lib.pos_array_get(store._open().handle, b"x", 0, array, view) == 0
    assert (ffi.string(array.dtype), array.shape[1]) == (b"<f4", 16)
    assert ffi.buffer(array.data, array.size)[:] == pattern(SIZE)[64:].tobytes()
    lib.pos_view_close(view[0])


def test_matches_sees_through_borrowing(store):
    array = fetched(store)
    ref = store.put([array])
    assert pyobjstore.serialize([array], store=store).matches(ref)
    array[SIZE // 2] += 1
    assert not pyobjstore.serialize([array], store=store).matches(ref)


# ---- Arrays that are born in the store


def test_allocating_takes_only_large_arrays_of_this_thread_in_the_block(store):
    elsewhere = []
    with pyobjstore.allocating(store):
        small = np.ones(1000)
        (thread := threading.Thread(target=lambda: elsewhere.append(np.ones(SIZE)), **_no_context())).start()
        thread.join()
        assert used(store) == 0
        large = (np.ones(SIZE, "u1") + 1) * 3
    later = np.ones(SIZE)
    assert used(store) == SIZE and large.flags.owndata and (large == 6).all() and store.stats().objects == 0
    del large, small, later
    assert used(store) == 0


def _no_context():
    """From Python 3.14 a thread may inherit its maker's context, and numpy's allocator with it."""
    has_option = "context" in inspect.signature(threading.Thread).parameters
    return {"context": contextvars.Context()} if has_option else {}


def test_zeros_are_zeros_in_memory_that_was_used_before(store):
    store.put(np.full(4 * SIZE, 255, "u1"))
    with pyobjstore.allocating(store):
        assert not np.zeros(SIZE, "u1").any()


def test_resizing_keeps_the_items_and_harms_no_object(store):
    array = born(store)
    ref = store.put(array)
    array.resize(2 * SIZE, refcheck=False)
    assert same(array[:SIZE]) and not array[SIZE:].any() and same(ref.get())
    shrunk = born(store)
    shrunk.resize(10, refcheck=False)
    assert np.array_equal(shrunk, array[:10])


def test_a_full_or_ended_store_leaves_ordinary_memory(tmp_path):
    store = pyobjstore.Store(capacity="5MiB", spill_dir=tmp_path)
    idle = store.put(pattern(SIZE))
    with pyobjstore.allocating(store):
        arrays = [np.full(SIZE, index, "u1") for index in range(4)]
        assert store.stats().spilled_objects == 0 and idle.exists()
        store.destroy()
        arrays.append(np.full(SIZE, 4, "u1"))
    assert all((array == index).all() for index, array in enumerate(arrays))


def test_allocating_refuses_what_is_no_store():
    with pytest.raises(pyobjstore.InvalidArgumentError, match="not str"), pyobjstore.allocating("name"):
        pass


def test_a_fork_is_a_snapshot_both_ways_and_a_killed_child_leaves_nothing():
    run_script("""
        import os, signal, numpy as np, pyobjstore
        with pyobjstore.allocating():
            x, y = np.full(1 << 21, 1, "u1"), np.full(1 << 21, 1, "u1")
            reading, writing = os.pipe()
            if not (pid := os.fork()):
                os.read(reading, 1)
                y[:] = 3
                never_put = np.ones(1 << 22, "u1")
                pyobjstore.put([x, y, np.full(1 << 21, 4, "u1")], "child")
                os.kill(os.getpid(), signal.SIGKILL)
        x[:] = 2
        os.write(writing, b"!")
        os.waitpid(pid, 0)
        assert [set(array) for array in pyobjstore.get("child")] == [{1}, {3}, {4}]
        assert [set(array) for array in pyobjstore.put([x, y]).get()] == [{2}, {1}]
        pyobjstore.check()
        del x, y
        pyobjstore.delete("child")
        assert pyobjstore.stats().used_bytes < 1 << 20
    """)


# ---- Saved files


def saved(ref):
    pyobjstore.save(ref, stream := io.BytesIO())
    return stream.getvalue()


@sources
def test_a_lone_borrower_is_saved_whole_in_the_older_format(store, source):
    array = source(store, SIZE + 5)
    content = saved(store.put(array))
    assert content == saved(store.put(array.copy())) and content[8] == 2


@sources
def test_shared_bytes_are_saved_once_and_the_rest_of_their_home_not_at_all(store, source):
    with pyobjstore.allocating(store):
        array = np.concatenate([np.frombuffer(b"secret.." * 64, "u1"), pattern(SIZE)])
    array = array if source is born else store.put(array.copy()).get()
    content = saved(store.put([store.put([array[512:], index]) for index in range(4)]))
    assert len(content) < 1.1 * SIZE and b"secret" not in content
    other = pyobjstore.Store()
    refs = pyobjstore.load(io.BytesIO(content), store=other).get()
    assert all(same(ref.get()[0]) and ref.nbytes > SIZE for ref in refs) and used(other) < 1.1 * SIZE


def test_a_home_that_is_itself_saved_is_saved_once(store):
    first = store.put([born(store), pattern(2 * SIZE, 1)])
    second = store.put(first.get()[1])
    content = saved(store.put([second, first]))
    second, first = pyobjstore.load(io.BytesIO(content), store=pyobjstore.Store()).get()
    assert len(content) < 3.1 * SIZE and same(first.get()[0]) and same(second.get(), 2 * SIZE, 1)


def test_a_store_of_version_1_never_borrows(store, tmp_path, monkeypatch):
    monkeypatch.setenv("PYOBJSTORE_DIR", str(tmp_path))
    subprocess.run(["tar", "-xf", Path(__file__).with_name("format-1.tar.xz"), "-C", tmp_path], check=True)
    (tmp_path / "store").rename(tmp_path / f"pyobjstore-{os.geteuid()}-released")
    old = pyobjstore.Store("released")
    assert not any(len(old.put(source(old))._children()) for source in (born, fetched))
    array = born(store)
    both = store.put([store.put(array), store.put(array)])
    with pytest.raises(pyobjstore.InvalidArgumentError, match="make the store anew"):
        pyobjstore.load(io.BytesIO(saved(both)), store=old)
    assert same(old.put(both).get().get()[1].get())
    old.destroy()


def test_files_can_keep_their_homes_apart(store, tmp_path):
    def save_apart(home):
        pyobjstore.save(home, tmp_path / "old" / "home")
        return "../home"

    (tmp_path / "old" / "trial").mkdir(parents=True)
    ref = store.put([born(store)])
    save_with_homes_apart(ref, alone := io.BytesIO(), save_apart)
    assert alone.getvalue() == saved(ref)  # nobody else uses its home
    with open(tmp_path / "old" / "trial" / "last", "wb") as stream:
        save_with_homes_apart(store.put(ref.get()), stream, save_apart)
    path = (tmp_path / "old").rename(tmp_path / "moved") / "trial" / "last"
    assert path.stat().st_size < KIB and homes_apart(str(path)) == ["../home"]
    assert same(pyobjstore.load(path, store=store).get()[0])
    with pytest.raises(pyobjstore.StoreError, match="load it by its path"):
        pyobjstore.load(io.BytesIO(path.read_bytes()), store=store)
    (tmp_path / "moved" / "home").unlink()
    with pytest.raises(pyobjstore.StoreError, match="which is missing"):
        pyobjstore.load(path, store=store)


# ---- Against private copies, in a store so small that it keeps spilling

picks = st.integers(0, 1000)


class BorrowingAgainstCopies(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.store = pyobjstore.Store(capacity="6MiB", spill_dir=self.folder.name)
        self.arrays, self.refs = [], []  # each with copies of what it must have
        self.made = 0

    @rule(source=st.sampled_from([born, fetched]), size=st.sampled_from([300_000, MIB + 1, 2 * MIB]))
    def make(self, source, size):
        self.made += 1
        self.arrays.append((source(self.store, size, self.made), pattern(size, self.made)))

    @precondition(lambda self: self.arrays)
    @rule(parts=st.lists(st.tuples(picks, st.sampled_from([0, 0, 1, 4096, 200_000])), min_size=1, max_size=3))
    def put(self, parts):
        chosen = [[each[start:] for each in self.arrays[pick % len(self.arrays)]] for pick, start in parts]
        ref = self.store.put([array for array, _ in chosen])
        self.refs.append((ref, [expected.copy() for _, expected in chosen]))

    @precondition(lambda self: self.refs)
    @rule(pick=picks)
    def get(self, pick):
        ref, expected = self.refs[pick % len(self.refs)]
        self.arrays += zip(ref.get(), map(np.copy, expected), strict=True)

    @precondition(lambda self: self.arrays)
    @rule(pick=picks, where=st.sampled_from([0, 0.5, 1]))
    def write(self, pick, where):
        for array in self.arrays[pick % len(self.arrays)]:
            array[int(where * (len(array) - 1)) :][:1] += 1

    @precondition(lambda self: self.arrays)
    @rule(pick=picks)
    def drop_array(self, pick):
        del self.arrays[pick % len(self.arrays)]

    @precondition(lambda self: self.refs)
    @rule(pick=picks, deletes=st.booleans())
    def end(self, pick, deletes):
        ref, _ = self.refs.pop(pick % len(self.refs))
        if deletes:
            self.store.delete(ref)

    @precondition(lambda self: self.refs)
    @rule()
    def save_and_load_all(self):
        content = saved(self.store.put([ref for ref, _ in self.refs]))
        loaded = pyobjstore.load(io.BytesIO(content), store=self.store).get()
        self.refs = list(zip(loaded, (expected for _, expected in self.refs), strict=True))

    @invariant()
    def agrees(self):
        assert all(np.array_equal(*pair) for pair in self.arrays)
        assert all(all(map(np.array_equal, ref.get(), expected)) for ref, expected in self.refs)
        assert self.store.stats().objects == len(self.refs)
        self.store.check()

    def teardown(self):
        self.arrays.clear(), self.refs.clear()
        assert self.store.objects() == []
        self.store.destroy()
        self.folder.cleanup()


TestBorrowingAgainstCopies = BorrowingAgainstCopies.TestCase
TestBorrowingAgainstCopies.settings = settings(max_examples=25, stateful_step_count=25)
