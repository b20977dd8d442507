import pickle

import numpy as np
import pytest

import pyobjstore
from tests.store.helpers import MIB, SIZES, pattern


@pytest.fixture(params=["memory", "disk"])
def any_store(request, tmp_path):
    with pyobjstore.Store(capacity=1 if request.param == "disk" else None, spill_dir=tmp_path) as store:
        yield store
        store.check()


@pytest.mark.parametrize("size", [0, *SIZES])
def test_a_draft_starts_as_zeros_on_reused_memory_and_is_sealed_on_exit(any_store, size):
    any_store.put(np.full(size, 0xFF, np.uint8))
    with any_store.create(size, "uint8", "filled") as draft:
        assert not draft.array.any()
        draft.array += pattern(size)
        assert any_store.names() == []
    assert np.array_equal(any_store.get("filled"), pattern(size))
    assert any_store.find("filled") == draft.ref


@pytest.mark.parametrize("size", SIZES)
def test_what_is_never_written_shows_no_earlier_bytes(any_store, size):
    any_store.put(np.full(size, 0xFF, np.uint8))
    with any_store.create(size, "uint8") as untouched:
        pass
    assert not untouched.ref.get().any()
    del untouched
    any_store.put(np.full(size, 0xFF, np.uint8))
    with any_store.create_frame(size) as gappy:
        gappy.write(size // 2, b"\1")
        gappy.write(7, b"\1")
    assert np.flatnonzero(np.frombuffer(gappy.ref.frame(), np.uint8)).tolist() == [7, size // 2]


@pytest.mark.parametrize("size", SIZES)
def test_writes_after_the_seal_never_reach_the_object(any_store, size):
    with any_store.create(size, "uint8") as draft:
        kept = draft.array
        kept[:] = 1
    kept[:] = 2
    draft.array[:] = 3
    assert (draft.ref.get() == 1).all()
    assert (kept == 2).all()


@pytest.mark.parametrize("size", SIZES)
def test_an_exception_discards_the_draft_and_its_array_harms_nothing(any_store, size):
    with pytest.raises(ZeroDivisionError), any_store.create(size, "uint8", "never") as draft:
        kept = draft.array
        raise ZeroDivisionError
    assert any_store.objects() == []
    successor = any_store.put(pattern(size))
    kept[:] = 9
    assert np.array_equal(successor.get(), pattern(size))
    with pytest.raises(pyobjstore.StoreError, match="no Ref"):
        _ = draft.ref


def test_a_forgotten_draft_is_freed(store):
    store.create(MIB, "uint8").array[:] = 1
    assert store.stats().used_bytes == 0


def test_a_name_taken_while_filling_raises_at_the_seal(store):
    with pytest.raises(pyobjstore.NameTakenError), store.create(MIB, "uint8", "x"):
        store.put("first", "x")
    assert store.get("x") == "first"
    assert len(store.objects()) == 1


def test_record_and_subarray_dtypes(store):
    record = np.dtype([("id", "i8"), ("point", "f4", 2)])
    with store.create(3, record) as records, store.create((2,), "3f4") as rows:
        records.array["id"] = [4, 5, 6]
    assert records.ref.get().dtype == record
    assert records.ref.get()["id"].tolist() == [4, 5, 6]
    assert rows.ref.get().shape == (2, 3)


def test_a_draft_cannot_be_pickled_or_written_past_its_end(store):
    with store.create_frame(100) as draft:
        with pytest.raises(TypeError, match="SharedArray"):
            pickle.dumps(draft)
        with pytest.raises(pyobjstore.InvalidArgumentError, match="100 bytes"):
            draft.write(99, b"ab")
    with pytest.raises(pyobjstore.StoreError, match="sealed"):
        draft.write(0, b"a")


@pytest.mark.parametrize("size", SIZES[::3])
def test_a_plain_get_of_a_mutable_object_is_a_snapshot(any_store, size):
    with any_store.create(size, "uint8", mutable=True) as draft:
        pass
    before = draft.ref.get()
    draft.ref.get(shared=True)[:] = 5
    assert not before.any()
    assert (draft.ref.get() == 5).all()


@pytest.mark.parametrize("length", [10, 1 << 18, 1 << 21])
def test_lent_and_guarded_memory_show_the_same_bytes(small_store, length):
    source = small_store.put(np.arange(length))
    frame, half = source.frame(), source.nbytes // 2
    with small_store.create_frame(source.nbytes) as draft:
        draft.fill(lambda lent: lent.__setitem__(slice(half), frame[:half]))
        guarded = draft.memory
        guarded[half:-8] = frame[half:-8]
        draft.fill(lambda lent: lent.__setitem__(slice(-8, None), frame[-8:]))
    guarded[-8:] = bytes(8)
    assert np.array_equal(draft.ref.get(), np.arange(length))
