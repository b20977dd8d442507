"""The native handle: its frames beside the codecs', its Python manners, and its conduct among threads."""

import copy
import gc
import inspect
import logging
import pickle
import sys
import threading
import tracemalloc
import weakref
from collections import OrderedDict

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import pyobjstore
from pyobjstore import Ref, origins
from pyobjstore._codecs import plain
from tests.crash.lock import stopped_in_lock
from tests.store.helpers import MIB, SIZES, pattern
from tests.support import eventually, run_script


@st.composite
def arrays_of_any_layout(draw):
    array = draw(hnp.arrays(hnp.scalar_dtypes(), hnp.array_shapes(min_dims=0, min_side=0, max_dims=4)))
    array = array.transpose(draw(st.permutations(range(array.ndim))))
    return array[(*(slice(None, None, draw(st.sampled_from([1, 1, 2, -1]))) for _ in array.shape), ...)]


ODD_ARRAYS = [
    *(
        np.zeros(shape, "u1")
        for shape in [127, 128, 255, 256, 65535, 65536, (0, 1 << 32), (1,) * 16, (1,) * 32]
    ),
    *(np.ones(3, dtype) for dtype in ["g", "G", "q", ">i4", "S5", "U3", "M8[10us]", "m8[D]"]),
    np.broadcast_to(np.arange(3.0), (4, 3)),
    np.frombuffer(bytes(range(33)), "i4", 8, 1),
    np.ones(2, np.dtype(("i4", [("low", "i2"), ("high", "i2")]))),
]


def check_against_the_codecs(array):
    ref = pyobjstore.put(array)
    assert bytes(ref.frame()) == pyobjstore.serialize(array).tobytes()
    native, by_codec = ref.get(), pyobjstore.deserialize(ref.frame())
    assert (native.dtype.descr, native.shape) == (array.dtype.descr, array.shape)
    assert native.tobytes() == by_codec.tobytes() == array.tobytes()
    assert native.flags.num == by_codec.flags.num


@settings(max_examples=200)
@given(arrays_of_any_layout())
def test_an_array_has_the_frame_that_the_codecs_give_it(array):
    check_against_the_codecs(array)


def test_so_do_odd_arrays():
    for array in ODD_ARRAYS:
        check_against_the_codecs(array)


@pytest.mark.parametrize("length", [0, 100, 200, 70_000])
def test_a_plain_values_head_is_as_the_format_says(length):
    for value in (b"x" * length, "x" * length, [bytearray(length)], frozenset(["x" * length]), None):
        frame = bytes(pyobjstore.put(value).frame())
        header = msgpack.packb([len(frame) - 64, 0, 0, [], {"plain": True}, type(value).__name__])
        assert frame[:64] == (b"PO\1\2" + len(header).to_bytes(4, "little") + header).ljust(64, b"\0")
        assert pickle.loads(frame[64:]) == value


def test_only_small_values_of_exactly_built_in_types_are_plain():
    class Text(str):
        pass

    cycle, doubling = [], []
    cycle.append(cycle)
    for _ in range(30):
        doubling = [doubling, doubling]
    value = {"a": [1, 2.5, None, True], (1, b"k"): {frozenset("xy")}}
    assert pickle.loads(plain.dumps(value)) == value
    others = [Text(), {Text(): 1}, {1: np.float64(1)}, [OrderedDict()], {len}, ["x" * MIB], [0] * MIB]
    assert [plain.dumps(other) for other in (*others, cycle, doubling)] == [None] * 9


def test_a_frame_with_any_byte_of_its_head_changed_gives_a_value_or_an_error(store):
    outcomes = set()
    for value in (np.ones((3, 5), "f4"), np.ones(3, "M8[s]"), np.ones(2, "U2"), {"a": 1}):
        whole = bytes(store.put(value).frame())
        for offset in range(32):
            for byte in (0, 1, ord("9"), ord("O"), ord(","), 0x7F, 0x93, 0xCF):
                with store.create_frame(len(whole)) as draft:
                    draft.write(0, whole[:offset] + bytes([byte]) + whole[offset + 1 :])
                try:
                    outcomes.add(getattr(draft.ref.get(), "nbytes", 0) <= len(whole) - 64)
                except pyobjstore.StoreError:
                    outcomes.add("refused")
    assert outcomes == {True, "refused"}


