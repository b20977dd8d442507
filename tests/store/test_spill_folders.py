"""Nothing removes the spill folder of a store that lives, and ended stores leave none."""

import os
import shutil
import subprocess

import numpy as np
import pytest

import pyobjstore
from tests.namespaces import unshare
from tests.store.helpers import MIB, another_boot, ask, kill, pattern, spill_files
from tests.support import eventually, run_script, start_script

SWEEP = "import sys, pyobjstore; pyobjstore.Store(spill_dir=sys.argv[1])"
SPILL = "import numpy, pyobjstore; pyobjstore.put(numpy.ones(1 << 18), 'x')"
WAIT_THEN_GET = "; input(); print(flush=True); input(); print(pyobjstore.get('x').all())"


def container():
    return unshare("--pid", "--kill-child", "--mount-proc")


@pytest.fixture
def settings(tmp_path):
    return {"PYOBJSTORE_CAPACITY": "1MiB", "PYOBJSTORE_SPILL_DIR": tmp_path}


def test_a_forked_child_that_clears_the_exit_handlers_keeps_its_spilled_objects(tmp_path):
    # multiprocessing does that from Python 3.13 on.
    code = """
        import atexit, os, sys, numpy as np, pyobjstore
        ref = pyobjstore.Store(capacity=1, spill_dir=sys.argv[1]).put(np.ones(1 << 18))
        wait, go = os.pipe()
        if not os.fork():
            os.close(go), os.read(wait, 1)
            atexit._clear()
            print(ref.get().all())
    """
    assert run_script(code, tmp_path) == "True\n"


def test_a_multiprocessing_child_keeps_what_its_parent_drops_at_once(tmp_path):
    code = """
        import multiprocessing, sys, numpy as np, pyobjstore
        def work():
            assert ref.get().all()
        for _ in range(10):
            ref = pyobjstore.Store(capacity=1, spill_dir=sys.argv[1]).put(np.ones(1 << 18))
            (child := multiprocessing.get_context("fork").Process(target=work)).start()
            del ref
            child.join()
            assert child.exitcode == 0
    """
    run_script(code, tmp_path)


@pytest.mark.parametrize("sweeper", [("--pid", "--fork", "--mount-proc"), ("--map-root-user",)])
def test_a_parent_that_only_imported_is_safe_from_a_sweeper_that_cannot_see_it(settings, tmp_path, sweeper):
    code = f"import subprocess, sys, pyobjstore; subprocess.run([sys.executable, '-c', {SPILL!r}])"
    with start_script(code + WAIT_THEN_GET, env=settings, prefix=container()) as job:
        ask(job)
        run_script(SWEEP, tmp_path, prefix=unshare(*sweeper))
        assert ask(job) == "True"
    assert list(tmp_path.iterdir()) == []


def test_a_daemon_that_closed_its_descriptors_is_safe_from_sweepers(settings, tmp_path):
    with start_script(SPILL + "; import os; os.closerange(3, 4096)" + WAIT_THEN_GET, env=settings) as job:
        ask(job)
        run_script(SWEEP, tmp_path)
        (folder,) = tmp_path.iterdir()
        if folder.name.endswith("hostjob"):  # not when the tests themselves run in a container
            run_script(SWEEP, tmp_path, prefix=container())
        assert ask(job) == "True"


def test_the_next_container_removes_what_a_killed_one_spilled(settings, tmp_path):
    job = start_script(SPILL + WAIT_THEN_GET, env=settings, prefix=container())
    ask(job)
    kill(job)
    assert spill_files(tmp_path)
    eventually(lambda: run_script(SWEEP, tmp_path, prefix=container()) or not spill_files(tmp_path), 30)


def test_another_machine_with_this_host_name_keeps_its_folder_and_an_earlier_boot_does_not(tmp_path):
    code = SPILL + "; import os; os._exit(0)"
    env = {"PYOBJSTORE_CAPACITY": "1MiB", "PYOBJSTORE_SPILL_DIR": (base := tmp_path / "shared")}
    run_script(code, env=env, prefix=another_boot(tmp_path))
    (folder,) = base.iterdir()
    pyobjstore.Store(spill_dir=base)
    assert spill_files(base)

    os.utime(folder, (0, 0))
    device = f"{os.major(base.stat().st_dev)}:{os.minor(base.stat().st_dev)}"
    (tmp_path / "mountinfo").write_text(f"30 20 {device} / {base} rw - nfs4 server:/shared rw\n")
    on_nfs = unshare("--mount", setup=[f"mount --bind {tmp_path}/mountinfo /proc/$$/mountinfo"])
    run_script(SWEEP, base, prefix=on_nfs)
    assert spill_files(base)

    pyobjstore.Store(spill_dir=base)
    assert not spill_files(base)


@pytest.mark.integration
def test_systemd_tmpfiles_spares_a_named_store_and_its_folder(tmp_path, monkeypatch):
    if not shutil.which("systemd-tmpfiles"):
        pytest.skip("systemd-tmpfiles is not installed")
    monkeypatch.setenv("PYOBJSTORE_DIR", str(aged := tmp_path / "aged"))
    with pyobjstore.Store("kept", capacity=1, spill_dir=aged) as store:
        store.put(pattern(MIB), "x")
    store = pyobjstore.Store("kept")
    for path in spill_files(aged):
        if path.parent != aged:
            path.chmod(0o600)  # as earlier releases wrote them
    (aged / "litter").touch()
    (tmp_path / "rules.conf").write_text(f"e {aged} - - - 0\n")
    subprocess.run(["systemd-tmpfiles", "--clean", tmp_path / "rules.conf"], check=True)
    store.close()
    assert not (aged / "litter").exists()
    assert np.array_equal(pyobjstore.Store("kept").get("x"), pattern(MIB))
