import itertools
from concurrent.futures import ThreadPoolExecutor

from pyobjstore import Group

_serial = itertools.count()


def on_ranks(store, size, function, timeout=30):
    """Calls `function(group)` on each rank, in threads, and returns the results by rank."""
    name = f"group-{next(_serial)}"

    def run(rank):
        with Group(name, rank, size, timeout, store=store) as group:
            return function(group)

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))


def leftovers(store):
    return store.names(".pyobjstore/"), store.stats().objects
