"""One trial, as users see it."""

from __future__ import annotations

import html
import re
from pathlib import Path
from typing import Any, NamedTuple

import pyobjstore
from pyobjstore._codecs import script
from pyobjstore._system.text import printable
from pyobjstore.errors import ExperimentError, NoBestTrialError
from pyobjstore.trials._configs import PackedConfig, SavedConfig, as_value, unchanged
from pyobjstore.trials._folder import layout
from pyobjstore.trials._folder.checkpoints import latest_checkpoint, load_checkpoint
from pyobjstore.trials._folder.jsonl import field, read_lines
from pyobjstore.trials._values import Goal, cost, flatten, number_at, pairs, show

FINISHED = ("done", "failed", "pruned")


class Record(NamedTuple):
    """One line of reports.jsonl."""

    attempt: int
    step: int
    time: float
    last: bool
    metrics: dict[str, Any]


class Trial:
    """A config and what came of it.

    `status` is "done", "failed", "pruned" or "interrupted", and in a live experiment also "waiting" or
    "running". `reason` says why it was cut short, if it was. `error` is the traceback of its first failure,
    even if a retry then succeeded. `config_summary` is the config as JSON data, with large values only
    described: unlike `config`, reading it never unpickles anything.
    """

    # Defaults, for a Trial that an earlier version pickled.
    _goal: Goal | None = None
    _unsaved_best: pyobjstore.Ref[Any] | None = None

    def __init__(self, directory: str, number: int, goal: Goal | None) -> None:
        self._goal = goal
        self.number = number
        self.status = "waiting"
        self.reason = ""
        self.error: str | None = None
        self.attempts = 0
        self.failures = 0
        self.seconds = 0.0
        self.donors: list[tuple[int, int]] = []  # in a Population: at which step it inherited, and from whom
        self.config_summary: dict[str, Any] = {}
        self.folder = layout.trial_folder(directory, number)
        # The rest is filled in by the driver, or from the records.
        self._config: dict[str, Any] | SavedConfig = {}
        self._as_given: PackedConfig | None = None  # if _config has objects that their owner can change
        self._records: list[Record] | None = None
        self._metrics: dict[str, Any] | None = None  # its last report, known without reading the others
        self._unsaved: pyobjstore.Ref[Any] | None = None  # its last checkpoint, until that is on disk
        self._config_events: list[dict[str, Any]] = []  # as read: its creation, then each change

    @property
    def directory(self) -> Path:
        return Path(self.folder)

    @property
    def config(self) -> dict[str, Any]:
        if isinstance(self._config, SavedConfig):
            return as_value(self._config)
        if self._as_given is not None and not unchanged(self._config, self._as_given):
            return self._as_given.unpacked()
        return self._config

    @property
    def records(self) -> list[Record]:
        """Every report with its attempt, step and time."""
        if self._records is None:
            self._records = self._read_records()
        return self._records

    @property
    def history(self) -> list[dict[str, Any]]:
        """Every report of every attempt, in order."""
        return [record.metrics for record in self.records]

    @property
    def metrics(self) -> dict[str, Any]:
        """Its result: the last report that has the run's metric, or else the last of all, or else {}."""
        return (self._goal and self._last_with(self._goal.metric)) or self._last_report()

    @property
    def best_metrics(self) -> dict[str, Any]:
        """The report with the best value of the run's metric, or {} if none has a value."""
        goal = self._required_goal()
        ranked = _ranked(standing(self.records), goal)
        return ranked[0].metrics if ranked else {}

    @property
    def best_checkpoint(self) -> Any:
        """A fresh copy of the checkpoint whose report has the best value of the run's metric, or None."""
        self._required_goal()
        ref = self._unsaved_best
        while ref is None and (best := self._best_file()):
            try:
                ref = load_checkpoint(self.folder, best[1])
            except ExperimentError:
                if best == self._best_file():  # otherwise a running trial has just replaced it
                    raise
        with script.reading_records():
            return None if ref is None else ref.get()

    @property
    def checkpoint(self) -> Any:
        """A fresh copy of the last checkpoint's value, or None if there is none."""
        if self._unsaved is not None:
            return self._unsaved.get()
        found = latest_checkpoint(self.folder)
        with script.reading_records():
            return None if found is None else found[1].get()

    @property
    def error_summary(self) -> str:
        """The line of `error` that names the exception."""
        return summarise(self.error) if self.error else ""

    def _required_goal(self) -> Goal:
        if self._goal is None:
            raise NoBestTrialError("This experiment has no metric, so no report is the best: give run() one.")
        return self._goal

    def _last_report(self) -> dict[str, Any]:
        if self._metrics is not None:
            return self._metrics
        return self.records[-1].metrics if self.records else {}

    def _last_with(self, metric: str) -> dict[str, Any]:
        if number_at(last := self._last_report(), metric) is not None:
            return last
        reports = (record.metrics for record in reversed(self.records))
        return next((report for report in reports if number_at(report, metric) is not None), {})

    def _read_records(self) -> list[Record]:
        return read_lines(f"{self.folder}/{layout.REPORTS}", _parse_record)

    def _best_file(self) -> tuple[float, layout.CheckpointFile] | None:
        """The cost and the file of the best checkpoint on disk."""
        # A copy of a donor's checkpoint came with no report of this trial.
        inherited = {(event.get("checkpoint"), event.get("step")) for event in self._config_events}
        own = (file for file in reversed(layout.checkpoint_files(self.folder)) if file not in inherited)
        files = {file.step: file for file in own}
        if self._goal is None or not files:
            return None
        records = self.records
        if files.keys() - {record.step for record in records}:  # it has gone on since they were read
            records = self._read_records()
        for record in _ranked([record for record in standing(records) if record.step in files], self._goal):
            return cost(record.metrics, *self._goal) or 0.0, files[record.step]
        return None

    def __repr__(self) -> str:
        parts = [f"Trial {self.number} {self.status}", f"config={pairs(self.config_summary)}"]
        if self.metrics:
            parts.append(f"metrics={pairs(self.metrics)}")
        if self.status == "failed":
            parts.append(f"error={self.error_summary!r}")
        return f"<{printable(' '.join(parts))}>"

    def _repr_html_(self) -> str:
        rows = {"status": f"{self.status} ({self.reason})" if self.reason else self.status}
        rows |= {key: show(value) for key, value in flatten({"config": self.config_summary}).items()}
        rows |= {key: show(value) for key, value in flatten({"metrics": self.metrics}).items()}
        rows |= {"attempts": str(self.attempts), "seconds": f"{self.seconds:.3g}", "directory": self.folder}
        body = "".join(
            f"<tr><th>{html.escape(key)}</th><td>{html.escape(text)}</td></tr>" for key, text in rows.items()
        )
        error = f"<pre>{html.escape(self.error)}</pre>" if self.error else ""
        return f"<table><caption>Trial {self.number}</caption>{body}</table>{error}"


