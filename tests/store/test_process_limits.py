"""The store's use of one process's memory and descriptors."""

from tests.store.helpers import bind, with_mounts
from tests.support import run_script


def test_memory_copied_past_the_limit_of_mappings_is_returned(tmp_path):
    (limit := tmp_path / "limit").write_text("100\n")
    run_script(
        """
        import numpy as np, pyobjstore

        def private_mib():
            return next(int(line.split()[1]) >> 10 for line in open("/proc/self/status") if "RssAnon" in line)

        ref = pyobjstore.put(np.ones(40_000))
        bytearray(1 << 20)  # from now on, malloc keeps blocks of this size on its heap
        before = private_mib()
        values = [ref.get() for _ in range(600)]
        assert private_mib() > before + 100
        del values[:-1]
        assert private_mib() < before + 20 and values[0].all()
        """,
        prefix=with_mounts(bind(limit, "/proc/sys/vm/max_map_count")),
    )


def test_a_get_that_the_data_limit_refuses_says_so():
    run_script(
        """
        import resource, numpy as np, pyobjstore, pytest
        ref = pyobjstore.put(np.ones(64 << 20, "u1"))
        used = next(int(line.split()[1]) << 10 for line in open("/proc/self/status") if "VmData" in line)
        resource.setrlimit(resource.RLIMIT_DATA, (used + (100 << 20), -1))
        first = ref.get()
        with pytest.raises(pyobjstore.StoreError, match=r"`ulimit -d` allows this process \\d+ MiB"):
            ref.get()
        del first
        assert ref.get()[-1] == 1
        """
    )


def test_stray_reads_and_writes_miss_the_store(tmp_path):
    output = run_script(
        """
        import contextlib, os, numpy as np, pyobjstore
        stores = [pyobjstore.Store(), pyobjstore.Store("named")]
        refs = [put(np.ones(1 << 17)) for put in (pyobjstore.put, *(store.put for store in stores))]
        assert all(ref.get().all() for ref in refs)
        for fd in range(3, 1024):
            with contextlib.suppress(OSError):
                os.write(fd, b"stray" * 2000)
        for ref in refs:
            ref.store.check()
            assert ref.get().all()
            print(ref.store._open().address.fd)
        """,
        env={"PYOBJSTORE_DIR": tmp_path},
    )
    assert min(map(int, output.split())) >= 48


def test_the_store_works_with_few_descriptors_allowed():
    code = "import numpy as np, pyobjstore; assert pyobjstore.put(np.ones(1 << 17)).get().all()"
    run_script(code, prefix=["prlimit", "--nofile=20"])
