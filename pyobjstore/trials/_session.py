"""The trial that this process is running, and the functions that its trainable calls."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import pyobjstore
from pyobjstore import InvalidArgumentError
from pyobjstore._codecs import script
from pyobjstore.trials._messages import Answer, Channel, Question, Recipe, Report, Start, Verdict
from pyobjstore.trials._values import bound_reached, number_at, plain

if TYPE_CHECKING:
    from pathlib import Path

TIME_LIMIT = "time limit"
# A report's longer wait is due to the disk, other trials or a busy driver, and is not the trial's time.
_COUNTED_WAIT_SECONDS = 0.01
_LISTEN_SECONDS = 0.02  # how often reports that wait for nothing look for an order to stop


class StopTrial(BaseException):
    """Unwinds a trainable from inside report(). `except Exception` lets it pass."""


class CurrentTrial(NamedTuple):
    number: int
    attempt: int  # from 1
    step: int  # the reports so far, counting those before the checkpoint that it resumed from
    directory: Path | None  # None on another machine than the driver's


class _Captured(NamedTuple):
    """A report that has yet to be sent."""

    metrics: dict[str, Any] | None
    checkpoint: pyobjstore.Ref[Any] | None
    reason: str | None  # to end the trial with it


class Session:
    """One attempt at one trial. Only that of rank 0 sends its reports."""

    def __init__(
        self, start: Start, recipe: Recipe, channel: Channel, older_threads: set[threading.Thread], rank: int
    ) -> None:
        self.recipe = recipe
        self.rank = rank
        self.checkpoint = start.checkpoint
        self.step = self.checkpoint_step = self.first_step = start.step
        self.reason: str | None = None  # set once the trial must end; empty if the driver knows why
        self.obeyed = self.unwound = self.pruned = False  # as in the message Ended
        # One that an earlier trial left running must not report as this trial.
        self.older_threads = older_threads
        self._start = start._replace(checkpoint=None)
        self._channel = channel
        self._lock = threading.RLock()
        self._unsent: deque[_Captured] = deque()
        self._is_talking = False
        self._serial = 0
        self._listen_at = 0.0
        self._named_paths: list[str] = []  # by the latest checkpoint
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
            if self.rank:
                self.step += 1
                self.reason = "" if final else None
                return self._listen()
            reason = "" if final else self._reason_to_end(values)
            checkpoint = self._store(save(reason is not None)) if save else None
            self._unsent.append(_Captured(values, checkpoint, reason))
            self.flush()

    def save_last(self, state: Any) -> None:
        if state is not None and not self.rank:
            self._unsent.append(_Captured(None, self._store(state), self.reason))
            self.flush()

    def flush(self) -> None:
        """A signal handler may report while its thread talks to the driver. That report then goes next."""
        with self._lock:
            while self._unsent and not self._is_talking:
                self._is_talking = True
                try:
                    if self._unsent:  # a handler may have sent it since the loop's test
                        self._deliver(self._unsent.popleft())
                finally:
                    self._is_talking = False

    def ask(self, question: Question) -> Answer:
        """Unwinds the trial instead, if it is to stop."""
        with self._lock:
            self._is_talking = True
            try:
                self._channel.send(question)
                while self.reason is None and not isinstance(message := self._channel.receive(), Answer):
                    self._obey(message)
            finally:
                self._is_talking = False
            self.flush()
            self.unwind_if_over()
            return cast(Answer, message)

    def unwind_if_over(self) -> None:
        if self.reason is not None and not self._is_talking:
            self.unwound = True
            raise StopTrial

    def lost_path_warning(self) -> str | None:
        for path in self._named_paths:
            if not os.path.exists(path):
                return (
                    f"A checkpoint of trial {self._start.number} names {path}, which no longer exists. "
                    "Only the name was kept. To keep the files, report checkpoint=trials.Files(folder)."
                )
        return None

    def _deliver(self, report: _Captured) -> None:
        if report.metrics is not None:
            if self.reason is not None:
                return
            self.step += 1
            self.reason = report.reason
        last = self.reason is not None
        metric = self.recipe.metric if self.recipe.judged and not last else None
        waits = report.checkpoint is not None or (
            metric is not None and number_at(report.metrics or {}, metric) is not None
        )
        if report.checkpoint is not None:
            self.checkpoint, self.checkpoint_step = report.checkpoint, self.step
        self._serial += 1
        sent_at = time.monotonic()
        self._channel.send(
            Report(report.metrics, report.checkpoint, waits, last, self.seconds(), self._serial)
        )
        if waits:
            # If a signal handler raised while an earlier report waited, that one's verdict comes first.
            while not self._obey(self._channel.receive()):
                pass
        else:
            self._listen()
        self._clock_zero += max(0, time.monotonic() - sent_at - _COUNTED_WAIT_SECONDS)

    def _listen(self) -> None:
        if time.monotonic() >= self._listen_at:
            self._listen_at = time.monotonic() + _LISTEN_SECONDS
            while self.reason is None and self._channel.poll():
                self._obey(self._channel.receive())

    def _obey(self, message: Any) -> bool:
        """Says whether the latest report need wait no longer."""
        if not isinstance(message, Verdict):
            return False
        if message.stop and self.reason is None:
            self.reason, self.obeyed = "", True
        return message.stop or message.serial == self._serial

    def _reason_to_end(self, values: dict[str, Any]) -> str | None:
        limit = self.recipe.time_limit
        is_late = limit is not None and self.seconds() >= limit
        return bound_reached(values, self.recipe.stop) or (TIME_LIMIT if is_late else None)

    def _store(self, state: Any) -> pyobjstore.Ref[Any] | None:
        if state is None:
            return None
        parts = state.values() if type(state) is dict else state if type(state) is tuple else (state,)
        if self._start.directory:
            _refuse_files_around(self._start.directory, parts)
        ref = pyobjstore.put(state)
        self._named_paths = _paths_among(parts)
        return ref


def _refuse_files_around(directory: str, values: Iterable[Any]) -> None:
    from pyobjstore.trials._files import Files  # here, as it would slow the import of this package

    for folder in (os.path.realpath(value.folder) for value in values if type(value) is Files):
        if os.path.commonpath([folder, os.path.realpath(directory)]) == folder:
            raise InvalidArgumentError(
                f"{folder} holds this trial's records, so each checkpoint would contain the earlier ones. "
                "Save to a subfolder, and give Files that."
            )


def _paths_among(values: Iterable[Any]) -> list[str]:
    """Text counts if it is the full path of a file."""
    paths = []
    for value in values:
        if isinstance(value, os.PathLike) or (
            type(value) is str and value[:1] == "/" and os.path.exists(value)
        ):
            with contextlib.suppress(OSError):
                paths.append(os.path.abspath(os.fsdecode(value)))
    return paths


_active: Session | None = None


def _deactivate() -> None:
    global _active
    _active = None


os.register_at_fork(after_in_child=_deactivate)  # a trial's children must not speak on its channel


@contextlib.contextmanager
def activate(session: Session) -> Iterator[None]:
    global _active
    outer, _active = _active, session
    try:
        yield
    finally:
        _active = outer


def active() -> Session | None:
    return _active


def report(metrics: Mapping[str, Any], checkpoint: Any = None) -> None:
    """Record one step of the running trial, and with it any picklable state, or Files, to resume from.

    Both are captured as they are now. If the trial is to stop, this does not return.
    """
    session = _active
    if session is None or (session.older_threads and threading.current_thread() in session.older_threads):
        where = "outside a trial" if session is None else "by a thread that this trial did not start"
        advice = " To train in several processes, give trials.run ranks=." * (session is None)
        warnings.warn(f"trials.report() was called {where}, so nothing is recorded.{advice}", stacklevel=2)
        return
    session.report(metrics, None if checkpoint is None else lambda _: checkpoint)
    session.unwind_if_over()


def report_and_ask(metrics: Mapping[str, Any], checkpoint: Any = None) -> bool:
    """As report(), but gives whether the trial must stop. For a library that can wind itself up."""
    try:
        report(metrics, checkpoint)
    except StopTrial:
        return True
    return False


def folder_to_resume_from(name: str) -> Path | None:
    """The last checkpoint, if it is Files with this one among them, and this attempt has yet to save any."""
    if _active is None or _active.checkpoint_step != _active.first_step:
        return None
    folder = last_checkpoint()
    return folder if hasattr(folder, "joinpath") and folder.joinpath(name).exists() else None


def last_checkpoint() -> Any:
    """A fresh copy of the running trial's latest checkpoint, or None if it has none."""
    with script.reading_records():
        return None if _active is None or _active.checkpoint is None else _active.checkpoint.get()


def current() -> CurrentTrial | None:
    """Which trial this process is running, or None outside one."""
    return None if _active is None else _active.describe()
