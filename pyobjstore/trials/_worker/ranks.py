"""A trial that is several processes. Its worker starts them, and to the driver it is still one worker.

    driver <--> worker <--> rank 0       reports, and hears the verdicts
                       <--> rank 1, ...  are only told when to stop

The ranks are new for every attempt, and import their libraries themselves, since those read RANK at import.
"""

from __future__ import annotations

import os
import re
import select
import socket
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from pyobjstore import WorkerDiedError
from pyobjstore._tasks.workers import Launcher, Worker
from pyobjstore.trials import _rerun
from pyobjstore.trials._messages import Answer, Channel, Ended, Output, Question, Report, Start, Verdict

_POLL_SECONDS = 0.02
_AFTER_STOP_SECONDS = 5.0  # for the other ranks to come to their next report, or fail without rank 0
_AFTER_FAILURE_SECONDS = 1.0  # for the rank that caused it to say so
_EXIT_SECONDS = 5.0
# How gloo, torch's store and Group say that another rank has gone.
_CONSEQUENCE = re.compile(r"(closed|reset) by peer|Broken pipe|DistNetworkError|errors\.WorkerDiedError")


class Ranks:
    def __init__(self, serve: Callable[[Channel, Start, int], None]) -> None:
        self._serve = serve
        self._launcher: Launcher | None = None

    def run(self, start: Start, channel: Channel) -> Ended:
        if self._launcher is None:
            threads = max(1, int(os.environ.get("OMP_NUM_THREADS", 1)) // start.ranks)
            self._launcher = Launcher([self._serve.__module__], threads=threads)
        reservation = _reserve_port()
        variables = _variables(start, *reservation.getsockname())
        processes: list[Worker] = []
        try:
            for rank in range(start.ranks):
                own = dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank))
                processes.append(self._launcher.start(self._serve, start, rank, env=variables | own))
            return _Relay(processes, channel, start.seconds).run()
        finally:
            reservation.close()
            deadline = time.monotonic() + _EXIT_SECONDS
            for process in processes:
                process.close(deadline - time.monotonic())

    def close(self) -> None:
        if self._launcher is not None:
            self._launcher.close()


def _reserve_port() -> socket.socket:
    """Rank 0 listens only after its imports. Meanwhile the kernel must not give the port to another trial.

    This socket never listens, so one that asks for its port by number, with SO_REUSEADDR as torch's, gets it.
    """
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    return reservation


def _variables(start: Start, address: str, port: int) -> dict[str, str]:
    """Those that torchrun sets, and one that keeps the names of this trial's Groups to itself."""
    run_id = os.urandom(8).hex()
    return {
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(start.ranks)),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": "default",
        "MASTER_ADDR": address,
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", "lo"),
        "TORCHELASTIC_RUN_ID": run_id,
        "TORCHELASTIC_RESTART_COUNT": str(start.attempt - 1),
        "TORCHELASTIC_USE_AGENT_STORE": "False",
        "_PYOBJSTORE_GROUP_SCOPE": run_id,
    }


class _Relay:
    """Passes messages on until every rank has ended, and makes one outcome of theirs."""

    def __init__(self, processes: list[Worker], driver: Channel, seconds: float) -> None:
        self._running = dict(enumerate(processes))
        self._leader = processes[0]
        self._driver = driver
        self._clock_zero = time.monotonic() - seconds
        self._askers: deque[Worker] = deque()
        self._awaits_verdict = False
        self._outcome: Ended | None = None  # of rank 0
        self._errors: list[str] = []
        self._is_stopping = False
        self._deadline = float("inf")

    def run(self) -> Ended:
        while self._running:
            waits_for_driver = self._awaits_verdict or bool(self._askers)
            if self._driver.poll(_POLL_SECONDS if waits_for_driver else 0):
                self._from_driver(self._driver.receive())
                continue
            poller = select.poll()
            for process in self._running.values():
                poller.register(process, select.POLLIN)
            poller.poll(0 if waits_for_driver else 1000 * _POLL_SECONDS)
            for rank, process in list(self._running.items()):
                if process.poll():
                    self._from_rank(rank, process)
            if time.monotonic() > self._deadline:
                self._kill_stragglers()
        outcome = self._outcome or Ended("", None, time.monotonic() - self._clock_zero)
        if not self._errors:
            return outcome._replace(error=None, unwound=False)
        cause = min(self._errors, key=lambda error: bool(_CONSEQUENCE.search(error)))
        return outcome._replace(reason="", error=cause, result=None)

    def _from_driver(self, message: Any) -> None:
        if isinstance(message, Answer):
            return self._tell(self._askers.popleft(), message)
        self._awaits_verdict = False
        self._tell(self._leader, message)
        if message.stop:
            self._stop_others()

    def _tell(self, process: Worker, message: Any) -> None:
        if process in self._running.values():
            process.send(message)

    def _from_rank(self, rank: int, process: Worker) -> None:
        try:
            message = process.receive()
        except WorkerDiedError as death:
            message = Ended("", f"pyobjstore.WorkerDiedError: {_rerun.explain(process, death)}\n", 0)
        if isinstance(message, Ended):
            return self._on_ended(rank, message)
        self._driver.send(message)
        if isinstance(message, Question):
            self._askers.append(process)
        elif isinstance(message, Report):
            self._awaits_verdict = message.waits
            if message.last:
                self._stop_others()

    def _on_ended(self, rank: int, ended: Ended) -> None:
        del self._running[rank]
        is_consequence = bool(_CONSEQUENCE.search(ended.error or ""))
        # Rank 0 may have been stopped at a report that is still unread, behind a busy driver.
        while is_consequence and 0 in self._running and self._leader.poll():
            self._from_rank(0, self._leader)
        if rank == 0:
            self._awaits_verdict = False
            self._outcome = ended._replace(
                seconds=ended.seconds or time.monotonic() - self._clock_zero,
                # The others may hear a verdict first. Rank 0 is then cut short by losing them.
                obeyed=ended.obeyed or (self._is_stopping and is_consequence),
            )
            if ended.pruned:
                self._stop_others()
        if ended.error is None:
            return
        error = f"In rank {rank}:\n{ended.error}" if "Traceback" in ended.error else ended.error
        # Once a trial is stopped, its ranks lose each other in mid-call. That is no failure.
        if self._is_stopping and (rank or is_consequence):
            return
        self._errors.append(error)
        self._driver.send(Output(error.encode(errors="backslashreplace")))
        self._deadline = min(self._deadline, time.monotonic() + _AFTER_FAILURE_SECONDS)

    def _stop_others(self) -> None:
        if not self._is_stopping:
            self._is_stopping = True
            self._deadline = min(self._deadline, time.monotonic() + _AFTER_STOP_SECONDS)
            for rank, process in self._running.items():
                if rank:
                    process.send(Verdict(stop=True))

    def _kill_stragglers(self) -> None:
        """A rank 0 that was stopped may take its time, for a last checkpoint say."""
        for rank in [rank for rank in self._running if rank or self._errors]:
            self._running.pop(rank).kill()
        self._deadline = float("inf")
