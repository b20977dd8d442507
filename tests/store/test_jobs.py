"""Which processes share a store, and that it ends with them."""

import json
import os
import pickle
import pty
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pyobjstore
from pyobjstore._discovery import memory_files
from tests.store.helpers import WRAPPER, ask, kill, mpiexec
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
        command = [*mpiexec(3), *WRAPPER, *script_command(RANK, "PMI_RANK")]
    finished = subprocess.run(command, env=fresh_env(), capture_output=True, text=True, timeout=120)
    assert (finished.returncode, finished.stdout) == (0, "loaded\n"), finished.stderr


# Names its store in a folder, and keeps it alive until that many processes have.
SHOW_STORE = """
    import os, pathlib, sys, time, pyobjstore
    folder = pathlib.Path(sys.argv[1])
    (folder / f"{pyobjstore.job_store().info().id} {os.getpid()}").touch()
    deadline = time.monotonic() + 60
    while len(os.listdir(folder)) < int(sys.argv[2]) and time.monotonic() < deadline:
        time.sleep(0.01)
"""


def processes_per_store(folder):
    store_ids = [path.name.split()[0] for path in folder.iterdir()]
    return sorted(map(store_ids.count, set(store_ids)))


@pytest.mark.parametrize(
    ("variable", "others"),
    [
        ("SLURM_JOB_ID", {}),
        ("PBS_JOBID", {"OMPI_COMM_WORLD_RANK": "0"}),  # submitted by a rank, and started by one daemon
        ("LSB_JOBID", {}),
        ("LSB_JOBINDEX", {"LSB_JOBID": "7"}),
    ],
)
def test_batch_jobs_share_no_store_with_each_other_or_their_submitter(tmp_path, variable, others):
    submitter = """
        import json, os, pyobjstore
        print(json.dumps([pyobjstore.job_store().info().id, dict(os.environ)]), flush=True)
        input()
    """
    with start_script(submitter, env=others) as process:
        its_store, copied = json.loads(process.stdout.readline())
        jobs = [start_script(SHOW_STORE, tmp_path, 2, env=copied | {variable: number}) for number in (1, 2)]
        for job in jobs:
            job.communicate(timeout=90)
        ask(process)
    assert processes_per_store(tmp_path) == [1, 1]
    assert not list(tmp_path.glob(f"{its_store}*"))


def test_children_stay_in_a_batch_job_with_or_without_its_variables():
    code = """
        import os, subprocess, sys, pyobjstore
        pyobjstore.put(1, "x")
        child = [sys.executable, "-c", "import pyobjstore; pyobjstore.get('x')"]
        subprocess.run(child, check=True)
        del os.environ["SLURM_JOB_ID"]
        subprocess.run(child, check=True)
    """
    run_script(code, env={"SLURM_JOB_ID": 5})


def srun_task(tasks, rank=0, pmi=True):
    """What srun sets for a task; the PMI variables come with --mpi=pmi2."""
    step = {"SLURM_JOB_ID": os.getpid(), "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": tasks}
    return step | ({"PMI_RANK": rank, "PMI_SIZE": tasks, "PMI_FD": 11} if pmi else {})


def type_at_a_shell(line, env):
    """As `srun --pty bash` runs it: in a session of its own, on a terminal."""
    keyboard, terminal = pty.openpty()
    shell = ["setsid", "--ctty", "--wait", "bash", "--norc", "-i"]
    streams = {"stdin": terminal, "stdout": terminal, "stderr": terminal}
    with subprocess.Popen(shell, env=fresh_env(HISTFILE="", **env), **streams) as process:
        os.write(keyboard, f"{line}; exit\n".encode())
        process.wait(90)
    os.close(keyboard), os.close(terminal)


@pytest.mark.parametrize(("tasks", "pmi"), [(1, True), (4, True), (4, False)])
def test_programs_typed_at_an_interactive_srun_shell_are_separate_jobs(tmp_path, tasks, pmi):
    program = shlex.join(script_command(SHOW_STORE, tmp_path, 2))
    type_at_a_shell(f"{program} & {program}; wait", srun_task(tasks, pmi=pmi))
    assert processes_per_store(tmp_path) == [1, 1]


