"""Machines that cannot reach each other's memory: each has its own PID and mount namespaces."""

import ast
import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import textwrap
import threading

from tests.services import LOOPBACK, free_port
from tests.support import eventually, fresh_env, start_script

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
        code = "import pickle; ref = pickle.loads(bytes.fromhex(input())); print(ref.get().sum()); input()"
        env = {key: value for key, value in os.environ.items() if one_job or "PYOBJSTORE" not in key}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        askers = [subprocess.Popen([sys.executable, "-uc", code], env=env, **pipes) for _ in messages]
        for asker, message in zip(askers, messages):
            print(message, file=asker.stdin, flush=True)
        sums = [float(asker.stdout.readline()) for asker in askers]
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
    for _line in sys.stdin:
        try:
            print(repr((True, _obey(*ast.literal_eval(_line)))), flush=True)
        except BaseException:
            print(repr((False, traceback.format_exc())), flush=True)
"""


class Machine:
    """A job on a new machine. `machine(code, **names)` runs code there and gives its last expression."""

    def __init__(self, **env):
        self.process = start_script(_INTERPRETER, env=env, prefix=NEW_MACHINE)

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


class RayCluster:
    """A head without CPUs, and nodes that are machines of their own. Use it inside `offline()`."""

    def __init__(self, object_store_bytes=100 << 20):
        self.address = f"{LOOPBACK}:{free_port()}"
        self.nodes = []
        self._object_store_bytes = object_store_bytes
        self._stack = contextlib.ExitStack()
        self._folder = self._stack.enter_context(
            tempfile.TemporaryDirectory(
                prefix="ray-", dir="/tmp", ignore_cleanup_errors=True
            )  # short: sockets
        )

    def __enter__(self):
        port = self.address.partition(":")[2]
        head = ["--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={self._folder}"]
        with self._stack:
            self._wait_for(self._start(*head, "--num-cpus=0"))
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def add_nodes(self, *options):
        """One node for each string of further options to `ray start`. Gives their processes."""
        started = [self._start(f"--address={self.address}", *more.split()) for more in options]
        return [self._wait_for(node) for node in started]

    def _start(self, *options):
        number = len(self.nodes)
        log = self._stack.enter_context(open(f"{self._folder}/node-{number}.log", "w+"))  # noqa: SIM115
        command = [
            *(sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--disable-usage-stats"),
            f"--node-ip-address=127.0.0.{number + 1}",
            f"--object-store-memory={self._object_store_bytes}",
            *("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"),
        ]
        env = fresh_env(
            PYTHONUNBUFFERED=1,
            RAY_memory_monitor_refresh_ms=0,  # other programs' memory is not the cluster's
            RAY_health_check_period_ms=500,
            RAY_health_check_initial_delay_ms=0,
        )
        node = subprocess.Popen([*NEW_MACHINE, *command, *options], env=env, stdout=log, stderr=log)
        self._stack.enter_context(node)
        self._stack.callback(node.kill)
        self.nodes.append(node)
        node.log = log.name
        return node

    def _wait_for(self, node):
        def has_started():
            with open(node.log) as log:
                output = log.read()
            assert node.poll() is None, output
            return "This command will now block" in output

        eventually(has_started, 120)
        return node
