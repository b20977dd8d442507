"""What the driver and a seat say to each other, besides the worker's own messages.

Refs travel as tokens, and their bytes by Flight. A small checkpoint comes inside its report instead,
unless Flight is encrypted: Ray's messages need not be.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

from pyobjstore import Error, Ref, job_store
from pyobjstore.trials._folder.uploads import Destination
from pyobjstore.trials._messages import Report, Start

_ENCLOSED_BYTES = 64 * 1024  # Ray sends a result of over 100 KiB through its own store


class Plan(NamedTuple):
    """What a seat is made with."""

    threads: int
    uses_gpus: bool
    tls: tuple[str, str] | None
    variables: dict[str, str]  # the driver's settings for transfers, which a node's own override
    path: list[str]  # the driver's, for nodes that share its files
    argv: list[str]
    uploads: Destination | None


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


class Kept(NamedTuple):
    """From a seat: it keeps the checkpoint of the report that comes next, until it is told to Drop it."""

    token: str
    upload: str | None = None  # its name at sync_to, if the report has only a pointer to it
    upload_error: str | None = None


class Drop(NamedTuple):
    token: str


class StartFrom(NamedTuple):
    """A Start, with the token of its checkpoint at the seat that keeps it."""

    start: Start
    token: str


class _Pickler(pickle.Pickler):
    token_of: Callable[[Ref[Any]], str]

    def persistent_id(self, value: Any) -> str | None:
        return self.token_of(value) if isinstance(value, Ref) else None


class _Unpickler(pickle.Unpickler):
    ref_of: Callable[[str], Ref[Any]]

    def persistent_load(self, token: str) -> Ref[Any]:
        return self.ref_of(token)


def pack(message: Any, token_of: Callable[[Ref[Any]], str]) -> bytes:
    """A pickle that takes no ticket, so that a lost node strands nothing."""
    pickler = _Pickler(buffer := io.BytesIO(), protocol=5)
    pickler.token_of = token_of
    pickler.dump(message)
    return buffer.getvalue()


def unpack(data: bytes, ref_of: Callable[[str], Ref[Any]] = Ref.from_token) -> Any:
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.ref_of = ref_of
    return unpickler.load()


def numbered(number: int, command: bytes) -> bytes:
    """Ray may run an actor's concurrent calls in any order. It passes bytes much faster than a tuple."""
    return b"%d %b" % (number, command)


def split_number(data: bytes) -> tuple[int, bytes]:
    number, _, command = data.partition(b" ")
    return int(number), command


class _Enclosed(NamedTuple):
    report: Report  # without its checkpoint
    frame: bytes


def is_large(checkpoint: Ref[Any]) -> bool:
    return checkpoint.nbytes > _ENCLOSED_BYTES or bool(checkpoint.refs())


def enclose(message: Any) -> Any:
    checkpoint = _checkpoint_of(message)
    if checkpoint is None or is_large(checkpoint):
        return message
    return _Enclosed(message._replace(checkpoint=None), bytes(checkpoint.frame()))


def needs_fetch(message: Any) -> bool:
    return _checkpoint_of(message) is not None


def bring_here(message: Any) -> Any:
    """The worker's message, with any checkpoint held in this job's store."""
    if isinstance(message, _Enclosed):
        with job_store().create_frame(len(message.frame)) as draft:
            draft.write(0, message.frame)
        return message.report._replace(checkpoint=draft.ref)
    if (checkpoint := _checkpoint_of(message)) is not None:
        checkpoint.refs()  # which fetches it
    return message


def _checkpoint_of(message: Any) -> Ref[Any] | None:
    return message.checkpoint if isinstance(message, Report) else None
