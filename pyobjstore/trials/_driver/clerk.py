"""Keeps the records, the checkpoint files, the display and the observers in step as trials change."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Callable, Iterable
from typing import Any

from pyobjstore import Ref
from pyobjstore.errors import ExperimentError
from pyobjstore.trials._configs import ConfigPacker, PackedConfig, SavedConfig
from pyobjstore.trials._driver.live import LiveTrial
from pyobjstore.trials._driver.observers import Observers
from pyobjstore.trials._driver.progress import Progress
from pyobjstore.trials._driver.records import Records
from pyobjstore.trials._folder.checkpoints import Checkpoint, Saver, latest_checkpoint, size_with_contents
from pyobjstore.trials._folder.layout import CheckpointFile, checkpoint_files
from pyobjstore.trials._trial import FINISHED, Trial
from pyobjstore.trials._values import cost

_RETRY_SECONDS = 5.0
_LOADED_OBJECTS = 16


class Clerk:
    """A trial is recorded as ended only once its last checkpoint is on disk."""

    def __init__(
        self, records: Records, saver: Saver, progress: Progress, observers: Observers, keep_best: bool
    ) -> None:
        self.observers = observers
        self._best_by = records.goal if keep_best else None
        self.records = records
        self.saver = saver
        self.progress = progress
        self.settling: list[Trial] = []  # finished, with a checkpoint on its way to the disk
        self._unsaved: list[Trial] = []  # finished, with a checkpoint that the disk refused
        self._late_objects: list[str] = []  # the files of config values that the disk refused at first
        self._retry_at = 0.0
        self._packer = ConfigPacker()
        self._loaded: dict[str, Ref[Any]] = {}

    def pack(self, config: dict[str, Any]) -> PackedConfig:
        packed = self._packer.pack(config)
        for path, ref in self.records.save_objects(packed):
            self.saver.submit_object(path, ref)
            self._late_objects.append(path)
        for ref in packed.refs:
            self.saver.homes.note_saved(ref, self.records.path_of(ref))
        return packed

    def reload(self, live: LiveTrial) -> None:
        """Bring an earlier run's trial back into the store. Raises if its config is lost."""
        trial = live.trial
        live.serial = max((file.serial for file in checkpoint_files(trial.folder)), default=0)
        try:
            found = latest_checkpoint(trial.folder)
        except ExperimentError as error:
            self.progress.warn(f"{error} Trial {trial.number} starts from the beginning.")
            found = None
        live.checkpoint = found and Checkpoint(found[0], found[1], 0)
        live.best_cost = self.keep_best_on_disk(trial)
        self.records.undo_inheritances(trial, found[0].serial if found else 0)
        live.packed = self.load_config(trial._config)

    def load_config(self, config: dict[str, Any] | SavedConfig) -> PackedConfig:
        if not isinstance(config, SavedConfig):
            return self.pack(config)
        packed = config.load(self._loaded)
        for ref, path in zip(packed.refs, config.paths, strict=True):
            self.saver.homes.note_saved(ref, path)
        self._loaded = dict(list(self._loaded.items())[-_LOADED_OBJECTS:])
        return packed

    def keep_best_on_disk(self, trial: Trial) -> float | None:
        """Protects the best checkpoint that an earlier run saved, and gives its cost."""
        best = self._best_by and trial._best_file()
        if not best:
            return None
        self.saver.keep_best(trial.folder, best[1])
        return best[0]

    def reported(self, live: LiveTrial, metrics: dict[str, Any], last: bool) -> None:
        self.records.report(live.trial, live.step, metrics, last)
        self.progress.reported(metrics)
        self.observers.reported(live.trial, live.step, metrics)

    def add_checkpoint(self, live: LiveTrial, ref: Ref[Any], metrics: dict[str, Any]) -> None:
        """`metrics` are those of the state that it holds."""
        self.records.flush()  # its report goes first
        value = cost(metrics, *self._best_by) if self._best_by else None
        is_best = value is not None and (live.best_cost is None or value < live.best_cost)
        live.best_cost = value if is_best else live.best_cost
        live.serial += 1
        live.checkpoint = Checkpoint(CheckpointFile(live.serial, live.step), ref, size_with_contents(ref))
        self.saver.submit(live.trial.folder, live.checkpoint, is_best=is_best)

    def finished(self, live: LiveTrial) -> None:
        live.trial._unsaved = live.checkpoint and live.checkpoint.ref
        self.settling.append(live.trial)

    def settle(self) -> None:
        """Record the finished trials whose checkpoints have been dealt with."""
        if time.monotonic() > self._retry_at:
            self._retry_unsaved()
        settled = [trial for trial in self.settling if not self.saver.is_pending(trial.folder)]
        if not settled:
            return
        self.settling = [trial for trial in self.settling if trial not in settled]
        for trial in settled:
            if self.saver.was_refused(trial.folder):
                trial._unsaved_best = self.saver.refused_best(trial.folder)
                self._unsaved.append(trial)
            else:
                self._record_end(trial)
        self.records.flush()
        for trial in settled:
            self.progress.finished(trial)
            self.observers.finished(trial)

    def _record_end(self, trial: Trial) -> None:
        trial._unsaved = trial._unsaved_best = None
        self.records.ended(trial)

    def _retry_unsaved(self) -> None:
        self._collect_saved()
        self.saver.retry_unsaved()
        self._retry_at = time.monotonic() + _RETRY_SECONDS

    def _collect_saved(self) -> None:
        waiting, self._unsaved = self._unsaved, []
        for trial in waiting:
            if self.saver.is_pending(trial.folder) or self.saver.was_refused(trial.folder):
                self._unsaved.append(trial)
            else:
                self._record_end(trial)

    def show(self, unfinished: Iterable[LiveTrial]) -> None:
        self.progress.tick(itertools.chain((live.trial for live in unfinished), self.settling))

    def finish(self, deadline: Callable[[], float | None]) -> None:
        """Wait for the disk, until the deadline if there is one."""

        def wait() -> None:
            while not self.saver.wait(0.02) and time.monotonic() < (deadline() or float("inf")):
                self.show(())

        wait()
        self._retry_unsaved()
        wait()
        self.settle()
        self._collect_saved()
        if lacking := self.settling + self._unsaved:
            self.progress.warn(
                f"The last checkpoints of {len(lacking)} finished trials, such as trial {lacking[0].number}, "
                "are only in memory. resume=True makes them again."
            )
        elif all(trial.status in FINISHED for trial in self.records.trials):
            self.saver.pin(())  # no heir needs its donor's checkpoint any more
        if not all(map(os.path.exists, self._late_objects)):
            self.progress.warn("Some large config values are only in memory. Their trials cannot resume.")
        for trial in self.settling:
            self.progress.finished(trial)
        self.observers.close()
        self.records.finish()