def summarise(traceback: str) -> str:
    lines = re.sub(r"(?m)^  (\+ Exception Group |\| )", "", traceback).strip().splitlines()
    starts = [index for index, line in enumerate(lines) if line.startswith("Traceback (most recent")]
    body = lines[starts[-1] + 1 :] if starts else lines
    return next((line for line in body if line[:1].strip()), lines[-1].strip())


def standing(records: list[Record]) -> list[Record]:
    """One for each step. Where a retry has made a step again, its report takes the earlier one's place."""
    return list({record.step: record for record in records}.values())


def with_metric(records: list[Record], metric: str) -> list[Record]:
    """The steps that a pruner sees."""
    return [record for record in standing(records) if number_at(record.metrics, metric) is not None]


def _ranked(records: list[Record], goal: Goal) -> list[Record]:
    """Those with a usable metric, best first. A tie goes to the earlier one."""
    costs = [(cost(record.metrics, *goal), index) for index, record in enumerate(records)]
    return [records[index] for _, index in sorted(pair for pair in costs if pair[0] is not None)]


def _parse_record(line: dict[str, Any]) -> Record:
    return Record(
        field(line, "attempt", int),
        field(line, "step", int),
        field(line, "time", int | float),
        field(line, "last", bool | None) or False,
        field(line, "metrics", dict),
    )
