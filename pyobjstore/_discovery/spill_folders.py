"""Chooses where a store spills, and removes what ended stores left there.

A store's folder is "<base>/pyobjstore-<host>-<boot>-<store id>-<place>". The place says where the store
itself is. For an unnamed store it is "job" inside a container and "hostjob" outside. For a named one it is
"ram" or "disk", and a digest of the directory that its file is in.

In doubt a folder stays: it may hold the only copy.
"""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import os
import re
import zlib
from collections.abc import Callable, Container
from typing import NamedTuple

from pyobjstore import limits
from pyobjstore._discovery import memory_files, presence
from pyobjstore._system import lazy, procfs
from pyobjstore._system.descriptors import KeptFile
from pyobjstore.errors import InvalidArgumentError, StoreError

# No other machine can have one of these mounted at the same time.
_LOCAL_FILESYSTEMS = ("bcachefs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs")

# Gives the directory of our named stores, and their ids.
NamedStores = Callable[[], tuple[str, Container[str]]]


class _Name(NamedTuple):
    host: str
    boot: str
    store_id: str
    place: str


def choose(spill_dir: str | os.PathLike[str] | None, store_id: str, directory: str | None) -> str:
    """The folder for a new store, which C makes at the first spill. A named store has a `directory`."""
    if base := _chosen_base(spill_dir):
        try:
            os.makedirs(base, exist_ok=True)
        except OSError as error:
            raise InvalidArgumentError(
                f"cannot use {base!r} as the spill folder: {error.strerror}"
            ) from error
        if not _is_writable(base):
            raise InvalidArgumentError(f"cannot use {base!r} as the spill folder: it is not writable")
    if directory:
        place = ("ram" if limits.is_in_ram(directory) else "disk") + _digest_of(directory)
    else:
        place = "job" if procfs.is_in_container() else "hostjob"
    name = _Name(_host(), procfs.boot_id(), store_id, place)
    return os.path.join(base or _default_base(directory), "-".join(["pyobjstore", *name]))


def job_base() -> str:
    """Where the job's store would spill, if this process set it up."""
    return _chosen_base(None) or _default_base(None)


def is_from_another_boot(folder: str, store_path: str) -> bool:
    """Whether the named store with this spill folder lay on a disk through a reboot, or is another machine's.

    A copy of a store that was in memory is neither: it was whole when it was copied.
    """
    name = _parse(folder)
    if name is None or name.boot == procfs.boot_id() != procfs.UNKNOWN_BOOT or limits.is_in_ram(store_path):
        return False
    boots_are_known = procfs.UNKNOWN_BOOT not in (name.boot, procfs.boot_id())
    is_older_than_boot = os.stat(store_path).st_ctime < procfs.boot_time()
    return is_older_than_boot or (boots_are_known and name.place.startswith("disk"))


class Guard:
    """Keeps sweepers and systemd-tmpfiles away from a store's folder while this process uses the store."""

    def __init__(self, folder: str, store_id: str, outlives_processes: bool) -> None:
        self._folder, self._store_id, self._outlives_processes = folder, store_id, outlives_processes
        self._presence: presence.Presence | None = presence.Presence([store_id], os.path.dirname(folder))
        # systemd-tmpfiles skips a locked folder. If there is none yet, it will spare the files for their
        # sticky bit, which those of earlier releases lack.
        self._locked_folder = None
        with contextlib.suppress(OSError, StoreError):
            self._locked_folder = KeptFile(folder)
            fcntl.flock(self._locked_folder.fd, fcntl.LOCK_SH | fcntl.LOCK_NB)

    def end(self, exiting: bool = False) -> None:
        """Also removes the folder if the store ends with this process's use of it."""
        shown, self._presence = self._presence, None
        if shown is None:
            return
        shown.end()
        if self._locked_folder:
            self._locked_folder.close()
        if not self._outlives_processes and os.path.isdir(self._folder):
            with contextlib.suppress(OSError):
                if not _is_in_use(self._folder, self._store_id, procfs.own_pid() if exiting else 0):
                    remove(self._folder)


