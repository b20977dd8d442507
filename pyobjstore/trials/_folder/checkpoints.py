"""Checkpoints between the store and the disk. A thread writes them, so that no trial waits."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from pyobjstore import Error, Ref, StoreFullError, load
from pyobjstore._system.text import printable
from pyobjstore.errors import ExperimentError
from pyobjstore.trials._folder.files import Cancelled, save_object
from pyobjstore.trials._folder.homes import Homes
from pyobjstore.trials._folder.layout import CheckpointFile, checkpoint_files

_TRIES = 3
_RETRY_SECONDS = 0.1
_BACKLOG_BYTES = 64 << 20
_BACKLOG_COUNT = 64

_log = logging.getLogger("pyobjstore.trials")


class Checkpoint(NamedTuple):
    file: CheckpointFile
    ref: Ref[Any]
    nbytes: int


class _File(NamedTuple):
    path: str
    ref: Ref[Any]
    nbytes: int
    kind: str  # for warnings


def size_with_contents(ref: Ref[Any]) -> int:
    seen, unvisited = {ref}, [ref]
    while unvisited:
        inner = [found for found in unvisited.pop().refs() if found not in seen and found.exists()]
        seen.update(inner)
        unvisited += inner
    return sum(found.nbytes for found in seen)


def load_checkpoint(folder: str, file: CheckpointFile) -> Ref[Any]:
    try:
        return load(f"{folder}/{file.name}")
    except StoreFullError:
        raise
    except (OSError, Error) as error:
        raise ExperimentError(f"Cannot load {folder}/{file.name}: {error}") from None


def latest_checkpoint(folder: str) -> tuple[CheckpointFile, Ref[Any]] | None:
    """Load the latest checkpoint that is intact. Raises ExperimentError if there are only damaged ones."""
    while files := checkpoint_files(folder):
        problems = []
        for file in files:
            try:
                ref = load_checkpoint(folder, file)
            except ExperimentError as error:
                problems.append(str(error))
            else:
                if problems:
                    _log.warning(printable(f"{problems[0]} Using the earlier {file.name}."))
                return file, ref
        if files == checkpoint_files(folder):  # otherwise a running trial has just replaced them
            raise ExperimentError(problems[0])
    return None


class Saver:
    """Keeps each trial's last `keep` checkpoints, its best one and those that are pinned.

    A checkpoint that would be deleted as soon as its successors were written is never written.
    """

    def __init__(self, keep: int | None, warn: Callable[[str], None], changed: Callable[[str], None]) -> None:
        self._keep = keep
        self._warn = warn
        self._changed = changed
        self.homes = Homes(changed)
        self._condition = threading.Condition()
        # One queue for each trial's folder, and for each config value. The thread serves them in turn.
        self._queues: dict[str, deque[_File]] = {}
        self._writing: str | None = None
        self._count = self._nbytes = 0
        self._unsaved: dict[str, list[_File]] = {}
        self._best: dict[str, str] = {}  # by trial folder: the path of its best checkpoint
        self._best_on_disk: dict[str, str] = {}  # which stays until a better one is there
        self._pinned: set[str] = set()
        self._thread: threading.Thread | None = None
        self._closing = False
        self._trouble = False

    def submit(self, folder: str, checkpoint: Checkpoint, *, is_best: bool) -> None:
        path = f"{folder}/{checkpoint.file.name}"
        if is_best:
            self._best[folder] = path
        self._enqueue(folder, _File(path, checkpoint.ref, checkpoint.nbytes, "checkpoint"))

    def keep_best(self, folder: str, file: CheckpointFile) -> None:
        """For one that an earlier run saved."""
        self._best[folder] = self._best_on_disk[folder] = f"{folder}/{file.name}"

    def pin(self, paths: Iterable[str]) -> None:
        """Keep these checkpoints, in place of those that were pinned before."""
        before, self._pinned = self._pinned, set(paths)
        for path in before - self._pinned:
            self._delete_old(os.path.dirname(path))
            self._changed(path)

    def submit_object(self, path: str, ref: Ref[Any]) -> None:
        """For a config's value that the disk has refused, and that is retried like a checkpoint."""
        self._enqueue(path, _File(path, ref, 0, "large config value"))

    def _enqueue(self, folder: str, *files: _File) -> None:
        """Queues these after any that wait or were refused, and drops those that would not be kept."""
        with self._condition:
            queued = self._queues.get(folder, ())
            for file in queued:
                self._account(file, -1)
            wanted = [*self._unsaved.pop(folder, ()), *queued, *files]
            if self._keep is not None:
                best = [file for file in wanted[: -self._keep] if file.path == self._best.get(folder)]
                wanted = best + wanted[-self._keep :]
            for file in wanted:
                self._account(file, 1)
            if wanted:
                self._queues[folder] = deque(wanted)
                self._condition.notify_all()
        if self._thread is None:
            self._start_thread()

    def _start_thread(self) -> None:
        thread = threading.Thread(target=self._work, name="trial-checkpoints", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # the process may have no more threads, so the caller does the work
            while self._queues:
                self._save_next()
        else:
            self._thread = thread

    def is_crowded(self, workers: int) -> bool:
        """Whether trials should wait for the disk. Each worker may always have two checkpoints unsaved."""
        return self._count > 2 * workers and (self._nbytes > _BACKLOG_BYTES or self._count > _BACKLOG_COUNT)

    def is_pending(self, folder: str) -> bool:
        with self._condition:
            return folder in self._queues or folder == self._writing

    def was_refused(self, folder: str) -> bool:
        """Whether the disk has refused a trial's last or best checkpoint."""
        return folder in self._unsaved

    def refused_best(self, folder: str) -> Ref[Any] | None:
        refused = self._unsaved.get(folder, ())
        return next((file.ref for file in refused if file.path == self._best.get(folder)), None)

    def retry_unsaved(self) -> None:
        for folder in list(self._unsaved):
            self._enqueue(folder)

    def wait(self, timeout: float) -> bool:
        with self._condition:
            return self._condition.wait_for(lambda: not self._count, max(timeout, 0))

    def close(self) -> None:
        """Abandon what is not yet written."""
        with self._condition:
            self._closing = True
            self._queues.clear()
            self._unsaved.clear()
            self._condition.notify_all()
        if self._thread is not None:
            self._thread.join(0.1)

    def _account(self, file: _File, sign: int) -> None:
        self._count += sign
        self._nbytes += sign * file.nbytes

    def _work(self) -> None:
        with contextlib.suppress(Cancelled):
            while True:
                self._save_next()

    def _save_next(self) -> None:
        with self._condition:
            self._condition.wait_for(lambda: self._queues or self._closing)
            self._check()
            folder = self._writing = next(iter(self._queues))
            queue = self._queues.pop(folder)
            file = queue.popleft()
            if queue:
                self._queues[folder] = queue
            is_best = file.path == self._best.get(folder)
        saved = self._save(folder, file, is_best)
        with self._condition:
            if not saved and (folder not in self._queues or file.path == self._best.get(folder)):
                self._unsaved.setdefault(folder, []).append(file)
            self._writing = None
            self._account(file, -1)
            self._condition.notify_all()

    def _save(self, folder: str, file: _File, is_best: bool) -> bool:
        # A disk that has just refused one checkpoint must not hold up every other.
        for attempt in range(1 if self._trouble else _TRIES):
            time.sleep(attempt * _RETRY_SECONDS)
            try:
                save = self.homes.save_checkpoint if file.kind == "checkpoint" else save_object
                save(file.ref, file.path, self._check)
            except Exception as error:
                cause = getattr(error, "strerror", None) or error
                self._warn(f"Cannot save a {file.kind} ({cause}). The run goes on, and retries.")
            else:
                self._trouble = False
                if is_best:
                    self._best_on_disk[folder] = file.path
                self._delete_old(folder)
                self._changed(file.path)
                if file.kind == "checkpoint":
                    self.homes.remove_unused(folder)
                return True
        self._trouble = True
        return False

    def _delete_old(self, folder: str) -> None:
        if self._keep is not None:
            with contextlib.suppress(OSError):
                for file in checkpoint_files(folder)[self._keep :]:
                    path = f"{folder}/{file.name}"
                    if path != self._best_on_disk.get(folder) and path not in self._pinned:
                        os.unlink(path)

    def _check(self) -> None:
        if self._closing:
            raise Cancelled
