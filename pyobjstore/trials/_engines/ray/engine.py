"""The engine for a Ray cluster. Ray places seats (seat.py), and each worker takes the first free one.

A worker is never promised a seat that Ray has yet to place, so a full cluster or a slow autoscaler holds
nothing up. Seats that no worker wants are given back.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import queue
import re
import sys
import time
from collections import deque
from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

try:
    import ray
except ImportError as error:
    raise ImportError('engine="ray" needs Ray: pip install "pyobjstore[ray]"') from error

from pyobjstore import InvalidArgumentError, ObjectNotFoundError, ResourceError, serve
from pyobjstore.limits import parse_size
from pyobjstore.remote import TransferError
from pyobjstore.trials._engines.interface import EXIT_SECONDS, Engine, EngineSettings, Lost
from pyobjstore.trials._engines.ray import protocol
from pyobjstore.trials._engines.ray.checkpoints import Whereabouts
from pyobjstore.trials._engines.ray.cluster import Cluster, Connection
from pyobjstore.trials._engines.ray.protocol import (
    CutOff,
    Dismiss,
    Drop,
    Kept,
    Launch,
    Leave,
    Plan,
    Seated,
    StartFrom,
)
from pyobjstore.trials._engines.ray.seat import Seat
from pyobjstore.trials._engines.resources import UNIT, Amounts, require, thread_count
from pyobjstore.trials._folder.uploads import Uploads
from pyobjstore.trials._messages import Begun, Start

_OPTIONS = ("address", "advertise", "host", "init", "port", "tls", "upload_from", "wait_for_nodes")
_SPARE_SECONDS = 0.5  # how long a seat may be unwanted before it is given back
_FETCHES_AT_ONCE = 8
_REST_SECONDS = 5.0  # for a seat that could not reach the driver, so that its trial goes elsewhere
_CUT_OFFS_MAX = 3  # for each seat, before a first transfer in that direction
_PATIENCE_SECONDS = 30.0
_SEAT_ACTOR = ray.remote(max_concurrency=2)(Seat)  # one listen() at a time, and a tell() beside it


@dataclass(eq=False)
class _Seat:
    actor: Any
    placed: bool = False
    leaving: bool = False
    worker: int | None = None
    commands: int = 0
    rests_until: float = 0.0


class _Route:
    """Transfers in one direction. Once one has worked, a failure is taken for the loss of a node."""

    has_worked = False
    _failures = _seats = 0

    def fails_for_good(self, seats: int) -> bool:
        self._failures += 1
        self._seats = max(self._seats, seats)
        return not self.has_worked and self._failures >= _CUT_OFFS_MAX * self._seats


class _Undelivered(NamedTuple):
    """In place of a report whose checkpoint could not be brought here."""

    error: Exception


class RayEngine(Engine):
    def __init__(self, settings: EngineSettings) -> None:
        options = settings.options
        if unknown := sorted(set(options).difference(_OPTIONS)):
            raise InvalidArgumentError(
                f"engine='ray' has no option {unknown[0]!r}. It has {', '.join(_OPTIONS)}."
            )
        request = settings.request or {"cpu": UNIT}
        declared = {name: amount for name, amount in request.items() if name in settings.total}
        require(declared, settings.total, "total=")
        self._warn = settings.warn
        self._waits_for_nodes = bool(options.get("wait_for_nodes"))
        self._uploads = _allow_uploads(settings)
        self._whereabouts: Whereabouts[_Seat] = Whereabouts()
        self._seats: set[_Seat] = set()
        # Listening to these again waits for the next poll, so that the driver's answer can share the call.
        self._unheard: set[_Seat] = set()
        self._seat_of: dict[Hashable, _Seat] = {}
        self._unseated: deque[int] = deque()
        self._numbers = itertools.count(1)
        self._inbox: queue.SimpleQueue[tuple[_Seat, Any]] = queue.SimpleQueue()
        self._needed_all_at = time.monotonic()
        self._seated_at = time.monotonic()
        self._to_nodes, self._to_driver = _Route(), _Route()
        with contextlib.ExitStack() as stack:
            init = {"address": options.get("address"), **options.get("init", {})}
            self._ray = stack.enter_context(contextlib.closing(Connection(settings.total, init)))
            self._cluster = stack.enter_context(contextlib.closing(Cluster(request, settings.total)))
            self._check_request(settings)
            host = options.get("host") or ray.util.get_node_ip_address()
            self._server = stack.enter_context(
                serve(
                    host, options.get("port", 0), advertise=options.get("advertise"), tls=options.get("tls")
                )
            )
            self._fetcher = ThreadPoolExecutor(_FETCHES_AT_ONCE, "trials-ray-fetch")
            stack.callback(self._fetcher.shutdown, wait=False, cancel_futures=True)
            self._plan = _plan_seats(request, options.get("tls"), self._uploads)
            self._seat_class = _SEAT_ACTOR.options(**self._cluster.actor_options())
            self._parts = stack.pop_all()

    def _check_request(self, settings: EngineSettings) -> None:
        cluster = self._cluster
        # A table with nothing in it is no evidence: Ray gives one while nodes come and go.
        if not cluster.capacity and any(cluster.nodes) and not self._waits_for_nodes:
            raise ResourceError(
                f"{cluster.shortage()} Ask for less, or wait for an autoscaler with "
                "engine_options={'wait_for_nodes': True}."
            )
        settings.point_out_unused(sum(node.get("gpu", 0) for node in cluster.nodes) // UNIT, "The cluster")

    def room(self) -> bool:
        # An autoscaler sees demand only in actors that wait, so these may be as many again as those that fit.
        wanted = self._cluster.capacity * (2 if self._waits_for_nodes else 1)
        return len(self._seat_of) + len(self._unseated) < min(max(wanted, 1), self._cluster.limit)

    def launch(self) -> int:
        self._unseated.append(worker := next(self._numbers))
        self._seat_workers()
        return worker

    def send(self, worker: Hashable, message: Any) -> None:
        place = self._whereabouts.find(message.checkpoint) if isinstance(message, Start) else None
        if place and self._is_serving(place[0]):
            message = StartFrom(message, place[1])
        if seat := self._seat_of.get(worker):
            self._tell(seat, message)

    def poll(self, timeout: float) -> list[tuple[Hashable, Any]]:
        events: list[tuple[Hashable, Any]] = []
        for seat, token in self._whereabouts.take_unneeded():
            if self._is_serving(seat):
                self._tell(seat, Drop(token))
        while self._unheard:
            self._listen(self._unheard.pop())
        with contextlib.suppress(queue.Empty):
            self._take_in(*self._inbox.get(timeout=timeout), events)
            for _ in range(self._inbox.qsize()):
                self._take_in(*self._inbox.get_nowait(), events)
        self._seat_workers()
        self._give_back_spares()
        self._explain_waiting()
        return events

    def _explain_waiting(self) -> None:
        if self._seat_of or not self._unseated:
            self._seated_at = time.monotonic()
        elif not self._cluster.capacity:
            self._warn(f"{self._cluster.shortage()} Waiting for one to join.")
        elif time.monotonic() > self._seated_at + _PATIENCE_SECONDS:
            self._warn("Ray has placed no trial yet. Other work may hold the resources: see `ray status`.")

    def dismiss(self, worker: Hashable, *, kill: bool = False) -> None:
        if seat := self._seat_of.pop(worker, None):
            seat.worker = None
            self._tell(seat, Dismiss(kill))
        elif isinstance(worker, int) and worker in self._unseated:
            self._unseated.remove(worker)

    def close(self, *, hurry: bool = False) -> None:
        self._ray.hurry = hurry
        with self._parts:
            try:
                self._unseated.clear()
                for worker in list(self._seat_of):
                    self.dismiss(worker, kill=True)
                for seat in list(self._seats):
                    self._give_back(seat)
                deadline = time.monotonic() + (0.3 if hurry else EXIT_SECONDS + 1)
                while self._seats and (left := deadline - time.monotonic()) > 0:
                    self.poll(left)
            finally:
                for seat in list(self._seats):
                    self._remove(seat)

    # Seats

    def _seat_workers(self) -> None:
        if not self._unseated:
            return
        free = self._free_seats()
        for _ in range(len(self._unseated) - len(free)):
            self._seats.add(seat := _Seat(self._seat_class.remote(self._plan)))
            self._listen(seat)
        for seat in free:
            if seat.placed and self._unseated:
                seat.worker = worker = self._unseated.popleft()
                self._seat_of[worker] = seat
                self._tell(seat, Launch(worker))

    def _free_seats(self) -> list[_Seat]:
        now = time.monotonic()
        return [s for s in self._seats if s.worker is None and not s.leaving and s.rests_until <= now]

    def _is_serving(self, seat: _Seat) -> bool:
        return seat in self._seats and not seat.leaving

    def _give_back_spares(self) -> None:
        if len(self._seats) <= len(self._seat_of) + len(self._unseated):
            self._needed_all_at = time.monotonic()
        elif time.monotonic() > self._needed_all_at + _SPARE_SECONDS:
            for seat in self._free_seats()[len(self._unseated) :]:
                self._give_back(seat)

    def _give_back(self, seat: _Seat) -> None:
        if not seat.placed:
            self._remove(seat)
        elif not seat.leaving:
            seat.leaving = True
            self._tell(seat, Leave())

    def _remove(self, seat: _Seat) -> None:
        self._seats.discard(seat)
        self._unheard.discard(seat)
        self._seat_of.pop(seat.worker, None)
        ray.kill(seat.actor)

    # Messages

    def _tell(self, seat: _Seat, command: Any) -> None:
        numbered = protocol.numbered(seat.commands, protocol.pack(command, self._server.token))
        seat.commands += 1
        if seat in self._unheard:
            self._listen(seat, numbered)
        else:
            self._forward(seat, seat.actor.tell.remote(numbered))

    def _listen(self, seat: _Seat, numbered: bytes = b"") -> None:
        self._unheard.discard(seat)
        self._forward(seat, seat.actor.listen.remote(numbered))

    def _forward(self, seat: _Seat, call: Any) -> None:
        def deliver(done: Future[bytes | None]) -> None:
            if news := done.exception() or done.result():
                self._inbox.put((seat, news))

        call.future().add_done_callback(deliver)

    def _take_in(self, seat: _Seat, news: Any, events: list[tuple[Hashable, Any]]) -> None:
        """`news` is an error, a seat's packed events, or its events once their checkpoints are here."""
        if seat not in self._seats:
            return
        if isinstance(news, BaseException):
            return self._lose(seat, news, events)
        if isinstance(news, bytes):
            news = protocol.unpack(news)
            if any(protocol.needs_fetch(message) for _, message in news):
                self._fetcher.submit(lambda: self._inbox.put((seat, self._with_checkpoints(news))))
                return
            news = self._with_checkpoints(news)
        for index, (worker, message) in enumerate(news):
            if isinstance(message, Seated):
                seat.placed = True
            elif isinstance(message, Kept):
                self._note_kept(seat, message, news[index + 1][1])
            elif isinstance(message, Leave):
                return self._remove(seat)
            elif worker == seat.worker:
                events.append((worker, self._translate(seat, message)))
        self._unheard.add(seat)

    def _note_kept(self, seat: _Seat, kept: Kept, report: Any) -> None:
        if isinstance(report, _Undelivered):
            return
        self._whereabouts.add(report.checkpoint, seat, kept.token)
        if self._uploads and kept.upload:
            self._uploads.add(kept.upload, report.checkpoint)
        elif kept.upload_error:
            cause = re.sub(r"upload-\S+", "...", kept.upload_error)  # so that it is said once
            self._warn(
                f"A node cannot upload to sync_to ({cause}), so its checkpoint goes through the driver."
            )

    def _with_checkpoints(self, news: list[tuple[int, Any]]) -> list[tuple[int, Any]]:
        """A seat's events, up to a checkpoint that cannot be brought here, which ends the seat."""
        brought = []
        for worker, message in news:
            try:
                brought.append((worker, protocol.bring_here(message)))
            except Exception as error:
                return [*brought, (worker, _Undelivered(error)), (worker, Leave())]
            if protocol.needs_fetch(message):
                self._to_driver.has_worked = True
        return brought

    def _translate(self, seat: _Seat, message: Any) -> Any:
        if isinstance(message, Begun):
            self._to_nodes.has_worked = True
        elif isinstance(message, CutOff):
            message = self._on_cut_off(seat, message.error)
        elif isinstance(message, _Undelivered):
            message = self._on_undelivered(message.error)
        if isinstance(message, Lost):
            del self._seat_of[seat.worker]
            seat.worker = None
        return message

    def _on_cut_off(self, seat: _Seat, error: Exception) -> Lost:
        if isinstance(error, TransferError):
            if self._to_nodes.fails_for_good(len(self._seats)):
                raise TransferError(
                    f"A node of the Ray cluster {error}. "
                    "engine_options takes the driver's 'host', 'port' and 'advertise'."
                )
            if self._to_nodes.has_worked:
                seat.rests_until = time.monotonic() + _REST_SECONDS
                self._warn("A node could not fetch from the driver, so its trial is started again.")
        return Lost(f"Its node could not get the trial's inputs: {error}")

    def _on_undelivered(self, error: Exception) -> Lost:
        if isinstance(error, TransferError) and self._to_driver.fails_for_good(len(self._seats)):
            raise TransferError(
                f"The driver of the trials {error}. "
                "Nodes serve their checkpoints on free ports of their Ray addresses."
            )
        node_is_gone = isinstance(error, TransferError | ObjectNotFoundError)
        return Lost(f"Its checkpoint did not reach the driver: {error}", blameless=node_is_gone)

    def _lose(self, seat: _Seat, error: BaseException, events: list[tuple[Hashable, Any]]) -> None:
        self._remove(seat)
        if seat.worker is not None:
            # A trial runs in a process of its own, so it can end its seat only by using up the memory.
            blameless = isinstance(error, ray.exceptions.RayActorError)
            events.append((seat.worker, Lost(f"Its Ray worker or node was lost: {error}", blameless)))
        elif not seat.placed and self._unseated:
            events.append((self._unseated.popleft(), Lost(f"Ray could not start a worker: {error}")))


def _allow_uploads(settings: EngineSettings) -> Uploads | None:
    if (size := settings.options.get("upload_from")) is None:
        return None
    if settings.mirror is None:
        raise InvalidArgumentError("engine_options has 'upload_from', which needs a sync_to to upload to.")
    return settings.mirror.allow_uploads(parse_size(size))


def _plan_seats(request: Amounts, tls: Any, uploads: Uploads | None) -> Plan:
    """Paths are made absolute, since Ray's workers have another working directory."""
    variables = {}
    if timeout := os.environ.get("PYOBJSTORE_TIMEOUT"):
        variables["PYOBJSTORE_TIMEOUT"] = timeout
    if tls and (authority := os.environ.get("PYOBJSTORE_TLS_CA")):
        variables["PYOBJSTORE_TLS_CA"] = os.path.abspath(authority)
    files = None if tls is None else tuple(map(os.path.abspath, tls))
    return Plan(
        thread_count(request),
        "gpu" in request,
        files,
        variables,
        list(sys.path),
        list(sys.argv),
        uploads.destination if uploads else None,
    )
