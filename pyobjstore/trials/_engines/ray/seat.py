"""A seat: the Ray actor that holds one trial's resources on a node, and relays for one worker at a time.

Trials run in a child of the actor. So a crash costs no actor, a new process for each trial is a mere fork,
and a trainable that keeps the GIL cannot stall a transfer.
"""

from __future__ import annotations

import contextlib
import os
import select
import sys
import time
from typing import Any

import ray

from pyobjstore import Error, Ref, WorkerDiedError, origins, serve
from pyobjstore._tasks.workers import Launcher, Worker
from pyobjstore.remote import Server, fetch_all
from pyobjstore.trials import _rerun
from pyobjstore.trials._engines import gpus
from pyobjstore.trials._engines.interface import EXIT_SECONDS, Lost
from pyobjstore.trials._engines.ray.checkpoints import Shelf, with_nearest_checkpoint
from pyobjstore.trials._engines.ray.protocol import (
    CutOff,
    Dismiss,
    Drop,
    Launch,
    Leave,
    Plan,
    Seated,
    StartFrom,
    enclose,
    pack,
    split_number,
    unpack,
)
from pyobjstore.trials._messages import Ended, Question, Ready, Start
from pyobjstore.trials._worker import loop

_BATCH_MESSAGES = 250
_BATCH_SECONDS = 0.005  # a short trial's messages then travel together


class Seat:
    def __init__(self, plan: Plan) -> None:
        sys.path += [folder for folder in plan.path if folder not in sys.path]
        for name, value in plan.variables.items():
            os.environ.setdefault(name, value)
        self._plan = plan
        self._launcher = Launcher([loop.__name__], threads=plan.threads, learn_imports=True, argv=plan.argv)
        self._server: Server | None = None
        self._shelf = Shelf(plan.uploads, self._token_of)
        self._worker: Worker | None = None
        self._worker_number = 0
        self._inputs: dict[str, Ref[Any]] = {}  # of the latest trial, by token
        self._named: dict[str, Ref[Any]] = {}  # by the command that is being obeyed
        self._commands: dict[int, bytes] = {}
        self._obeyed = 0
        self._events: list[tuple[int, Any]] = [(0, Seated())]
        self._delivered: list[tuple[int, Any]] = []  # keeps their checkpoints until the next listen()
        self._bell = os.eventfd(0)

    def tell(self, command: bytes) -> None:
        """Leave a numbered command for listen()."""
        self._commands.update([split_number(command)])
        os.eventfd_write(self._bell, 1)

    def listen(self, command: bytes) -> bytes:
        """Obey this command, if any, and others until there are (worker, message) pairs."""
        self._delivered = []
        if command:
            self._commands.update([split_number(command)])
        while True:
            while self._obeyed in self._commands:
                self._obey(unpack(self._commands.pop(self._obeyed), self._ref_of))
                self._obeyed += 1
            if self._events:
                break
            self._wait()
        events = self._delivered = self._events
        self._events = []
        if self._plan.tls is None:
            events = [(worker, enclose(message)) for worker, message in events]
        return pack(events, self._token_of)

    def _token_of(self, ref: Ref[Any]) -> str:
        return self._serve().token(ref)

    def _serve(self) -> Server:
        self._server = self._server or serve(ray.util.get_node_ip_address(), tls=self._plan.tls)
        return self._server

    def _ref_of(self, token: str) -> Ref[Any]:
        self._named[token] = ref = self._inputs.get(token) or Ref.from_token(token)
        return ref

    def _wait(self) -> None:
        poller = select.poll()
        poller.register(self._bell, select.POLLIN)
        if self._worker is not None:
            poller.register(self._worker, select.POLLIN)
        if any(descriptor == self._bell for descriptor, _ in poller.poll()):
            os.eventfd_read(self._bell)
        elif self._worker is not None:
            self._read(self._worker)

    def _read(self, worker: Worker) -> None:
        deadline = time.monotonic() + _BATCH_SECONDS
        try:
            while len(self._events) < _BATCH_MESSAGES and worker.poll(deadline - time.monotonic()):
                self._post(message := worker.receive())
                if getattr(message, "waits", False) or isinstance(message, Ready | Question | Ended):
                    break
        except WorkerDiedError as error:
            self._post(Lost(_rerun.explain(worker, error)))
            self._end_worker(kill=True)

    def _obey(self, command: Any) -> None:
        if isinstance(command, Launch):
            self._worker_number = command.worker
            hidden = None if self._plan.uses_gpus else {gpus.VARIABLE: ""}  # else Ray has set it
            self._worker = self._launcher.start(loop.serve, env=hidden)
        elif isinstance(command, Dismiss):
            self._end_worker(kill=command.kill)
        elif isinstance(command, Drop):
            self._shelf.drop(command.token)
        elif isinstance(command, Leave):
            self._launcher.close()
            if self._server is not None:
                self._server.close()
            self._post(Leave())
        elif self._worker is not None:
            try:
                if isinstance(command, Start | StartFrom):
                    command = self._fetch_inputs(command)
                self._worker.send(command)
            except Error as error:
                self._end_worker(kill=True)
                self._post(CutOff(error))

    def _fetch_inputs(self, command: Start | StartFrom) -> Start:
        """They are kept for the next trial, which mostly has the same, so they reach a node once."""
        with contextlib.suppress(Error):  # then it only cannot pass them on to other nodes
            self._serve()
        self._inputs, self._named = self._named, {}
        start = command if isinstance(command, Start) else with_nearest_checkpoint(command)
        remote = [ref for ref in self._inputs.values() if ref.is_remote]
        if isinstance(command, StartFrom) and start is not command.start:
            remote = [ref for ref in remote if ref is not command.start.checkpoint]
        copies = fetch_all([origins.decode(ref.token) for ref in remote])
        for ref, copy in zip(remote, copies, strict=True):
            if copy is not None:  # a stale Ref is the trial's own failure
                ref.refs()  # which makes it hold the copy
        return start

    def _end_worker(self, *, kill: bool) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.close(0 if kill else EXIT_SECONDS)

    def _post(self, message: Any) -> None:
        self._events += [(self._worker_number, each) for each in self._shelf.messages_for(message)]
