"""pyobjstore and its peers behind one interface, each with its fastest documented settings."""

import contextlib
import itertools
import math
import multiprocessing
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import numpy as np

from benchmarks.contender import peer_python
from benchmarks.measure import GIB, KIB, MIB, local_ray
from tests import services

CAPACITY = 8 * GIB


def folder_in_memory():
    return tempfile.TemporaryDirectory(prefix="bench-", dir="/dev/shm")


class Client:
    """`serve` starts the store and gives an address, with which any process makes a client.

    A client has put(array) -> handle, get(handle) -> array and free(handle). Handles can be pickled.
    """

    needs = ()
    python = sys.executable
    max_bytes = math.inf
    frees_later = False
    serve = staticmethod(contextlib.nullcontext)

    def __init__(self, address):
        self.address = address
        self.keys = map(f"{os.getpid()}-{{}}".format, itertools.count())

    def free(self, handle):
        """Nothing, for a store that frees an object with its last handle."""

    def in_new_processes(self, count, function, *args):
        """The results of `function(client, *args)` in `count` new processes at once."""
        with ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as pool:
            calls = [pool.submit(_as_client, type(self), self.address, function, args) for _ in range(count)]
            return [call.result() for call in calls]


def _as_client(kind, address, function, args):
    return function(kind(address), *args)


class Ours(Client):
    def __init__(self, address):
        import pyobjstore

        super().__init__(address)
        self.put, self.get = pyobjstore.put, pyobjstore.get


class Ray(Client):
    needs = ("ray",)
    frees_later = True

    @staticmethod
    @contextlib.contextmanager
    def serve():
        # By default Ray frees objects once a second, so a put that follows a free would find no warm memory.
        with local_ray(object_store_memory=CAPACITY, _system_config={"free_objects_period_milliseconds": 0}):
            yield

    def __init__(self, address):
        import ray

        super().__init__(address)
        self.put, self.get = ray.put, ray.get

    def in_new_processes(self, count, function, *args):
        import ray

        task = ray.remote(num_cpus=0, max_calls=1)(_as_client)
        return ray.get([task.remote(Ray, None, function, args) for _ in range(count)])


class Lmdb(Client):
    """A small array is stored behind its header and copied out. A large one is stored and read in place."""

    needs = ("lmdb",)
    max_bytes = 2 * GIB
    serve = staticmethod(folder_in_memory)

    def __init__(self, address):
        import lmdb
        import msgpack

        super().__init__(address)
        self.begin = lmdb.open(address, map_size=2 * CAPACITY, writemap=True, sync=False).begin
        self.pack, self.unpack = msgpack.Packer().pack, msgpack.unpackb

    def put(self, array):
        key = next(self.keys).encode()
        header = self.pack((array.dtype.str, array.shape)).ljust(32)
        with self.begin(write=True) as transaction:
            if array.nbytes <= 32 * KIB:
                transaction.put(key, header + array.tobytes())
            else:
                transaction.put(key, header)
                transaction.put(key + b"+", array.data)
        return key

    def get(self, key):
        with self.begin(buffers=True) as transaction:
            value = transaction.get(key)
            dtype, shape = self.unpack(bytes(value[:32]).rstrip(b" "))
            data = bytes(value[32:]) if len(value) > 32 else transaction.get(key + b"+")
            return np.ndarray(shape, dtype, data)

    def free(self, key):
        with self.begin(write=True) as transaction:
            transaction.delete(key)
            transaction.delete(key + b"+")


class Segments(Client):
    def __init__(self, address):
        super().__init__(address)
        self.attached = {}

    def put(self, array):
        segment = SharedMemory(create=True, size=array.nbytes)
        np.ndarray(array.shape, array.dtype, segment.buf)[...] = array
        self.attached[segment.name] = [segment]
        return segment.name, array.shape, array.dtype

    def get(self, handle):
        name, shape, dtype = handle
        segment = SharedMemory(name)
        self.attached.setdefault(name, []).append(segment)
        return np.ndarray(shape, dtype, segment.buf)

    def free(self, handle):
        self.attached.pop(handle[0])[0].unlink()


