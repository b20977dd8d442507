"""The files of unnamed stores. They are found through /proc, so that no rendezvous file can go stale.

Each is a memfd called "pyobjstore:<store id>:<job key>". A process opens it through another that has it open.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pyobjstore._system import procfs
from pyobjstore._system.descriptors import closing, memory_file, set_aside

_PREFIX = "/memfd:pyobjstore:"


class Sighting(NamedTuple):
    """A store that some process has open or mapped."""

    path: str  # under /proc
    store_id: str
    job_key: str


class Opened(NamedTuple):
    """A store that this process has open."""

    fd: int
    store_id: str
    job_key: str


def create(job_key: str = "") -> Opened:
    store_id = os.urandom(12).hex()
    fd = set_aside(memory_file(f"pyobjstore:{store_id}:{job_key}"))
    # A process that drops its privileges must still be able to reopen its own descriptor. This lets nobody
    # else in: the only way to a memfd is through /proc, where the kernel demands the right to trace.
    os.fchmod(fd, 0o666)
    return Opened(fd, store_id, job_key)


def look_at(pid: int | str, fd: int | str) -> Sighting | None:
    path = f"/proc/{pid}/fd/{fd}"
    try:
        return _sighting(path, os.readlink(path))
    except OSError:
        return None


def open_in(pid: int) -> Iterator[Sighting]:
    with contextlib.suppress(OSError):
        yield from filter(None, (look_at(pid, fd) for fd in os.listdir(f"/proc/{pid}/fd")))


def mapped_in(pid: int) -> Iterator[Sighting]:
    """What is left to see of a process that closed its descriptors. Opening these takes CAP_SYS_ADMIN."""
    maps = os.fsdecode(procfs.read(pid, "maps"))
    for line in maps.splitlines() if _PREFIX in maps else ():
        addresses, *_, name = line.split(maxsplit=5)
        if seen := _sighting(f"/proc/{pid}/map_files/{addresses}", name):
            yield seen


def all_open() -> Iterator[Sighting]:
    for pid in procfs.own_pids():
        yield from open_in(pid)


def all_mapped() -> Iterator[Sighting]:
    for pid in procfs.own_pids():
        yield from mapped_in(pid)


def open_first(sightings: Iterable[Sighting | None]) -> Opened | None:
    return next(filter(None, map(reopen, filter(None, sightings))), None)


def reopen(seen: Sighting) -> Opened | None:
    """None if the store has just gone, is out of reach, or was planted by another user."""
    try:
        # O_PATH first: the number may by now stand for a device or a pipe, which opening would disturb.
        path_fd = os.open(seen.path, os.O_PATH)
    except (FileNotFoundError, PermissionError, ProcessLookupError):
        return None
    with closing(path_fd):
        ours = look_at("self", path_fd)
        # Root's, if the job began before it dropped its privileges.
        if not ours or ours.store_id != seen.store_id or os.fstat(path_fd).st_uid not in (os.geteuid(), 0):
            return None
        return Opened(set_aside(os.open(ours.path, os.O_RDWR)), ours.store_id, ours.job_key)


def _sighting(path: str, name: str) -> Sighting | None:
    if not name.startswith(_PREFIX):
        return None
    store_id, _, job_key = name.removeprefix(_PREFIX).removesuffix(" (deleted)").partition(":")
    return Sighting(path, store_id, job_key)
