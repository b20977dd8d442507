"""What the store knows of other machines: who serves this job, and which objects are copies.

This is the interface to `pyobjstore.remote`, which has all the network code. Programs do not need it.
"""

from __future__ import annotations

import contextlib
import time

from pyobjstore._discovery import connection as _connection
from pyobjstore._discovery.token import HOST_MAX, WEAK_PREFIX, Source, Token, copy_name, decode, encode
from pyobjstore._store import servers as _servers
from pyobjstore._store.servers import Endpoint
from pyobjstore._store.store import Store, store_on
from pyobjstore.errors import ObjectNotFoundError

__all__ = [
    "HOST_MAX", "WEAK_PREFIX", "Endpoint", "Source", "Token", "announce", "copy_name", "decode", "encode",
    "machine_store", "serving_endpoint", "withdraw",
]  # fmt: skip


def announce(store: Store, endpoint: Endpoint) -> str:
    """Makes the Refs that the job pickles from now on name `endpoint`. Returns what `withdraw` needs."""
    name = f"{_servers.ANNOUNCEMENT_PREFIX}{time.monotonic_ns():020}-{store.session}"
    store.put((store.session, tuple(endpoint)), name)
    store.put(None, _servers.FLAG, replace=True)
    return name


def withdraw(store: Store, name: str) -> None:
    with contextlib.suppress(ObjectNotFoundError):
        store.delete(name)
    if not _servers.announced_in(store._open()):
        with contextlib.suppress(ObjectNotFoundError):
            store.delete(_servers.FLAG)
    if _servers.announced_in(store._open()):  # again, since one may have come before the flag went
        store.put(None, _servers.FLAG, replace=True)


def serving_endpoint() -> Endpoint | None:
    """The server that this job's Refs name, in whichever process it runs."""
    return _servers.of_this_job()


def machine_store() -> Store:
    """A small store that all of this user's processes on this machine share, whatever their job."""
    return store_on(_connection.to_machine())
