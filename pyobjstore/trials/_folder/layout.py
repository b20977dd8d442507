"""The names of an experiment's files (docs/formats/experiments.md)."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

FORMAT = "pyobjstore-experiment"
VERSION = 2

DEFAULT_PARENT = "pyobjstore-trials"  # holds the experiments that were given no directory

MANIFEST = "experiment.json"
EVENTS = "events.jsonl"
RESULTS_CSV = "results.csv"
LOCK = "experiment.lock"
OBJECTS = "objects"
TRIALS = "trials"
UPLOADS = "uploads"  # only at sync_to
REQUESTS = "requests"

CONFIG = "config.json"
REPORTS = "reports.jsonl"
REPORTS_CSV = "reports.csv"
OUTPUT = "output.log"
ERRORS = "errors.log"

TRIAL_FILES = (CONFIG, REPORTS, REPORTS_CSV, OUTPUT, ERRORS)

PARTIAL = ".partial"  # the suffix of a file that is still being written

_CHECKPOINT = re.compile(r"checkpoint-(\d+)-step-(\d+)\.pos")


class CheckpointFile(NamedTuple):
    serial: int  # counts a trial's checkpoints, so the highest is the latest
    step: int

    @property
    def name(self) -> str:
        return f"checkpoint-{self.serial:06d}-step-{self.step}.pos"


def trial_folder(directory: str, number: int) -> str:
    return f"{directory}/{TRIALS}/{number:06d}"


def objects_folder(trial_folder: str) -> str:
    return f"{trial_folder.rsplit('/', 2)[0]}/{OBJECTS}"


def is_checkpoint(name: str) -> bool:
    return _CHECKPOINT.fullmatch(name) is not None


def checkpoint_files(folder: str) -> list[CheckpointFile]:
    """The complete checkpoints of a trial, latest first."""
    try:
        names = os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []
    matches = filter(None, map(_CHECKPOINT.fullmatch, names))
    return sorted((CheckpointFile(int(match[1]), int(match[2])) for match in matches), reverse=True)
