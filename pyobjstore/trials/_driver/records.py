"""The driver's hold on an experiment's folder, and everything that it writes there but checkpoints."""

from __future__ import annotations

import base64
import os
import re
import time
from collections.abc import Callable
from typing import Any

from pyobjstore import Ref
from pyobjstore._system import atomic_files
from pyobjstore.errors import ExperimentError, ExperimentExistsError
from pyobjstore.trials import _tables
from pyobjstore.trials._configs import PackedConfig, SavedConfig, is_plain, snapshot, summary_of
from pyobjstore.trials._folder import layout, lock, requests
from pyobjstore.trials._folder.files import Writer, save_object, write_whole
from pyobjstore.trials._folder.jsonl import encode_line, prepare_to_append
from pyobjstore.trials._reading import Recorded, absolute, apply_config, read_events, read_manifest
from pyobjstore.trials._trial import FINISHED, Record, Trial
from pyobjstore.trials._values import Goal

_UNWRITTEN_OUTPUT_BYTES = 1 << 20  # kept for a trial while its log cannot be written
_HURRIED_ROWS = 10_000
_OLD_PARTIAL = re.compile(r"\.\d+\.partial$")  # as format 1 named unfinished files
_OWN_NAMES = (layout.EVENTS, layout.RESULTS_CSV, layout.TRIALS, layout.OBJECTS)


def new_directory(name: str) -> str:
    stem = re.sub(r"[^A-Za-z0-9_]+", "", name)[:40] or "trials"
    started = time.strftime("%Y%m%d-%H%M%S")
    return absolute(f"{layout.DEFAULT_PARENT}/{stem}-{started}-{os.urandom(3).hex()}")


