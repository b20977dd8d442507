"""Arrays that lie in the store already go to tasks, and come back, without a copy."""

from tests.support import run_script


def test_slices_results_and_shared_functions_borrow_and_written_arrays_are_copied():
    run_script("""
        import os, time, numpy as np, pyobjstore

        def used():
            return pyobjstore.stats().used_bytes

        def total_when_told(value):
            pyobjstore.get("go", timeout=30)
            array = value["x"] if isinstance(value, dict) else value
            return int(array.sum()), array

        def make():
            with pyobjstore.allocating():
                return np.full(1 << 20, 3)

        def is_resident(array):
            with open("/proc/self/pagemap", "rb") as pages:
                middle = array.ctypes.data + array.nbytes // 2
                return os.pread(pages.fileno(), 8, middle // os.sysconf("SC_PAGESIZE") * 8)[7] >> 7

        home = pyobjstore.put(np.arange(4_000_003))
        x, before = home.get(), used()
        parts = np.array_split(x, 7)
        with pyobjstore.Executor(2) as executor:
            values = [value for part in parts for value in (part, {"x": part})]
            futures = [executor.submit(total_when_told, value) for value in values]
            assert used() - before < 1 << 20 and not any(map(is_resident, parts))
            expected = [int(part.sum()) for part in parts for _ in range(2)]
            parts[0][100_000] += 1
            futures.append(executor.submit(total_when_told, parts[0]))
            pyobjstore.delete(home)
            pyobjstore.put(True, "go")
            results = [future.result() for future in futures]
            assert [total for total, _ in results] == [*expected, expected[0] + 1]
            assert [int(array.sum()) for _, array in results] == [*expected, expected[0] + 1]
            # A result outlives its task, so a small one is a copy, and does not keep all of x.
            assert len({pyobjstore.job_store()._locate(array)[0] for _, array in results}) == len(results)
            results[2][1][:] = 0
            assert int(results[3][1].sum()) == int(parts[1].sum()) == expected[2]

            before, most = used(), executor.submit(total_when_told, x[1_000_000:]).result()[1]
            assert used() - before < 1 << 20 and np.array_equal(most, x[1_000_000:])

            made = executor.submit(make).result()
            before = used()
            shared = pyobjstore.share(np.sum, made)
            assert used() - before < 1 << 20
            made[:] = 0
            assert executor.submit(shared).result() == 3 << 20
        pyobjstore.check()
    """)
