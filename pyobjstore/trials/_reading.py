"""An experiment's records, read back. It may be running, finished or killed."""

from __future__ import annotations

import base64
import json
import os
from typing import Any

from pyobjstore.errors import ExperimentError, ExperimentNotFoundError
from pyobjstore.trials._configs import SavedConfig
from pyobjstore.trials._folder import layout, lock
from pyobjstore.trials._folder.jsonl import read_lines
from pyobjstore.trials._results import Results
from pyobjstore.trials._trial import FINISHED, Trial


def load(directory: str | os.PathLike[str]) -> Results:
    """The experiment in a folder, as it is now. Nothing is unpickled until a config or checkpoint is used."""
    folder = absolute(directory)
    manifest = read_manifest(folder)
    running = lock.is_held(folder)  # before the events, lest a run that ends meanwhile look killed
    trials = read_trials(folder)
    for trial in trials:
        if trial.status not in FINISHED and not running:
            trial.status = "interrupted"
    return Results(folder, trials, manifest.get("metric"), manifest.get("mode"), running)


def absolute(directory: str | os.PathLike[str]) -> str:
    return os.path.abspath(os.path.expanduser(directory))


def read_manifest(directory: str) -> dict[str, Any]:
    path = f"{directory}/{layout.MANIFEST}"
    try:
        with open(path, "rb") as file:
            manifest: dict[str, Any] = json.load(file)
        if manifest["format"] != layout.FORMAT:
            raise ValueError(f"its format is {manifest['format']!r}")
        is_newer = manifest["version"] > layout.VERSION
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


def read_trials(directory: str) -> list[Trial]:
    trials: dict[int, Trial] = {}

    def apply(event: dict[str, Any]) -> None:
        kind = event["event"]
        if kind == "run":
            for unfinished in trials.values():
                if unfinished.status == "running":
                    unfinished.status = "waiting"
            return
        number = event["trial"]
        if kind == "config" and number not in trials:
            trials[number] = Trial(directory, number)
        _apply(event, trials[number], directory)

    read_lines(f"{directory}/{layout.EVENTS}", apply)
    return list(trials.values())


def _apply(event: dict[str, Any], trial: Trial, directory: str) -> None:
    kind = event["event"]
    trial.seconds = event.get("seconds", trial.seconds)
    if kind == "config":
        apply_config(event, trial, directory)
    elif kind == "started":
        trial.status, trial.attempts = "running", event["attempt"]
    elif kind == "stopped":
        trial.status, trial.failures = "waiting", event["failures"]
        trial.error = trial.error or event.get("error")
    elif kind == "ended":
        if event["status"] not in FINISHED:
            raise ValueError(f"unknown status {event['status']!r}")
        trial.status, trial.reason, trial._metrics = event["status"], event["reason"], dict(event["metrics"])
        trial.failures = event["failures"]
        trial.error = trial.error or event.get("error")


def apply_config(event: dict[str, Any], trial: Trial, directory: str) -> None:
    if event.get("undo"):
        trial._config_events.pop()
        trial.donors.pop()
    else:
        trial._config_events.append(event)
        if "donor" in event:
            trial.donors.append((event["step"], event["donor"]))
    latest = trial._config_events[-1]
    trial._config = trial.config_summary = dict(latest["config"])
    if "pickle" in latest:
        paths = [f"{directory}/{layout.OBJECTS}/{os.path.basename(name)}" for name in latest["objects"]]
        trial._config = SavedConfig(base64.b64decode(latest["pickle"]), paths)
