"""Which processes share a store, and that it ends with them."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pyobjstore
from pyobjstore._system import procfs
from tests.store.helpers import ask, kill
from tests.support import fresh_env, run_script, script_command, start_script

START_METHODS = ["fork", "forkserver", "spawn"]

# Each rank waits for all the others, so that the store outlasts the slowest start.
RANK = """
    import os, sys, pyobjstore
    def load():
        os.write(1, b"loaded\\n")
        return 7
    assert pyobjstore.get_or_put("data", load).get() == 7
    pyobjstore.put(0, f"rank {os.environ[sys.argv[1]]}")
    pyobjstore.wait(["rank 0", "rank 1", "rank 2"], 3, timeout=60)
"""


@pytest.mark.parametrize(
    "pool",
    [
        *(f"multiprocessing.get_context({method!r}).Pool(2)" for method in START_METHODS),
        "concurrent.futures.ProcessPoolExecutor(2)",
        "joblib.externals.loky.get_reusable_executor(2)",
    ],
)
def test_refs_and_names_pass_through_pools(pool):
    run_script(f"""
        import concurrent.futures, multiprocessing, joblib, numpy as np, pyobjstore
        def double(ref):
            return pyobjstore.put(ref.get() * pyobjstore.get("factor"))
        if __name__ == "__main__":
            pyobjstore.put(2, "factor")
            ref = pyobjstore.put(np.arange(100_000))
            with {pool} as pool:
                results = list(pool.map(double, [ref] * 4))
            assert [value[-1] for value in pyobjstore.get(results)] == [199_998] * 4
            del results, ref
            assert pyobjstore.stats().objects == 1
    """)


def test_refs_pass_through_joblib_parallel():
    run_script("""
        import joblib, numpy as np, pyobjstore
        ref = pyobjstore.put(np.arange(100_000))
        task = joblib.delayed(lambda ref, n: pyobjstore.put(ref.get()[n]))
        assert pyobjstore.get(joblib.Parallel(2)(task(ref, n) for n in range(20))) == list(range(20))
        assert pyobjstore.stats().unloaded_pickles == 0
    """)


@pytest.mark.parametrize("method", START_METHODS)
def test_workers_share_a_store_with_a_parent_that_imports_late(method):
    output = run_script(f"""
        import multiprocessing, os
        def work(barrier):
            import pyobjstore
            pyobjstore.get_or_put("data", lambda: print("loaded", flush=True) or 7)
            barrier.wait()
            barrier.wait()
        if __name__ == "__main__":
            context = multiprocessing.get_context({method!r})
            barrier = context.Barrier(4)
            workers = [context.Process(target=work, args=(barrier,)) for _ in range(3)]
            for worker in workers:
                worker.start()
            barrier.wait()
            import pyobjstore
            barrier.wait()
            for worker in workers:
                worker.join()
            assert pyobjstore.get("data") == 7
    """)
    assert output == "loaded\n"


def test_a_forkserver_started_before_the_import_finds_the_job():
    run_script(
        """
        import multiprocessing, multiprocessing.forkserver, os
        def work():
            import pyobjstore
            return pyobjstore.get("x")
        if __name__ == "__main__":
            multiprocessing.forkserver.ensure_running()
            os.environ["PYOBJSTORE_JOB"] = f"set late by {os.getpid()}"
            import pyobjstore
            pyobjstore.put(5, "x")
            with multiprocessing.get_context("forkserver").Pool(1) as pool:
                assert pool.apply(work) == 5
        """
    )


def test_a_descendant_finds_the_store_after_the_process_between_them_has_gone():
    output = run_script("""
        import subprocess, sys, pyobjstore
        grandchild = "import sys; sys.stdin.read(); import pyobjstore; pyobjstore.put(3, 'x')"
        command = [sys.executable, "-c", grandchild]
        child = f"import subprocess, pyobjstore; subprocess.Popen({command})"
        process = subprocess.Popen([sys.executable, "-c", child], stdin=subprocess.PIPE)
        process.wait()
        process.stdin.close()
        print(pyobjstore.get("x", timeout=30))
    """)
    assert output == "3\n"


@pytest.mark.parametrize(
    "launch",
    [{"PYOBJSTORE_JOB": "key"}, {"SLURM_JOB_ID": "", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "3"}],
)
def test_processes_with_one_key_or_srun_step_are_one_job(launch):
    unique = {name: f"{value}{os.getpid()}" for name, value in launch.items()}
    ranks = [start_script(RANK, "RANK", env={**unique, "RANK": rank}) for rank in range(3)]
    assert "".join(rank.communicate(timeout=90)[0] for rank in ranks) == "loaded\n"
    assert [rank.returncode for rank in ranks] == [0] * 3


@pytest.mark.integration
@pytest.mark.parametrize("launcher", ["torchrun", "mpiexec"])
def test_ranks_of_a_real_launcher_load_once(launcher):
    if launcher == "torchrun":
        pytest.importorskip("torch")
        options = [
            "--nproc-per-node=3",
            "--rdzv-backend=c10d",
            "--rdzv-endpoint=127.0.0.1:0",
            "--local-addr=127.0.0.1",
        ]
        command = [sys.executable, "-m", "torch.distributed.run", *options, *script_command(RANK, "RANK")[1:]]
    else:
        pytest.importorskip("mpi4py")
        options = ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1", "-n", "3"]
        wrapper = ["sh", "-c", '"$@"; exit $?', "sh"]
        command = [
            Path(sys.executable).with_name("mpiexec"),
            *options,
            *wrapper,
            *script_command(RANK, "PMI_RANK"),
        ]
    finished = subprocess.run(command, env=fresh_env(), capture_output=True, text=True, timeout=120)
    assert (finished.returncode, finished.stdout) == (0, "loaded\n"), finished.stderr


def test_unrelated_programs_share_refs_but_not_names():
    code = """
        import pickle, numpy as np, pyobjstore
        ref = pyobjstore.put(np.arange(1 << 20), "theirs")
        input()
        print(pickle.dumps(ref).hex(), flush=True)
        input()
    """
    process = start_script(code)
    ref = pickle.loads(bytes.fromhex(ask(process)))
    assert "theirs" not in pyobjstore.names()
    kill(process)
    assert np.array_equal(pyobjstore.get(ref), np.arange(1 << 20))
    store_id = ref.store.info().id
    del ref
    assert store_id not in {seen.store_id for seen in procfs.all_stores()}
    assert store_id.encode() not in Path("/proc/self/maps").read_bytes()


def test_output_to_a_closed_standard_stream_does_not_land_in_the_store():
    run_script("""
        import contextlib, os, subprocess, sys
        os.close(0)
        os.close(2)
        import pyobjstore
        pyobjstore.put(1, "x")
        for fd in (0, 2):
            with contextlib.suppress(OSError):
                os.write(fd, b"noise" * 2000)
        child = "import pyobjstore; pyobjstore.get('x'); pyobjstore.check()"
        subprocess.run([sys.executable, "-c", child], check=True)
    """)


def test_the_environment_configures_the_jobs_store(tmp_path):
    settings = {"PYOBJSTORE_CAPACITY": "1.5 MiB", "PYOBJSTORE_SPILL_DIR": tmp_path / "new"}
    output = run_script("import pyobjstore; print(*pyobjstore.job_store().info()[3:])", env=settings)
    assert output.startswith(f"{3 << 19} {tmp_path}/new/")
