"""Checkpoints that are folders. Pickling a Files reads the folder, and unpickling writes a temporary copy."""

from __future__ import annotations

import atexit
import contextlib
import glob
import mmap
import os
import shutil
import stat
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import pyobjstore
from pyobjstore import InvalidArgumentError, Ref
from pyobjstore._system import atomic_files, file_locks

_OWN_OBJECT_BYTES = 1 << 20  # a file of this size is an object of its own
_PREFIX = "pyobjstore-files-"
_LOCK = "lock"

# A path within the folder, its permissions, and its bytes or a Ref to them. A folder has None.
_Entry = tuple[str, int, bytes | Ref[Any] | None]

# This process's temporary folders. They share a parent, which is locked to show that its maker is alive.
_folders: set[Path] = set()
_parents: dict[str, int] = {}  # with the lock's descriptor; several only if something removed the first
_changing = threading.RLock()


class Files:
    """For `report(checkpoint=...)`: the files in `folder`, as they are at that report.

    The checkpoint comes back as a Path to a temporary folder that holds a copy of them.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        if not isinstance(folder, str | os.PathLike):
            raise InvalidArgumentError(f"Files takes the path of a folder, not {folder!r:.80}.")
        self.folder = os.path.abspath(os.path.expanduser(folder))
        if not os.path.isdir(self.folder):
            problem = (
                "is a file: give the folder that holds it" if os.path.exists(self.folder) else "is missing"
            )
            raise InvalidArgumentError(f"Files takes a folder, but {self.folder} {problem}.")

    def __repr__(self) -> str:
        return f"Files({self.folder!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (list(_read_folder(self.folder, "", ())),)


def _read_folder(root: str, inner: str, above: tuple[os.stat_result, ...]) -> Iterator[_Entry]:
    """Links are followed, since what they point at may go too."""
    above = (*above, os.stat(os.path.join(root, inner)))
    for name in sorted(os.listdir(os.path.join(root, inner))):
        relative = os.path.join(inner, name)
        status = os.stat(path := os.path.join(root, relative))
        if stat.S_ISREG(status.st_mode):
            yield relative, stat.S_IMODE(status.st_mode), _read_file(path, status.st_size)
        elif not stat.S_ISDIR(status.st_mode):
            raise InvalidArgumentError(f"{path} is neither a file nor a folder, so Files cannot keep it.")
        elif any(os.path.samestat(status, outer) for outer in above):
            raise InvalidArgumentError(f"{path} links to a folder that contains it, so Files cannot keep it.")
        else:
            yield relative, 0, None
            yield from _read_folder(root, relative, above)


def _read_file(path: str, size: int) -> bytes | Ref[Any]:
    with open(path, "rb") as file:
        if size < _OWN_OBJECT_BYTES:
            return file.read()
        try:
            # Mapped, the file is copied once, straight into the store.
            data: Any = mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ)
        except OSError:  # some FUSE file systems
            data = file.read()
        return pyobjstore.put(np.frombuffer(data, np.uint8))


def restore(entries: list[_Entry]) -> Path:
    """Stored checkpoints name this function."""
    folder = temporary_folder()
    for relative, mode, content in entries:
        path = folder / relative
        if content is None:
            path.mkdir()
        else:
            path.write_bytes(content.get() if isinstance(content, Ref) else content)
            path.chmod(mode | stat.S_IRUSR)
    return folder


def temporary_folder() -> Path:
    """It lasts until this process ends, or the `temporary_scope` in which it is made."""
    with _changing:
        folder = Path(next(filter(os.path.isdir, _parents), None) or _make_parent(), os.urandom(8).hex())
        _folders.add(folder)
        folder.mkdir()
    return folder


def _make_parent() -> str:
    remove_abandoned()
    parent = tempfile.mkdtemp(prefix=_PREFIX)
    with atomic_files.whole_file(f"{parent}/{_LOCK}") as descriptor:  # so it is never seen unlocked
        with contextlib.suppress(OSError):  # a file system without locks
            file_locks.lock(descriptor)
        _parents[parent] = os.dup(descriptor)
    return parent


@contextlib.contextmanager
def temporary_scope() -> Iterator[None]:
    before = set(_folders)
    try:
        yield
    finally:
        _remove(_folders - before)


def _remove(folders: set[Path]) -> None:
    with _changing:
        _folders.difference_update(folders)
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)
        while _parents and not _folders:
            parent, descriptor = _parents.popitem()
            shutil.rmtree(parent, ignore_errors=True)
            os.close(descriptor)


def remove_abandoned() -> None:
    """The temporary folders of processes that were killed."""
    with contextlib.suppress(OSError):
        for parent in glob.glob(f"{glob.escape(tempfile.gettempdir())}/{_PREFIX}*"):
            with contextlib.suppress(OSError):
                if os.lstat(parent).st_uid == os.getuid() and not file_locks.is_locked(f"{parent}/{_LOCK}"):
                    shutil.rmtree(parent, ignore_errors=True)


def _forget_after_fork() -> None:
    """A child may read the folders that it inherits, but must not remove them."""
    global _folders, _parents, _changing
    _folders, _parents, _changing = set(), {}, threading.RLock()


os.register_at_fork(after_in_child=_forget_after_fork)
atexit.register(lambda: _remove(set(_folders)))
