import copy
import gc
import pickle

import numpy as np
import pytest

import pyobjstore
from tests.store.helpers import MIB, SIZES, kill, pattern
from tests.support import eventually, run_script, start_script


@pytest.mark.parametrize("size", SIZES)
def test_an_object_is_freed_with_its_last_ref_and_its_memory_with_its_last_value(store, size):
    ref = store.put(pattern(size))
    twin, value = pyobjstore.Ref.from_token(ref.token), ref.get()
    del ref
    assert store.stats().objects == 1
    del twin
    assert store.stats().objects == 0
    del value
    assert store.stats().used_bytes == 0


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_ref_pickles_small_and_compares_by_object(protocol, tmp_path, monkeypatch):
    monkeypatch.setenv("PYOBJSTORE_DIR", str(tmp_path))
    store = pyobjstore.Store("n" * 64)
    ref, other = store.put(1), store.put(1)
    pickled = pickle.dumps(ref, protocol)
    assert len(pickled) <= 200
    assert len({ref, pickle.loads(pickled), other}) == 2


def test_a_pickle_keeps_its_object_until_first_loaded(store):
    ref = store.put("kept")
    first, second = pickle.dumps(ref), pickle.dumps(ref)
    del ref
    stats = store.stats()
    assert (stats.unloaded_pickles, stats.stranded_objects) == (2, 1)
    for _ in range(3):  # loading one pickle again must not use up the other's claim
        assert pickle.loads(first).get() == "kept"
    assert pickle.loads(second).get() == "kept"
    assert store.stats().objects == 0


def test_copies_take_no_ticket(store):
    ref = store.put(1)
    assert copy.copy(ref) == copy.deepcopy([ref])[0] == ref
    assert store.stats().unloaded_pickles == 0


def test_a_stale_ref_raises_at_get_and_never_shows_another_object(store):
    ref = store.put(np.zeros(5))
    pickled, outer = pickle.dumps(ref), store.put([ref])
    store.delete(ref)
    assert store.stats().unloaded_pickles == 0
    stale = [pickle.loads(pickled), outer.get()[0], pickle.loads(pickle.dumps(ref))]
    with pytest.raises(pyobjstore.ObjectNotFoundError):
        ref.get()
    del ref
    successors = [store.put(np.ones(5)) for _ in range(10)]
    for ref in stale:
        assert ref not in successors
        with pytest.raises(pyobjstore.ObjectNotFoundError, match="deleted"):
            ref.get()


def test_a_stored_object_keeps_the_refs_inside_it_however_deep(store):
    chain = store.put("end")
    for _ in range(5000):
        chain = store.put({"next": chain})
    assert store.stats().objects == 5001
    store.check()
    assert chain.get()["next"].get()["next"].nbytes == chain.nbytes
    del chain
    assert store.stats().objects == 0


def test_a_ref_from_another_store_outlives_that_store(store):
    other = pyobjstore.Store()
    inner = other.put(pattern(MIB))
    outer = store.put([other.put({"a": inner, "b": inner})])
    other.destroy()
    assert np.array_equal(outer.get()[0].get()["b"].get(), pattern(MIB))
    assert store.stats().objects == 3


def test_what_a_killed_process_held_is_reclaimed_by_ordinary_calls(store_name):
    store = pyobjstore.Store(store_name)
    code = """
        import sys, numpy as np, pyobjstore
        store = pyobjstore.Store(sys.argv[1])
        kept = [store.put(np.ones(1 << 20)), store.put(np.ones(1 << 20)).get(), store.create(1 << 20).array]
        store.put("survivor", "named")
        print(kept[0].token, flush=True)
        input()
    """
    process = start_script(code, store_name)
    token = process.stdout.readline().strip()
    assert store.stats().used_bytes > 24 * MIB
    kill(process)
    eventually(lambda: store.get("named") and not pyobjstore.Ref.from_token(token).exists())
    assert store.stats().used_bytes < MIB


@pytest.mark.parametrize("ending", ["return", "os.kill(os.getpid(), 9)"])
def test_a_queued_ref_resolves_after_its_maker_has_gone(ending):
    run_script(f"""
        import multiprocessing, os, numpy as np, pyobjstore
        def produce(queue):
            queue.put(pyobjstore.put(np.arange(1 << 20)))
            {ending}
        if __name__ == "__main__":
            context = multiprocessing.get_context("spawn")
            queue = context.SimpleQueue()
            worker = context.Process(target=produce, args=(queue,))
            worker.start()
            worker.join()
            assert pyobjstore.stats().stranded_objects == 1
            assert queue.get().get()[-1] == (1 << 20) - 1
            assert pyobjstore.stats().used_bytes == 0
    """)


def test_a_stream_of_batches_runs_in_constant_memory():
    run_script("""
        import multiprocessing, numpy as np, pyobjstore
        context = multiprocessing.get_context("fork")
        queue = context.Queue(4)
        def produce():
            batch = np.zeros(1 << 17)
            for number in range(10_000):
                batch[-1] = number
                queue.put(pyobjstore.put(batch))
        context.Process(target=produce).start()
        for number in range(10_000):
            assert queue.get().get()[-1] == number
            if number % 100 == 0:
                stats = pyobjstore.stats()
                assert stats.used_bytes + stats.warm_bytes + stats.spilled_bytes < 16 << 20, stats
    """)


def test_a_ref_whose_job_has_ended_says_so():
    pickled = run_script("import pickle, pyobjstore; print(pickle.dumps(pyobjstore.put(1)).hex())")
    ref = pickle.loads(bytes.fromhex(pickled))
    with pytest.raises(pyobjstore.ObjectNotFoundError, match="job that made it has ended"):
        ref.get()


def test_finalizers_may_use_a_store_and_its_memory():
    output = run_script("""
        import gc, numpy as np, pyobjstore
        class User:
            def __init__(self):
                self.store, self.cycle = store, self
                self.frame = store.put(np.ones(1 << 20, np.uint8)).frame()
            def __del__(self):
                print(self.frame[-1], self.store.stats().objects)
        store = pyobjstore.Store()
        User()
        store = pyobjstore.Store()
        gc.collect()
        at_exit = User()
    """)
    assert output == "1 0\n1 0\n"


def test_a_ref_in_a_cycle_is_freed_by_the_collector(store):
    cycle = [store.put(1)]
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert store.stats().objects == 0


def test_a_ctrl_c_that_is_pending_when_a_ref_and_its_value_are_dropped_is_raised_and_leaks_nothing():
    run_script("""
        import _thread, numpy as np, pyobjstore
        class Pending:
            __getitem__ = staticmethod(_thread.interrupt_main)  # unlike a call, indexing runs no handler
        pending, ref = Pending(), pyobjstore.put(np.ones(1_000_000))
        value = ref.get()
        try:
            pending[2]
            del ref, value
            for _ in range(2):
                pass
        except KeyboardInterrupt:
            ref = value = None
        else:
            raise AssertionError("Ctrl-C was lost")
        assert pyobjstore.stats().used_bytes == 0
    """)
