"""Takes and ends tickets, in this machine's store or at the server of an object on another machine.

A ticket is handled as the text of a token that contains it.
"""

from __future__ import annotations

import atexit
import os
import threading
import time
import weakref
from collections.abc import Iterable
from typing import Any

from pyobjstore._discovery.token import decode, encode
from pyobjstore._store import ref as ref_module
from pyobjstore._store.ref import Ref

_SWEEP_SECONDS = 1.0

# Tickets on other machines, each to be ended once its Refs here are gone. The Refs are by id, since two
# for one object are equal.
_far: dict[str, weakref.WeakValueDictionary[int, Ref[Any]]] = {}
_kept: dict[tuple[str, int], str] = {}  # those that `keep` took, by their object's identity
_lock = threading.Lock()
_is_sweeping = False


def take(ref: Ref[Any], tied_to: int = 0) -> str | None:
    """A new ticket that a process on any machine can end. None if the object's server does not answer.

    One in this machine's store also ends when no process has the pipe or socket `tied_to` open.
    """
    token = decode(ref.token)
    # Other machines cannot read a copy that this job does not serve, so its original must be kept.
    if (served := token.served) and (ref.is_remote or not token.source):
        if ticket := ref_module._remote().take_tickets([served])[0]:
            if ref.is_remote:  # the ticket that it came with would otherwise wait for a fetch here
                end_with(ref, ref._token_with_ticket())
            return encode(served._replace(ticket=ticket))
        if ref.is_remote:
            return None
    return ref._token_with_ticket(tied_to)


def keep(refs: Iterable[Ref[Any]]) -> None:
    """Makes each Ref that is still unfetched keep its object at the origin, for as long as it exists."""
    lacking: dict[Ref[Any], list[Ref[Any]]] = {}
    for ref in filter(lambda ref: ref.is_remote, refs):
        with _lock:
            if ticket := _kept.get(ref._identity()):
                _far[ticket][id(ref)] = ref
            else:
                lacking.setdefault(ref, []).append(ref)
    if not lacking:
        return
    tokens = [served for ref in lacking if (served := ref._unresolved.served)]
    numbers = ref_module._remote().take_tickets(tokens)
    for token, number, twins in zip(tokens, numbers, lacking.values(), strict=True):
        if number:
            _end_later(ticket := encode(token._replace(ticket=number)), *twins)
            _kept[token.identity] = ticket


def without(ticket: str) -> str:
    """The same token, for a pickle whose loading must leave the ticket alone."""
    return encode(decode(ticket)._replace(ticket=0))


def end(*tickets: str) -> None:
    """Never waits for the network. Ending a ticket again does nothing."""
    for ticket in tickets:
        if Ref.from_token(ticket).is_remote:
            _end_later(ticket)


def end_with(ref: Ref[Any], ticket: str) -> None:
    """Ends a ticket on another machine when `ref` is gone."""
    _end_later(ticket, ref)


def _end_later(ticket: str, *refs: Ref[Any]) -> None:
    global _is_sweeping
    if not decode(ticket).ticket:
        return
    with _lock:
        _far.setdefault(ticket, weakref.WeakValueDictionary()).update({id(ref): ref for ref in refs})
        if not _is_sweeping:
            threading.Thread(target=_sweep, name="pyobjstore-tickets", daemon=True).start()
            _is_sweeping = True


def _sweep() -> None:
    """A thread, since a finalizer can run anywhere, and so must not use the network or take a lock."""
    global _is_sweeping
    is_needed = True
    while is_needed:
        time.sleep(_SWEEP_SECONDS)
        with _lock:
            due = [ticket for ticket, refs in _far.items() if not refs]
            for ticket in due:
                del _far[ticket]
                _kept.pop(decode(ticket).identity, None)
            is_needed = _is_sweeping = bool(_far)
        _end_far(due)


def _end_far(tickets: list[str]) -> None:
    if tickets:
        ref_module._remote().end_tickets(map(decode, tickets))


def _forget_inherited() -> None:
    global _lock, _is_sweeping
    _far.clear()
    _kept.clear()
    _lock, _is_sweeping = threading.Lock(), False


atexit.register(lambda: _end_far(list(_far)))
os.register_at_fork(after_in_child=_forget_inherited)