def test_the_tasks_of_an_srun_typed_at_such_a_shell_are_one_job(tmp_path):
    envs = [srun_task(2, rank) | {"SLURM_PTY_PORT": 40000} for rank in range(2)]
    tasks = [
        start_script(SHOW_STORE, tmp_path, 2, env=env, prefix=WRAPPER, start_new_session=True) for env in envs
    ]
    for task in tasks:
        task.communicate(timeout=90)
    assert processes_per_store(tmp_path) == [2]


@pytest.mark.integration
@pytest.mark.parametrize("tasks", [1, 2])
def test_each_mpiexec_typed_at_such_a_shell_is_one_job(tmp_path, tasks):
    pytest.importorskip("mpi4py")
    launch = shlex.join([*mpiexec(2), *script_command(SHOW_STORE, tmp_path, 4)])
    type_at_a_shell(f"{launch} </dev/null & {launch}; wait", srun_task(tasks))
    assert processes_per_store(tmp_path) == [2, 2]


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
    assert store_id not in {seen.store_id for seen in memory_files.all_open()}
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


def test_a_stray_descriptor_number_cannot_harm_a_store(store_name):
    code = """
        import contextlib, os, sys, pyobjstore
        def stray_writes():
            for fd in range(3, 300):
                with contextlib.suppress(OSError):
                    os.write(fd, b"noise" * 2000)
        stray_writes()
        stores = [pyobjstore.job_store(), pyobjstore.Store(), pyobjstore.Store(sys.argv[1])]
        refs = [store.put("kept") for store in stores]
        assert not [fd for fd in range(3, 40) if os.path.exists(f"/proc/self/fd/{fd}")]
        stray_writes()
        assert pyobjstore.get(refs) == ["kept"] * 3
        for store in stores:
            store.check()
    """
    run_script(code, store_name)


def test_a_store_works_with_few_descriptors_allowed():
    run_script("""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (24, 24))
        import pyobjstore
        assert pyobjstore.put(1).get() == 1
    """)


def test_a_signal_handler_may_put_at_any_line_of_the_first_put():
    run_script("""
        import itertools, os, signal, sys, traceback, pyobjstore
        def first_put(line):
            lines, refs = itertools.count(), []
            def trace(frame, event, _):
                if "_discovery" in frame.f_code.co_filename and next(lines) == line:
                    signal.raise_signal(signal.SIGUSR1)
                return trace
            signal.signal(signal.SIGUSR1, lambda *_: refs.append(pyobjstore.put("handler", "a")))
            os.environ["PYOBJSTORE_JOB"] = f"joined by the first put of {os.getpid()}"
            sys.settrace(trace)
            pyobjstore.put("main", "b")
            sys.settrace(None)
            assert not refs or (pyobjstore.get("a"), pyobjstore.get("b")) == ("handler", "main")
            return 0 if refs else 2
        # Most lines belong to loops over other processes, so the steps grow.
        for line in (step + int(1.6**step) for step in itertools.count()):
            if not (pid := os.fork()):
                try:
                    os._exit(first_put(line))
                except BaseException:
                    traceback.print_exc()
                    os._exit(1)
            if status := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
                assert status == 2 and line > 100
                break
    """)


def test_a_signal_handler_may_put_while_the_first_put_imports():
    run_script("""
        import signal, sys, pyobjstore
        refs, imports = [], []
        def signal_each_import(event, arguments):
            if event == "import":
                imports.append(arguments[0])
                signal.raise_signal(signal.SIGUSR1)
        signal.signal(signal.SIGUSR1, handler := lambda *_: refs.append(pyobjstore.put(lambda: 2)))
        sys.addaudithook(signal_each_import)
        assert pyobjstore.put(lambda: 1).get()() == 1
        assert imports and refs[0].get()() == 2 and signal.getsignal(signal.SIGUSR1) is handler
    """)


def test_the_environment_configures_the_jobs_store(tmp_path):
    settings = {"PYOBJSTORE_CAPACITY": "1.5 MiB", "PYOBJSTORE_SPILL_DIR": tmp_path / "new"}
    output = run_script("import pyobjstore; print(*pyobjstore.job_store().info()[3:])", env=settings)
    assert output.startswith(f"{3 << 19} {tmp_path}/new/")
