"""Containers, resource limits and other users."""

import os
import textwrap

import pytest

import pyobjstore
from tests.namespaces import unshare
from tests.store.helpers import MIB, ask, bind, kill, tmpfs, with_mounts
from tests.support import eventually, run_script, start_script

NOBODY = 65534


def small_shm():
    return with_mounts(tmpfs("/dev/shm", "64m"))


def test_a_job_needs_nothing_from_a_64_mb_dev_shm():
    code = """
        import os, numpy as np, pyobjstore
        ref = pyobjstore.put(np.ones(200 << 20, np.uint8))
        assert ref.get().all() and not pyobjstore.stats().spilled_objects and not os.listdir("/dev/shm")
    """
    run_script(code, prefix=small_shm())


def test_a_named_store_spills_when_it_or_others_fill_dev_shm(tmp_path):
    code = """
        import contextlib, subprocess, sys, numpy as np, pyobjstore
        store = pyobjstore.Store("data", spill_dir=sys.argv[1])
        def put(numbers, size):
            for number in numbers:
                store.put(np.full(size, number), str(number))
        def fill():
            with contextlib.suppress(OSError), open("/dev/shm/filler", "ab", 0) as filler:
                while True:
                    filler.write(bytes(4096))
        put(range(10), 1 << 20)
        fill()
        newcomer = "import pyobjstore; assert pyobjstore.Store('data').get('9')[0] == 9"
        subprocess.run([sys.executable, "-c", newcomer], check=True)
        for start, count, size in [(10, 3, 1 << 20), (13, 3000, 10), (3013, 3, 1 << 18)]:
            fill()
            put(range(start, start + count), size)
        assert all((store.get(str(number)) == number).all() for number in range(3016))
        store.check()
        store.destroy()
    """
    run_script(code, tmp_path, prefix=small_shm())
    assert list(tmp_path.iterdir()) == []


