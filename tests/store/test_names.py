import enum
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import pyobjstore
from tests.store.helpers import ask, kill
from tests.support import run_script, start_script


def test_a_named_object_lives_until_it_is_deleted(store):
    store.put([1], "données/数 b")
    assert store.names() == ["données/数 b"]
    assert store.get(["données/数 b", store.find("données/数 b")]) == [[1], [1]]
    store.delete("données/数 b")
    assert (store.names(), store.stats().objects) == ([], 0)
    with pytest.raises(KeyError, match="no object is named"):
        store.get("données/数 b")


def test_a_taken_name_raises_and_replace_leaves_old_refs_working(store):
    old = store.put(1, "x")
    with pytest.raises(pyobjstore.NameTakenError, match="replace=True"):
        store.put(2, "x")
    store.put(3, "x", replace=True)
    assert (old.get(), store.get("x")) == (1, 3)
    del old
    assert store.stats().objects == 1


def test_a_reader_never_finds_a_replaced_name_missing(store):
    store.put(0, "x")
    writer = threading.Thread(target=lambda: [store.put(n, "x", replace=True) and None for n in range(3000)])
    writer.start()
    seen = []
    while writer.is_alive():
        seen.append(store.get("x"))
    assert seen == sorted(seen)


def test_many_names(store):
    names = [f"name {n}" for n in range(5000)]
    for name in names:
        store.put(name, name)
    for name in names[::2]:
        store.delete(name)
    assert store.names() == sorted(names[1::2])
    assert store.get(names[1::2]) == names[1::2]


def test_get_and_wait_wake_when_another_process_puts(store_name):
    store = pyobjstore.Store(store_name)
    code = """
        import sys, time, pyobjstore
        store = pyobjstore.Store(sys.argv[1])
        for name in "abc":
            time.sleep(0.1)
            store.put(name.upper(), name)
    """
    with start_script(code, store_name):
        assert store.get("a", timeout=None) == "A"
        assert store.wait(["never", "c", "b"], count=2, timeout=60) == ["c", "b"]


def test_waits_end_at_their_timeout(store):
    store.put(1, "here")
    started = time.monotonic()
    with pytest.raises(TimeoutError, match="'absent'"):
        store.get(["here", "absent"], timeout=0.2)
    with pytest.raises(pyobjstore.WaitTimeoutError, match=r"1 of the 2.*absent"):
        store.wait(["here", "absent"], count=2, timeout=0.2)
    assert time.monotonic() - started >= 0.4
    assert store.wait(["absent"], count=0) == []


@pytest.mark.parametrize("wait", ["get('x', timeout=None)", "wait(['x'])", "get_or_put('x', int)"])
def test_ctrl_c_ends_a_wait(wait):
    code = f"""
        import threading, time, pyobjstore
        loading = threading.Event()
        load = lambda: (loading.set(), time.sleep(100))
        threading.Thread(target=pyobjstore.get_or_put, args=("x", load), daemon=True).start()
        loading.wait()
        try:
            print(flush=True)
            pyobjstore.{wait}
        except KeyboardInterrupt:
            print("interrupted")
    """
    with start_script(code) as process:
        process.stdout.readline()
        time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=10)[0] == "interrupted\n"


def test_of_racing_processes_one_loads():
    output = run_script("""
        import multiprocessing, os, time, pyobjstore
        def load():
            print("loaded", flush=True)
            time.sleep(0.3)
            return os.getpid()
        def work(_):
            return pyobjstore.get_or_put("data", load).get()
        with multiprocessing.get_context("fork").Pool(6) as pool:
            assert len(set(pool.map(work, range(6), 1))) == 1
    """)
    assert output == "loaded\n"


def test_only_a_different_version_loads_again(store):
    versions = [None, None, 1, 1, "1", {"a": Path("x"), "b": {1, 2}}, {"b": {2, 1}, "a": Path("x")}]
    loads = iter(range(100))
    assert [store.get_or_put("x", lambda: next(loads), v).get() for v in versions] == [0, 0, 1, 1, 2, 3, 3]
    assert store.stats().objects == 1


@pytest.mark.parametrize("fate", ["raises", "dies"])
def test_a_waiter_takes_over_from_a_failed_loader(store_name, fate):
    store = pyobjstore.Store(store_name)
    code = """
        import sys, pyobjstore
        def load():
            print(flush=True)
            raise ValueError(input())
        try:
            pyobjstore.Store(sys.argv[1]).get_or_put("x", load)
        except ValueError:
            print(flush=True)
            input()
    """
    loader = start_script(code, store_name)
    loader.stdout.readline()
    with pytest.raises(pyobjstore.WaitTimeoutError, match=f"process {loader.pid} is still loading 'x'"):
        store.get_or_put("x", lambda: "too early", timeout=0.1)
    ending = threading.Timer(0.2, ask if fate == "raises" else lambda process: process.kill(), [loader])
    ending.start()
    assert store.get_or_put("x", lambda: "mine", timeout=30).get() == "mine"
    ending.join()
    kill(loader)


def test_a_loader_that_asks_for_itself_is_told_so(store):
    with pytest.raises(pyobjstore.InvalidArgumentError, match="itself"):
        store.get_or_put("x", lambda: store.get_or_put("x", int))
    assert store.get_or_put("x", int).get() == 0


