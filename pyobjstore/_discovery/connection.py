"""One process's connection to one store: making it, finding it from a Ref's address, and leaving it.

A connection lasts while a Store or a Ref uses it, and the job's for the life of the process.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from pyobjstore._discovery import job, memory_files, named, obstacles, presence, spill_folders, store_files
from pyobjstore._discovery.store_files import Options as Options
from pyobjstore._system import procfs
from pyobjstore._system.binding import call, ffi, finalized_last, lib
from pyobjstore._system.descriptors import closing
from pyobjstore._system.signals import handlers_postponed
from pyobjstore.errors import Error, StoreError

_connections: weakref.WeakValueDictionary[str, Connection] = weakref.WeakValueDictionary()
already_open = _connections.get  # by store id
_job_connection: Connection | None = None
# Reentrant, since a finalizer may unpickle a Ref at any point.
_connecting = threading.RLock()


class Address(NamedTuple):
    """Where another process finds a store. The pid and descriptor are a hint that saves a search."""

    store_id: str
    name: str
    pid: int
    fd: int


class _Leaver:
    """Leaves the store when it is freed."""

    def __init__(self, handle: Any, guard: spill_folders.Guard) -> None:
        self._handle, self._guard = handle, guard

    def __del__(self, close: Callable[[Any], None] = lib.pos_close) -> None:
        close(self._handle)
        self._guard.end()


class Connection:
    def __init__(self, fd: int, identity: store_files.Identity, name: str, path: str) -> None:
        self.store_id, self.capacity, self.spill_folder = identity
        self.name = name
        self.path = path
        opened = ffi.new("pos_store **")
        call(lib.pos_open, fd, store_files.process_limits(), opened)
        self.handle = opened[0]
        self.pointer = int(ffi.cast("uintptr_t", self.handle))  # the same, for csrc/handle/
        self.guard = spill_folders.Guard(self.spill_folder, self.store_id, outlives_processes=bool(name))
        self._leaver = finalized_last(_Leaver(self.handle, self.guard))
        self.address = Address(self.store_id, name, procfs.own_pid(), lib.pos_descriptor(self.handle))


def to_job() -> Connection:
    return _job_connection or _connect_to_job()


def _connect_to_job() -> Connection:
    global _job_connection
    # A handler that puts would otherwise join the job a second time, or wait for this very thread.
    with handlers_postponed(), _connecting:
        if _job_connection is None:
            anchor = job.required_anchor()
            options = Options(os.environ.get("PYOBJSTORE_CAPACITY") or None)
            store_files.format_once(anchor.fd, anchor.store_id, options)
            connection = _connect(anchor.fd)
            lib.pos_set_job_store(connection.handle)
            _job_connection = connection
        return _job_connection


def job_if_used() -> Connection | None:
    """The job's store, unless no process of the job has needed it yet."""
    return _job_connection or (to_job() if job.is_store_used() else None)


@functools.cache
def to_machine() -> Connection:
    """A small store in which unrelated processes of this user leave notes for each other."""
    with handlers_postponed():
        anchor = job.machine_anchor()
    with closing(anchor.fd):
        store_files.format_once(anchor.fd, anchor.store_id, Options("256MiB"))
        return _connect(anchor.fd)


def to_private(options: Options) -> Connection:
    created = memory_files.create()
    with closing(created.fd):
        store_files.format_once(created.fd, created.store_id, options)
        return _connect(created.fd)


def to_named(name: str, options: Options) -> Connection:
    path = named.path_of(name)

    def format_file(fd: int) -> None:
        store_files.format_once(fd, os.urandom(12).hex(), options, os.path.dirname(path))

    while (fd := named.open_existing(path)) is None:
        named.create(path, format_file)
    with closing(fd):
        return _connect_named(fd, name, path)


def to_address(address: Address, search: bool = True) -> Connection | None:
    """None if the store is not on this machine, has ended or is out of reach.

    Without `search`, it tries only the job's store and the address's hint, which is quick.
    """
    if connection := already_open(address.store_id):
        return connection
    if address.name:
        for path in (named.path_of(address.name), _path_behind(address)) if search else ():
            if path and (fd := named.open_existing(path)) is not None:
                with closing(fd):
                    if store_files.identify(fd).store_id == address.store_id:
                        return _connect_named(fd, address.name, path)
        return None
    if not _job_connection and job.has_store(address.store_id):
        return to_job()
    sightings: Iterable[memory_files.Sighting | None] = [memory_files.look_at(address.pid, address.fd)]
    if search:
        sightings = itertools.chain(sightings, memory_files.all_open(), memory_files.all_mapped())
    opened = memory_files.open_first(seen for seen in sightings if seen and seen.store_id == address.store_id)
    if opened is None:
        return None
    with closing(opened.fd):
        return _connect(opened.fd)


