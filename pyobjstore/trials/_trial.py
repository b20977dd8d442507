"""One trial, as users see it."""

from __future__ import annotations

import html
import re
from pathlib import Path
from typing import Any, NamedTuple

import pyobjstore
from pyobjstore._codecs import script
from pyobjstore._system.text import printable
from pyobjstore.trials._configs import PackedConfig, SavedConfig, unchanged, unpack
from pyobjstore.trials._folder import layout
from pyobjstore.trials._folder.checkpoints import latest_checkpoint
from pyobjstore.trials._folder.jsonl import read_lines
from pyobjstore.trials._values import flatten, pairs, show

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

    def __init__(self, directory: str, number: int) -> None:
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
        self._metrics: dict[str, Any] | None = None
        self._unsaved: pyobjstore.Ref[Any] | None = None
        self._config_events: list[dict[str, Any]] = []  # as read: its creation, then each inheritance

    @property
    def directory(self) -> Path:
        return Path(self.folder)

    @property
    def config(self) -> dict[str, Any]:
        if isinstance(self._config, SavedConfig):
            packed = self._config.load({})
            return unpack(packed.data, packed.refs)
        if self._as_given is not None and not unchanged(self._config, self._as_given):
            return unpack(self._as_given.data, self._as_given.refs)
        return self._config

    @property
    def records(self) -> list[Record]:
        """Every report with its attempt, step and time."""
        if self._records is None:
            self._records = read_lines(f"{self.folder}/{layout.REPORTS}", _parse_record)
        return self._records

    @property
    def history(self) -> list[dict[str, Any]]:
        """Every report of every attempt, in order."""
        return [record.metrics for record in self.records]

    @property
    def metrics(self) -> dict[str, Any]:
        """The last report, or {} if there is none."""
        if self._metrics is not None:
            return self._metrics
        return self.records[-1].metrics if self.records else {}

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


def _parse_record(line: dict[str, Any]) -> Record:
    return Record(line["attempt"], line["step"], line["time"], line.get("last", False), dict(line["metrics"]))
