"""Machines that cannot reach each other's memory: each has its own PID and mount namespaces."""

import ast
import contextlib
import json
import os
import secrets
import socket
import tempfile
import textwrap
import threading
from unittest import mock

from tests import namespaces
from tests.services import LOOPBACK, free_port
from tests.support import eventually, start_script

# Killing this command kills every process of the machine at once, as a power cut would.
NEW_MACHINE = [
    *("unshare", "--pid", "--mount-proc", "--kill-child"),
    *([] if os.geteuid() == 0 else ["--map-current-user", "--keep-caps"]),
    *("sh", "-c", 'mount -t tmpfs tmpfs /dev/shm && "$@"; exit $?', "sh"),
]

_INTERPRETER = """
    import ast, gc, os, pickle, subprocess, sys, time, traceback
    import numpy as np
    import pyobjstore
    from pyobjstore import get, put

    def send(value):
        return pickle.dumps(value).hex()

    def receive(text):
        return pickle.loads(bytes.fromhex(text))

    def data(nbytes, seed=0):
        return np.random.default_rng(seed).random(nbytes // 8)

    def failure(function, *args):
        try:
            function(*args)
        except Exception as error:
            return f"{type(error).__name__}: {error}"

    def sums_in_processes(messages, one_job=False):
        code = "import pickle; a = pickle.loads(bytes.fromhex(input())).get(); print(a.sum()); input()"
        env = {key: value for key, value in os.environ.items() if one_job or "PYOBJSTORE" not in key}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        askers = [subprocess.Popen([sys.executable, "-uc", code], env=env, **pipes) for _ in messages]
        sums = []
        for wave in (slice(-1), slice(-1, None)):  # the last comes when the others hold only their values
            for asker, message in zip(askers[wave], messages[wave]):
                print(message, file=asker.stdin, flush=True)
            sums += [float(asker.stdout.readline()) for asker in askers[wave]]
        for asker in askers:
            asker.communicate("end")
        return sums

    def _obey(code, names):
        globals().update(names)
        tree = ast.parse(code)
        last = tree.body.pop().value if isinstance(tree.body[-1], ast.Expr) else ast.Constant(None)
        exec(compile(tree, "<test>", "exec"), globals())
        return eval(compile(ast.fix_missing_locations(ast.Expression(last)), "<test>", "eval"), globals())

    np.set_printoptions(legacy="1.25") if np.__version__ >= "2" else None
    _answers, sys.stdout = sys.stdout, sys.stderr  # Ray prints its warnings
    for _line in sys.stdin:
        try:
            print(repr((True, _obey(*ast.literal_eval(_line)))), file=_answers, flush=True)
        except BaseException:
            print(repr((False, traceback.format_exc())), file=_answers, flush=True)
"""


class Machine:
    """A job on a new machine. `machine(code, **names)` runs code there and gives its last expression."""

    def __init__(self, prefix=(), **env):
        namespaces.require(NEW_MACHINE)
        self.process = start_script(_INTERPRETER, env=env, prefix=[*prefix, *NEW_MACHINE])

    def __call__(self, code, **names):
        self.start(code, **names)
        return self.result()

    def start(self, code, **names):
        print(repr((textwrap.dedent(code), names)), file=self.process.stdin, flush=True)

    def result(self):
        succeeded, value = ast.literal_eval(self.process.stdout.readline() or "False, 'the machine ended'")
        assert succeeded, value
        return value

    def objects(self):
        """How many objects its job has, not counting a server's announcement."""
        return self(
            "gc.collect(); sum(not (o.name or '').startswith('.pyobjstore/serv') "
            "for o in pyobjstore.job_store().objects())"
        )

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.process:
            self.kill()


