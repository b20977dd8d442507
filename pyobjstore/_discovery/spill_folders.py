"""Chooses where a store spills, and removes what ended stores left there.

A store's folder is "<base>/pyobjstore-<host>-<boot>-<store id>-<place>". The place is "job", or for a named
store a digest of the folder that its file is in. In doubt a folder stays: it may hold the only copy.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import struct
import zlib
from collections.abc import Callable, Container

from pyobjstore import limits
from pyobjstore._system import lazy, procfs
from pyobjstore.errors import InvalidArgumentError

_F_OFD_GETLK, _F_OFD_SETLK = 36, 37  # conda's builds of Python do not name them
_FLOCK = struct.Struct("hhqqi4x")


def choose(spill_dir: str | os.PathLike[str] | None, store_id: str, place: str) -> str:
    """The folder for a new store. C makes it at the first spill."""
    spill_dir = spill_dir or os.environ.get("PYOBJSTORE_SPILL_DIR")
    if spill_dir:
        base = os.path.abspath(os.path.expanduser(spill_dir))
        try:
            os.makedirs(base, exist_ok=True)
        except OSError as error:
            raise InvalidArgumentError(
                f"cannot use {base!r} as the spill folder: {error.strerror}"
            ) from error
        if not _is_writable(base):
            raise InvalidArgumentError(f"cannot use {base!r} as the spill folder: it is not writable")
    else:
        base = default_base()
    return os.path.join(base, f"pyobjstore-{_host()}-{procfs.boot_id()}-{store_id}-{place}")


def default_base() -> str:
    """The first usual place that is writable and on a disk; spilling to RAM would gain nothing."""
    candidates = [os.environ.get("TMPDIR", ""), "/var/tmp", "/tmp", os.path.expanduser("~/.cache")]
    writable = [os.path.abspath(path) for path in candidates if _is_writable(path)]
    return next(
        (path for path in writable if not limits.is_in_ram(path)), writable[0] if writable else "/var/tmp"
    )


def place_of(directory: str) -> str:
    """Differs between two containers' /dev/shm, although the path is the same."""
    status = os.stat(directory)
    return f"{zlib.crc32(f'{status.st_dev}:{status.st_ino}'.encode()):08x}"


class Claim:
    """Tells sweepers, even those that cannot see this process, that a store lives."""

    def __init__(self, folder: str, store_id: str, outlives_processes: bool) -> None:
        self._folder, self._store_id, self._outlives_processes = folder, store_id, outlives_processes
        self._is_held = True
        self._fd = None
        with contextlib.suppress(OSError):
            self._fd = procfs.above_standard_streams(os.open(os.path.dirname(folder), os.O_DIRECTORY))
            self._status = os.fstat(self._fd)
            fcntl.fcntl(self._fd, _F_OFD_SETLK, _byte_lock(fcntl.F_RDLCK, store_id))

    def give_up(self, exiting: bool = False) -> None:
        """Also removes the folder if the store ends with this process's use of it."""
        if not self._is_held:
            return
        self._is_held = False
        with contextlib.suppress(OSError):
            # The program may have closed the descriptor, and its number may be another file's by now.
            if self._fd is not None and os.path.samestat(os.fstat(self._fd), self._status):
                os.close(self._fd)
        if not self._outlives_processes and os.path.isdir(self._folder):
            with contextlib.suppress(OSError):
                if not _is_in_use(self._folder, self._store_id, procfs.own_pid() if exiting else 0):
                    remove(self._folder)


def sweep(base: str, named_place: Callable[[], tuple[str, Container[str]]]) -> None:
    """Removes the folders of ended stores. `named_place` gives the place and ids of our named stores."""
    try:
        entries = [entry for entry in os.listdir(base) if entry.startswith("pyobjstore-")]
    except OSError:
        return
    for entry in entries:
        match = re.fullmatch(r"pyobjstore-(\w{8})-(\w{8})-([0-9a-f]{24})-(\w+)", entry)
        folder = os.path.join(base, entry)
        with contextlib.suppress(OSError):
            if not match or os.lstat(folder).st_uid != os.geteuid():
                continue
            host, boot, store_id, place = match.groups()
            ended_by_reboot = boot != procfs.boot_id() and host == _host()
            ended = ended_by_reboot or (boot == procfs.boot_id() and not _is_in_use(folder, store_id))
            if ended and place != "job":
                our_place, named_ids = named_place()
                ended = (ended_by_reboot or place == our_place) and store_id not in named_ids
            if ended:
                remove(folder)


def _is_in_use(folder: str, store_id: str, ignoring_pid: int = 0) -> bool:
    fd = os.open(os.path.dirname(folder), os.O_RDONLY | os.O_DIRECTORY | os.O_CLOEXEC)
    try:
        answer = fcntl.fcntl(fd, _F_OFD_GETLK, _byte_lock(fcntl.F_WRLCK, store_id))
    finally:
        os.close(fd)
    # Without the lock: a process that has only imported the package, or has closed its descriptors.
    return _FLOCK.unpack(answer)[0] != fcntl.F_UNLCK or any(
        any(seen.store_id == store_id for seen in procfs.stores_of(pid))
        or f"pyobjstore:{store_id}".encode() in procfs.read(pid, "maps")
        for pid in procfs.own_pids()
        if pid != ignoring_pid
    )


def remove(folder: str) -> None:
    lazy.module("shutil").rmtree(folder, ignore_errors=True)


def _byte_lock(kind: int, store_id: str) -> bytes:
    return _FLOCK.pack(kind, os.SEEK_SET, int(store_id[:15], 16), 1, 0)


def _is_writable(path: str) -> bool:
    return os.path.isdir(path) and os.access(path, os.W_OK | os.X_OK, effective_ids=True)


def _host() -> str:
    return f"{zlib.crc32(os.fsencode(os.uname().nodename)):08x}"
