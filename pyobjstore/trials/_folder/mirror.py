"""A mirror of the experiment's folder at any pyarrow.fs location, kept up by a thread."""

from __future__ import annotations

import contextlib
import io
import json
import os
import posixpath
import shutil
import threading
import time
from collections.abc import Callable
from typing import IO, Any

from pyobjstore import InvalidArgumentError, StoreError
from pyobjstore.errors import ExperimentExistsError
from pyobjstore.trials._folder import homes, layout
from pyobjstore.trials._folder.files import Cancelled, whole_file
from pyobjstore.trials._folder.uploads import Uploads

_CHUNK_BYTES = 8 << 20
_TOP_LEVEL = (layout.MANIFEST, layout.EVENTS, layout.RESULTS_CSV)
_LAST_TRIES = 3
_STALL_SECONDS = 60.0


class Mirror:
    """Copies the folders in which something changed. No failure of it reaches the run."""

    def __init__(self, target: Any, directory: str, period: float, warn: Callable[[str], None]) -> None:
        self._target = target
        self._fs: Any = None
        self._root = ""
        self._directory = directory
        self._period = period
        self._warn = warn
        self._lock = threading.Lock()
        self._dirty: set[str] = set()  # folders
        self._active: Callable[[], list[str]] = list
        self._copied: dict[str, dict[str, tuple[int, int]]] = {}  # size and mtime, by folder and name
        self._unused_homes: set[str] = set()  # to delete once the checkpoints that named them are gone
        self._id = ""
        self._uploads: Uploads | None = None
        self._claimed = False
        self._resumed: set[str] = set()
        self._finishing = threading.Event()
        self._cancelled = False
        self._complete = False
        self._progress_at = 0.0
        self._thread = threading.Thread(target=self._work, name="trial-sync", daemon=True)
        with contextlib.suppress(OSError):  # out of reach for now
            self._connect()

    def _connect(self) -> None:
        if self._fs is None:
            self._fs, self._root = _resolve(self._target, self._directory)

    @property
    def _uploads_are_atomic(self) -> bool:
        """An object store shows a file only when it is complete, and moves one by copying it."""
        return self._fs.type_name in ("s3", "gcs")

    def allow_uploads(self, nbytes_min: int) -> Uploads:
        """Lets nodes write checkpoints of this size or more here by themselves."""
        self._uploads = Uploads(self._target, self._directory, nbytes_min)
        return self._uploads

    def changed(self, path: str) -> None:
        with self._lock:
            self._dirty.add(os.path.dirname(path))

    def start(self, experiment_id: str, folders: list[str], active: Callable[[], list[str]]) -> None:
        """`active` names the folders that workers write to by themselves."""
        self._id, self._active = experiment_id, active
        self._resumed = {f"{self._directory}/{layout.OBJECTS}", *folders}
        self._dirty.update(self._resumed)
        try:
            self._thread.start()
        except RuntimeError as error:
            self._warn(f"Cannot sync while trials run ({error}). The copy is made when the run ends.")

    def finish(self, deadline: Callable[[], float | None]) -> None:
        """Copy what is left, until the deadline if there is one, and otherwise for as long as data moves."""
        self._finishing.set()
        self._progress_at = time.monotonic()
        if self._thread.ident is None and deadline() is None:
            self._work()
        while self._thread.is_alive() and time.monotonic() < (
            deadline() or self._progress_at + _STALL_SECONDS
        ):
            self._thread.join(0.02)
        self._cancelled = True
        if not self._complete:
            but = "" if self._uploads is None else " but the uploaded checkpoints"
            self._warn(f"The copy at sync_to is incomplete. {self._directory} has everything{but}.")

    def download(self) -> None:
        """Fill an empty folder from the mirror, if that has an experiment. The manifest comes last."""
        import pyarrow.fs

        try:
            self._connect()
            if self._remote_id() is None:
                return
            found = self._fs.get_file_info(pyarrow.fs.FileSelector(self._root, recursive=True))
            names = [posixpath.relpath("/" + info.path, "/" + self._root) for info in found if info.is_file]
        except Exception as error:
            self._warn(f"Cannot look for an experiment at sync_to ({error}), so this one starts afresh.")
            return
        own = [name for name in names if _is_own(name)]
        with contextlib.ExitStack() as undo:
            for name in (layout.TRIALS, layout.OBJECTS):
                undo.callback(shutil.rmtree, f"{self._directory}/{name}", ignore_errors=True)
            for name in sorted(own, key=lambda name: name == layout.MANIFEST):
                path = f"{self._directory}/{name}"
                with (
                    self._fs.open_input_stream(self._remote(path), compression=None) as source,
                    whole_file(path) as descriptor,
                    open(descriptor, "wb", closefd=False) as copy,
                ):
                    self._pour(source, copy)
                undo.callback(os.unlink, path)
            undo.pop_all()

    def _work(self) -> None:
        with contextlib.suppress(Cancelled):
            while not self._finishing.is_set():
                self._try_pass()
                self._finishing.wait(self._period)
            for attempt in range(_LAST_TRIES):
                time.sleep(0.1 * attempt)
                if self._try_pass():
                    self._complete = True
                    return

    def _try_pass(self) -> bool:
        with self._lock:
            folders, self._dirty = self._dirty, set()
        try:
            self._claim()
            unneeded = self._unneeded_uploads()
            self._copy_changes(folders)
            for path in unneeded:  # only now has the mirror no pointer to them either
                self._fs.delete_file(path)
        except Exception as error:
            with self._lock:
                self._dirty |= folders
            self._warn(f"Cannot sync to {self._root or 'sync_to'} ({error}). The run goes on, and retries.")
            return False
        return True

    def _unneeded_uploads(self) -> list[str]:
        if self._uploads is None:
            return []
        folder = self._remote(f"{self._directory}/{layout.UPLOADS}")
        return self._uploads.unneeded(self._fs, folder, is_last=self._finishing.is_set())

    def _claim(self) -> None:
        """Checked at every pass, since the place may have been emptied or taken meanwhile."""
        self._connect()
        found = self._remote_id()
        if found not in (None, self._id) or (found is None and not self._claimed and self._has_files()):
            raise ExperimentExistsError(
                "it holds the files of another experiment, which are never overwritten"
            )
        if not self._claimed and self._is_ahead():
            raise ExperimentExistsError(
                "it has progress that this folder lacks. To continue from there, resume in a new directory"
            )
        self._claimed = True
        if found is None:
            with self._lock:
                self._dirty.update(self._copied)
            self._copied.clear()
            self._make_folder(self._directory)
        self._copy_file(self._directory, layout.MANIFEST)

    def _has_files(self) -> bool:
        return any(map(self._exists, _TOP_LEVEL))

    def _is_ahead(self) -> bool:
        """Whether the experiment has meanwhile been resumed from the mirror somewhere else."""
        if not self._exists(layout.EVENTS):
            return False
        path = f"{self._directory}/{layout.EVENTS}"
        with self._fs.open_input_stream(self._remote(path)) as stream, open(path, "rb") as ours:
            theirs: bytes = stream.read().rpartition(b"\n")[0]
            return ours.read(len(theirs)) != theirs

    def _exists(self, name: str) -> bool:
        return bool(self._fs.get_file_info(self._remote(f"{self._directory}/{name}")).is_file)

    def _remote_id(self) -> str | None:
        if not self._exists(layout.MANIFEST):
            return None
        with self._fs.open_input_stream(self._remote(f"{self._directory}/{layout.MANIFEST}")) as stream:
            return str(json.loads(stream.read()).get("id"))

    def _copy_changes(self, folders: set[str]) -> None:
        """Events are read first and written last, so that the mirror has whatever they speak of."""
        events_size = os.path.getsize(f"{self._directory}/{layout.EVENTS}")
        objects = f"{self._directory}/{layout.OBJECTS}"
        shared = filter(homes.is_home, self._copied.get(objects, ()))
        self._unused_homes = {name for name in shared if not os.path.exists(f"{objects}/{name}")}
        with self._lock:
            folders |= self._dirty
            self._dirty = set()
        folders.update(self._active())
        folders.discard(self._directory)
        for folder in sorted(folders):
            self._copy_folder(folder)
            folders.discard(folder)
        for name in self._unused_homes:
            with contextlib.suppress(FileNotFoundError):
                self._fs.delete_file(self._remote(f"{objects}/{name}"))
            self._copied.get(objects, {}).pop(name, None)
        with contextlib.suppress(FileNotFoundError):
            self._copy_file(self._directory, layout.RESULTS_CSV)
        self._copy_file(self._directory, layout.EVENTS, events_size)

    def _copy_folder(self, folder: str) -> None:
        import pyarrow.fs

        if not os.path.isdir(folder):
            return
        if folder not in self._copied:
            self._make_folder(folder)
            # Saved objects never change, so after a resume one of the right size is there already.
            present = self._fs.get_file_info(
                pyarrow.fs.FileSelector(self._remote(folder), allow_not_found=True)
            )
            self._copied[folder] = {
                info.base_name: (info.size, 0 if folder in self._resumed else -1)
                for info in present
                if info.is_file
            }
        vanished = False
        with os.scandir(folder) as scan:
            entries = list(scan)
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                self._copy_folder(entry.path)
            elif entry.is_file() and not entry.name.endswith(layout.PARTIAL):
                try:
                    if layout.is_checkpoint(entry.name):
                        self._copy_homes_of(entry.path)
                    self._copy_file(folder, entry.name)
                except FileNotFoundError:
                    if os.path.exists(entry.path):
                        self._copied.pop(folder)  # it is the mirror's folder that has gone
                        raise
                    vanished = True
                    self._unused_homes.clear()  # the mirror keeps an older checkpoint, which may name them
        copied = self._copied[folder]
        # An old checkpoint goes only when its successor is there.
        for name in [] if vanished else set(filter(_is_trial_file, copied)) - {e.name for e in entries}:
            with contextlib.suppress(FileNotFoundError):
                self._fs.delete_file(self._remote(f"{folder}/{name}"))
            del copied[name]

    def _copy_homes_of(self, checkpoint: str) -> None:
        """They go first, so that every checkpoint in the mirror can be loaded."""
        objects = f"{self._directory}/{layout.OBJECTS}"
        with contextlib.suppress(StoreError):  # a damaged file is copied as it is
            needed = homes.homes_of(checkpoint)
            self._unused_homes -= needed
            if not needed <= self._copied.get(objects, {}).keys():
                self._copy_folder(objects)

    def _copy_file(self, folder: str, name: str, size: int | None = None) -> None:
        copied = self._copied.setdefault(folder, {})
        remote = self._remote(f"{folder}/{name}")
        with open(f"{folder}/{name}", "rb") as source:
            status = os.fstat(source.fileno())
            never_changes = layout.is_checkpoint(name) or folder == f"{self._directory}/{layout.OBJECTS}"
            version = (status.st_size if size is None else size, 0 if never_changes else status.st_mtime_ns)
            if copied.get(name) == version:
                return
            upload = remote if self._uploads_are_atomic else remote + layout.PARTIAL
            with self._fs.open_output_stream(upload, compression=None) as copy:
                self._pour(source if size is None else io.BytesIO(source.read(size)), copy)
        if upload != remote:
            self._move(upload, remote)
        copied[name] = version

    def _move(self, source: str, target: str) -> None:
        try:
            self._fs.move(source, target)
        except (NotImplementedError, OSError):  # Azure Blob can only copy, which is atomic there
            self._fs.copy_file(source, target)
            self._fs.delete_file(source)

    def _pour(self, source: IO[bytes], sink: IO[bytes]) -> None:
        while True:
            self._progress_at = time.monotonic()
            chunk = source.read(_CHUNK_BYTES)
            if not chunk:
                return
            sink.write(chunk)

    def _make_folder(self, folder: str) -> None:
        if not self._uploads_are_atomic and self._remote(folder):
            self._fs.create_dir(self._remote(folder))

    def _remote(self, path: str) -> str:
        if self._cancelled:
            raise Cancelled
        inner = path[len(self._directory) + 1 :]
        return posixpath.join(self._root, inner) if inner else self._root