@pytest.mark.parametrize("size", SIZES[::3])
def test_a_readonly_array_is_still_the_callers_own(store, size):
    ref = store.put(pattern(size), "x")
    for value in (store.get("x", readonly=True), ref.get(readonly=1)):
        assert not value.flags.writeable
        value.flags.writeable = True
        value[:] = 0
    assert np.array_equal(ref.get(), pattern(size))


def test_a_ref_is_generic_and_has_weak_references(store):
    ref = store.put(1)
    weak = weakref.ref(ref)
    assert Ref[int].__origin__ is type(ref)
    assert weak() is copy.copy(ref) is copy.deepcopy(ref)
    del ref
    assert (weak(), store.stats().objects) == (None, 0)


def test_put_and_get_take_their_arguments_as_python_would(store):
    assert str(inspect.signature(store.put)) == "(value, name=None, replace=False, *, version=None)"
    assert str(inspect.signature(pyobjstore.get)) == "(key, timeout=0, readonly=False, device=None)"
    ref = store.put(replace=1, value=5, name="x")
    assert store.get(key="x") == store.get("x", 0, False, None) == ref.get(shared=0) == 5
    for call, message in [
        (lambda: store.put(), "missing its argument 'value'"),
        (lambda: store.put(1, "y", False, 4), "at most 3 positional"),
        (lambda: store.put(1, "y", name="z"), "multiple values for argument 'name'"),
        (lambda: store.get("x", wait=1), "unexpected keyword argument 'wait'"),
        (lambda: ref.get(True), "at most 0 positional"),
        (lambda: Ref(), "comes from put"),
    ]:
        with pytest.raises(TypeError, match=message):
            call()


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_pickle_holds_the_refs_token_with_a_ticket(store_name, protocol):
    pyobjstore.stats()
    for store in (pyobjstore.job_store(), pyobjstore.Store(store_name)):
        ref = store.put(np.arange(1000))
        for _ in range(3):  # the first call in a while may do chores, and then Python makes the token
            load, (token,) = ref.__reduce_ex__(protocol)
            assert origins.decode(token)._replace(ticket=0) == origins.decode(ref.token)
            assert load(token) == pickle.loads(pickle.dumps(ref, protocol)) == ref
        assert [info.tickets for info in store.objects() if info.token == ref.token] == [0]


@pytest.mark.parametrize("token", [None, b"x" * 64, "", "é" * 64, "\ud800" * 64, "A" * 63, "AQ" + "!" * 62])
def test_what_is_no_token_is_refused(token):
    with pytest.raises(pyobjstore.InvalidArgumentError, match="not a Ref's token"):
        Ref.from_token(token)


def test_no_call_leaks_memory(store):
    values = [np.ones(3), np.ones(6)[::2], np.ones(2, "M8[s]"), np.ones(40_000), b"x", {"a": [1]}, [1j]]

    def work():
        for value in values * 300:
            ref = store.put(value, "x", replace=True)
            assert pickle.loads(pickle.dumps(ref)).frame()
            store.get([ref, "x"])
            for key, name in ((value, "x"), (value, "")):
                try:
                    store.put(key, name)
                except ValueError:
                    continue
        gc.collect()
        return tracemalloc.get_traced_memory()[0], sys.getrefcount(store._open()), sys.getrefcount(values[0])

    tracemalloc.start()
    try:
        *_, before, after = (work() for _ in range(4))  # Python's own caches fill up first
    finally:
        tracemalloc.stop()
    assert after[0] - before[0] < 8000
    assert after[1:] == before[1:]


def test_ctrl_c_wherever_python_checks_for_it_loses_no_hold():
    # Python runs signal handlers when a function starts and when a built-in one has returned.
    run_script("""
        import gc, itertools, sys, numpy as np, pyobjstore
        store, other = pyobjstore.Store(), pyobjstore.Store()

        def work():
            small, large = store.put(np.ones(3), "x", replace=True), store.put(np.ones(100_000))
            parent = store.put([small, large, other.put(1)])
            kept = parent.get(), parent.refs(), large.get(), store.get("x"), store.find("x")
            kept += pyobjstore.Ref.from_token(large.token), store.get_or_put("y", int, next(versions))
            with store.create(10_000) as draft:
                draft.array[0] = 1

        def interrupt(frame, event, argument):
            if event in ("call", "c_return") and next(moments) == chosen:
                raise KeyboardInterrupt

        versions = itertools.count()
        work()
        gc.freeze()
        for chosen in itertools.count():
            moments = itertools.count()
            try:
                sys.setprofile(interrupt)
                work()
                sys.setprofile(None)
            except KeyboardInterrupt:
                pass
            gc.collect()
            assert sorted(info.name for info in store.objects() + other.objects()) == ["x", "y"], chosen
            if next(moments) <= chosen:
                break
        assert chosen > 200
    """)