@pytest.mark.parametrize("length", [1, 1 << 16])
def test_ctrl_c_at_any_moment_leaves_no_object_and_no_claim(length):
    run_script(f"""
        import gc, signal, numpy as np, pyobjstore
        array = np.ones({length})
        pyobjstore.put([pyobjstore.put(array), array]).get()  # an interrupted import is Python's affair
        pyobjstore.put(0, "named")
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for round in range(1000):
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-4 + round * 3e-7)
                while True:  # for ever, if the signal is lost
                    pyobjstore.put(array).get()
                    pyobjstore.put([pyobjstore.put("plain"), array]).get()
                    pyobjstore.get_or_put("named", int, round)
            except KeyboardInterrupt:
                pass
        pyobjstore.get_or_put("named", int, "last", timeout=5)
        pyobjstore.delete("named")
        gc.collect()
        assert pyobjstore.stats().used_bytes == 0, pyobjstore.job_store().objects()
    """)


def test_a_get_by_name_sees_one_whole_value_while_its_size_changes(store):
    values = [np.full(length, length) for length in (1, 9, 500, 2040, 2041, 50_000)]
    store.put(values[0], "changing")
    stopped = threading.Event()

    def replace():
        while not stopped.is_set():
            for value in values:
                store.put(value, "changing", replace=True)

    writer = threading.Thread(target=replace)
    writer.start()
    try:
        seen = [store.get("changing") for _ in range(3000)]
    finally:
        stopped.set()
        writer.join()
    assert all((value == len(value)).all() for value in seen)


def test_a_small_named_value_brings_its_refs(store):
    store.put({"inner": store.put(5)}, "outer")
    assert store.get("outer")["inner"].get() == 5


def test_a_name_may_be_an_enum_of_strings(store):
    key = enum.Enum("Key", {"TRAIN": "train"}, type=str).TRAIN
    assert store.get_or_put(key, lambda: 1) == store.get_or_put(key, lambda: 2) == store.find("train")
    assert store.get(key) == 1


@pytest.mark.parametrize("wait", ["get('awaited', timeout=None)", "wait(['awaited', 'never'])"])
def test_puts_of_other_names_do_not_wake_a_waiter(store_name, wait):
    store = pyobjstore.Store(store_name)
    code = f"""
        import resource, sys, time, pyobjstore
        store = pyobjstore.Store(sys.argv[1])
        print(flush=True)
        began, before = time.monotonic(), resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
        store.{wait}
        naps = (time.monotonic() - began) / 0.05
        print(resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - before - int(3 * naps), flush=True)
    """
    with start_script(code, store_name) as waiter:
        waiter.stdout.readline()
        for number in range(500):
            store.put(number, "other", replace=True)
            time.sleep(0.0005)
        store.put(1, "awaited")
        assert int(waiter.stdout.readline()) < 50


@pytest.mark.parametrize("wait", ["get(name, timeout=None)", "wait([name, 'never'])"])
def test_a_put_wakes_its_waiter_at_once(wait):
    # A waiter that had to finish its nap each time would need minutes.
    run_script(
        f"""
        import os, pyobjstore
        is_child = not os.fork()
        for turn in range(is_child, 6000, 2):
            name = str(turn - 1)
            turn and pyobjstore.{wait}
            pyobjstore.put(turn, str(turn))
        is_child or os.wait()
        """
    )


def test_find_after_waits_until_the_name_means_another_object(small_store):
    first = small_store.put("v1", "model")
    with pytest.raises(pyobjstore.ObjectNotFoundError, match="no other object"):
        small_store.find("model", after=first)
    with pytest.raises(pyobjstore.WaitTimeoutError, match="no other object"):
        small_store.find("model", 0.01, after=first)
    threading.Timer(0.05, small_store.remove_name, ["model"]).start()
    threading.Timer(0.15, small_store.put, ["v2", "model", True]).start()
    second = small_store.find("model", timeout=None, after=first)
    assert second.get() == "v2" and small_store.find("model", after=first) == second


def test_find_after_tells_a_ref_of_another_store_from_one_with_the_same_id():
    here, elsewhere = pyobjstore.Store(), pyobjstore.Store()
    ours, theirs = here.put(1, "model"), elsewhere.put(2, "model")
    assert ours._id == theirs._id and here.find("model", after=theirs) == ours
    with pytest.raises(pyobjstore.InvalidArgumentError, match="after= takes the Ref"):
        here.find("model", after="v1")


@pytest.mark.parametrize(
    "value", [1, np.arange(100_000), {"weights": np.arange(3)}], ids=["plain", "array", "dict"]
)
def test_get_or_put_accepts_the_version_that_put_gave(small_store, value):
    ref = small_store.put(value, "model", version=("v", 2))
    assert small_store.get_or_put("model", pytest.fail, ("v", 2)) == ref
    assert small_store.get_or_put("model", lambda: "newer", ("v", 3)).get() == "newer"
    with pytest.raises(pyobjstore.NameTakenError):
        small_store.put(value, "model", version=4)
    with pytest.raises(pyobjstore.InvalidArgumentError, match="version= needs a name"):
        small_store.put(value, version=4)
    with pytest.raises(pyobjstore.InvalidArgumentError, match="cannot be a version"):
        small_store.put(value, "model", replace=True, version=object())
