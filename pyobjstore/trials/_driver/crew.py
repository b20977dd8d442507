"""The workers of a run: starting, idle or busy with a trial."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

from pyobjstore import WorkerDiedError
from pyobjstore.trials._driver.live import LiveTrial
from pyobjstore.trials._engines.interface import Engine, Lost
from pyobjstore.trials._messages import Ready

_FALSE_STARTS = 10  # workers in a row that may die before they are ready


class Crew:
    def __init__(self, engine: Engine, limit: int | None, reuse: bool) -> None:
        self.engine = engine
        self.starting: set[Hashable] = set()
        self.idle: list[Hashable] = []
        self.busy: dict[Hashable, LiveTrial] = {}
        self.largest = 0
        self._limit = limit
        self._reuse = reuse
        self._false_starts = 0

    def __len__(self) -> int:
        return len(self.starting) + len(self.idle) + len(self.busy)

    def can_grow(self) -> bool:
        return (self._limit is None or len(self) < self._limit) and self.engine.room()

    def grow(self) -> None:
        self.starting.add(self.engine.launch())
        self.largest = max(self.largest, len(self))

    def assign(self, live: LiveTrial) -> None:
        live.worker = self.idle.pop()
        self.busy[live.worker] = live

    def release(self, live: LiveTrial, *, clean: bool) -> None:
        """A failed trial may have left its process in any state, so only a clean one is reused."""
        worker = self.detach(live)
        if clean and self._reuse:
            self.idle.append(worker)
        else:
            self.engine.dismiss(worker)

    def detach(self, live: LiveTrial) -> Hashable:
        worker, live.worker = live.worker, None
        del self.busy[worker]
        return worker

    def dismiss_idle(self) -> None:
        while self.idle:
            self.engine.dismiss(self.idle.pop())

    def events(self, timeout: float) -> Iterator[tuple[LiveTrial, Any]]:
        """The messages that concern a trial. Those of other workers are dealt with here."""
        for worker, message in self.engine.poll(timeout):
            if worker in self.busy:
                yield self.busy[worker], message
            elif worker in self.starting and isinstance(message, Ready):
                self.starting.remove(worker)
                self.idle.append(worker)
                self._false_starts = 0
            elif worker in self.starting and isinstance(message, Lost):
                self.starting.remove(worker)
                self._false_starts += not message.blameless
                if self._false_starts > _FALSE_STARTS + 2 * self.largest:
                    raise WorkerDiedError(f"Workers keep dying before they are ready. {message.reason}")
            elif worker in self.idle and isinstance(message, Lost):
                self.idle.remove(worker)
