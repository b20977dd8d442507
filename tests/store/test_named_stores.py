import os
import pickle
import random
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

import pyobjstore
from tests.namespaces import unshare
from tests.store.helpers import MIB, another_boot, pattern, spill_files
from tests.support import run_script, start_script


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A folder that named stores go to."""
    monkeypatch.setenv("PYOBJSTORE_DIR", str(tmp_path / "stores"))
    return tmp_path / "stores"


def closed_store(name):
    with pyobjstore.Store(name, capacity="4MiB") as store:
        store.put(pattern(MIB), "x")
        return Path(store.info().path)


def test_a_named_store_and_its_spill_files_outlive_every_process(store_name, tmp_path):
    code = """
        import os, sys, numpy as np, pyobjstore
        store = pyobjstore.Store(sys.argv[1], "4MiB", sys.argv[2])
        store.put([store.put(np.full(1 << 18, number)) for number in range(4)], "parts")
        store.put("unnamed")
    """
    run_script(code, store_name, tmp_path)
    pyobjstore.Store(spill_dir=tmp_path)
    store = pyobjstore.Store(store_name)
    assert [part[-1] for part in store.get(store.get("parts"))] == [0, 1, 2, 3]
    assert (store.stats().objects, store.stats().capacity) == (5, 4 * MIB)
    path = store.info().path
    store.destroy()
    assert not os.path.exists(path)
    assert list(tmp_path.iterdir()) == []


def test_racing_programs_create_one_store(store_name):
    code = "import os, sys, pyobjstore; input(); pyobjstore.Store(sys.argv[1]).put(0, str(os.getpid()))"
    racers = [start_script(code, store_name) for _ in range(4)]
    for racer in racers:
        print(file=racer.stdin, flush=True)
    for racer in racers:
        racer.communicate()
    assert pyobjstore.Store(store_name).names() == sorted(str(racer.pid) for racer in racers)


def test_destroy_reaches_other_users_of_the_store_and_frees_the_name(store_name):
    store = pyobjstore.Store(store_name)
    ref = store.put(1, "x")
    run_script("import sys, pyobjstore; pyobjstore.Store(sys.argv[1]).destroy()", store_name)
    for call in (ref.get, store.names, lambda: store.put(2)):
        with pytest.raises(pyobjstore.StoreError, match="destroyed"):
            call()
    successor = pyobjstore.Store(store_name)
    successor.put(2, "y")
    store.destroy()
    assert pyobjstore.Store(store_name).names() == ["y"]


def test_a_ref_finds_a_named_store_in_its_senders_folder(folder):
    ref = pyobjstore.Store("elsewhere").put("found")
    code = "import pickle, sys; print(pickle.loads(bytes.fromhex(sys.argv[1])).get())"
    assert run_script(code, pickle.dumps(ref).hex()) == "found\n"


def test_spill_files_go_once_the_stores_file_is_removed_and_nobody_uses_it(folder, tmp_path):
    store = pyobjstore.Store("removed", capacity=1, spill_dir=tmp_path / "spill")
    store.put(pattern(MIB), "x")
    os.unlink(store.info().path)
    pyobjstore.Store(spill_dir=tmp_path / "spill")
    assert np.array_equal(store.get("x"), pattern(MIB))
    store.close()
    pyobjstore.Store(spill_dir=tmp_path / "spill")
    assert spill_files(tmp_path / "spill") == []


def test_a_store_is_made_without_o_tmpfile_and_leaves_only_its_file(folder):
    folder.mkdir()
    (abandoned := folder / ".pyobjstore-0123.partial").touch(0o600)
    os.utime(abandoned, (0, 0))
    code = """
        import errno, os, sys, pyobjstore
        def refuse(event, arguments):
            if event == "open" and arguments[2] & os.O_TMPFILE == os.O_TMPFILE:
                raise OSError(errno.EOPNOTSUPP, "as in gVisor")
        sys.addaudithook(refuse)
        pyobjstore.Store("made").put(1, "x")
    """
    run_script(code, env={"PYOBJSTORE_DIR": folder})
    assert pyobjstore.Store("made").get("x") == 1
    assert os.listdir(folder) == [f"pyobjstore-{os.geteuid()}-made"]


def test_a_user_has_the_same_stores_inside_a_user_namespace(store_name, tmp_path):
    with pyobjstore.Store(store_name, capacity=1, spill_dir=tmp_path) as store:
        store.put(pattern(MIB), "x")
    code = """
        import sys, pyobjstore
        pyobjstore.Store(spill_dir=sys.argv[2])
        print(pyobjstore.Store(sys.argv[1]).get("x").size)
    """
    prefix = unshare("--map-user=4321", "--map-group=4321")
    assert run_script(code, store_name, tmp_path, prefix=prefix) == f"{MIB}\n"


@pytest.fixture
def on_disk():
    with tempfile.TemporaryDirectory(dir="/var/tmp") as path:
        yield Path(path)


def test_the_default_spill_folder_outlives_a_batch_jobs_tmpdir(store_name, on_disk):
    code = "import sys, numpy, pyobjstore; pyobjstore.Store(sys.argv[1], 1).put(numpy.ones(1 << 17), 'x')"
    with tempfile.TemporaryDirectory(dir=on_disk) as scratch:
        run_script(code, store_name, env={"TMPDIR": scratch})
    assert pyobjstore.Store(store_name).get("x").all()


def test_a_store_on_a_disk_is_refused_after_a_reboot_and_not_destroyed(on_disk, tmp_path, monkeypatch):
    code = "import numpy, pyobjstore; pyobjstore.Store('old', 1).put(numpy.ones(1 << 17), 'x')"
    run_script(code, env={"PYOBJSTORE_DIR": on_disk}, prefix=another_boot(tmp_path))
    (spill_folder,) = filter(Path.is_dir, on_disk.iterdir())
    os.utime(spill_folder, (0, 0))
    pyobjstore.Store(spill_dir=on_disk)
    monkeypatch.setenv("PYOBJSTORE_DIR", str(on_disk))
    pyobjstore.Store(spill_dir=on_disk)
    with pytest.raises(
        pyobjstore.StoreError, match=f"before a reboot.*remove this file and '{spill_folder}'"
    ):
        pyobjstore.Store("old")
    code = "import pyobjstore; assert pyobjstore.Store('old').get('x').all()"
    run_script(code, env={"PYOBJSTORE_DIR": on_disk}, prefix=another_boot(tmp_path))


def test_an_earlier_releases_store_is_refused_if_it_lay_on_a_disk_through_a_reboot(on_disk):
    subprocess.run(["tar", "-xf", Path(__file__).with_name("format-1.tar.xz"), "-C", on_disk], check=True)
    (on_disk / "store").rename(on_disk / f"pyobjstore-{os.geteuid()}-released")
    code = """
        import time, pyobjstore, pytest
        time.clock_gettime = lambda clock: 0.0  # the machine has only just started
        with pytest.raises(pyobjstore.StoreError, match="before a reboot"):
            pyobjstore.Store("released")
    """
    run_script(code, env={"PYOBJSTORE_DIR": on_disk})


def overwrite(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: os.truncate(path, 0), "empty"),
        (lambda path: os.truncate(path, 100), "truncated"),
        (lambda path: os.truncate(path, MIB), "truncated"),
        (lambda path: path.write_text("a shopping list\n" * 1000), "not a pyobjstore store"),
        (lambda path: overwrite(path, 8, b"\3"), "format version 3.*upgrade"),
        (lambda path: overwrite(path, 17, b"\7"), "damaged"),
        (lambda path: overwrite(path, 1216, b"\xff" * 200), "damaged"),
        (lambda path: path.chmod(0o644), "yours alone"),
        (lambda path: path.symlink_to(path.rename(path.with_name("moved"))), "regular file"),
    ],
)
def test_a_bad_store_file_gets_a_clear_error(folder, damage, message):
    path = closed_store("bad")
    damage(path)
    with pytest.raises(pyobjstore.StoreError, match=message) as caught:
        pyobjstore.Store("bad")
    assert str(path) in str(caught.value)


def test_noise_in_the_label_is_always_noticed(folder):
    path, rng = closed_store("noisy"), random.Random(0)
    with open(path, "rb") as file:
        label = file.read(1080)
    for _ in range(200):
        offset = rng.randrange(len(label))
        overwrite(path, offset, bytes([label[offset] ^ 1 << rng.randrange(8)]))
        with pytest.raises(pyobjstore.StoreError):
            pyobjstore.Store("noisy")
        overwrite(path, 0, label)
    assert np.array_equal(pyobjstore.Store("noisy").get("x"), pattern(MIB))


def test_a_store_of_format_version_1_opens_whole(folder):
    folder.mkdir()
    subprocess.run(["tar", "-xf", Path(__file__).with_name("format-1.tar.xz"), "-C", folder], check=True)
    (folder / "store").rename(folder / f"pyobjstore-{os.geteuid()}-released")
    store = pyobjstore.Store("released")
    store.check()
    assert store.get("small").tolist() == list(range(10))
    assert np.array_equal(store.get("large"), np.arange(300_000) % 7)
    assert store.get("nested")["text"] == "é"
    assert store.get("nested")["inner"].get().tolist() == [[1, 1, 1], [1, 1, 1]]
    assert store.get_or_put("versioned", int, version=("a", 1)).get() == 5
