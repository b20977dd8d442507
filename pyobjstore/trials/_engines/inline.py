"""The engine for debugging: one trial at a time, on the thread that called run(), with its terminal."""

from __future__ import annotations

import bdb
import itertools
import os
import time
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

from pyobjstore import InvalidArgumentError
from pyobjstore.trials import _rerun
from pyobjstore.trials._engines.interface import Engine, EngineSettings, Interrupted
from pyobjstore.trials._messages import Begun, Ready, Start, Verdict
from pyobjstore.trials._worker.attempt import attempt

_IDLE_SECONDS = 0.001


class _DriverEnded(BaseException):
    """Carries the driver's error out through the trainable, which might catch the error itself."""


class _Channel:
    """The trial's end. Where a worker would wait for the driver, this lets the driver take a turn."""

    def __init__(self, post: Callable[[Any], None], inbox: deque[Any], turn: Callable[[], None]) -> None:
        self._post = post
        self._inbox = inbox
        self._turn = turn

    def send(self, message: Any) -> None:
        self._post(message)
        self._take_turn()

    def poll(self, timeout: float = 0) -> bool:
        return bool(self._inbox)

    def receive(self) -> Any:
        while not self._inbox:
            self._take_turn()
        return self._inbox.popleft()

    def _take_turn(self) -> None:
        try:
            self._turn()
        except Exception as error:
            raise _DriverEnded(error) from None


class InlineEngine(Engine):
    shares_files = True

    def __init__(self, settings: EngineSettings) -> None:
        if settings.options:
            raise InvalidArgumentError(
                f"engine='inline' takes no engine_options, but got {settings.options}."
            )
        self._numbers = itertools.count()
        self._worker: int | None = None
        self._start: Start | None = None
        self._events: list[tuple[Hashable, Any]] = []
        self._inbox: deque[Any] = deque()
        self._is_working = False
        self._outer_mark = os.environ.get(_rerun.VARIABLE)
        _rerun.mark(is_worker=False)

    def room(self) -> bool:
        return self._worker is None and not self._is_working

    def launch(self) -> int:
        self._worker = next(self._numbers)
        self._events.append((self._worker, Ready()))
        return self._worker

    def send(self, worker: Hashable, message: Any) -> None:
        if isinstance(message, Start):
            self._start = message
            self._inbox.clear()  # a verdict may have come too late for the last trial
        else:
            self._inbox.append(message)

    def poll(self, timeout: float) -> list[tuple[Hashable, Any]]:
        if not self._events and self._start is None:
            time.sleep(min(timeout, _IDLE_SECONDS))
        events, self._events = self._events, []
        return events

    def work(self, turn: Callable[[], None]) -> None:
        start, self._start, worker = self._start, None, self._worker
        if start is None:
            return
        channel = _Channel(lambda message: self._events.append((worker, message)), self._inbox, turn)
        self._is_working = True
        try:
            channel.send(Begun())
            ended = attempt(start, channel, passed_on=(_DriverEnded, Interrupted, bdb.BdbQuit))
        except _DriverEnded as carrier:
            raise carrier.args[0] from carrier.args[0].__cause__
        finally:
            self._is_working = False
        self._events.append((worker, ended))

    def dismiss(self, worker: Hashable, *, kill: bool = False) -> None:
        self._worker = self._start = None
        if self._is_working:  # it cannot be killed
            self._inbox.append(Verdict(stop=True))

    def close(self, *, hurry: bool = False) -> None:
        os.environ.pop(_rerun.VARIABLE, None)
        if self._outer_mark is not None:
            os.environ[_rerun.VARIABLE] = self._outer_mark
