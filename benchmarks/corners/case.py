"""A case is a generator: given a size, it sets up, yields the call to time, and cleans up. With a peer, it
yields the pair of our call and the peer's.
"""

import contextlib
import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import pyobjstore

SMALL, MEDIUM, LARGE = 3_001, 190_003, 23_000_003


class Case(NamedTuple):
    interface: str
    name: str
    size: int
    peer: str | None
    prepare: Callable


CASES = []


def case(interface, name, *sizes, peer=None):
    def register(generator):
        prepare = contextlib.contextmanager(generator)
        CASES.extend(Case(interface, name.format(f"{size:,}"), size, peer, prepare) for size in sizes)
        return generator

    return register


@contextlib.contextmanager
def named_objects(count, store=pyobjstore):
    names = [f"item/{index}" for index in range(count)]
    for name in names:
        store.put(np.arange(9), name)
    yield names
    for name in names:
        store.delete(name)


@contextlib.contextmanager
def named_store():
    store = pyobjstore.Store(f"bench-{os.getpid()}")
    try:
        yield store
    finally:
        store.destroy()
