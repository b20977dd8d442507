"""Spill files that a container cannot see, and spill files that something has removed."""

import os
import shutil
import stat

import numpy as np
import pytest

import pyobjstore
from tests.store.helpers import MIB, bind, pattern, spill_files, tmpfs, with_mounts
from tests.support import run_script

OPENS = """
    import sys, numpy as np, pyobjstore, pytest
    store = pyobjstore.Store(sys.argv[1])
    unseen = "does not see the spill folder.*Mount the same folder"
"""


@pytest.fixture
def base(tmp_path):
    return tmp_path / "around" / "base"


@pytest.fixture
def named(store_name, base):
    return pyobjstore.Store(store_name, capacity="8MiB", spill_dir=base)


@pytest.fixture(params=["its own folder", "no such folder", "another file system"])
def container(request, tmp_path, base, named):
    """A command prefix under which the store's spill path leads somewhere else."""
    (own := tmp_path / "own").mkdir()
    mounts = {
        "its own folder": bind(own, base),
        "no such folder": bind(own, base.parent),
        "another file system": tmpfs(base, "64m"),
    }
    yield with_mounts(mounts[request.param])
    assert list(own.iterdir()) == []


def states(store):
    return {info.name: info.state for info in store.objects()}


def test_a_container_shares_what_fits_in_memory_and_is_told_why_no_more(named, store_name, container):
    named.put(pattern(3 * MIB), "ours")
    code = """
    store.put(np.ones(3 << 20, "u1"), "theirs")
    with pytest.raises(pyobjstore.StoreFullError, match=unseen):
        store.put(np.ones(3 << 20, "u1"))
    store.check()
    """
    run_script(OPENS + code, store_name, prefix=container)
    named.put(pattern(3 * MIB), "later")
    assert states(named) == {"ours": "memory", "theirs": "memory", "later": "spilled"}
    assert np.array_equal(named.get("later"), pattern(3 * MIB))


def test_a_container_takes_no_file_for_lost_and_leaves_removing_to_others(named, store_name, container, base):
    named.get_or_put("kept", lambda: pattern(9 * MIB))
    named.put(pattern(9 * MIB), "deleted")
    code = """
    ref = store.get_or_put("kept", lambda: pytest.fail("it was loaded again"))
    assert ref.exists()
    with pytest.raises(pyobjstore.StoreError, match=unseen):
        ref.get()
    store.delete("deleted")
    store.check()
    """
    run_script(OPENS + code, store_name, prefix=container)
    assert np.array_equal(named.get("kept"), pattern(9 * MIB))
    named.trim()
    assert len(spill_files(base)) == 1


def test_a_container_that_only_looks_does_not_end_spilling(named, store_name, container):
    named.put(pattern(5 * MIB), "first")
    run_script(
        OPENS + "    assert store.stats().objects == len(store.objects()) == 1", store_name, prefix=container
    )
    named.put(pattern(5 * MIB), "second")
    assert states(named) == {"first": "spilled", "second": "memory"}


def test_a_container_that_mounts_the_same_folder_spills_for_all(named, store_name, base):
    named.put(pattern(5 * MIB), "ours")
    run_script(
        OPENS + "    store.put(np.ones(5 << 20, 'u1'), 'theirs')",
        store_name,
        prefix=with_mounts(bind(base, base)),
    )
    assert states(named) == {"ours": "spilled", "theirs": "memory"}
    assert np.array_equal(named.get("ours"), pattern(5 * MIB))


@pytest.mark.parametrize(
    "harm", ["file", "half of the file", "folder", "base", "all around", "base, made anew"]
)
def test_after_a_removal_the_store_tells_the_truth_and_works_on(named, store_name, base, harm):
    ref = named.get_or_put("data", lambda: pattern(9 * MIB))
    (file,) = spill_files(base)
    if harm.endswith("file"):
        file.unlink() if harm == "file" else os.truncate(file, 4 * MIB)
    else:
        keeps_its_number = os.open(base, os.O_RDONLY)
        shutil.rmtree({"folder": file.parent, "all around": base.parent}.get(harm, base))
        if harm.endswith("anew"):
            base.mkdir()
        os.close(keeps_its_number)
    assert not ref.exists()
    with pytest.raises(pyobjstore.StoreError, match=r"'data'.*removed or truncated"):
        named.check()
    code = """
    assert store.get_or_put("data", lambda: np.ones(9 << 20, "u1")).get().all()
    store.put(np.ones(9 << 20, "u1"), "more")
    """
    run_script(OPENS + code, store_name)
    assert named.get("data").all() and named.get("more").all() and named.find("data").exists()
    assert len(spill_files(base)) == 2
    named.check()


def test_spill_files_have_the_mark_that_systemd_tmpfiles_spares(small_store, tmp_path):
    small_store.put(pattern(9 * MIB), "on disk")
    assert [stat.S_IMODE(file.stat().st_mode) for file in spill_files(tmp_path)] == [stat.S_ISVTX | 0o600]


@pytest.mark.integration
def test_a_worker_that_dropped_privileges_is_told_whose_the_folder_is():
    assert os.geteuid() == 0, "only root can become another user"
    run_script(
        """
        import os, numpy as np, pyobjstore, pytest
        ref = pyobjstore.put(large := np.ones(1 << 20))
        assert ref.get().all()
        if not os.fork():
            os.setuid(65534)
            for call in (ref.get, lambda: pyobjstore.put(large)):
                with pytest.raises(pyobjstore.StoreError, match="belongs to user 0.*runs as user 65534"):
                    call()
            os._exit(0)
        assert os.wait()[1] == 0 and ref.get().all()
        """,
        env={"PYOBJSTORE_CAPACITY": "1MiB"},
    )
