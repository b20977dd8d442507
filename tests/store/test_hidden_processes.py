"""Processes that /proc does not let in either share the job's store, or hear why they cannot."""

import os
import socket
import subprocess
import sys
import textwrap
import urllib.request
import uuid

import pytest

from tests import namespaces
from tests.services import LOOPBACK
from tests.store.helpers import WRAPPER, ask, mpiexec
from tests.support import fresh_env, run_script, script_command, start_script

USER_NAMESPACE = ["unshare", "--map-root-user"]

# `child` starts a process that tries a name and a Ref, and returns what it got or was told.
PRELUDE = '''
        import ctypes, os, subprocess, sys, time, numpy as np, pyobjstore
        CHILD = """if True:
            import sys, pyobjstore
            for key in ("x", pyobjstore.Ref.from_token(sys.argv[1])):
                try:
                    print(pyobjstore.get(key))
                except pyobjstore.Error as error:
                    print(error)
        """
        ref = pyobjstore.put("shared", "x")

        def child(*prefix, **options):
            command = [*prefix, sys.executable, "-c", CHILD, ref.token]
            return subprocess.check_output(command, text=True, **options).splitlines()

        def assert_told(cause, lines):
            assert len(lines) == 2 and all(cause in line for line in lines), lines
'''


@pytest.fixture
def user_namespace():
    namespaces.require(USER_NAMESPACE)
    return USER_NAMESPACE


@pytest.fixture
def unprivileged():
    """A command prefix that takes root's capabilities away, with which it would see every process."""
    prefix = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else ["env"]
    namespaces.require(prefix)
    return prefix


def test_a_child_in_a_user_namespace_is_told_so_and_can_start_its_own_job(user_namespace):
    run_script(f"""{PRELUDE}
        assert_told("another user namespace", child(*{user_namespace}))
        assert "no object is named" in child(*{user_namespace}, "env", "PYOBJSTORE_JOB=" + ref.token)[0]
    """)


def test_a_child_of_a_parent_that_is_not_dumpable_is_told_so(unprivileged):
    code = """
        ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # PR_SET_DUMPABLE
        assert_told("not dumpable", child())
        parent = os.getpid()
        if not os.fork():  # a daemon
            os.closerange(3, 4096)
            while os.getppid() == parent:
                time.sleep(0.01)
            assert_told("not dumpable", child())
            print("told")
    """
    assert run_script(PRELUDE + code, prefix=unprivileged) == "told\n"


def test_workers_of_a_daemon_that_closed_its_descriptors_are_told_so(unprivileged):
    code = """
        os.closerange(3, 4096)
        assert_told("closed all their descriptors", child())
        assert pyobjstore.get("x") == pyobjstore.Ref.from_token(ref.token).get() == "shared"
    """
    run_script(PRELUDE + code, prefix=unprivileged)


@pytest.mark.integration
def test_workers_of_a_privileged_daemon_that_closed_its_descriptors_share_its_store():
    run_script(f"""{PRELUDE}
        os.closerange(3, 4096)
        assert child() == ["shared"] * 2
        with pyobjstore.Executor(1) as pool:
            assert pool.submit(len, np.ones(100_000)).result(60) == 100_000
    """)


def test_a_daemon_that_closes_its_descriptors_before_the_first_use_loses_nothing(unprivileged):
    code = PRELUDE.replace("ref = pyobjstore.put", "os.closerange(3, 4096); ref = pyobjstore.put")
    run_script(code + "        assert child() == ['shared'] * 2", prefix=unprivileged)


RANK = """
    import os, sys, time, pyobjstore
    try:
        outcome = pyobjstore.job_store().info().id
    except pyobjstore.StoreError as error:
        outcome = str(error)
    with open(f"{sys.argv[1]}/{os.getpid()}", "w") as file:
        file.write(outcome)
    deadline = time.monotonic() + 60
    while len(os.listdir(sys.argv[1])) < 2 and time.monotonic() < deadline:
        time.sleep(0.01)
"""


