"""Contention: another process that puts, gets and frees without pause, in the store that is being timed."""

import contextlib
import multiprocessing
import time

from benchmarks.measure import random_array
from benchmarks.stores import Lmdb, Ours, opened

_lmdb_folder = ""


@contextlib.contextmanager
def lmdb_peer():
    """An LMDB in which the rival works too, while it is the peer's turn."""
    global _lmdb_folder
    with opened("LMDB") as lmdb:
        _lmdb_folder = lmdb.address
        try:
            yield lmdb
        finally:
            _lmdb_folder = ""


def churn(wanted, present, sizes):
    arrays, clients = list(map(random_array, sizes)), {"": Ours(None)}
    while True:
        folder = wanted.value.decode()
        if folder not in clients:
            clients = {"": clients[""], folder: Lmdb(folder)}
        client = clients[folder]
        present.value = folder.encode()
        for array in arrays:
            handle = client.put(array)
            client.get(handle)
            client.free(handle)


@contextlib.contextmanager
def rival(sizes):
    """Gives a function that tells it whose turn it is. A peer other than LMDB only shares the cores."""
    spawn = multiprocessing.get_context("spawn")
    wanted, present = spawn.Array("c", 256), spawn.Array("c", 256)
    present.value = b"starting"
    process = spawn.Process(target=churn, args=(wanted, present, sizes))

    def take_turn(is_peers):
        wanted.value = (_lmdb_folder if is_peers else "").encode()
        while present.value != wanted.value:
            assert process.is_alive()
            time.sleep(0.0005)

    process.start()
    try:
        yield take_turn
    finally:
        process.kill()
        process.join()
