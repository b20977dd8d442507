"""Requests to a running experiment, as files in its folder. Whoever may write there may steer it.

The asker writes NAME.request. The run takes it by deleting it, and writes NAME.answer. The asker withdraws
it by deleting it too, so a request is never both withdrawn and obeyed.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import time
from collections.abc import Callable
from typing import Any

from pyobjstore import InvalidArgumentError
from pyobjstore.errors import ExperimentError
from pyobjstore.trials._folder import lock
from pyobjstore.trials._folder.files import write_whole
from pyobjstore.trials._folder.jsonl import encode_line
from pyobjstore.trials._folder.layout import REQUESTS

_REQUEST, _ANSWER = ".request", ".answer"
_POLL_SECONDS = 0.02


def ask(directory: str, request: dict[str, Any]) -> int:
    """Waits for the run to obey, and gives the number of the trial concerned."""
    stem = f"{directory}/{REQUESTS}/{time.time_ns()}-{os.urandom(4).hex()}"
    try:
        while True:
            is_running = lock.is_held(directory)  # first, since a run may answer and then end
            with contextlib.suppress(FileNotFoundError), open(stem + _ANSWER, "rb") as file:
                answer = json.load(file)
                break
            if not is_running:
                raise ExperimentError(
                    f"The experiment in {directory} is not running, so it cannot be steered."
                )
            if request:
                write_whole(stem + _REQUEST, encode_line(request))
                request = {}
            time.sleep(_POLL_SECONDS)
    finally:
        for suffix in (_REQUEST, _ANSWER):
            with contextlib.suppress(OSError):
                os.unlink(stem + suffix)
    if "error" in answer:
        raise InvalidArgumentError(answer["error"])
    return int(answer["trial"])


def serve(directory: str, obey: Callable[[Any], int]) -> None:
    """Answers the waiting requests, oldest first. `obey` gives a trial's number, or raises to refuse."""
    try:
        names = sorted(name for name in os.listdir(f"{directory}/{REQUESTS}") if name.endswith(_REQUEST))
    except OSError:
        return
    for name in names:
        path = f"{directory}/{REQUESTS}/{name}"
        try:
            with open(path, "rb") as file:
                text = file.read()
            os.unlink(path)
        except OSError:
            continue
        try:
            answer: dict[str, Any] = {"trial": obey(json.loads(text))}
        except Exception as error:
            answer = {"error": str(error)}
        with contextlib.suppress(OSError):
            write_whole(path.removesuffix(_REQUEST) + _ANSWER, encode_line(answer))


def discard(directory: str) -> None:
    """What was asked of an earlier run is not for this one."""
    shutil.rmtree(f"{directory}/{REQUESTS}", ignore_errors=True)
