"""What the driver needs from a place to run trials. An engine only places workers and carries messages.

    driver                       engine                                worker
    room(), launch()    -->  reserves one trial's resources  -->  serve(channel)
    send(worker, m)     -->  ------------------------------>      channel.receive()
    poll()              <--  <------------------------------      channel.send(m)

Every trial of a run asks for the same resources, so a worker keeps its reservation for life and runs one
trial at a time. It gets a trial only after it has said that it is ready: one that is still waiting for a
place holds no trial up. Searches, retries, time limits, records and checkpoints are the driver's.

Rules for an engine:

1. Messages (_messages.py) arrive in order, each once. They are plain data and Refs, so pickle carries them.
2. A worker may share neither memory nor files with the driver. Then `shares_files` is false, and its output
   comes as messages.
3. A sender keeps a message's Refs until it has been answered, so an engine need not. Before poll() gives a
   Report, its checkpoint, or a pointer to its upload, must be held in the driver's own store: it counts
   only then. Fetch it outside poll(); if that fails, the worker is Lost.
4. Only the constructor and close() may wait long. The driver makes all calls from one thread, never with a
   KeyboardInterrupt inside one but the constructor, and must get control back to stop within two seconds.
5. Workers end when the driver does, even by SIGKILL.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pyobjstore.trials._engines.resources import Amounts
from pyobjstore.trials._folder.mirror import Mirror

EXIT_SECONDS = 5.0  # for a dismissed worker's atexit handlers and threads


@dataclass(frozen=True)
class EngineSettings:
    """`request` and `total` are validated, in the integer units of resources.py (see its `natural`)."""

    request: Amounts  # of one trial; has no zeros
    total: Amounts  # what the user says exists, over what is detected; often empty
    warn: Callable[[str], None]  # tells the user, once for each text; call it from the driver's thread
    options: Mapping[str, Any] = field(default_factory=dict)  # run(engine_options=...)
    mirror: Mirror | None = None  # of sync_to

    def point_out_unused(self, gpus: int, place: str) -> None:
        if gpus and "gpu" not in self.request and self.total.get("gpu") != 0:
            self.warn(
                f"{place} has {gpus} GPU{'s' * (gpus > 1)}, but trials ask for none and so see none. "
                "Pass resources={'gpu': 1}, or a fraction, to use them."
            )


class Interrupted(BaseException):
    """A signal's way out of whatever the driver's thread was doing."""


class Lost(NamedTuple):
    """The last event of a worker that ended without being dismissed."""

    reason: str  # a sentence, which becomes the error of the trial that it was running
    blameless: bool = False  # its machine went away: the trial is retried without using up max_failures


class Engine(abc.ABC):
    """Made as `Engine(settings)`, before anything is stored, pickled or written.

    The constructor raises ResourceError for a request that can never be met (`resources.require`), and
    InvalidArgumentError for an option that it does not know. It cleans up after itself if it raises.
    """

    shares_files = False  # whether workers can append to files in the experiment's folder

    @abc.abstractmethod
    def room(self) -> bool:
        """Whether a further worker is worth launching now. Called very often, so it must be cheap.

        It may change as machines join and leave. While it is false and no worker exists, the driver waits.
        """

    @abc.abstractmethod
    def launch(self) -> Hashable:
        """Start a process that calls `_worker.loop.serve(channel)`, and return a new key for it at once.

        The process sees only its own GPUs, and has `resources.thread_count(request)` threads.
        """

    @abc.abstractmethod
    def send(self, worker: Hashable, message: Any) -> None:
        """Never raises for a dead worker: poll() gives Lost."""

    @abc.abstractmethod
    def poll(self, timeout: float) -> list[tuple[Hashable, Any]]:
        """(worker, message or Lost) pairs. Waits up to `timeout` for one; may return early with none.

        It should return early when room() has become true.
        """

    def work(self, turn: Callable[[], None]) -> None:  # noqa: B027
        """For an engine whose worker is the driver's own thread: run a trial, if one was sent.

        Meanwhile `turn()` lets the driver deal with its messages. The trial ends with whatever that raises.
        """

    @abc.abstractmethod
    def dismiss(self, worker: Hashable, *, kill: bool = False) -> None:
        """End a worker without waiting: an idle one by EOFError, or with `kill` one in any state.

        Its resources are free once its process is gone. The driver ignores its later events, and does not
        dismiss a worker that is Lost.
        """

    @abc.abstractmethod
    def close(self, *, hurry: bool = False) -> None:
        """End every worker and release everything. With `hurry`, within a second."""
