import logging
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

import pyobjstore
from pyobjstore import limits
from tests.crash.lock import stopped_in_lock
from tests.support import eventually, run_script

BAD_CALLS = {
    "lock": (lambda s: s.put([np.ones(1 << 20), s.find("kept"), threading.Lock()], "x"), "lock"),
    "empty name": (lambda s: s.put(1, ""), "1 to 255 bytes"),
    "long name": (lambda s: s.put(1, "é" * 128), "1 to 255 bytes"),
    "NUL in name": (lambda s: s.get("kept\0"), "NUL"),
    "surrogate": (lambda s: s.put(1, "\ud800"), "Unicode"),
    "number as name": (lambda s: s.put(1, 5), "string"),
    "replace without name": (lambda s: s.put(1, replace=True), "needs a name"),
    "get of a value": (lambda s: s.get(np.ones(3)), "Ref, a name or a list"),
    "negative timeout": (lambda s: s.get("x", timeout=-1), "timeout"),
    "NaN timeout": (lambda s: s.wait(["x"], timeout=float("nan")), "timeout"),
    "text as timeout": (lambda s: s.get(["kept"], timeout="1"), "number of seconds"),
    "fractional count": (lambda s: s.wait(["x"], count=0.5), "whole number"),
    "count": (lambda s: s.wait(["x", "x"], count=2), "2 of 1"),
    "negative shape": (lambda s: s.create((-1, -3)), "shape"),
    "fractional shape": (lambda s: s.create(2.5), "shape"),
    "huge shape": (lambda s: s.create((1 << 40, 1 << 40)), "64 TiB"),
    "unknown dtype": (lambda s: s.create(3, "flaot"), "flaot"),
    "object dtype": (lambda s: s.create(3, object), "Python objects"),
    "value as loader": (lambda s: s.get_or_put("x", np.ones(3)), "function"),
    "version": (lambda s: s.get_or_put("x", int, object()), "cannot be a version"),
    "absent name": (lambda s: s.delete("x"), "no object is named 'x'"),
    "absent name, removed": (lambda s: s.remove_name("x"), "no object is named 'x'"),
    "store name": (lambda s: pyobjstore.Store("../x"), "cannot name a store"),
    "capacity": (lambda s: pyobjstore.Store(capacity="lots"), "not a size"),
    "no capacity": (lambda s: pyobjstore.Store(capacity=0), "1 byte to 16 TiB"),
    "spill folder": (lambda s: pyobjstore.Store(spill_dir="/dev/null/x"), "spill folder"),
    "job's store": (lambda s: pyobjstore.job_store().destroy(), "cannot be destroyed"),
}


@pytest.mark.parametrize("case", BAD_CALLS)
def test_a_bad_call_names_the_cause_and_changes_nothing(store, case):
    call, message = BAD_CALLS[case]
    store.put(1, "kept")
    before = store.stats()
    with pytest.raises(pyobjstore.Error, match=message):
        call(store)
    assert store.stats() == before


def test_a_closed_store_says_so_and_its_refs_still_work():
    with pyobjstore.Store() as store:
        ref = store.put(1)
    store.close()
    for call in (
        lambda: store.put(1),
        lambda: store.get(ref),
        lambda: store.create(1),
        store.stats,
        store.names,
    ):
        with pytest.raises(pyobjstore.StoreError, match="closed"):
            call()
    assert ref.get() == 1


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("4GiB", 4 << 30),
        (" 4 gib ", 4 << 30),
        ("4G", 4 << 30),
        ("4GB", 4 * 10**9),
        ("1.5k", 1536),
        ("12", 12),
        (2e9, 2 * 10**9),
    ],
)
def test_sizes_as_people_write_them(text, size):
    assert limits.parse_size(text) == size


@pytest.mark.parametrize("text", ["", "-1", "1,5G", "4 GiBs", -1, 0.5, float("nan"), True, None])
def test_what_is_not_a_size_is_refused(text):
    with pytest.raises(pyobjstore.InvalidArgumentError, match="not a size"):
        limits.parse_size(text)


def test_a_process_stopped_inside_the_lock_is_named(store, caplog):
    dropped, results = store.put(1), []
    with caplog.at_level(logging.WARNING, "pyobjstore"), stopped_in_lock(store) as pid:
        del dropped
        with pytest.raises(pyobjstore.WaitTimeoutError, match=f"process {pid} holds"):
            store.get("x", timeout=0.2)
        waiter = threading.Thread(target=lambda: results.append(store.put(2).get()))
        waiter.start()
        eventually(lambda: f"process {pid} holds" in caplog.text)
    waiter.join()
    assert results == [2]
    assert store.stats().objects == 0


def test_importing_sources_that_are_not_compiled_says_so(tmp_path):
    sources = Path(pyobjstore.__file__).parent
    shutil.copytree(sources, tmp_path / "pyobjstore", ignore=shutil.ignore_patterns("*.so"))
    message = run_script(f"""
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        # An editable install would supply the missing module.
        sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder).lower()]
        try:
            import pyobjstore
        except ModuleNotFoundError as error:
            print(error)
    """)
    assert "which are not compiled" in message
