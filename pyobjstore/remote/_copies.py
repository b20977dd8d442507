"""One copy of an object on this machine, however many processes ask for it.

A copy goes into the store of the job that asks first, under a weak name. A *note* in the machine's store
holds its token, and `get_or_put` on that note elects the process that fetches. A note does not
keep its copy. Every process that used a note keeps it, until it notices that the copy has gone.
"""

from __future__ import annotations

import contextlib
import logging
import os
import threading
from typing import Any

from pyobjstore import Error, InvalidArgumentError, ObjectNotFoundError, Ref, job_store, origins
from pyobjstore.origins import Token
from pyobjstore.remote import _client
from pyobjstore.remote._wire import DESCRIBE, OPEN, PROBE, REDEEM, TransferError
from pyobjstore.workers import Channel, Launcher

_NOTES_MIN = 16

_log = logging.getLogger("pyobjstore.remote")

_notes: set[Ref[Any]] = set()
_notes_until_sweep = _NOTES_MIN


class _NeedsChildren(Exception):
    """An object holds its children, so they must be here before it."""


def fetch(token: Token) -> Ref[Any]:
    """Brings the object here with all that it refers to, and uses up the token's ticket."""
    if not _client.is_usable():
        copy: Ref[Any] = _in_new_process(token)
        return copy
    copies: dict[tuple[str, int], Ref[Any]] = {}
    children: dict[tuple[str, int], list[Token]] = {}
    pending = [token]  # a list instead of recursion: a chain of objects can be very long
    while pending:
        wanted = pending.pop()
        if wanted.identity in copies:
            continue
        known = children.get(wanted.identity, [])
        try:
            copies[wanted.identity] = _copy(wanted, [copies[child.identity] for child in known])
        except _NeedsChildren as needed:
            children[wanted.identity] = needed.args[0]
            pending += [wanted, *needed.args[0]]
        except ObjectNotFoundError:
            if wanted is token:
                raise
            copies[wanted.identity] = _here(wanted)  # deleted there, so stale here
    if token.ticket and token.source:
        try:
            _client.ask(REDEEM, token)
        except TransferError as error:
            _log.debug("the origin keeps an object that this machine already has: %s", error)
    return copies[token.identity]


def exists(token: Token) -> bool:
    if _original(token) is not None:
        return True
    with contextlib.suppress(ObjectNotFoundError):
        return bool(job_store().find(origins.copy_name(token)))
    with contextlib.suppress(ObjectNotFoundError):
        if _noted(origins.machine_store().find(_note_name(token))) is not None:
            return True
    if not _client.is_usable():
        return bool(_in_new_process(token, look_only=True))
    return _client.ask(PROBE, _served(token)).nbytes > 0


def _copy(token: Token, children: list[Ref[Any]]) -> Ref[Any]:
    if (original := _original(token)) is not None:
        return original
    notes = origins.machine_store()
    made: list[Ref[Any]] = []

    def make_note() -> str:
        try:
            made.append(job_store().find(origins.copy_name(token)))
        except ObjectNotFoundError:
            made.append(_download(token, children))
        return made[-1].token

    while True:
        note = notes.get_or_put(_note_name(token), make_note)
        if (copy := made.pop() if made else _noted(note)) is not None:
            _keep(note)
            return copy
        with contextlib.suppress(ObjectNotFoundError):
            notes.delete(note)


def _keep(note: Ref[Any]) -> None:
    global _notes_until_sweep
    _notes.add(note)
    if len(_notes) > _notes_until_sweep:
        _notes.difference_update([old for old in list(_notes) if _noted(old) is None])
        _notes_until_sweep = max(_NOTES_MIN, 2 * len(_notes))


def _download(token: Token, children: list[Ref[Any]]) -> Ref[Any]:
    served = _served(token)
    description = _client.ask(OPEN if children else DESCRIBE, served)
    if not description.nbytes:
        raise ObjectNotFoundError(
            "this Ref's object is gone from the machine that served it: it was deleted, or freed. A pickle "
            "keeps an object only until it is first fetched; to keep it longer, keep a Ref there or name it"
        )
    if description.mutable:
        raise InvalidArgumentError(
            "a SharedArray cannot go to another machine, where it would no longer be shared: "
            "send a Ref to a copy of its array instead"
        )
    if description.children:
        raise _NeedsChildren(list(map(origins.decode, description.children)))
    name = origins.copy_name(token)
    with job_store().create_frame(description.nbytes, children, name, replace=True) as draft:
        if description.frame is None:
            _client.read(served, draft)
        else:
            draft.write(0, description.frame)
    return draft.ref


def _served(token: Token) -> Token:
    if token.served is None:
        raise ObjectNotFoundError("this Ref's object is gone")
    return token.served


def _note_name(token: Token) -> str:
    return "{}{}/{}".format(origins.WEAK_PREFIX, *token.identity)


def _noted(note: Ref[Any]) -> Ref[Any] | None:
    """The note's copy, if it still exists."""
    with contextlib.suppress(ObjectNotFoundError):
        if (copy := _here(origins.decode(note.get()))).exists():
            return copy
    return None


def _here(token: Token) -> Ref[Any]:
    """A Ref that looks on this machine alone."""
    return Ref.from_token(origins.encode(token._replace(ticket=0, source=None, original=None)))


def _original(token: Token) -> Ref[Any] | None:
    """An object that comes back to its own machine does not cross again."""
    first = token.original or token
    return ref if first.is_from_here and (ref := _here(first)).exists() else None


# A forked child, such as a DataLoader's worker, cannot use its parent's gRPC. A clean process asks for it.

_errands: list[tuple[Launcher, Any]] = []
_errand_lock = threading.Lock()


def _in_new_process(token: Token, *, look_only: bool = False) -> Any:
    with _errand_lock:
        if _errands:
            launcher, worker = _errands.pop()
        else:
            launcher = Launcher()
            worker = launcher.start(_run_errands)
        try:
            worker.send((origins.encode(token), look_only))
            reply = worker.receive()
        except BaseException:
            launcher.close()
            raise
        _errands.append((launcher, worker))
    if isinstance(reply, Error):
        raise reply
    return reply


def _run_errands(channel: Channel) -> None:
    for text, look_only in channel:
        try:
            channel.send((exists if look_only else fetch)(origins.decode(text)))
        except Error as error:
            channel.send(error)


def _forget_errands() -> None:
    global _errand_lock
    _errand_lock = threading.Lock()
    _errands.clear()


os.register_at_fork(after_in_child=_forget_errands)
