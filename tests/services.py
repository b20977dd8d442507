"""Servers and settings that keep tests and benchmarks on this machine.

    with redis_server() as url: ...          # a real Redis on loopback
    with offline(): ray.init(...)            # this process and its children
    env = {**os.environ, **offline_env(tmp)} # or a child alone

`python -m tests.loopback COMMAND` adds a network namespace to the same settings.
"""

import contextlib
import os
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from unittest import mock

LOOPBACK = "127.0.0.1"


def offline_env(home):
    """The variables that stop Ray, gloo and S3 clients from looking outside. `home` is a scratch folder."""
    # A Ray head that finds no cluster description in its home asks the clouds' metadata services for one.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(home),
        "PYENV_ROOT": os.environ.get("PYENV_ROOT", str(Path.home() / ".pyenv")),  # shims look under HOME
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": f"http://{LOOPBACK}:9/",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds to loopback instead of probing for a route
        "AWS_EC2_METADATA_DISABLED": "true",
        "GLOO_SOCKET_IFNAME": "lo",
    }


@contextlib.contextmanager
def offline():
    """Apply `offline_env` to this process. Ray reads some of it on import, so import Ray inside."""
    with (
        tempfile.TemporaryDirectory(prefix="home-", ignore_cleanup_errors=True) as home,
        mock.patch.dict(os.environ, offline_env(home)),
    ):
        yield


def free_port():
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def running(command, **options):
    """Run a server for the length of the block."""
    with subprocess.Popen(command, **options) as server:
        try:
            yield server
        finally:
            server.terminate()
            try:
                server.wait(10)
            except subprocess.TimeoutExpired:
                server.kill()


def wait_until_ready(server, is_ready, timeout=30):
    deadline = time.monotonic() + timeout
    while not is_ready():
        if server.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(f"{server.args[0]} did not start (exit status {server.returncode})")
        time.sleep(0.005)


@contextlib.contextmanager
def redis_server(*options):
    """Start redis-server with no persistence and give its URL. `options` are further arguments for it."""
    port = free_port()
    with tempfile.TemporaryDirectory(prefix="redis-") as folder:
        log = Path(folder, "log")
        log.touch()
        command = ["redis-server", "--bind", LOOPBACK, "--port", str(port), "--dir", folder]
        with running([*command, "--logfile", str(log), "--save", "", *options]) as server:
            # Its own log, not a connection: another server could have taken the port meanwhile.
            wait_until_ready(server, lambda: "Ready to accept connections" in log.read_text())
            yield f"redis://{LOOPBACK}:{port}/0"
