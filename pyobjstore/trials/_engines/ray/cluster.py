"""Joining or starting a Ray cluster, and reading its table of nodes. Ray alone decides what runs where."""

from __future__ import annotations

import contextlib
import logging
import math
import signal
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import ray

from pyobjstore.trials._engines.resources import UNIT, Amounts, describe, how_many_fit, natural

_RAY_NAMES = {"cpu": "CPU", "gpu": "GPU"}
_RAY_STEP = UNIT // 10_000  # Ray counts in these
_WATCH_SECONDS = 0.5

_log = logging.getLogger("pyobjstore.trials")
_joining = threading.Lock()
_runs = 0  # that use the connection which this module made


class Connection:
    """The program's own connection to Ray if it has one, else one for as long as runs need it."""

    hurry = False  # whether `close` leaves the seconds that a local cluster takes to stop to a thread

    def __init__(self, total: Amounts, init_options: Mapping[str, Any]) -> None:
        global _runs
        with _joining:
            self._is_ours = _runs > 0 or not ray.is_initialized()
            if not ray.is_initialized():
                _init(total, init_options)
            _runs += self._is_ours

    def close(self) -> None:
        if self._is_ours and self.hurry:
            threading.Thread(target=_leave, name="trials-ray-shutdown", daemon=False).start()
        elif self._is_ours:
            _leave()


def _leave() -> None:
    global _runs
    with _joining:
        _runs -= 1
        if not _runs:
            with _sigterm_kept():
                ray.shutdown()


def _init(total: Amounts, options: Mapping[str, Any]) -> None:
    options = {"include_dashboard": False, "log_to_driver": False, "logging_level": "WARNING", **options}
    declared = natural(total)
    sizes = {
        "num_cpus": math.ceil(declared.pop("cpu")) if "cpu" in declared else None,
        "num_gpus": declared.pop("gpu", None),
        "_memory": declared.pop("memory", None),
        "resources": declared or None,
    }
    with _sigterm_kept():
        try:
            ray.init(**{**sizes, **options})
        except ValueError as error:
            if "existing cluster" not in str(error):  # whose sizes are not ours to set
                raise
            ray.init(**options)


@contextlib.contextmanager
def _sigterm_kept() -> Iterator[None]:
    """Ray takes the signal over, but the run needs it to stop in good order."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def read_nodes() -> list[Amounts]:
    """What each living node has. A resource that the table leaves out is zero."""
    ours = {theirs: name for name, theirs in _RAY_NAMES.items()}
    return [
        {
            ours.get(name, name): round(amount * 10_000) * _RAY_STEP
            for name, amount in (node.get("Resources") or {}).items()
        }
        for node in ray.nodes()
        if node.get("Alive")
    ]


class Cluster:
    """How many trials the cluster could hold, kept current by a thread, since asking Ray can take long."""

    def __init__(self, request: Amounts, total: Amounts) -> None:
        self.nodes = read_nodes()
        # What `total` adds to the cluster, such as a licence, belongs to no node: `limit` alone counts it.
        self.request = {
            name: max(amount - amount % _RAY_STEP, _RAY_STEP)
            for name, amount in request.items()
            if name in _RAY_NAMES or name not in total or any(name in node for node in self.nodes)
        }
        self.limit = min(
            (total[name] // request[name] for name in request if name in total), default=math.inf
        )
        self.capacity = self._count(self.nodes)
        self._closed = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="trials-ray-nodes", daemon=True)
        with contextlib.suppress(RuntimeError):  # without a thread, the run keeps to the nodes of now
            self._watcher.start()

    def actor_options(self) -> dict[str, Any]:
        amounts = natural(self.request)
        return {
            "num_cpus": amounts.pop("cpu", 0),
            "num_gpus": amounts.pop("gpu", 0),
            "memory": amounts.pop("memory", None),
            "resources": amounts,
            "enable_task_events": False,  # Ray would record every message for its dashboard
        }

    def shortage(self) -> str:
        most = {name: max((node.get(name, 0) for node in self.nodes), default=0) for name in self.request}
        return (
            f"Each trial asks for {describe(self.request)}, but no node of the Ray cluster has that now "
            f"({len(self.nodes)} alive, with at most {describe(most)} each)."
        )

    def close(self) -> None:
        self._closed.set()
        if self._watcher.is_alive():
            self._watcher.join(0.2)

    def _count(self, nodes: list[Amounts]) -> int:
        return sum(how_many_fit(self.request, node) for node in nodes)

    def _watch(self) -> None:
        # Any call would connect again if the program has shut Ray down.
        while not self._closed.wait(_WATCH_SECONDS) and ray.is_initialized():
            try:
                self.nodes = read_nodes()
            except Exception as error:
                _log.debug("Ray's table of nodes cannot be read just now: %s", error)
            self.capacity = self._count(self.nodes)
