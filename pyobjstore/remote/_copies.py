"""One copy of an object on this machine, however many processes ask for it.

A copy goes into the store of the job that asks first, under a weak name. A *note* in the machine's store
holds its token, and `get_or_put` on that note elects the process that fetches. A note does not
keep its copy. Every process that used a note keeps it, until it notices that the copy has gone.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from pyobjstore import InvalidArgumentError, ObjectNotFoundError, Ref, WaitTimeoutError, job_store, origins
from pyobjstore._codecs.pieces import HOME_BIT
from pyobjstore.origins import Token
from pyobjstore.remote import _client
from pyobjstore.remote._download import download
from pyobjstore.remote._errands import run_in_new_process
from pyobjstore.remote._tickets import end_tickets
from pyobjstore.remote._wire import BATCH_BYTES, DESCRIBE, PROBE, TOKENS_MAX, Description

_Identity = tuple[str, int]
_NOTES_MIN = 16

_notes: set[Ref[Any]] = set()
_notes_until_sweep = _NOTES_MIN


def fetch(token: Token) -> Ref[Any]:
    """Brings the object here with all that it refers to, and uses up the token's ticket."""
    if (copy := fetch_all([token])[0]) is None:
        _served(token)
        raise ObjectNotFoundError(
            "this Ref's object is gone from the machine that served it: it was deleted, or freed. A "
            "pickle keeps an object only until it is first fetched; to keep it longer, keep a Ref there "
            "or name it"
        )
    return copy


def fetch_all(tokens: list[Token]) -> list[Ref[Any] | None]:
    """`fetch` for each, in as few requests as can be. An object that is gone gives None."""
    if not _client.is_usable():
        copies: list[Ref[Any] | None] = run_in_new_process(fetch_all, tokens)
        return copies
    copies = _Fetch(tokens).run()
    end_tickets(tokens)
    return copies


def exists(token: Token) -> bool:
    return _is_here(token) or _all_exist([token])


def _all_exist(tokens: list[Token]) -> bool:
    if not _client.is_usable():
        return bool(run_in_new_process(_all_exist, tokens))
    return all(answer.nbytes for answer in _client.ask(PROBE, *map(_served, tokens)))


class _NeedsChildren(Exception):
    """An object holds its children, so they must be here before it."""


class _Fetch:
    def __init__(self, roots: list[Token]) -> None:
        self._roots = roots
        self._pending = roots[::-1]  # a stack instead of recursion: a chain of objects can be very long
        self._copies: dict[_Identity, Ref[Any]] = {}
        self._gone: set[_Identity] = set()
        self._descriptions: dict[_Identity, Description] = {}
        self._considered: set[_Identity] = set()

    def run(self) -> list[Ref[Any] | None]:
        while self._pending:
            wanted = self._pending.pop()
            if wanted.identity in self._copies:
                continue
            try:
                self._copies[wanted.identity] = _copy(wanted, self._download)
            except _NeedsChildren as needed:
                self._pending += [wanted, *needed.args[0]]
            except ObjectNotFoundError:
                self._gone.add(wanted.identity)
                self._copies[wanted.identity] = _here(wanted)  # deleted there, so stale here
        return [None if root.identity in self._gone else self._copies[root.identity] for root in self._roots]

    def _download(self, token: Token) -> Ref[Any]:
        description = self._describe(token)
        if not description.nbytes:
            raise ObjectNotFoundError
        if description.mutable:
            raise InvalidArgumentError(
                "a SharedArray or a Queue cannot go to another machine, where it would no longer be shared: "
                "send a Ref to a copy of its array, or to each message, instead"
            )
        children = list(map(origins.decode, description.children))
        source = token
        if children and _is_home(children[-1]):
            # An object that borrows is read by the token of its own bytes, which comes last. `original`
            # lets a relay find its finished copy.
            source = children.pop()._replace(original=(token.original or token)._replace(ticket=0))
        if missing := [child for child in children if child.identity not in self._copies]:
            # Homes are fetched last, since one may also be among the Refs.
            raise _NeedsChildren(sorted(missing, key=_is_home, reverse=True))
        del self._descriptions[token.identity]
        held = [self._copies[child.identity] for child in children]
        name = origins.copy_name(token)
        with job_store().create_frame(description.nbytes, held, name, replace=True) as draft:
            if description.frame is None:
                download(_served(source), draft)
            else:
                draft.write(0, description.frame)
        return _holding_home(draft.ref) if _is_home(token) else draft.ref

    def _describe(self, token: Token) -> Description:
        if token.identity not in self._descriptions:
            self._considered.add(token.identity)
            asked = [token, *self._companions(token)]
            answers = _client.ask(DESCRIBE, *map(_served, asked))
            self._descriptions.update(zip((one.identity for one in asked), answers, strict=True))
            for other, answer in zip(asked[1:], answers[1:], strict=True):
                # Its children can then share a request with those of the others.
                self._pending += [
                    child for child in map(origins.decode, answer.children) if not _is_home(child)
                ]
                # Store it now: other processes are waiting for `token`, and would next ask for this one.
                if answer.frame is not None and not answer.children and not answer.mutable:
                    with contextlib.suppress(WaitTimeoutError):
                        self._copies[other.identity] = _copy(other, self._download, timeout=0)
                        self._descriptions.pop(other.identity, None)
        return self._descriptions[token.identity]

    def _companions(self, token: Token) -> Iterator[Token]:
        """The next objects from the same server that fit in one batch with it, and so need no request."""
        room = BATCH_BYTES - token.nbytes
        for other in reversed(self._pending[1 - TOKENS_MAX :]):
            if (
                other.nbytes <= room
                and other.identity not in self._considered
                and _server(other) == _server(token)
            ):
                self._considered.add(other.identity)
                if not _is_here(other):
                    room -= other.nbytes
                    yield other