class Joblib(Client):
    needs = ("joblib",)
    serve = staticmethod(folder_in_memory)
    free = staticmethod(os.unlink)

    def __init__(self, address):
        import joblib

        super().__init__(address)
        self.dump, self.load = joblib.dump, joblib.load

    def put(self, array):
        return self.dump(array, f"{self.address}/{next(self.keys)}")[0]

    def get(self, path):
        return self.load(path, mmap_mode="r")


class Redis(Client):
    needs = ("redis", "redis-server")
    max_bytes = 256 * MIB
    serve = staticmethod(services.redis_server)

    def __init__(self, address):
        import redis

        super().__init__(address)
        self.redis = redis.Redis.from_url(address)

    def put(self, array):
        key = next(self.keys)
        self.redis.set(key, array.data.cast("B"))
        return key, array.shape, array.dtype

    def get(self, handle):
        key, shape, dtype = handle
        return np.ndarray(shape, dtype, self.redis.get(key))

    def free(self, handle):
        self.redis.delete(handle[0])


class Pipe(Client):
    """A put is over when another process has the array. A get has it sent back."""

    max_bytes = 256 * MIB

    @staticmethod
    @contextlib.contextmanager
    def serve():
        ours, theirs = multiprocessing.Pipe()
        keeper = multiprocessing.get_context("fork").Process(target=_keep, args=(theirs,))
        keeper.start()
        try:
            yield ours
        finally:
            keeper.kill()

    def _ask(self, *request):
        self.address.send(request)
        return self.address.recv()

    def put(self, array):
        key = next(self.keys)
        self._ask("__setitem__", key, array)
        return key

    def get(self, key):
        return self._ask("__getitem__", key)

    def free(self, key):
        self._ask("__delitem__", key)


def _keep(connection):
    kept = {}
    while True:
        method, *arguments = connection.recv()
        connection.send(getattr(kept, method)(*arguments))


class Plasma(Client):
    python = peer_python("plasma")

    @staticmethod
    @contextlib.contextmanager
    def serve():
        from pyarrow import plasma

        with plasma.start_plasma_store(CAPACITY) as (socket, _):
            yield socket

    def __init__(self, address):
        from pyarrow import plasma

        super().__init__(address)
        self.client = plasma.connect(address)
        self.cores = len(os.sched_getaffinity(0))
        self.get = self.client.get

    def put(self, array):
        return self.client.put(array, memcopy_threads=self.cores)

    def free(self, handle):
        self.client.delete([handle])


class Vineyard(Client):
    python = peer_python("vineyard")

    @staticmethod
    @contextlib.contextmanager
    def serve():
        from vineyard.deploy.utils import find_vineyardd_path

        with tempfile.TemporaryDirectory() as folder:
            socket = Path(folder, "socket")
            command = [find_vineyardd_path(), "--meta=local", "--norpc", f"--socket={socket}"]
            with services.running([*command, f"--size={CAPACITY}"], stderr=subprocess.DEVNULL) as server:
                services.wait_until_ready(server, socket.exists)
                yield str(socket)

    def __init__(self, address):
        import vineyard

        super().__init__(address)
        self.client = vineyard.connect(address)
        self.put, self.get, self.free = self.client.put, self.client.get, self.client.delete


STORES = {
    "pyobjstore": Ours,
    "Ray": Ray,
    "Plasma": Plasma,
    "vineyard": Vineyard,
    "LMDB": Lmdb,
    "shared_memory": Segments,
    "joblib": Joblib,
    "Redis": Redis,
    "pipe": Pipe,
}


@contextlib.contextmanager
def opened(label):
    kind = STORES[label]
    with kind.serve() as address:
        yield kind(address)
