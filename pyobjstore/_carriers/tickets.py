"""Takes and ends tickets, in this machine's store or at the server of an object on another machine.

A ticket is handled as the text of a token that contains it.
"""

from __future__ import annotations

import atexit
import os
import threading
import time
import weakref
from typing import Any

from pyobjstore._discovery.token import decode, encode
from pyobjstore._store import ref as ref_module
from pyobjstore._store.ref import Ref

_SWEEP_SECONDS = 1.0

# Tickets on other machines, each to be ended once its Refs here are gone.
_far: dict[str, list[weakref.ref[Ref[Any]]]] = {}
_lock = threading.Lock()
_is_sweeping = False


def take(ref: Ref[Any], tied_to: int = 0) -> str | None:
    """A new ticket that a process on any machine can end. None if the object's server does not answer.

    One in this machine's store also ends when no process has the pipe or socket `tied_to` open.
    """
    token = decode(ref.token)
    # A copy that this job does not serve is, to other machines, its original.
    if (served := token.served) and (ref.is_remote or not token.source):
        if ticket := ref_module._remote().take_ticket(served):
            if ref.is_remote:  # the ticket that it came with would otherwise wait for a fetch here
                end_with(ref, ref._token_with_ticket())
            return encode(served._replace(ticket=ticket))
        if ref.is_remote:
            return None
    return ref._token_with_ticket(tied_to)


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
    _end_later(ticket, weakref.ref(ref))


def _end_later(ticket: str, *refs: weakref.ref[Ref[Any]]) -> None:
    global _is_sweeping
    if not decode(ticket).ticket:
        return
    with _lock:
        known = _far.setdefault(ticket, [])
        known += [new for new in refs if not any(new is old for old in known)]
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
            due = [ticket for ticket, refs in _far.items() if all(ref() is None for ref in refs)]
            for ticket in due:
                del _far[ticket]
            is_needed = _is_sweeping = bool(_far)
        _end_far(due)


def _end_far(tickets: list[str]) -> None:
    if tickets:
        ref_module._remote().end_tickets(map(decode, tickets))


def _forget_inherited() -> None:
    global _lock, _is_sweeping
    _far.clear()
    _lock, _is_sweeping = threading.Lock(), False


atexit.register(lambda: _end_far(list(_far)))
os.register_at_fork(after_in_child=_forget_inherited)