def _copy(token: Token, download: Callable[[Token], Ref[Any]], timeout: float | None = None) -> Ref[Any]:
    """`timeout` is for the wait while another process fetches it."""
    if (original := _original(token)) is not None:
        return original
    if _is_home(token) and (whole := _copy_of_whole(token)) is not None:
        return _holding_home(whole)
    notes = origins.machine_store()
    made: list[Ref[Any]] = []

    def make_note() -> str:
        try:
            found = job_store().find(origins.copy_name(token))
            made.append(_holding_home(found) if _is_home(token) else found)
        except ObjectNotFoundError:
            made.append(download(token))
        return made[-1].token

    while True:
        note = notes.get_or_put(_note_name(token), make_note, timeout=timeout)
        if (copy := made.pop() if made else _noted(note)) is not None:
            _keep(note)
            return copy
        with contextlib.suppress(ObjectNotFoundError):
            notes.delete(note)


def _is_home(token: Token) -> bool:
    """Whether it names bytes that objects borrow. Their copy lasts while any borrower's does."""
    return bool(token.object_id & HOME_BIT)


def _holding_home(ref: Ref[Any]) -> Ref[Any]:
    return Ref.from_token(ref._as_home().token)


def _copy_of_whole(home: Token) -> Ref[Any] | None:
    """The copy of the object whose bytes these are, if that was fetched for its own sake."""
    first = home.original or home
    name = _note_name(first._replace(object_id=first.object_id & ~HOME_BIT))
    with contextlib.suppress(ObjectNotFoundError):
        return _noted(origins.machine_store().find(name))
    return None


def _is_here(token: Token) -> bool:
    return _original(token) is not None or copy_of(token) is not None


def copy_of(token: Token) -> Ref[Any] | None:
    """This machine's finished copy."""
    with contextlib.suppress(ObjectNotFoundError):
        return job_store().find(origins.copy_name(token))
    with contextlib.suppress(ObjectNotFoundError):
        return _noted(origins.machine_store().find(_note_name(token)))
    return None


def _keep(note: Ref[Any]) -> None:
    global _notes_until_sweep
    _notes.add(note)
    if len(_notes) > _notes_until_sweep:
        _notes.difference_update([old for old in list(_notes) if _noted(old) is None])
        _notes_until_sweep = max(_NOTES_MIN, 2 * len(_notes))


def _served(token: Token) -> Token:
    if token.served is None:
        raise ObjectNotFoundError("this Ref's object is gone")
    return token.served


def _server(token: Token) -> tuple[str, int] | None:
    source = token.served and token.served.source
    return source and (source.host, source.port)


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
