"""A seat: the Ray actor that holds one trial's resources on a node, and relays for one worker at a time.

    driver  -- tell(number, command) -->  Seat  <-- channel -->  worker, as under the local engine
            <-- listen(): events -------

Trials run in a child of the actor. So a crash costs no actor, a new process for each trial is a mere fork,
and a trainable that keeps the GIL cannot stall a transfer. Refs travel as tokens; their bytes go by Flight.
"""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import select
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import ray

from pyobjstore import Error, ObjectNotFoundError, Ref, WorkerDiedError, serve
from pyobjstore.remote import Server
from pyobjstore.trials import _gpus, _worker
from pyobjstore.trials._engine import Lost
from pyobjstore.trials._messages import Ended, Ready, Start
from pyobjstore.workers import Launcher, Worker

EXIT_SECONDS = 5.0  # for a dismissed worker's atexit handlers and threads
_UNREAD_MAX = 1000
_BATCH_SECONDS = 0.001  # a short trial's messages then travel together


class Plan(NamedTuple):
    """What a seat is made with."""

    threads: int
    uses_gpus: bool
    tls: Any
    path: list[str]  # the driver's, for nodes that share its files


class Launch(NamedTuple):
    worker: int


class Dismiss(NamedTuple):
    kill: bool


class Leave(NamedTuple):
    """To a seat: finish. From a seat: it has."""


class Seated(NamedTuple):
    """A seat's first event."""


class CutOff(NamedTuple):
    """The seat could not fetch what a trial needs."""

    error: Error


class _Pickler(pickle.Pickler):
    token_of: Callable[[Ref[Any]], str]

    def persistent_id(self, value: Any) -> str | None:
        return self.token_of(value) if isinstance(value, Ref) else None


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, token: str) -> Ref[Any]:
        return Ref.from_token(token)


def pack(message: Any, token_of: Callable[[Ref[Any]], str]) -> bytes:
    """A pickle that takes no ticket, so that a lost node strands nothing."""
    pickler = _Pickler(buffer := io.BytesIO(), protocol=5)
    pickler.token_of = token_of
    pickler.dump(message)
    return buffer.getvalue()


def unpack(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()


def bring_here(refs: list[Ref[Any]]) -> None:
    for ref in refs:
        ref.frame()


class Seat:
    def __init__(self, plan: Plan) -> None:
        sys.path += [folder for folder in plan.path if folder not in sys.path]
        self._plan = plan
        self._launcher = Launcher([_worker.__name__], threads=plan.threads, learn_imports=True)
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
        return pack(self._delivered, self._token_of)

    def _token_of(self, ref: Ref[Any]) -> str:
        if self._server is None:  # a node listens only once it has a checkpoint to give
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
            hidden = None if self._plan.uses_gpus else {_gpus.VARIABLE: ""}  # else Ray has set it
            self._worker = self._launcher.start(_worker.serve, env=hidden)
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
            bring_here([*inputs, start.checkpoint] if start.checkpoint else inputs)
        self._inputs = inputs

    def _end_worker(self, *, kill: bool) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.close(0 if kill else EXIT_SECONDS)

    def _post(self, *messages: Any) -> None:
        with self._news:
            self._events += [(self._worker_number, message) for message in messages]
            self._news.notify()
