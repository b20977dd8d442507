"""The names of an experiment's files, and its lock (docs/formats/experiments.md)."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import re
import struct
from typing import NamedTuple

FORMAT = "pyobjstore-experiment"
VERSION = 1

DEFAULT_PARENT = "pyobjstore-trials"  # holds the experiments that were given no directory

MANIFEST = "experiment.json"
EVENTS = "events.jsonl"
RESULTS_CSV = "results.csv"
LOCK = "experiment.lock"
OBJECTS = "objects"
TRIALS = "trials"

CONFIG = "config.json"
REPORTS = "reports.jsonl"
REPORTS_CSV = "reports.csv"
OUTPUT = "output.log"
ERRORS = "errors.log"

TRIAL_FILES = (CONFIG, REPORTS, REPORTS_CSV, OUTPUT, ERRORS)

PARTIAL = ".partial"  # the suffix of a file that is still being written

_CHECKPOINT = re.compile(r"checkpoint-(\d+)-step-(\d+)\.pos")
_F_OFD_GETLK, _F_OFD_SETLK = 36, 37  # fcntl has these names only if its build's libc did
_FLOCK = struct.Struct("hhqqi4x")


class CheckpointFile(NamedTuple):
    serial: int  # counts a trial's checkpoints, so the highest is the latest
    step: int

    @property
    def name(self) -> str:
        return f"checkpoint-{self.serial:06d}-step-{self.step}.pos"


def trial_folder(directory: str, number: int) -> str:
    return f"{directory}/{TRIALS}/{number:06d}"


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


# filelock cannot ask whether a lock is held without taking it, which would turn away a run that is starting.
def _lock_command(descriptor: int, command: int, kind: int) -> int:
    answer = fcntl.fcntl(descriptor, command, _FLOCK.pack(kind, os.SEEK_SET, 0, 0, 0))
    return int(_FLOCK.unpack(answer)[0])


def try_lock(descriptor: int) -> bool:
    """False if another run holds the lock. The kernel releases it when its holder dies."""
    try:
        _lock_command(descriptor, _F_OFD_SETLK, fcntl.F_WRLCK)
    except OSError as error:
        return error.errno not in (errno.EAGAIN, errno.EACCES)  # otherwise a file system without locks
    return True


def unlock(descriptor: int) -> None:
    """Closing is not enough, as a forked child may share the descriptor."""
    with contextlib.suppress(OSError):
        _lock_command(descriptor, _F_OFD_SETLK, fcntl.F_UNLCK)


def is_running(directory: str) -> bool:
    try:
        with open(f"{directory}/{LOCK}", "rb") as lock:
            return _lock_command(lock.fileno(), _F_OFD_GETLK, fcntl.F_RDLCK) != fcntl.F_UNLCK
    except OSError:
        return False
