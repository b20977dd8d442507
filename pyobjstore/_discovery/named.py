"""The files of named stores: "<PYOBJSTORE_DIR or /dev/shm>/pyobjstore-<uid>-<name>"."""

from __future__ import annotations

import contextlib
import os
import re
import stat
import time
from collections.abc import Callable

from pyobjstore._system import atomic_files
from pyobjstore._system.descriptors import set_aside
from pyobjstore.errors import InvalidArgumentError, StoreError

_MODE = stat.S_ISVTX | 0o600  # systemd-tmpfiles spares sticky files
_ABANDONED_AFTER = 24 * 3600.0


def directory() -> str:
    return os.path.abspath(os.environ.get("PYOBJSTORE_DIR") or "/dev/shm")


def path_of(name: str) -> str:
    # Short and plain, because every Ref carries it and it becomes a file name.
    if not isinstance(name, str) or not re.fullmatch(r"[\w.@+=-]+", name) or len(name.encode()) > 64:
        raise InvalidArgumentError(
            f"{name!r:.100} cannot name a store: use 1 to 64 bytes of letters, digits and . _ - @ + ="
        )
    path = os.path.join(directory(), _prefix() + name)
    if os.path.lexists(path):
        return path
    with contextlib.suppress(OSError):
        return next((other for its_name, other in files() if its_name == name), path)
    return path


def files() -> list[tuple[str, str]]:
    """The name and path of each of this user's stores."""
    try:
        entries = sorted(os.listdir(directory()))
    except FileNotFoundError:
        return []
    found = []
    for match in filter(None, map(re.compile(r"pyobjstore-\d+-(.+)").fullmatch, entries)):
        path = os.path.join(directory(), match[0])
        with contextlib.suppress(FileNotFoundError):
            # The same user has another number inside a user namespace.
            if match[0].startswith(_prefix()) or _is_private_file(os.lstat(path)):
                found.append((match[1], path))
    return found


def open_existing(path: str) -> int | None:
    """Opens a store's file, unless another user could have planted it or can read it."""
    try:
        fd = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise StoreError(
            f"cannot open the store {path!r}: {error.strerror}. It must be a regular file of yours; "
            "remove it or choose another name"
        ) from error
    if _is_private_file(status := os.fstat(fd)):
        return set_aside(fd)
    os.close(fd)
    raise StoreError(
        f"refusing the store {path!r}: it belongs to user {status.st_uid} and has mode "
        f"{stat.filemode(status.st_mode)}, but must be yours alone. Remove it or choose another name"
    )


def create(path: str, format_file: Callable[[int], None]) -> None:
    """Gives the file its name only once it is whole. If another process is first, that one's file stays."""
    folder = os.path.dirname(path)
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        _remove_abandoned(folder)
        with contextlib.suppress(FileExistsError), atomic_files.whole_file(path, _MODE, replace=False) as fd:
            format_file(fd)
    except OSError as error:
        raise StoreError(
            f"cannot create a store in {folder!r}: {error.strerror}. "
            "Set PYOBJSTORE_DIR to a writable folder in memory"
        ) from error


def _remove_abandoned(folder: str) -> None:
    """What processes left that were killed inside `create`."""
    for entry in filter(atomic_files.is_partial, os.listdir(folder)):
        with contextlib.suppress(OSError):
            status = os.lstat(path := os.path.join(folder, entry))
            if _is_private_file(status) and status.st_mtime < time.time() - _ABANDONED_AFTER:
                os.unlink(path)


def _is_private_file(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and stat.S_ISREG(status.st_mode) and not status.st_mode & 0o077


def _prefix() -> str:
    return f"pyobjstore-{os.geteuid()}-"
