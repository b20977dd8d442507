"""Ctrl-C and SIGTERM, held back until the records are in order."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any, NoReturn

from pyobjstore.trials._engines.interface import Interrupted

_STUCK_SECONDS = 3.0


class Signals:
    """A signal only sets `received`, except inside interruptible(), where it raises Interrupted."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._received_at = 0.0
        self._previous: dict[int, Any] = {}
        self._interruptible = False

    def __enter__(self) -> Signals:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _handle(self, number: int, _: object) -> None:
        if self.received is None:
            self.received, self._received_at = number, time.monotonic()
        # A repeated signal is the way out of a driver that is stuck elsewhere, on a dead mount say.
        if self._interruptible or time.monotonic() > self._received_at + _STUCK_SECONDS:
            self._interruptible = False
            raise Interrupted

    def deadline(self, seconds: float) -> float | None:
        """The time so long after the signal, if there has been one."""
        return None if self.received is None else self._received_at + seconds

    def check(self) -> None:
        if self.received is not None:
            raise Interrupted

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """For users' code and large copies, which can take long and leave no record half made."""
        self._interruptible = True
        try:
            self.check()
            yield
        finally:
            self._interruptible = False

    @contextlib.contextmanager
    def held_back(self) -> Iterator[None]:
        """For the driver's own work inside an interruptible block."""
        self._interruptible = False
        yield
        self._interruptible = True
        self.check()

    def pass_on(self, message: str) -> NoReturn:
        """Give the program's own handler its turn. Whatever that does, run() does not return."""
        assert self.received is not None
        handler = self._previous[self.received]
        if callable(handler) and handler is not signal.default_int_handler:
            handler(self.received, None)
        if self.received == signal.SIGINT:
            raise KeyboardInterrupt(message) from None
        raise SystemExit(128 + self.received) from None