def sweep(base: str, named_stores: NamedStores) -> None:
    """Removes the folders of this user's ended stores."""
    try:
        entries = [entry for entry in os.listdir(base) if entry.startswith("pyobjstore-")]
    except OSError:
        return
    for entry in entries:
        folder = os.path.join(base, entry)
        with contextlib.suppress(OSError):
            if (name := _parse(folder)) and _has_ended(folder, name, named_stores):
                remove(folder)


def remove(folder: str) -> None:
    lazy.module("shutil").rmtree(folder, ignore_errors=True)


def _has_ended(folder: str, name: _Name, named_stores: NamedStores) -> bool:
    status = os.lstat(folder)
    if status.st_uid != os.geteuid():
        return False
    was_rebooted = False
    if not name.boot == procfs.boot_id() != procfs.UNKNOWN_BOOT:
        # Machines that share a folder may well have one host name.
        if name.host != _host() or limits.filesystem_type(folder) not in _LOCAL_FILESYSTEMS:
            return False
        was_rebooted = status.st_mtime < procfs.boot_time()
        if not was_rebooted and procfs.UNKNOWN_BOOT not in (name.boot, procfs.boot_id()):
            return False
    if name.place == "hostjob":
        # From a container, a process that has closed its descriptors cannot be seen at all.
        can_tell = was_rebooted or not procfs.is_in_container()
    elif name.place == "job" or (was_rebooted and name.place.startswith("ram")):
        can_tell = True
    else:
        directory, store_ids = named_stores()
        can_tell = name.place.endswith(_digest_of(directory)) and name.store_id not in store_ids
    return can_tell and not _is_in_use(folder, name.store_id)


def _is_in_use(folder: str, store_id: str, ignoring_pid: int = 0) -> bool:
    if presence.is_at(os.path.dirname(folder), store_id) or presence.is_in_namespace(store_id):
        return True
    # A process that has closed its descriptors shows no presence.
    return any(
        seen.store_id == store_id
        for pid in procfs.own_pids()
        if pid != ignoring_pid
        for seen in itertools.chain(memory_files.open_in(pid), memory_files.mapped_in(pid))
    )


def _parse(folder: str) -> _Name | None:
    match = re.fullmatch(r"pyobjstore-(\w{8})-(\w{8})-([0-9a-f]{24})-(\w+)", os.path.basename(folder))
    return _Name(*match.groups()) if match else None


def _chosen_base(spill_dir: str | os.PathLike[str] | None) -> str | None:
    chosen = spill_dir or os.environ.get("PYOBJSTORE_SPILL_DIR")
    return os.path.abspath(os.path.expanduser(chosen)) if chosen else None


def _default_base(directory: str | None) -> str:
    """The first usual place that is writable and on a disk; spilling to RAM would gain nothing."""
    temporary, lasting = os.environ.get("TMPDIR", ""), ["/var/tmp", "/tmp", os.path.expanduser("~/.cache")]
    # A batch system removes TMPDIR when the job ends, which a named store outlives.
    candidates = [directory, *lasting] if directory else [temporary, *lasting]
    writable = [os.path.abspath(path) for path in candidates if _is_writable(path)]
    return next(
        (path for path in writable if not limits.is_in_ram(path)), writable[0] if writable else "/var/tmp"
    )


def _is_writable(path: str) -> bool:
    return os.path.isdir(path) and os.access(path, os.W_OK | os.X_OK, effective_ids=True)


def _digest_of(directory: str) -> str:
    """Differs between two containers' /dev/shm, although the path is the same."""
    status = os.stat(directory)
    return f"{zlib.crc32(f'{status.st_dev}:{status.st_ino}'.encode()):08x}"


def _host() -> str:
    return f"{zlib.crc32(os.fsencode(os.uname().nodename)):08x}"
