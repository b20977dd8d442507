"""The engine for one machine: the Executor's workers, placed by a ledger."""

from __future__ import annotations

import selectors
import time
from collections.abc import Hashable
from typing import Any, cast

from pyobjstore import InvalidArgumentError, WorkerDiedError, share
from pyobjstore.limits import cpu_count, memory_limit
from pyobjstore.trials import _gpus, _worker
from pyobjstore.trials._engine import Engine, EngineSettings, Lost
from pyobjstore.trials._resources import UNIT, Grant, Ledger, require, thread_count
from pyobjstore.workers import Launcher, Worker

_EXIT_SECONDS = 5.0  # for a dismissed worker's atexit handlers and threads


class LocalEngine(Engine):
    shares_files = True

    def __init__(self, settings: EngineSettings) -> None:
        if settings.options:
            raise InvalidArgumentError(f"engine='local' takes no engine_options, but got {settings.options}.")
        declared = settings.total.get("gpu")
        devices = _gpus.usable_devices(None if declared is None else declared // UNIT)
        detected = {"cpu": cpu_count() * UNIT, "gpu": len(devices) * UNIT, "memory": memory_limit() * UNIT}
        total = {**detected, **settings.total}
        require(settings.request, total)
        if devices and "gpu" not in settings.request:
            settings.warn(
                f"This machine has {len(devices)} GPU{'s' * (len(devices) > 1)}, but trials ask for none and "
                "so see none. Pass resources={'gpu': 1}, or a fraction, to use them."
            )
        # Trials that ask for nothing would otherwise all start at once.
        self._request = settings.request or {"cpu": min(UNIT, total["cpu"])}
        self._ledger = Ledger(total, devices)
        self._grants: dict[Worker, Grant] = {}
        self._leaving: dict[Worker, float] = {}
        self._has_room = True
        self._selector = selectors.PollSelector()
        preload = [_worker.__name__, share.__module__]
        self._launcher = Launcher(preload, threads=thread_count(self._request), learn_imports=True)

    def room(self) -> bool:
        return self._has_room

    def launch(self) -> Worker:
        grant = self._ledger.take(self._request)
        assert grant is not None
        worker = self._launcher.start(_worker.serve, env={_gpus.VARIABLE: ",".join(grant.gpus)})
        self._grants[worker] = grant
        self._selector.register(worker, selectors.EVENT_READ)
        self._has_room = self._ledger.find(self._request) is not None
        return worker

    def send(self, worker: Hashable, message: Any) -> None:
        if isinstance(worker, Worker) and worker in self._grants:
            worker.send(message)

    def poll(self, timeout: float) -> list[tuple[Hashable, Any]]:
        events: list[tuple[Hashable, Any]] = []
        for key, _ in self._selector.select(timeout):
            worker = cast(Worker, key.fileobj)
            try:
                events.append((worker, worker.receive()))
            except WorkerDiedError as error:
                events.append((worker, Lost(str(error))))
                self._remove(worker)
        for worker in [worker for worker, deadline in self._leaving.items() if deadline < time.monotonic()]:
            self._remove(worker)
        return events

    def dismiss(self, worker: Hashable, *, kill: bool = False) -> None:
        if isinstance(worker, Worker) and worker in self._grants:
            if kill:
                self._remove(worker)
            else:
                worker.dismiss()
                self._leaving[worker] = time.monotonic() + _EXIT_SECONDS

    def close(self, *, hurry: bool = False) -> None:
        try:
            while self._leaving and not hurry:
                self.poll(0.1)
        finally:
            self._launcher.close()
            self._selector.close()

    def _remove(self, worker: Worker) -> None:
        """Its resources are free only now that its process, and so its GPU memory, is gone."""
        self._selector.unregister(worker)
        worker.kill()
        self._leaving.pop(worker, None)
        self._ledger.release(self._grants.pop(worker))
        self._has_room = True