def _is_trial_file(name: str) -> bool:
    return name in layout.TRIAL_FILES or layout.is_checkpoint(name)


def _is_own(name: str) -> bool:
    """Whether a file of the mirror belongs to the experiment. A name that starts with ".." does not."""
    inside = name.startswith((f"{layout.TRIALS}/", f"{layout.OBJECTS}/"))
    return (name in _TOP_LEVEL or inside) and not name.endswith(layout.PARTIAL)


def _resolve(target: Any, directory: str) -> tuple[Any, str]:
    import pyarrow.fs

    if isinstance(target, pyarrow.fs.SubTreeFileSystem):
        target = (target.base_fs, target.base_path)
    elif isinstance(target, str) and "://" in target:
        try:
            target = pyarrow.fs.FileSystem.from_uri(target)
        except (ValueError, NotImplementedError) as error:
            scheme = target.partition("://")[0]  # the rest may hold a password
            reason = str(error).replace(target, f"{scheme}://...")
            raise InvalidArgumentError(f"pyarrow.fs cannot open sync_to: {reason}") from None
    elif isinstance(target, str | os.PathLike) and os.fspath(target):
        target = (pyarrow.fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(target)))
    if not (isinstance(target, tuple) and len(target) == 2 and isinstance(target[0], pyarrow.fs.FileSystem)):
        raise InvalidArgumentError(
            f"sync_to must be a path, a URI or a pair of a pyarrow file system and a path, not {target!r}."
        )
    filesystem, root = target[0], os.fspath(target[1])
    if isinstance(filesystem, pyarrow.fs.LocalFileSystem):
        root = os.path.abspath(root)
        ours, theirs = os.path.realpath(directory), os.path.realpath(root)
        if os.path.commonpath([ours, theirs]) == ours:
            raise InvalidArgumentError(
                f"sync_to ({root}) is inside the experiment's folder. Give another place."
            )
    return filesystem, root.rstrip("/") or root