def fake_cgroup(folder, version, limit, usage):
    """A prefix that shows a process fixture files in place of its cgroup. Its parent group has the limit."""
    (folder / "outer/inner").mkdir(parents=True)
    if version == 2:
        files = {
            "memory.max": limit,
            "memory.current": usage,
            "inner/memory.max": "max",
            "cpu.max": "50000 100000",
        }
        files["memory.stat"] = f"anon 1\ninactive_file {MIB}\nactive_file {MIB}"
        membership, filesystem = "0::/outer/inner", "cgroup2 cgroup2 rw"
    else:
        files = {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": usage}
        files |= {"cpu.cfs_quota_us": 50000, "cpu.cfs_period_us": 100000, "inner/cpu.cfs_quota_us": -1}
        files["memory.stat"] = f"inactive_file 0\ntotal_inactive_file {MIB}\ntotal_active_file {MIB}"
        membership, filesystem = "3:cpu,memory:/outer/inner", "cgroup cgroup rw,cpu,memory"
    for name, content in files.items():
        (folder / "outer" / name).write_text(f"{content}\n")
    (folder / "cgroup").write_text(f"{membership}\n")
    (folder / "mountinfo").write_text(f"30 20 0:99 / {folder} rw - {filesystem}\n")
    return with_mounts(*(bind(folder / name, f"/proc/$$/{name}") for name in ("cgroup", "mountinfo")))


def test_a_version_1_limit_on_an_ancestor_that_is_out_of_sight_is_obeyed(tmp_path):
    prefix = fake_cgroup(tmp_path, 1, 2**63 - 4096, 850 * MIB)
    (tmp_path / "outer/memory.stat").write_text(f"cache 0\nhierarchical_memory_limit {1024 * MIB}\n")
    code = """
        import numpy as np, pyobjstore
        ref = pyobjstore.put(np.ones(100 << 20, np.uint8))
        print(pyobjstore.stats().capacity >> 20, pyobjstore.stats().spilled_objects)
    """
    assert run_script(code, prefix=prefix) == "512 1\n"


@pytest.mark.parametrize("version", [1, 2])
def test_the_store_follows_its_cgroups_limit_and_usage(tmp_path, version):
    code = """
        import numpy as np, pyobjstore
        refs = [pyobjstore.put(np.ones(size << 20, np.uint8)) for size in (1, 100)]
        stats = pyobjstore.stats()
        cpus = pyobjstore.limits.cpu_count()
        print(stats.capacity >> 20, cpus, stats.spilled_bytes >> 20, refs[1].get().all())
    """
    roomy = fake_cgroup(tmp_path / "roomy", version, 1024 * MIB, 100 * MIB)
    tight = fake_cgroup(tmp_path / "tight", version, 1024 * MIB, 850 * MIB)
    assert run_script(code, prefix=roomy) == "512 1 0 True\n"
    assert run_script(code, prefix=tight) == "512 1 100 True\n"


def test_the_store_spills_rather_than_exhaust_the_machine(tmp_path):
    (tmp_path / "meminfo").write_text("MemTotal: 99999999 kB\nMemAvailable: 99999999 kB\n")
    code = """
        import pathlib, sys, time, numpy as np, pyobjstore
        early = pyobjstore.put(np.ones(1 << 20))
        pathlib.Path(sys.argv[1]).write_text("MemTotal: 99999999 kB\\nMemAvailable: 1000 kB\\n")
        time.sleep(0.1)
        late = pyobjstore.put(np.ones(1 << 20))
        stats = pyobjstore.stats()
        assert (stats.spilled_objects, stats.used_bytes, stats.warm_bytes) == (2, 0, 0), stats
        assert early.get().all() and late.get().all()
    """
    run_script(code, tmp_path / "meminfo", prefix=with_mounts(bind(tmp_path / "meminfo", "/proc/meminfo")))


def test_many_objects_in_use_need_few_descriptors(store_name, tmp_path):
    code = """
        import resource, sys, numpy as np, pyobjstore
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        def open_store():
            return pyobjstore.Store(sys.argv[1], "50MiB", sys.argv[2])
        values = [open_store().put(np.full(40_000, number)).get() for number in range(600)]
        assert all((value == number).all() for number, value in enumerate(values))
        assert {info.nbytes for info in open_store().objects()} == {320_064}
    """
    run_script(code, store_name, tmp_path)


def test_more_live_values_than_a_process_may_have_mappings():
    # The program itself uses up most of them, which spares the test gigabytes of copies.
    run_script("""
        import ctypes, mmap, numpy as np, pyobjstore
        ref = pyobjstore.put(np.arange(33_000))
        libc = ctypes.CDLL(None)
        pages = 2 * int(open("/proc/sys/vm/max_map_count").read())
        region = mmap.mmap(-1, pages * mmap.PAGESIZE, mmap.MAP_PRIVATE, mmap.PROT_READ)
        start = np.frombuffer(region, np.uint8).ctypes.data
        def protect(first, count, protection):
            address = ctypes.c_void_p(start + first * mmap.PAGESIZE)
            return libc.mprotect(address, count * mmap.PAGESIZE, protection)
        # Each page that differs from its neighbours makes two more mappings, until the kernel refuses.
        assert any(protect(page, 1, 0) for page in range(1, pages, 2))
        assert protect(0, 301, mmap.PROT_READ) == 0
        values = [ref.get() for _ in range(1000)]
        for number, value in enumerate(values):
            value[0] = number
        assert all(value[0] == number and value[-1] == 32_999 for number, value in enumerate(values))
    """)


def test_the_store_leaves_the_program_some_mappings(tmp_path):
    (tmp_path / "limit").write_text("800\n")
    code = """
        import numpy as np, pyobjstore
        ref = pyobjstore.put(np.arange(33_000))
        values = [ref.get() for _ in range(1000)]
        assert all(value[-1] == 32_999 for value in values)
        print(len(open("/proc/self/maps").readlines()))
    """
    prefix = with_mounts(bind(tmp_path / "limit", "/proc/sys/vm/max_map_count"))
    assert 650 < int(run_script(code, prefix=prefix)) < 750


@pytest.mark.parametrize("limit", ["RLIMIT_AS", "RLIMIT_FSIZE"])
def test_a_store_fits_itself_to_ulimit(limit):
    run_script(f"""
        import resource, numpy as np, pyobjstore
        resource.setrlimit(resource.{limit}, (4 << 30, 4 << 30))
        assert pyobjstore.put(np.ones(1 << 22)).get().all()
        assert not pyobjstore.stats().spilled_objects
    """)


def test_two_pid_namespaces_share_a_named_store_and_see_each_others_deaths(store_name):
    store = pyobjstore.Store(store_name)
    store.put("outside", "greeting")
    code = """
        import os, sys, pyobjstore
        store = pyobjstore.Store(sys.argv[1])
        held = store.put("held")
        store.put(os.getpid(), "pid")
        input()
        print(store.get("greeting"), flush=True)
        input()
    """
    process = start_script(code, store_name, prefix=unshare("--pid", "--kill-child", "--mount-proc"))
    assert ask(process) == "outside"
    assert (store.get("pid"), store.stats().objects) == (1, 3)
    kill(process)
    assert store.get_or_put("pid", int).get() == 1
    eventually(lambda: store.stats().objects == 2)
    store.check()


def test_a_proc_that_shows_only_processes_is_enough(store_name, tmp_path):
    outside = pyobjstore.Store(store_name).put("from outside")
    code = """
        import os, subprocess, sys, numpy as np, pyobjstore
        assert not os.path.exists("/proc/sys") and pyobjstore.Store(sys.argv[1]).names() == []
        assert pyobjstore.Ref.from_token(sys.argv[2]).get() == "from outside"
        pyobjstore.put(np.ones(1 << 20), "spilled")
        child = "import pyobjstore; pyobjstore.Store(); assert pyobjstore.get('spilled').all()"
        subprocess.run([sys.executable, "-c", child], check=True)
        assert pyobjstore.stats().spilled_objects == 1
    """
    prefix = unshare("--pid", "--fork", "--mount", setup=["mount -t proc -o subset=pid proc /proc"])
    env = {"PYOBJSTORE_CAPACITY": "1MiB", "PYOBJSTORE_SPILL_DIR": tmp_path}
    run_script(code, store_name, outside.token, env=env, prefix=prefix)
    assert list(tmp_path.iterdir()) == []


def as_nobody(code):
    """Runs `code` as an ordinary user. It imports first, since that user may not read the checkout."""
    assert os.geteuid() == 0, "only root can become another user"
    return textwrap.dedent(f"""
        import ctypes, logging, multiprocessing.pool, os, socket, sys, numpy as np, pytest, pyobjstore._codecs
        import multiprocessing.popen_fork, multiprocessing.queues, multiprocessing.synchronize
        os.closerange(3, 1000)
        os.setgroups([]), os.setgid({NOBODY}), os.setuid({NOBODY})
        ctypes.CDLL(None).prctl(4, 1, 0, 0, 0)  # PR_SET_DUMPABLE, as after an exec
    """) + textwrap.dedent(code)


@pytest.mark.integration
def test_an_ordinary_user_with_a_read_only_home_can_share_and_spill():
    code = as_nobody("""
        ref = pyobjstore.put(np.ones(1 << 20))
        with multiprocessing.get_context("fork").Pool(2) as pool:
            copies = pool.map(pyobjstore.put, [np.ones(1 << 20)] * 2)
            assert pool.apply(pyobjstore.get, [ref]).all()
        assert all(copy.get().all() for copy in copies) and pyobjstore.stats().spilled_objects
    """)
    run_script(code, env={"HOME": "/proc", "PYOBJSTORE_CAPACITY": "10MiB"}, prefix=small_shm())


@pytest.mark.integration
def test_another_user_can_neither_read_nor_plant_a_store(store_name):
    named, private = pyobjstore.Store(store_name, capacity=1), pyobjstore.Store()
    refs = [named.put("secret"), private.put("secret")]
    code = as_nobody("""
        for path in sys.argv[1:3]:
            with pytest.raises(PermissionError):
                os.open(path, os.O_RDONLY)
        for token in sys.argv[3:]:
            with pytest.raises(pyobjstore.Error):
                pyobjstore.Ref.from_token(token).get()
        pyobjstore.put("planted", "x")
        store = pyobjstore.Store("planted")
        planted = sys.argv[1] + "-planted"
        os.rename(store.info().path, planted)
        input()
        print(flush=True)
        input()
        os.unlink(planted)
    """)
    job = {"PYOBJSTORE_JOB": store_name}
    with start_script(
        code, named.info().path, named.info().spill_folder, *(r.token for r in refs), env=job
    ) as other:
        ask(other)
        with pytest.raises(pyobjstore.StoreError, match=f"belongs to user {NOBODY}"):
            pyobjstore.Store(f"{store_name}-planted")
        assert run_script("import pyobjstore; print(pyobjstore.names())", env=job) == "[]\n"
        ask(other)
    assert other.returncode == 0
