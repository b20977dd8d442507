"""The files of named stores: "<PYOBJSTORE_DIR or /dev/shm>/pyobjstore-<uid>-<name>"."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Callable

from pyobjstore._system import procfs
from pyobjstore.errors import InvalidArgumentError, StoreError


def directory() -> str:
    return os.path.abspath(os.environ.get("PYOBJSTORE_DIR") or "/dev/shm")


def path_of(name: str) -> str:
    # Short and plain, because every Ref carries it and it becomes a file name.
    if not isinstance(name, str) or not re.fullmatch(r"[\w.@+=-]+", name) or len(name.encode()) > 64:
        raise InvalidArgumentError(
            f"{name!r:.100} cannot name a store: use 1 to 64 bytes of letters, digits and . _ - @ + ="
        )
    return os.path.join(directory(), _prefix() + name)


def names() -> list[str]:
    try:
        entries = os.listdir(directory())
    except FileNotFoundError:
        return []
    return sorted(entry.removeprefix(_prefix()) for entry in entries if entry.startswith(_prefix()))


def open_existing(path: str) -> int | None:
    """Opens a store's file, unless another user could have planted it or can read it."""
    try:
        fd = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_CLOEXEC)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise StoreError(
            f"cannot open the store {path!r}: {error.strerror}. It must be a regular file of yours; "
            "remove it or choose another name"
        ) from error
    status = os.fstat(fd := procfs.above_standard_streams(fd))
    if status.st_uid == os.geteuid() and stat.S_ISREG(status.st_mode) and not status.st_mode & 0o077:
        return fd
    os.close(fd)
    raise StoreError(
        f"refusing the store {path!r}: it belongs to user {status.st_uid} and has mode "
        f"{stat.filemode(status.st_mode)}, but must be yours alone. Remove it or choose another name"
    )


def create(path: str, format_file: Callable[[int], None]) -> None:
    """Gives the file its name only once it is whole. If another process is first, that one's file stays."""
    folder, name = os.path.split(path)
    with contextlib.ExitStack() as stack:
        try:
            os.makedirs(folder, 0o700, exist_ok=True)
            folder_fd = os.open(folder, os.O_PATH | os.O_CLOEXEC)
            stack.callback(os.close, folder_fd)
            fd = os.open(folder, os.O_TMPFILE | os.O_RDWR | os.O_CLOEXEC, 0o600)
            stack.callback(os.close, fd)
            format_file(fd)
            with contextlib.suppress(FileExistsError):
                os.link(f"/proc/self/fd/{fd}", name, dst_dir_fd=folder_fd)
        except OSError as error:
            raise StoreError(
                f"cannot create a store in {folder!r}: {error.strerror}. "
                "Set PYOBJSTORE_DIR to a writable folder in memory"
            ) from error


def _prefix() -> str:
    return f"pyobjstore-{os.geteuid()}-"
