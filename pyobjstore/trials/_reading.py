"""An experiment's records, read back. It may be running, finished or killed."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from typing import Any

from pyobjstore import InvalidArgumentError
from pyobjstore.errors import ExperimentError, ExperimentNotFoundError
from pyobjstore.trials._configs import recorded_config
from pyobjstore.trials._folder import layout, lock
from pyobjstore.trials._folder.jsonl import field, read_lines
from pyobjstore.trials._results import Results, check_goal
from pyobjstore.trials._trial import FINISHED, Trial
from pyobjstore.trials._values import Goal

_NUMBER = int | float
_CONFIG = {"config": dict, "pickle": str | None, "objects": list | None}
_STOPPED = {"seconds": _NUMBER, "failures": int, "error": str | None}
_HEIR = {"trial": int, "donor": int, "donor_checkpoint": int, "step": int, "own_checkpoint": int, **_CONFIG}
# The types of the fields of each kind of event.
_FIELDS: dict[str, dict[str, Any]] = {
    "config": {
        **_CONFIG,
        "search": dict | None,
        **dict.fromkeys(("donor", "step", "checkpoint"), int | None),
        **dict.fromkeys(("undo", "added"), bool | None),
    },
    "started": {"attempt": int},
    "clock": {"seconds": _NUMBER},
    "arrived": {"step": int},
    "stopped": _STOPPED,
    "ended": {**_STOPPED, "status": str, "reason": str, "metrics": dict},
}


@dataclass
class Recorded:
    """What events.jsonl says."""

    trials: list[Trial]
    arrivals: dict[int, int]  # by trial: the step at which it waits for a Population's next meeting
    heirs: dict[int, dict[str, Any]]  # by trial: what the last meeting that it attended gave it
    warnings: list[str]


def load(directory: str | os.PathLike[str]) -> Results:
    """The experiment in a folder, as it is now. Nothing is unpickled until a config or checkpoint is used."""
    folder = absolute(directory)
    manifest = read_manifest(folder)
    metric, mode = manifest.get("metric"), manifest.get("mode")
    running = lock.is_held(folder)  # before the events, lest a run that ends meanwhile look killed
    recorded = read_events(folder, None if metric is None else Goal(metric, str(mode)))
    for trial in recorded.trials:
        if trial.status not in FINISHED and not running:
            trial.status = "interrupted"
    results = Results(folder, recorded.trials, metric, mode, running)
    results.warnings = recorded.warnings
    return results


def absolute(directory: str | os.PathLike[str]) -> str:
    try:
        return os.path.abspath(os.path.expanduser(directory))
    except FileNotFoundError:
        raise InvalidArgumentError(
            f"The working directory has been deleted, so {os.fspath(directory)!r} names no place. "
            "Give directory= an absolute path."
        ) from None


def read_manifest(directory: str) -> dict[str, Any]:
    path = f"{directory}/{layout.MANIFEST}"
    try:
        with open(path, "rb") as file:
            manifest: dict[str, Any] = json.load(file)
        if manifest["format"] != layout.FORMAT:
            raise ValueError(f"its format is {manifest['format']!r}")
        is_newer = field(manifest, "version", int) > layout.VERSION
        if not is_newer:
            field(manifest, "id", str)
            check_goal(manifest.get("metric"), manifest.get("mode"))
    except (FileNotFoundError, NotADirectoryError):
        raise ExperimentNotFoundError(
            f"{directory} holds no experiment: it has no {layout.MANIFEST}. "
            "Give the folder that trials.run named."
        ) from None
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ExperimentError(f"Cannot read {path} as an experiment of pyobjstore: {error!r}") from None
    if is_newer:
        raise ExperimentError(
            f"{directory} is in format version {manifest['version']}, and this pyobjstore reads up to "
            f"version {layout.VERSION}. Upgrade pyobjstore."
        )
    return manifest


def read_events(directory: str, goal: Goal | None) -> Recorded:
    trials: dict[int, Trial] = {}
    recorded = Recorded([], {}, {}, [])

    def apply(event: dict[str, Any]) -> None:
        kind = field(event, "event", str)
        if kind == "run":
            for unfinished in trials.values():
                if unfinished.status == "running":
                    unfinished.status = "waiting"
        elif kind == "meeting":
            _apply_meeting(event, recorded)
        elif kind in _FIELDS:
            _check(event, {"trial": int, **_FIELDS[kind]})
            number = event["trial"]
            if kind == "config" and number not in trials:
                trials[number] = Trial(directory, number, goal)
            elif number not in trials:
                raise ValueError(f"no earlier line gives the config of trial {number}")
            if kind == "arrived":
                recorded.arrivals[number] = event["step"]
            _apply(event, trials[number])

    path = f"{directory}/{layout.EVENTS}"
    read_lines(path, apply)
    recorded.trials = [trials[number] for number in sorted(trials)]
    if missing := max(trials, default=-1) + 1 - len(trials):
        first = next(number for number in range(len(trials) + 1) if number not in trials)
        others = f" and {missing - 1} more" * (missing > 1)
        recorded.warnings.append(f"{path} has a gap: the records of trial {first}{others} are missing.")
    return recorded


def _check(event: dict[str, Any], kinds: dict[str, Any]) -> None:
    for name, kind in kinds.items():
        field(event, name, kind)
    if event["trial"] < 0:
        raise ValueError("a trial's number cannot be negative")


def _apply_meeting(event: dict[str, Any], recorded: Recorded) -> None:
    for number in field(event, "members", list):
        recorded.arrivals.pop(number, None)
        recorded.heirs.pop(number, None)
    for heir in field(event, "heirs", list):
        _check(heir, _HEIR)
        recorded.heirs[heir["trial"]] = heir


def _apply(event: dict[str, Any], trial: Trial) -> None:
    kind = event["event"]
    if kind == "config":
        apply_config(event, trial)
    elif kind == "started":
        trial.status, trial.attempts = "running", event["attempt"]
    elif kind == "clock":
        trial.seconds = event["seconds"]
    elif kind in ("stopped", "ended"):
        trial.status, trial.seconds, trial.failures = "waiting", event["seconds"], event["failures"]
        trial.error = trial.error or event.get("error")
    if kind == "ended":
        if event["status"] not in FINISHED:
            raise ValueError(f"unknown status {event['status']!r}")
        trial.status, trial.reason, trial._metrics = event["status"], event["reason"], event["metrics"]


def apply_config(event: dict[str, Any], trial: Trial) -> None:
    if event.get("undo"):
        trial._config_events.pop()
        trial.donors.pop()
    else:
        trial._config_events.append(event)
        if event.get("donor") is not None:
            trial.donors.append((event["step"], event["donor"]))
    latest = trial._config_events[-1]
    trial.config_summary = dict(latest["config"])
    trial._config = recorded_config(latest, layout.objects_folder(trial.folder))