class Records:
    """Locks the folder until close(). `changed` is told the path of each file that is written."""

    def __init__(
        self, directory: str, goal: Goal | None, warn: Callable[[str], None], changed: Callable[[str], None]
    ) -> None:
        self.directory = directory
        self.goal = goal
        self.earlier = Recorded([], {}, {}, [])  # what the runs before this one recorded
        self.trials: list[Trial] = []
        self.hurry = False  # set once the run is cut off: long CSV files are then left to a resumed run
        self._manifest: dict[str, Any] = {"format": layout.FORMAT, "version": layout.VERSION}
        self._manifest |= {"id": os.urandom(8).hex(), "created": time.time()}
        self._hurried_rows = 0
        self._first_new = 0  # the index of this run's first trial
        self._warn = warn
        self._changed = changed
        self._writer = Writer(warn, changed)
        self._events: list[bytes] = []
        self._object_paths: dict[str, str] = {}  # by token
        try:
            self._lock = lock.acquire(directory)
            requests.discard(directory)
        except ExperimentExistsError:
            raise
        except OSError as error:
            raise self._unwritable(error) from None

    @property
    def id(self) -> str:
        return str(self._manifest["id"])

    @property
    def next_number(self) -> int:
        return self.trials[-1].number + 1 if self.trials else 0

    @property
    def has_experiment(self) -> bool:
        return os.path.exists(f"{self.directory}/{layout.MANIFEST}")

    def refuse_foreign_files(self) -> None:
        for name in _OWN_NAMES:
            if os.path.lexists(f"{self.directory}/{name}"):
                raise ExperimentExistsError(
                    f"{self.directory} has no {layout.MANIFEST}, but already has a {name!r}, which an "
                    "experiment would write to. Give another directory."
                )

    def open(self, resume: bool) -> None:
        """Take in the experiment that is there, if any."""
        if not self.has_experiment:
            return self.refuse_foreign_files()
        if not resume:
            raise ExperimentExistsError(
                f"{self.directory} already holds an experiment. Pass resume=True to continue it, "
                "or give another directory."
            )
        self._manifest |= read_manifest(self.directory)
        try:
            self._take_over()
        except OSError as error:
            raise self._unwritable(error) from None

    def begin(self) -> None:
        metric, mode = self.goal or (None, None)
        self._manifest |= {"version": layout.VERSION, "metric": metric, "mode": mode}
        try:
            write_whole(f"{self.directory}/{layout.MANIFEST}", encode_line(self._manifest))
        except OSError as error:
            raise self._unwritable(error) from None
        self._events.append(encode_line({"event": "run", "time": time.time()}))
        self.flush()

    def _unwritable(self, error: OSError) -> ExperimentError:
        return ExperimentError(f"Cannot write to {self.directory} ({error}). Give another directory.")

    def _take_over(self) -> None:
        """Read what an earlier run left, and clear away what it left half written."""
        self.earlier = read_events(self.directory, self.goal)
        self.trials, self._first_new = self.earlier.trials, len(self.earlier.trials)
        for warning in self.earlier.warnings:
            self._warn(warning)
        prepare_to_append(f"{self.directory}/{layout.EVENTS}")
        self._set_aside_unrecorded()
        folders = [self.directory, f"{self.directory}/{layout.OBJECTS}"]
        for trial in self.trials:
            if trial.status not in FINISHED:
                trial.status = "waiting"
                prepare_to_append(f"{trial.folder}/{layout.REPORTS}")
                folders.append(trial.folder)
        for folder in filter(os.path.isdir, folders):
            for name in os.listdir(folder):
                if atomic_files.is_partial(name) or _OLD_PARTIAL.search(name):
                    os.unlink(f"{folder}/{name}")

    def _set_aside_unrecorded(self) -> None:
        """A mirror or a power cut can leave a trial's files without its events. They are no new trial's."""
        parent = f"{self.directory}/{layout.TRIALS}"
        recorded = {os.path.basename(trial.folder) for trial in self.trials}
        for name in os.listdir(parent) if os.path.isdir(parent) else ():
            if name.isdecimal() and name not in recorded:
                aside = f"{parent}/{name}-unrecorded-{os.urandom(3).hex()}"
                os.rename(f"{parent}/{name}", aside)
                if os.path.exists(f"{aside}/{layout.REPORTS}"):
                    self._warn(
                        f"{layout.EVENTS} says nothing of trial {int(name)}. Its files are now in {aside}."
                    )

    def check_presence(self) -> None:
        if not self.has_experiment:
            self._warn(
                f"{self.directory} was removed or moved during the run. What was recorded until then, "
                "checkpoints included, is not there, and it cannot be loaded or resumed. run() still returns "
                "every report."
            )

    def save_objects(self, packed: PackedConfig) -> list[tuple[str, Ref[Any]]]:
        """Write the files that a config's record will name, and give those that the disk refuses.

        This can take long, and may be interrupted.
        """
        refused = []
        for ref in packed.refs:
            if ref.token not in self._object_paths:
                path = f"{self.directory}/{layout.OBJECTS}/{os.urandom(8).hex()}.pos"
                try:
                    save_object(ref, path)
                    self._changed(path)
                except OSError:
                    refused.append((path, ref))
                self._object_paths[ref.token] = path
        return refused

    def path_of(self, ref: Ref[Any]) -> str:
        return self._object_paths[ref.token]

    def add_trial(self, config: dict[str, Any], packed: PackedConfig, **fields: Any) -> Trial:
        trial = Trial(self.directory, self.next_number, self.goal)
        trial._records = []
        self.trials.append(trial)
        self.set_config(trial, config, packed, **fields)
        return trial

    def set_config(self, trial: Trial, config: dict[str, Any], packed: PackedConfig, **fields: Any) -> None:
        """Those of `fields` that are None are left out."""
        described = self.describe(config, packed)
        trial._config, trial._as_given, trial.config_summary = snapshot(config), None, described["config"]
        if "pickle" in described:
            paths = [self._object_paths[ref.token] for ref in packed.refs]
            if packed.has_large_values and all(map(os.path.exists, paths)):  # lest they pile up in memory
                trial._config = SavedConfig(packed.data, paths)
            else:
                trial._as_given = packed
        self._write_summary(trial)
        self._event("config", trial, **described, **{k: v for k, v in fields.items() if v is not None})

    def describe(self, config: dict[str, Any], packed: PackedConfig) -> dict[str, Any]:
        """The fields of an event that give a config."""
        if is_plain(config):
            return {"config": snapshot(config)}
        names = [os.path.basename(self._object_paths[ref.token]) for ref in packed.refs]
        return {
            "config": summary_of(config),
            "pickle": base64.b64encode(packed.data).decode(),
            "objects": names,
        }

    def arrived(self, trial: Trial, step: int) -> None:
        self._event("arrived", trial, step=step)

    def meeting(self, members: list[int], heirs: list[dict[str, Any]]) -> None:
        """One line, so that a kill leaves all of it or none."""
        self._events.append(encode_line({"event": "meeting", "members": members, "heirs": heirs}))
        self.flush()

    def inherit(self, trial: Trial, config: dict[str, Any], packed: PackedConfig, **lineage: int) -> None:
        trial.donors.append((lineage["step"], lineage["donor"]))
        trial._config_events.append(lineage)
        self.set_config(trial, config, packed, **lineage)

    def undo_inheritances(self, trial: Trial, serial: int) -> None:
        """Go back to the config of the checkpoint `serial`. One that was inherited later may not fit it."""
        while (trial._config_events[-1].get("checkpoint") or 0) > serial:
            earlier = trial._config_events[-2]
            fields = {key: earlier[key] for key in ("config", "pickle", "objects") if key in earlier}
            self._event("config", trial, undo=True, **fields)
            apply_config({"undo": True}, trial)
            self._write_summary(trial)

    def _write_summary(self, trial: Trial) -> None:
        self._writer.replace(f"{trial.folder}/{layout.CONFIG}", encode_line(trial.config_summary))

    def started(self, trial: Trial) -> None:
        self._event("started", trial, attempt=trial.attempts)

    def clock(self, trial: Trial) -> None:
        self._event("clock", trial, seconds=round(trial.seconds, 6))

    def report(self, trial: Trial, step: int, metrics: dict[str, Any], last: bool) -> None:
        record = Record(trial.attempts, step, round(time.time(), 6), last, metrics)
        trial.records.append(record)
        line = {"attempt": record.attempt, "step": step, "time": record.time, "metrics": metrics}
        self._writer.append(
            f"{trial.folder}/{layout.REPORTS}", encode_line(line | {"last": True} if last else line)
        )

    def output(self, trial: Trial, data: bytes) -> None:
        self._writer.append(f"{trial.folder}/{layout.OUTPUT}", data, limit=_UNWRITTEN_OUTPUT_BYTES)

    def error(self, trial: Trial, text: str) -> None:
        trial.error = trial.error or text
        entry = f"Attempt {trial.attempts}:\n{text.rstrip()}\n\n"
        self._writer.append(f"{trial.folder}/{layout.ERRORS}", entry.encode(errors="backslashreplace"))

    def stopped(self, trial: Trial) -> None:
        """It left its worker, unfinished."""
        self._outcome("stopped", trial)

    def ended(self, trial: Trial) -> None:
        self._outcome("ended", trial, status=trial.status, reason=trial.reason, metrics=trial._last_report())

    def _outcome(self, kind: str, trial: Trial, **fields: Any) -> None:
        if kind == "ended" or self.hurry:
            self._write_reports_csv(trial)
        if trial.error:
            fields["error"] = trial.error
        self._event(kind, trial, seconds=round(trial.seconds, 6), failures=trial.failures, **fields)
        self._changed(f"{trial.folder}/{layout.OUTPUT}")

    def _write_reports_csv(self, trial: Trial) -> None:
        """Whole, from all its reports, because a metric that first appears late needs a column too."""
        if trial.records and self._has_time_for(len(trial.records)):
            rows = [_tables.report_row(record) for record in trial.records]
            self._writer.replace(f"{trial.folder}/{layout.REPORTS_CSV}", _tables.to_csv(rows))

    def _has_time_for(self, rows: int) -> bool:
        self._hurried_rows += rows * self.hurry
        return self._hurried_rows <= _HURRIED_ROWS

    def _event(self, kind: str, trial: Trial, **fields: Any) -> None:
        self._events.append(encode_line({"event": kind, "trial": trial.number, **fields}))

    def flush(self) -> None:
        """Events go last, so that what they speak of is there."""
        if self._events:
            self._writer.append(f"{self.directory}/{layout.EVENTS}", b"".join(self._events))
            self._events.clear()
        self._writer.flush()

    def finish(self) -> None:
        self.flush()
        self.check_presence()
        self._check_trial_folders()
        if self._has_time_for(len(self.trials)):
            table = _tables.to_csv([_tables.trial_row(trial) for trial in self.trials], _tables.TRIAL_COLUMNS)
            self._writer.replace(f"{self.directory}/{layout.RESULTS_CSV}", table)
        if incomplete := self._writer.finish():
            self._warn(
                f"{len(incomplete)} files could not be written in full, {incomplete[0]} among them. "
                "The results that run() returns are complete."
            )

    def _check_trial_folders(self) -> None:
        """A trial's config.json is written at its creation, so its absence means that files were removed."""
        if self.has_experiment and not self.hurry and not self._writer.has_failed:
            paths = (f"{trial.folder}/{layout.CONFIG}" for trial in self.trials[self._first_new :])
            if lost := [os.path.dirname(path) for path in paths if not os.path.exists(path)]:
                self._warn(
                    f"The files of {len(lost)} trials were removed during the run, {lost[0]} among them."
                )

    def close(self) -> None:
        lock.release(self._lock)