class Cable:
    """A TCP relay on loopback that counts the server's bytes, and can spoil them at a chosen one."""

    def __init__(self):
        self._listener = socket.create_server((LOOPBACK, 0))
        self.address = f"{LOOPBACK}:{self._listener.getsockname()[1]}"
        self.server_port = None
        self.carried = 0
        self.reached = threading.Event()
        self._fault = None
        self._resumed = threading.Event()
        threading.Thread(target=self._accept, daemon=True).start()

    def fail(self, how, after):
        """Once, `after` more bytes: "flip" a bit, "cut" the connection, or "stall" it until `resume`."""
        self._fault = (how, self.carried + after)

    def resume(self):
        self._resumed.set()

    def close(self):
        self._resumed.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._connect, args=self._listener.accept()[:1], daemon=True).start()

    def _connect(self, client):
        with (
            contextlib.suppress(OSError),
            client,
            socket.create_connection((LOOPBACK, self.server_port)) as server,
        ):
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._carry_requests, args=(client, server), daemon=True).start()
            try:
                self._carry_replies(server, client)
            finally:
                client.shutdown(socket.SHUT_RDWR)

    def _carry_requests(self, client, server):
        with contextlib.suppress(OSError):
            try:
                while chunk := client.recv(1 << 16):
                    server.sendall(chunk)
            finally:
                server.shutdown(socket.SHUT_RDWR)

    def _carry_replies(self, server, client):
        while chunk := bytearray(server.recv(1 << 20)):
            start, self.carried = self.carried, self.carried + len(chunk)
            if self._fault and self._fault[1] < self.carried:
                (how, position), self._fault = self._fault, None
                self.reached.set()
                if how == "flip":
                    chunk[position - start] ^= 1
                elif how == "cut":
                    return
                else:
                    self._resumed.wait()
            client.sendall(chunk)


# A node as ray.cluster_utils makes it for several on one host, but from inside a machine of its own.
# `ray start` joins no cluster under the setting that keeps Ray on loopback.
START_RAY_NODE = """
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    is_head = "gcs_address" not in options
    node = Node(RayParams(**options), head=is_head, shutdown_at_exit=False, spawn_reaper=False)
"""
RAY_HEAD = {"num_cpus": 0, "include_dashboard": False, "no_monitor": True}
# Ray then finds a killed node dead in half a second. A busy one still has a long timeout for each check.
RAY_SETTINGS = {
    "RAY_health_check_initial_delay_ms": "1000",
    "RAY_health_check_period_ms": "100",
    "RAY_memory_monitor_refresh_ms": "0",
}
_RAY_NODE = f"""
    import json, sys
    options = json.loads(sys.argv[1])
    {START_RAY_NODE}
    print(node.node_id, flush=True)
    sys.stdin.read()
"""


def ray_node_options(address, folder, object_store_bytes):
    return {
        "node_ip_address": address,
        "temp_dir": folder,
        "raylet_socket_name": f"{folder}/raylet-{address}",
        "plasma_store_socket_name": f"{folder}/plasma-{address}",
        "object_store_memory": object_store_bytes,
        "num_gpus": 0,
        "include_log_monitor": False,
        "dashboard_agent_listen_port": None,
        **dict.fromkeys(["min_worker_port", "max_worker_port", "node_manager_port"], 0),
    }


def _forget_ray_token():
    """Ray reads its token once in a process, and each cluster has its own."""
    import ray

    if loader := getattr(ray._raylet, "AuthenticationTokenLoader", None):
        loader.instance().reset_cache()


class RayCluster:
    """A head without CPUs, and nodes that are machines of their own.

    Use it inside `offline()`. In its block this process is connected, and its children's `ray.init()` joins.
    """

    def __init__(self, object_store_bytes=100 << 20):
        self.nodes = []
        self._port = free_port()
        self._object_store_bytes = object_store_bytes
        self._stack = contextlib.ExitStack()

    def __enter__(self):
        import ray

        namespaces.require(NEW_MACHINE)
        settings = {"RAY_ADDRESS": f"{LOOPBACK}:{self._port}", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        with self._stack as stack:
            # A short path, since Ray puts sockets there.
            folder = tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True)
            self._folder = stack.enter_context(folder)
            stack.enter_context(mock.patch.dict(os.environ, settings))
            _forget_ray_token()
            stack.callback(_forget_ray_token)
            stack.callback(self._kill_all)
            head = self._start(gcs_server_port=self._port, **RAY_HEAD)
            assert head.stdout.readline()
            ray.init(log_to_driver=False, logging_level="WARNING")
            stack.callback(ray.shutdown)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def add_nodes(self, *sizes):
        """One node for each dict of num_cpus, num_gpus and resources. Gives their processes."""
        import ray

        started = [self._start(gcs_address=f"{LOOPBACK}:{self._port}", **size) for size in sizes]
        ids = {node.stdout.readline().strip() for node in started}
        assert "" not in ids
        eventually(lambda: ids <= {node["NodeID"] for node in ray.nodes()}, 60)
        return started

    def _start(self, **options):
        defaults = ray_node_options(f"127.0.0.{len(self.nodes) + 1}", self._folder, self._object_store_bytes)
        self.nodes.append(
            start_script(_RAY_NODE, json.dumps(defaults | options), env=RAY_SETTINGS, prefix=NEW_MACHINE)
        )
        return self.nodes[-1]

    def _kill_all(self):
        for node in self.nodes:
            with node:
                node.kill()
