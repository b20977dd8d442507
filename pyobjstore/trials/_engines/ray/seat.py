"""A seat: the Ray actor that holds one trial's resources on a node, and relays for one worker at a time.

    driver  -- tell(number, command) -->  Seat  <-- channel -->  worker, as under the local engine
            <-- listen(): events -------

Trials run in a child of the actor. So a crash costs no actor, a new process for each trial is a mere fork,
and a trainable that keeps the GIL cannot stall a transfer.
"""

from __future__ import annotations

import contextlib
import os
import select
import sys
import threading
import traceback
from typing import Any

import ray

from pyobjstore import Error, ObjectNotFoundError, Ref, WorkerDiedError, serve
from pyobjstore.remote import Server
from pyobjstore.trials._engines import gpus
from pyobjstore.trials._engines.interface import EXIT_SECONDS, Lost
from pyobjstore.trials._engines.ray.protocol import (
    CutOff,
    Dismiss,
    Launch,
    Leave,
    Plan,
    Seated,
    enclose,
    pack,
    unpack,
)
from pyobjstore.trials._messages import Ended, Ready, Start
from pyobjstore.trials._worker import loop
from pyobjstore.workers import Launcher, Worker

_UNREAD_MAX = 1000
_BATCH_SECONDS = 0.001  # a short trial's messages then travel together


class Seat:
    def __init__(self, plan: Plan) -> None:
        sys.path += [folder for folder in plan.path if folder not in sys.path]
        for name, value in plan.variables.items():
            os.environ.setdefault(name, value)
        self._plan = plan
        self._launcher = Launcher([loop.__name__], threads=plan.threads, learn_imports=True)
        self._server: Server | None = None
        self._worker: Worker | None = None
        self._worker_number = 0
        self._inputs: list[Ref[Any]] = []
        self._commands: dict[int, bytes] = {}
        self._events: list[tuple[int, Any]] = [(0, Seated())]
        self._delivered: list[tuple[int, Any]] = []
        self._news = threading.Condition()
        self._bell = os.eventfd(0)
        threading.Thread(target=self._relay, name="trials-seat", daemon=True).start()

    def tell(self, number: int, command: bytes) -> None:
        """Ray may run an actor's concurrent calls in any order, hence the numbers."""
        self._commands[number] = command
        os.eventfd_write(self._bell, 1)

    def listen(self, numbered: tuple[int, bytes] | None) -> bytes:
        """Takes any command, then waits for (worker, message) pairs. It keeps them until the next call."""
        if numbered:
            self.tell(*numbered)
        with self._news:
            self._delivered = []
            self._news.wait_for(lambda: self._events)
            self._delivered, self._events = self._events, []
        if len(self._delivered) >= _UNREAD_MAX:
            os.eventfd_write(self._bell, 1)
        events = self._delivered
        if self._plan.tls is None:
            events = [(worker, enclose(message)) for worker, message in events]
        return pack(events, self._token_of)

    def _token_of(self, ref: Ref[Any]) -> str:
        if self._server is None:  # a node listens only once it has a large checkpoint to give
            self._server = serve(ray.util.get_node_ip_address(), tls=self._plan.tls)
        return self._server.token(ref)

    def _relay(self) -> None:
        try:
            number = 0
            while True:
                self._await_command()
                while number in self._commands:
                    self._obey(unpack(self._commands.pop(number)))
                    number += 1
        except BaseException:
            self._post(Lost(f"A Ray worker failed: {traceback.format_exc()}"), Leave())

    def _await_command(self) -> None:
        """Meanwhile it passes the worker's messages on."""
        while True:
            poller = select.poll()
            poller.register(self._bell, select.POLLIN)
            if self._worker is not None and len(self._events) < _UNREAD_MAX:
                poller.register(self._worker, select.POLLIN)
            if any(descriptor == self._bell for descriptor, _ in poller.poll()):
                os.eventfd_read(self._bell)
                return
            self._read_worker()

    def _read_worker(self) -> None:
        assert self._worker is not None
        messages: list[Any] = []
        try:
            while len(messages) < 100 and self._worker.poll(_BATCH_SECONDS):
                messages.append(message := self._worker.receive())
                if getattr(message, "waits", False) or isinstance(message, Ready | Ended):
                    break
        except WorkerDiedError as error:
            messages.append(Lost(str(error)))
            self._end_worker(kill=True)
        self._post(*messages)

    def _obey(self, command: Any) -> None:
        if isinstance(command, Launch):
            self._worker_number = command.worker
            hidden = None if self._plan.uses_gpus else {gpus.VARIABLE: ""}  # else Ray has set it
            self._worker = self._launcher.start(loop.serve, env=hidden)
        elif isinstance(command, Dismiss):
            self._end_worker(kill=command.kill)
        elif isinstance(command, Leave):
            self._launcher.close()
            if self._server is not None:
                self._server.close()
            self._post(Leave())
        elif self._worker is not None:
            try:
                if isinstance(command, Start):
                    self._fetch_for(command)
                self._worker.send(command)
            except Error as error:
                self._end_worker(kill=True)
                self._post(CutOff(error))

    def _fetch_for(self, start: Start) -> None:
        """The inputs are kept for the next trial, which mostly has the same, so they reach a node once."""
        inputs = [start.recipe, *start.config_refs, *start.param_refs.values()]
        kept = {ref: ref for ref in self._inputs}
        inputs = [kept.get(ref, ref) for ref in inputs]
        with contextlib.suppress(ObjectNotFoundError):  # a stale Ref is the trial's own failure
            for ref in [*inputs, start.checkpoint] if start.checkpoint else inputs:
                ref.frame()
        self._inputs = inputs

    def _end_worker(self, *, kill: bool) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.close(0 if kill else EXIT_SECONDS)

    def _post(self, *messages: Any) -> None:
        with self._news:
            self._events += [(self._worker_number, message) for message in messages]
            self._news.notify()
