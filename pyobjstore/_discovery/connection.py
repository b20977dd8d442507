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
import time
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from pyobjstore import limits
from pyobjstore._discovery import job as _job
from pyobjstore._discovery import named as _named
from pyobjstore._discovery import spill_folders
from pyobjstore._system import procfs
from pyobjstore._system.binding import call, ffi, finalized_last, lib
from pyobjstore.errors import Error, InvalidArgumentError, StoreError

if TYPE_CHECKING:
    from pyobjstore._store.store import Store

_CAPACITY_MAX = 1 << 44

_connections: weakref.WeakValueDictionary[str, Connection] = weakref.WeakValueDictionary()
_job_connection: Connection | None = None
# Reentrant, since a signal handler or finalizer may unpickle a Ref at any point.
_connecting = threading.RLock()


class Address(NamedTuple):
    """Where another process finds a store. The pid and descriptor are a hint that saves a search."""

    store_id: str
    name: str
    pid: int
    fd: int


class Options(NamedTuple):
    """What a new store is made with."""

    capacity: int | str | None = None
    spill_dir: str | os.PathLike[str] | None = None


class _Leaver:
    """Leaves the store when it is freed."""

    def __init__(self, handle: Any, claim: spill_folders.Claim) -> None:
        self._handle, self._claim = handle, claim

    def __del__(self, close: Callable[[Any], None] = lib.pos_close) -> None:
        close(self._handle)
        self._claim.give_up()


class Connection:
    # Set by the Store module, which lies above this one.
    as_store: ClassVar[Callable[[Connection], Store]]

    def __init__(self, fd: int, identity: Any, name: str, path: str) -> None:
        self.store_id = bytes(identity.id).hex()
        self.capacity: int = identity.capacity
        self.spill_folder = os.fsdecode(ffi.string(identity.spill_path))
        self.name = name
        self.path = path
        self._address: Address | None = None
        opened = ffi.new("pos_store **")
        call(lib.pos_open, fd, _process_limits(), opened)
        self.handle = opened[0]
        self.pointer = int(ffi.cast("uintptr_t", self.handle))  # the same, for csrc/handle/
        self.release = functools.partial(lib.pos_release, self.handle)
        self.claim = spill_folders.Claim(self.spill_folder, self.store_id, outlives_processes=bool(name))
        self._leaver = finalized_last(_Leaver(self.handle, self.claim))

    @property
    def address(self) -> Address:
        if self._address is None:
            self._address = Address(
                self.store_id, self.name, procfs.own_pid(), lib.pos_descriptor(self.handle)
            )
        return self._address

    def forget_address(self) -> None:
        self._address = None


def to_job() -> Connection:
    global _job_connection
    with _connecting:
        if _job_connection is None:
            anchor = _job.anchor()
            if not _is_formatted(anchor.fd):
                _format(anchor.fd, anchor.store_id, Options(os.environ.get("PYOBJSTORE_CAPACITY") or None))
            _job_connection = _connect(anchor.fd)
            lib.pos_set_job_store(_job_connection.handle)
        return _job_connection


def job_if_used() -> Connection | None:
    """The job's store, unless no process of the job has needed it yet."""
    return _job_connection or (to_job() if _is_formatted(_job.anchor().fd) else None)


@functools.cache
def to_machine() -> Connection:
    """A small store in which unrelated processes of this user leave notes for each other."""
    anchor = _job.machine_anchor()
    with _closing(anchor.fd):
        if not _is_formatted(anchor.fd):
            _format(anchor.fd, anchor.store_id, Options("256MiB"))
        return _connect(anchor.fd)


def to_private(options: Options) -> Connection:
    memfd = procfs.create_memfd()
    with _closing(memfd.fd):
        _format(memfd.fd, memfd.store_id, options)
        return _connect(memfd.fd)


def to_named(name: str, options: Options) -> Connection:
    path = _named.path_of(name)
    while (fd := _named.open_existing(path)) is None:
        _named.create(path, lambda new: _format(new, os.urandom(12).hex(), options, os.path.dirname(path)))
    return _connect_named(fd, name, path)


def _connect_named(fd: int, name: str, path: str) -> Connection:
    with _closing(fd):
        try:
            return _connect(fd, name, path)
        except StoreError as error:
            raise StoreError(f"cannot open the store {name!r} at {path!r}: {error}") from None


def to_address(address: Address) -> Connection | None:
    """None if the store is not on this machine, or no longer exists."""
    if connection := _connections.get(address.store_id):
        return connection
    if address.name:
        path = _named.path_of(address.name)
        for candidate in (path, _path_behind(address)):
            if candidate and (fd := _named.open_existing(candidate)) is not None:
                with _closing(fd):
                    if bytes(_identify(fd).id).hex() == address.store_id:
                        return _connect(fd, address.name, candidate)
        return None
    if _job.anchor().store_id == address.store_id:
        return to_job()
    for seen in itertools.chain([procfs.look_at(address.pid, address.fd)], procfs.all_stores()):
        if seen and seen.store_id == address.store_id and (opened := procfs.reopen(seen)):
            with _closing(opened.fd):
                return _connect(opened.fd)
    return None