def why_out_of_reach(address: Address) -> str | None:
    """Why `to_address` found nothing, if that is not because the store has ended or is elsewhere."""
    if address.name:
        return None
    if any(seen.store_id == address.store_id for seen in memory_files.all_mapped()):
        obstacle = obstacles.CLOSED_DESCRIPTORS
    elif presence.is_in_namespace(address.store_id) or job.inherited_from_hidden(address.store_id):
        obstacle = obstacles.why_hidden(address.pid)
    else:
        return None
    return f"this Ref's store lives, but cannot be opened: {obstacle}"


def to_all(on_error: Callable[[str, Error], None]) -> Iterator[Connection]:
    """Every store of this user that has been used."""
    for name, path in named.files():
        try:
            if (fd := named.open_existing(path)) is not None:
                with closing(fd):
                    yield _connect_named(fd, name, path)
        except Error as error:
            on_error(name, error)
    visited = set()
    for seen in memory_files.all_open():
        if seen.store_id not in visited and (opened := memory_files.reopen(seen)):
            visited.add(seen.store_id)
            try:
                with closing(opened.fd):
                    if store_files.is_formatted(opened.fd):
                        yield _connect(opened.fd)
            except Error as error:
                on_error(seen.store_id, error)


def remove_file(connection: Connection) -> None:
    """Frees a named store's name, unless a newer store has it by now."""
    if connection.path and (fd := named.open_existing(connection.path)) is not None:
        with closing(fd), contextlib.suppress(FileNotFoundError):
            if store_files.identify(fd).store_id == connection.store_id:
                os.unlink(connection.path)


def _path_behind(address: Address) -> str | None:
    """The sender's own path to a named store, for when its PYOBJSTORE_DIR is not ours."""
    with contextlib.suppress(OSError):
        folder = os.path.dirname(os.readlink(f"/proc/{address.pid}/fd/{address.fd}"))
        return os.path.join(folder, os.path.basename(named.path_of(address.name))) if folder else None
    return None


def _connect_named(fd: int, name: str, path: str) -> Connection:
    try:
        spill_folder = store_files.identify(fd).spill_folder
        if spill_folders.is_from_another_boot(spill_folder, f"/proc/self/fd/{fd}"):
            raise StoreError(
                "it is from before a reboot or from another machine, and a disk may have kept only some of "
                "what was written to it. A named store ends at a reboot. Unless another machine uses it, "
                f"remove this file and {spill_folder!r}"
            )
        return _connect(fd, name, path)
    except StoreError as error:
        raise StoreError(f"cannot open the store {name!r} at {path!r}: {error}") from None


def _connect(fd: int, name: str = "", path: str = "") -> Connection:
    identity = store_files.identify(fd)
    with _connecting:
        connection = already_open(identity.store_id) or Connection(fd, identity, name, path)
        # A signal handler or finalizer may have connected meanwhile.
        return _connections.setdefault(identity.store_id, connection)


def _before_fork() -> None:
    """C needs each store's lock for the fork. Here a wait for it can be explained, and interrupted."""
    for connection in list(_connections.values()):
        with contextlib.suppress(Error):
            call(lib.pos_session, connection.handle)


def _after_fork_in_child() -> None:
    global _connecting
    _connecting = threading.RLock()
    for connection in list(_connections.values()):
        connection.address = connection.address._replace(pid=procfs.own_pid())


class _AfterExitHandlers:
    """Cleans up when atexit drops it: after every handler, any of which may still need a spilled object.

    multiprocessing also drops the handlers in a forked child, without calling them. That is no exit.
    """

    _is_exiting = False

    def __call__(self) -> None:
        self._is_exiting = True

    def __del__(self) -> None:
        if self._is_exiting:
            job.end_presence()
            for connection in list(_connections.values()):
                connection.guard.end(exiting=True)


atexit.register(_AfterExitHandlers())
os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