WAITING_CALLS = {
    "put an array": lambda store, kept: store.put(np.ones(3)),
    "put a dict": lambda store, kept: store.put({}),
    "get a Ref": lambda store, kept: kept["small"].get(),
    "get a name": lambda store, kept: store.get("x"),
    "map": lambda store, kept: kept["large"].get(),
    "pickle": lambda store, kept: pickle.dumps(kept["small"]),
    "unpickle": lambda store, kept: pickle.loads(kept["pickle"]),
    "drop a Ref": lambda store, kept: kept.pop("small"),
    "drop a value": lambda store, kept: kept.pop("value"),
}


@pytest.mark.parametrize("case", WAITING_CALLS)
def test_a_call_that_waits_for_a_stopped_process_lets_other_threads_run(store, case, caplog):
    progress, is_stopped = [], threading.Event()

    def call():
        # Made here, since free-threaded Python leaves the freeing of an object to the thread that made it.
        kept = {"small": store.put(1, "x"), "large": store.put(np.ones(MIB))}
        kept |= {"value": kept["large"].get(), "pickle": pickle.dumps(kept["small"])}
        progress.append("ready")
        is_stopped.wait()
        progress.append("began")
        WAITING_CALLS[case](store, kept)
        progress.append("ended")

    waiter, interval = threading.Thread(target=call, daemon=True), sys.getswitchinterval()
    waiter.start()
    eventually(lambda: progress)
    with caplog.at_level(logging.WARNING, "pyobjstore"), stopped_in_lock(store):
        sys.setswitchinterval(1000)  # so this thread goes on only if the waiter gives the GIL up
        try:
            is_stopped.set()
            eventually(lambda: "began" in progress)
            assert (progress[-1], caplog.text) == ("began", "")
        finally:
            sys.setswitchinterval(interval)
    waiter.join()
    assert progress[-1] == "ended"


def test_threads_may_share_a_store_while_one_closes_it_and_a_container_while_one_changes_it():
    owner, changing, failures = pyobjstore.Store(), {"list": []}, []
    pickled = pickle.dumps(owner)
    stores = [pickle.loads(pickled)]

    def work():
        for turn in range(3000):
            try:
                store = stores[0]
                changing["list"] = [str(turn)] * (turn % 5)
                ref = pickle.loads(pickle.dumps(store.put([changing, turn])))
                assert store.get(ref)[1] == turn
                if turn % 10 == 0:
                    stores[0] = pickle.loads(pickled)
                    store.close()
            except Exception as error:
                failures.append(str(error))

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert {failure for failure in failures if "is closed" not in failure} == set()
    assert owner.stats().objects == 0


def test_a_wait_lets_other_greenlets_run():
    run_script("""
        from gevent import monkey
        monkey.patch_all()
        import time, gevent, pyobjstore
        loads = []

        def load():
            for _ in range(50):
                time.sleep(0.001)
            loads.append(1)
            return "loaded"

        getter = gevent.spawn(pyobjstore.get, "x", timeout=None)
        waiter = gevent.spawn(pyobjstore.wait, ["x"])
        callers = [gevent.spawn(pyobjstore.get_or_put, "x", load) for _ in range(3)]
        assert [caller.get().get() for caller in callers] == ["loaded"] * 3
        assert (getter.get(), waiter.get(), loads) == ("loaded", ["x"], [1])
        try:
            pyobjstore.get("never", timeout=0.05)
        except pyobjstore.WaitTimeoutError:
            pass
        else:
            raise AssertionError("the wait did not time out")
    """)


def test_arrays_and_plain_values_need_no_codec_and_reading_needs_no_pickler():
    ref = pyobjstore.put({"x": np.ones(3)})
    run_script(f"""
        import sys, numpy as np, pyobjstore
        for value in (np.ones(3), np.ones({MIB}), b"x", {{"loss": 0.5}}):
            pyobjstore.get_or_put("x", lambda: value, len(value)).get()
        assert "pyobjstore._codecs.reader" not in sys.modules
        assert pyobjstore.Ref.from_token({ref.token!r}).get()["x"].sum() == 3
        assert not {{"cloudpickle", "pyobjstore._codecs.pickler"}} & set(sys.modules)
    """)
