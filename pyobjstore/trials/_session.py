"""The trial that this process is running, and the functions that its trainable calls."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import pyobjstore
from pyobjstore import InvalidArgumentError
from pyobjstore._codecs import script
from pyobjstore.trials._messages import Recipe, Report, Start, Verdict
from pyobjstore.trials._values import number_at, plain

if TYPE_CHECKING:
    from pathlib import Path

TIME_LIMIT = "time limit"
# A report's longer wait is due to the disk, other trials or a busy driver, and is not the trial's time.
_COUNTED_WAIT_SECONDS = 0.01


class StopTrial(BaseException):
    """Unwinds a trainable from inside report(). `except Exception` lets it pass."""


class CurrentTrial(NamedTuple):
    number: int
    attempt: int  # from 1
    step: int  # the reports so far, counting those before the checkpoint that it resumed from
    directory: Path | None  # None on another machine than the driver's


class Session:
    """One attempt at one trial."""

    def __init__(
        self,
        start: Start,
        recipe: Recipe,
        send: Callable[[Any], None],
        receive: Callable[[], Verdict],
        older_threads: set[threading.Thread],
    ) -> None:
        self.recipe = recipe
        self.checkpoint = start.checkpoint
        self.step = self.checkpoint_step = start.step
        self.reason: str | None = None  # set once the trial must end; empty if the driver knows why
        self._start = start._replace(checkpoint=None)
        self._send = send
        self._receive = receive
        self._lock = threading.RLock()
        # One that an earlier trial left running must not report as this trial.
        self.older_threads = older_threads
        self._clock_zero = time.monotonic() - start.seconds

    def seconds(self) -> float:
        """For which the trial has run, over all its attempts."""
        return time.monotonic() - self._clock_zero

    def describe(self) -> CurrentTrial:
        from pathlib import Path  # here, as it would slow the start of every worker

        folder = self._start.directory
        return CurrentTrial(
            self._start.number, self._start.attempt, self.step, Path(folder) if folder else None
        )

    def report(
        self, metrics: object, save: Callable[[bool], Any] | None = None, *, final: bool = False
    ) -> None:
        """`save(is_last)` gives the checkpoint that goes with this report, or None."""
        if not isinstance(metrics, Mapping):
            raise InvalidArgumentError(
                f"A report must be a dict such as {{'loss': 0.1}}, not a {type(metrics).__name__}."
            )
        values = plain(metrics)
        with self._lock:
            if self.reason is not None:
                return
            reason = "" if final else self._reason_to_end(values)
            checkpoint = _store(save(reason is not None)) if save else None
            self.step += 1
            self.reason = reason
            self._deliver(values, checkpoint)

    def save_last(self, state: Any) -> None:
        if state is not None:
            self._deliver(None, _store(state))

    def _deliver(self, values: dict[str, Any] | None, checkpoint: pyobjstore.Ref[Any] | None) -> None:
        last = self.reason is not None
        waits = checkpoint is not None or (self.recipe.judged and not last)
        sent_at = time.monotonic()
        self._send(Report(values, checkpoint, waits, last, self.seconds()))
        if checkpoint is not None:
            self.checkpoint, self.checkpoint_step = checkpoint, self.step
        if waits:
            verdict = self._receive()
            if verdict.stop and not last:
                self.reason = ""
        self._clock_zero += max(0, time.monotonic() - sent_at - _COUNTED_WAIT_SECONDS)

    def _reason_to_end(self, values: dict[str, Any]) -> str | None:
        for key, bound in self.recipe.stop.items():
            value = number_at(values, key)
            if value is not None and value >= bound:
                return f"{key} reached {bound}"
        limit = self.recipe.time_limit
        return TIME_LIMIT if limit is not None and self.seconds() >= limit else None


def _store(state: Any) -> pyobjstore.Ref[Any] | None:
    return None if state is None else pyobjstore.put(state)


_active: Session | None = None


def _deactivate() -> None:
    global _active
    _active = None


os.register_at_fork(after_in_child=_deactivate)  # a trial's children must not speak on its channel


@contextlib.contextmanager
def activate(session: Session) -> Iterator[None]:
    global _active
    _active = session
    try:
        yield
    finally:
        _deactivate()


def report(metrics: Mapping[str, Any], checkpoint: Any = None) -> None:
    """Record one step of the running trial, and with it any picklable state to resume from.

    Both are captured as they are now. If the trial is to stop, this does not return.
    """
    session = _active
    if session is None or (session.older_threads and threading.current_thread() in session.older_threads):
        where = "outside a trial" if session is None else "by a thread that this trial did not start"
        warnings.warn(f"trials.report() was called {where}, so nothing is recorded.", stacklevel=2)
        return
    session.report(metrics, None if checkpoint is None else lambda _: checkpoint)
    if session.reason is not None:
        raise StopTrial


def last_checkpoint() -> Any:
    """A fresh copy of the running trial's latest checkpoint, or None if it has none."""
    with script.reading_records():
        return None if _active is None or _active.checkpoint is None else _active.checkpoint.get()


def current() -> CurrentTrial | None:
    """Which trial this process is running, or None outside one."""
    return None if _active is None else _active.describe()
