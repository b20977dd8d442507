"""Those who are told of reports and results: the user's callbacks, and TensorBoard. None can end the run."""

from __future__ import annotations

import contextlib
import os
import time
import traceback
from collections import deque
from collections.abc import Callable
from typing import Any

from pyobjstore import InvalidArgumentError
from pyobjstore.trials._configs import snapshot
from pyobjstore.trials._trial import Trial
from pyobjstore.trials._values import flatten, number_at

OnReport = Callable[[Trial, dict[str, Any]], object]
OnFinish = Callable[[Trial], object]


class Observers:
    """Callbacks wait for call_back(), so that no trial waits for its verdict while they run."""

    def __init__(
        self,
        on_report: OnReport | None,
        on_finish: OnFinish | None,
        tensorboard: bool,
        warn: Callable[[str], None],
    ) -> None:
        self._on_report = on_report
        self._on_finish = on_finish
        self._warn = warn
        self._events = _EventFiles(warn) if tensorboard else None
        self.due: deque[tuple[str, Callable[..., object], tuple[Any, ...]]] = deque()

    def reported(self, trial: Trial, step: int, metrics: dict[str, Any]) -> None:
        if self._events:
            self._events.write(trial.folder, step, metrics)
        if self._on_report is not None:
            self.due.append(("on_report", self._on_report, (trial, snapshot(metrics))))

    def left(self, trial: Trial) -> None:
        if self._events:
            self._events.close(trial.folder)

    def finished(self, trial: Trial) -> None:
        if self._on_finish is not None:
            self.due.append(("on_finish", self._on_finish, (trial,)))

    def call_back(self) -> None:
        while self.due:
            name, callback, arguments = self.due.popleft()
            try:
                callback(*arguments)
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                self._warn(f"{name} raised {error!r} at {place.filename}:{place.lineno}. The run goes on.")

    def close(self) -> None:
        if self._events:
            for folder in list(self._events.writers):
                self._events.close(folder)


class _EventFiles:
    """An open file for each trial that has a worker. tensorboardX's SummaryWriter would add a thread each."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        try:
            from tensorboardX.event_file_writer import EventsWriter
            from tensorboardX.proto.event_pb2 import Event
        except ImportError:
            raise InvalidArgumentError(
                "tensorboard=True needs tensorboardX: pip install tensorboardX"
            ) from None
        self._open, self._event = EventsWriter, Event
        self._warn = warn
        self.writers: dict[str, Any] = {}

    def write(self, folder: str, step: int, metrics: dict[str, Any]) -> None:
        event = self._event(step=step, wall_time=time.time())
        flat = flatten(metrics)
        for name in flat:
            if (number := number_at(flat, name)) is not None:
                with contextlib.suppress(OverflowError, ValueError):  # no float, or no UTF-8
                    event.summary.value.add(tag=name, simple_value=float(number))
        try:
            if folder not in self.writers:
                os.makedirs(folder, exist_ok=True)
                # TensorBoard reads a folder's files in the order of their names.
                self.writers[folder] = self._open(f"{folder}/events", f".{time.time_ns()}")
            self.writers[folder].write_event(event)
            self.writers[folder].flush()
        except OSError as error:
            self._warn(f"Cannot write TensorBoard's events ({error.strerror}). The run goes on without some.")
            self.close(folder)

    def close(self, folder: str) -> None:
        if (writer := self.writers.pop(folder, None)) is not None:
            with contextlib.suppress(OSError):
                writer.close()
