"""What a store reports about itself."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from pyobjstore._discovery import token as _token
from pyobjstore._discovery.connection import Connection
from pyobjstore._system.binding import call, ffi, lib, text
from pyobjstore.errors import ObjectNotFoundError
from pyobjstore.limits import format_size

_BATCH = 256


class Stats(NamedTuple):
    objects: int
    names: int
    processes: int
    used_bytes: int
    """Memory that objects and drafts take."""
    warm_bytes: int
    """Freed memory that is kept for reuse; at most `warm_limit`."""
    warm_limit: int
    capacity: int
    spilled_objects: int
    spilled_bytes: int
    unloaded_pickles: int
    """Pickled Refs that no process has loaded yet."""
    stranded_objects: int
    """Objects that only such pickles keep."""
    stranded_bytes: int
    recoveries: int
    """How often a process died inside the lock."""

    def __repr__(self) -> str:
        shown = (
            f"{field}={format_size(value) if field.endswith(('bytes', 'limit', 'capacity')) else value}"
            for field, value in self._asdict().items()
        )
        return f"Stats({', '.join(shown)})"


class StoreInfo(NamedTuple):
    id: str
    name: str | None
    path: str | None
    capacity: int
    spill_folder: str


class ObjectInfo(NamedTuple):
    token: str
    id: int
    name: str | None
    nbytes: int
    state: str
    """"draft", "memory", "spilled", or "ended" while values from it are still in use."""
    mutable: bool
    holders: tuple[int, ...]
    """The processes that have a Ref to it or a value from it."""
    tickets: int
    """Pickled Refs to it that no process has loaded yet."""
    parents: int
    """Stored objects that contain a Ref to it."""


def stats_of(connection: Connection) -> Stats:
    stats = ffi.new("pos_stats *")
    call(lib.pos_get_stats, connection.handle, stats)
    return Stats(
        *(getattr(stats, "tickets" if field == "unloaded_pickles" else field) for field in Stats._fields)
    )


def names_in(connection: Connection) -> Iterator[str]:
    cursor = ffi.new("uint32_t *")
    buffer = ffi.new("char[]", 1 << 16)
    while length := call(lib.pos_list_names, connection.handle, cursor, buffer, len(buffer)):
        yield from ffi.unpack(buffer, length - 1).decode(errors="replace").split("\0")


def objects_in(connection: Connection) -> Iterator[ObjectInfo]:
    cursor = ffi.new("uint32_t *")
    batch = ffi.new("pos_object_info[]", _BATCH)
    pids = ffi.new("int32_t[]", 4096)
    while count := call(lib.pos_list, connection.handle, cursor, batch, _BATCH):
        for info in batch[0:count]:
            try:
                holder_count = call(lib.pos_holder_pids, connection.handle, info.id, pids, len(pids))
            except ObjectNotFoundError:
                continue
            place = "spilled" if info.is_spilled else "memory"
            yield ObjectInfo(
                token=_token.encode(_token.Token(connection.address, info.id, info.size)),
                id=info.id,
                name=text(info.name) or None,
                nbytes=info.size,
                state="draft" if info.is_draft else "ended" if info.is_ended else place,
                mutable=bool(info.is_mutable),
                holders=tuple(ffi.unpack(pids, holder_count)),
                tickets=info.tickets,
                parents=info.parents,
            )
