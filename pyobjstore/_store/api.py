"""The module-level functions: a Store's methods, on the job's store."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from pyobjstore._discovery import connection as _connection
from pyobjstore._store.store import Store, store_on
from pyobjstore._system.binding import LIBRARY_PATH, ffi, warn
from pyobjstore.errors import Error


class _JobStore(Store):
    """Connects at its first use. It is not what job_store() hands out, which a caller may close."""

    def __init__(self) -> None:
        self._connection, self._is_closed = None, False

    def _open(self) -> _connection.Connection:
        self._connection = self._connection or _connection.to_job()
        return self._connection

    def __reduce__(self) -> Any:
        # A pickled `put` means the job of whoever loads it.
        return "_job"

    def __repr__(self) -> str:
        return "<the job's store>"


_job = _JobStore()
put = _job.put
get = _job.get
find = _job.find
names = _job.names
wait = _job.wait
get_or_put = _job.get_or_put
create = _job.create
delete = _job.delete
stats = _job.stats
check = _job.check
trim = _job.trim

_global_library: object = None


def job_store() -> Store:
    """The store that this process shares with the rest of its job."""
    return store_on(_connection.to_job())


def stores(on_error: Callable[[str, Error], None] | None = None) -> list[Store]:
    """This user's stores on this machine. One that cannot be opened goes to `on_error`, or is logged."""
    report = on_error or (lambda name, error: warn(f"skipping the store {name!r}: {error}"))
    return list(map(store_on, _connection.to_all(report)))


def get_include() -> str:
    """The folder that holds pyobjstore.h."""
    return os.path.join(os.path.dirname(os.path.dirname(__file__)), "include")


def c_library() -> str:
    """Lets libraries loaded from now on call what pyobjstore.h declares. Returns the path of its code."""
    global _global_library
    _connection.to_job()
    _global_library = _global_library or ffi.dlopen(LIBRARY_PATH, ffi.RTLD_GLOBAL | ffi.RTLD_NOW)
    return LIBRARY_PATH
