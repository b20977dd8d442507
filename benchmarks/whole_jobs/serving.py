"""Four gunicorn workers look up rows of an embedding table, which is replaced while they serve."""

import contextlib
import functools
import http.client
import os
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.measure import stopwatch

WORKERS, SWAPS, COLUMNS, ROWS_A_REQUEST = 4, 5, 256, 512


class InStore:
    """As in docs/guides/serve.md."""

    def __init__(self, folder):
        import pyobjstore

        os.environ["PYOBJSTORE_DIR"] = folder
        self.store = pyobjstore.Store("model", spill_dir=os.environ["HOME"])
        self.load = functools.lru_cache(1)(lambda ref: ref.get(readonly=True))

    def publish(self, table):
        self.store.put(table, "table", replace=True)

    def latest(self):
        return self.load(self.store.find("table"))


class InFile:
    """The file is renamed into place, and each worker loads it again when it has changed."""

    def __init__(self, folder, mmap_mode):
        self.path = f"{folder}/table.npy"
        self.load = functools.lru_cache(1)(lambda _: np.asarray(np.load(self.path, mmap_mode)))

    def publish(self, table):
        np.save(f"{self.path}.new.npy", table)
        os.replace(f"{self.path}.new.npy", self.path)

    def latest(self):
        return self.load(os.stat(self.path).st_mtime_ns)


WAYS = {
    "pyobjstore": InStore,
    "a copy in each worker": functools.partial(InFile, mmap_mode=None),
    "a mapped file": functools.partial(InFile, mmap_mode="r"),
}


def application(way, folder):
    model, random = WAYS[way](folder), np.random.default_rng()

    def answer(environ, start_response):
        table = model.latest()
        mean = table[random.integers(len(table), size=ROWS_A_REQUEST)].mean()
        start_response("200 OK", [])
        return [str(mean).encode()]

    return answer


def version_at(address):
    """Every entry of a table is its version's number, so a mixture of two is no whole number."""
    with contextlib.closing(http.client.HTTPConnection(*address, timeout=60)) as link:
        link.request("GET", "/")
        mean = float(link.getresponse().read())
    assert mean.is_integer()
    return mean


def run(way, folder, nbytes, requests):
    from tests.services import LOOPBACK, running

    model, published = WAYS[way](folder), 0

    def publish(version):
        nonlocal published
        model.publish(np.full((nbytes // 4 // COLUMNS, COLUMNS), version, "float32"))
        published = version

    def request(_):
        at_least = published
        seconds, version = stopwatch(version_at, listener.getsockname())
        assert version >= at_least
        return seconds

    publish(1)
    with socket.create_server((LOOPBACK, 0)) as listener, ThreadPoolExecutor(WORKERS) as clients:
        command = [sys.executable, "-m", "gunicorn", f"--workers={WORKERS}", "--preload"]
        command += [f"--bind=fd://{listener.fileno()}", "--no-control-socket"]
        with running(
            [*command, f"{__name__}:application({way!r}, {folder!r})"], pass_fds=[listener.fileno()]
        ):
            request(None)
            warm_until = time.monotonic() + 1  # gunicorn starts its workers one by one
            while time.monotonic() < warm_until:
                list(clients.map(request, range(100)))
            start, waits = time.perf_counter(), []
            for version in range(2, 2 + SWAPS):
                answers = clients.map(request, range(requests // SWAPS))
                publish(version)
                waits += answers
            seconds = time.perf_counter() - start
            assert version_at(listener.getsockname()) == 1 + SWAPS
    return {"seconds": seconds, "slowest": max(waits)}