def to_all(on_error: Callable[[str, Error], None]) -> Iterator[Connection]:
    """Every store of this user that has been used."""
    for name in _named.names():
        try:
            if (fd := _named.open_existing(path := _named.path_of(name))) is not None:
                yield _connect_named(fd, name, path)
        except Error as error:
            on_error(name, error)
    visited = set()
    for seen in procfs.all_stores():
        if seen.store_id not in visited and (opened := procfs.reopen(seen)):
            visited.add(seen.store_id)
            try:
                with _closing(opened.fd):
                    if _is_formatted(opened.fd):
                        yield _connect(opened.fd)
            except Error as error:
                on_error(seen.store_id, error)


def remove_file(connection: Connection) -> None:
    """Frees a named store's name, unless a newer store has it by now."""
    if connection.path and (fd := _named.open_existing(connection.path)) is not None:
        with _closing(fd), contextlib.suppress(FileNotFoundError):
            if bytes(_identify(fd).id).hex() == connection.store_id:
                os.unlink(connection.path)


def _path_behind(address: Address) -> str | None:
    """The sender's own path to a named store, for when its PYOBJSTORE_DIR is not ours."""
    with contextlib.suppress(OSError):
        folder = os.path.dirname(os.readlink(f"/proc/{address.pid}/fd/{address.fd}"))
        return os.path.join(folder, os.path.basename(_named.path_of(address.name))) if folder else None
    return None


@contextlib.contextmanager
def _closing(fd: int) -> Iterator[None]:
    try:
        yield
    finally:
        os.close(fd)


def _is_formatted(fd: int) -> bool:
    return bool(lib.pos_identify(fd, ffi.new("pos_identity *")) != lib.POS_NOT_FOUND)


def _identify(fd: int) -> Any:
    if not _is_formatted(fd):
        raise StoreError("the file is empty or is not a pyobjstore store; remove it")
    identity = ffi.new("pos_identity *")
    call(lib.pos_identify, fd, identity)
    return identity


def _connect(fd: int, name: str = "", path: str = "") -> Connection:
    identity = _identify(fd)
    with _connecting:
        connection = _connections.get(bytes(identity.id).hex()) or Connection(fd, identity, name, path)
        _connections[connection.store_id] = connection
        return connection


def _format(fd: int, store_id: str, options: Options, directory: str | None = None) -> None:
    if options.capacity is None:
        capacity = (_process_limits().memory_limit or limits.ram_size()) // 2
        if directory:
            filesystem = os.statvfs(directory)
            capacity = min(capacity, filesystem.f_blocks * filesystem.f_frsize * 3 // 4 or capacity)
    else:
        capacity = limits.parse_size(options.capacity)
    if not 0 < capacity <= _CAPACITY_MAX:
        raise InvalidArgumentError(
            f"a capacity of {options.capacity!r} is outside the range of 1 byte to 16 TiB"
        )
    place = spill_folders.place_of(directory) if directory else "job"
    folder = spill_folders.choose(options.spill_dir, store_id, place)
    if len(os.fsencode(folder)) >= lib.POS_PATH_MAX:
        raise InvalidArgumentError(f"the spill folder's path is too long: {folder!r} has over 1,023 bytes")
    spill_folders.sweep(os.path.dirname(folder), _named_place)
    identity = {"id": list(bytes.fromhex(store_id)), "capacity": capacity, "spill_path": os.fsencode(folder)}
    call(lib.pos_format, fd, ffi.new("pos_identity *", identity))


def _named_place() -> tuple[str, set[str]]:
    store_ids = set()
    for name in _named.names():
        try:
            if (fd := _named.open_existing(_named.path_of(name))) is not None:
                with _closing(fd):
                    store_ids.add(bytes(_identify(fd).id).hex())
        except (StoreError, InvalidArgumentError) as error:
            # A newer release's store, say: any folder might be its own.
            raise OSError(str(error)) from error
    return spill_folders.place_of(_named.directory()), store_ids


def _process_limits() -> Any:
    """Reading them takes longer than all the rest of opening a store, so one reading serves for a second."""
    return _read_limits(int(time.monotonic()), os.getpid())


@functools.lru_cache(maxsize=1)
def _read_limits(_second: int, _pid: int) -> Any:
    fields: dict[str, int | bytes] = {"cpus": limits.cpu_count()}
    if cgroup := limits.memory_cgroup():
        fields["memory_limit"] = cgroup.limit
        fields["memory_usage_path"] = os.fsencode(cgroup.usage_path)[: lib.POS_PATH_MAX - 1]
        fields["memory_stat_path"] = os.fsencode(cgroup.stat_path)[: lib.POS_PATH_MAX - 1]
    return ffi.new("pos_limits *", fields)


def _before_fork() -> None:
    """C needs each store's lock for the fork. Here a wait for it can be explained, and interrupted."""
    for connection in list(_connections.values()):
        with contextlib.suppress(Error):
            call(lib.pos_session, connection.handle)


def _after_fork_in_child() -> None:
    global _connecting
    _connecting = threading.RLock()
    for connection in list(_connections.values()):
        connection.forget_address()


class _AfterExitHandlers:
    """atexit drops its arguments when every handler has run, any of which may still need a spilled object."""

    def __del__(self) -> None:
        for connection in list(_connections.values()):
            connection.claim.give_up(exiting=True)


atexit.register(id, _AfterExitHandlers())
os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
