"""The engine for one machine: as many of the Executor's workers as fit."""

from __future__ import annotations

import selectors
import time
from collections import Counter
from collections.abc import Hashable
from typing import Any, cast

from pyobjstore import InvalidArgumentError, WorkerDiedError
from pyobjstore._tasks.workers import Launcher, Worker
from pyobjstore.limits import cpu_count, memory_limit
from pyobjstore.trials import _rerun
from pyobjstore.trials._engines import gpus
from pyobjstore.trials._engines.interface import EXIT_SECONDS, Engine, EngineSettings, Lost
from pyobjstore.trials._engines.resources import UNIT, how_many_fit, require, thread_count
from pyobjstore.trials._worker import loop


class LocalEngine(Engine):
    shares_files = True

    def __init__(self, settings: EngineSettings) -> None:
        if settings.options:
            raise InvalidArgumentError(f"engine='local' takes no engine_options, but got {settings.options}.")
        declared = settings.total.get("gpu")
        devices = gpus.usable_devices(None if declared is None else declared // UNIT)
        detected = {"cpu": cpu_count() * UNIT, "gpu": len(devices) * UNIT, "memory": memory_limit() * UNIT}
        total = {**detected, **settings.total}
        require(settings.request, total)
        settings.point_out_unused(len(devices), "This machine")
        self._capacity = max(1, how_many_fit(settings.request, total))
        self._gpus_each = -(-settings.request.get("gpu", 0) // UNIT)
        self._gpu_users = Counter(dict.fromkeys(devices, 0))
        self._workers: dict[Worker, list[str]] = {}  # with their GPUs
        self._leaving: dict[Worker, float] = {}
        self._selector = selectors.PollSelector()
        self._launcher = Launcher([loop.__name__], threads=thread_count(settings.request), learn_imports=True)

    def room(self) -> bool:
        return len(self._workers) < self._capacity

    def launch(self) -> Worker:
        # The emptiest devices first: trials share one only when they must.
        devices = sorted(self._gpu_users, key=self._gpu_users.__getitem__)[: self._gpus_each]
        worker = self._launcher.start(loop.serve, env={gpus.VARIABLE: ",".join(devices)})
        self._workers[worker] = devices
        self._gpu_users.update(devices)
        self._selector.register(worker, selectors.EVENT_READ)
        return worker

    def send(self, worker: Hashable, message: Any) -> None:
        if isinstance(worker, Worker) and worker in self._workers:
            worker.send(message)

    def poll(self, timeout: float) -> list[tuple[Hashable, Any]]:
        events: list[tuple[Hashable, Any]] = []
        for key, _ in self._selector.select(timeout):
            worker = cast(Worker, key.fileobj)
            try:
                events.append((worker, worker.receive()))
            except WorkerDiedError as error:
                events.append((worker, Lost(_rerun.explain(worker, error))))
                self._remove(worker)
        for worker in [worker for worker, deadline in self._leaving.items() if deadline < time.monotonic()]:
            self._remove(worker)
        return events

    def dismiss(self, worker: Hashable, *, kill: bool = False) -> None:
        if isinstance(worker, Worker) and worker in self._workers:
            if kill:
                self._remove(worker)
            else:
                worker.dismiss()
                self._leaving[worker] = time.monotonic() + EXIT_SECONDS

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
        self._gpu_users.subtract(self._workers.pop(worker))
