"""Finds stores and relatives through /proc, so that no rendezvous file can go stale.

An unnamed store is a memfd called "pyobjstore:<store id>:<job key>". Any process of the same user
can open it through a process that has it open.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
from collections.abc import Iterator
from typing import NamedTuple

from pyobjstore._system.binding import call, lib

_LINK_PREFIX = "/memfd:pyobjstore:"


class Sighting(NamedTuple):
    """A store that some process has open."""

    pid: int
    fd: int
    store_id: str
    job_key: str


def create_memfd(job_key: str = "") -> Sighting:
    store_id = os.urandom(12).hex()
    # Not os.memfd_create, which conda's builds of Python lack.
    fd = call(lib.pos_memory_file, f"pyobjstore:{store_id}:{job_key}".encode())
    return Sighting(own_pid(), fd, store_id, job_key)


def look_at(pid: int, fd: int) -> Sighting | None:
    try:
        link = os.readlink(f"/proc/{pid}/fd/{fd}")
    except OSError:
        return None
    if not link.startswith(_LINK_PREFIX):
        return None
    store_id, _, job_key = link.removeprefix(_LINK_PREFIX).removesuffix(" (deleted)").partition(":")
    return Sighting(pid, fd, store_id, job_key)


def stores_of(pid: int) -> Iterator[Sighting]:
    with contextlib.suppress(OSError):
        yield from filter(None, (look_at(pid, int(fd)) for fd in os.listdir(f"/proc/{pid}/fd")))


def all_stores() -> Iterator[Sighting]:
    for pid in own_pids():
        yield from stores_of(pid)


def own_pids() -> Iterator[int]:
    """This user's processes."""
    for entry in filter(str.isdigit, os.listdir("/proc")):
        try:
            is_ours = os.stat(f"/proc/{entry}").st_uid == os.geteuid()
        except OSError:
            continue
        if is_ours:
            yield int(entry)


def reopen(seen: Sighting) -> Sighting | None:
    """Opens a store in this process. None if it has just gone, or another user planted it."""
    try:
        # O_PATH first: the number may by now stand for a device or a pipe, which opening would disturb.
        path_fd = os.open(f"/proc/{seen.pid}/fd/{seen.fd}", os.O_PATH | os.O_CLOEXEC)
    except (FileNotFoundError, PermissionError, ProcessLookupError):
        return None
    try:
        opened = look_at(own_pid(), path_fd)
        if opened is None or opened.store_id != seen.store_id or os.fstat(path_fd).st_uid != os.geteuid():
            return None
        return opened._replace(fd=above_standard_streams(os.open(f"/proc/self/fd/{path_fd}", os.O_RDWR)))
    finally:
        os.close(path_fd)


def above_standard_streams(fd: int) -> int:
    """In a program that runs with a standard stream closed, its output would otherwise land in the store."""
    if fd > 2:
        return fd
    try:
        return fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 3)
    finally:
        os.close(fd)


def own_pid() -> int:
    """This process's number in /proc, which differs from getpid() under another namespace's /proc."""
    return int(os.readlink("/proc/self"))


def read(pid: int, name: str) -> bytes:
    """A file under /proc/PID; empty if it cannot be read."""
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:
        return b""


def parent_of(pid: int) -> int:
    return _stat_field(pid, 4)


def identity_of(pid: int) -> str:
    """Never the same for two processes, as a pid alone may be."""
    return f"{machine_id()}/{pid}/{_stat_field(pid, 22)}"


@functools.cache
def boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id", "rb") as file:
        return file.read(8).decode()


def machine_id() -> str:
    """The same for two processes that can see each other."""
    return f"{boot_id()}/{os.stat('/proc/self/ns/pid').st_ino}"


def _stat_field(pid: int, number: int) -> int:
    # The command name, field 2, may itself contain spaces and brackets.
    fields = read(pid, "stat").rpartition(b")")[2].split()
    return int(fields[number - 3]) if fields else 0