@pytest.mark.parametrize("launcher", ["srun", pytest.param("mpiexec", marks=pytest.mark.integration)])
def test_of_ranks_in_separate_user_namespaces_none_gets_a_store_of_its_own(
    user_namespace, tmp_path, launcher
):
    command = [*WRAPPER, *user_namespace, *script_command(RANK, tmp_path)]
    if launcher == "mpiexec":
        pytest.importorskip("mpi4py")
        subprocess.run([*mpiexec(2), *command], env=fresh_env(), check=True, timeout=90)
    else:
        step = fresh_env(SLURM_JOB_ID=os.getpid(), SLURM_STEP_ID=0, SLURM_STEP_NUM_TASKS=2)
        tasks = [subprocess.Popen(command, env=step, start_new_session=True) for _ in range(2)]
        assert [task.wait(90) for task in tasks] == [0, 0]
    store_id, refusal = sorted((path.read_text() for path in tmp_path.iterdir()), key=len)
    assert len(store_id) == 24 and "another user namespace" in refusal and "named Store" in refusal


def test_a_process_that_was_refused_can_use_the_job_once_the_hidden_one_has_ended(user_namespace):
    job = {"PYOBJSTORE_JOB": uuid.uuid4().hex}
    code = "import pyobjstore; input(); print(flush=True); input(); print(pyobjstore.names())"
    with start_script(code, env=job) as first:
        ask(first)
        with start_script(code, env=job, prefix=user_namespace) as second:
            ask(second)
            first.communicate("\n")
            assert ask(second) == "[]"


@pytest.mark.integration
@pytest.mark.parametrize("preload", [True, False])
def test_gunicorn_workers_that_drop_privileges(tmp_path, preload):
    pytest.importorskip("gunicorn")
    # The user nobody may not read the checkout, so the master imports all that the workers need. Without
    # --preload it then forgets the job, which leaves each worker to join as at its own import.
    configuration = f"""
        import encodings.idna, logging, os, shutil, socket, sys, time, types
        import gunicorn.http, gunicorn.http.wsgi, gunicorn.workers.sync
        import pyobjstore
        if {preload}:
            pyobjstore.put("from the master", "x")
        else:
            os.closerange(48, 64)
        def application(environ, start_response):
            try:
                answer = pyobjstore.get_or_put("x", lambda: "from a worker").get()
                pyobjstore.put(bytes(1 << 20)), pyobjstore.check()
            except pyobjstore.StoreError as error:
                answer = str(error)
            body = f"{{os.getuid()}} {{os.getpid()}} {{answer}}".encode()
            start_response("200 OK", [("Content-Length", str(len(body)))])
            return [body]
        sys.modules["site_under_test"] = types.SimpleNamespace(application=application, __spec__=None)
        def post_request(worker, request, environ, response):
            time.sleep(60)  # leaves the next request to the other worker
    """
    (tmp_path / "settings.py").write_text(textwrap.dedent(configuration))
    with socket.create_server((LOOPBACK, 0)) as listener:
        options = ["--user=nobody", "--workers=2", f"--bind=fd://{listener.fileno()}", "--graceful-timeout=0"]
        options += ["--no-control-socket", f"--config={tmp_path}/settings.py", *["--preload"] * preload]
        command = [sys.executable, "-m", "gunicorn", *options, "site_under_test"]
        env = fresh_env(PYOBJSTORE_JOB=uuid.uuid4().hex)
        with subprocess.Popen(command, env=env, pass_fds=[listener.fileno()], cwd="/") as server:
            try:
                direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                url = f"http://{LOOPBACK}:{listener.getsockname()[1]}"
                replies = [direct.open(url, timeout=30).read().decode().split(" ", 2) for _ in range(2)]
            finally:
                server.terminate()
    users, pids, (first, second) = zip(*replies, strict=True)
    assert "0" not in users and len(set(pids)) == 2
    if preload:
        assert first == second == "from the master"
    else:
        assert first == "from a worker" and "dropped privileges" in second and "--preload" in second
