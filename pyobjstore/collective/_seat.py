"""How the ranks of a group find one another, and one rank's place among them.

The arena is an unnamed mutable object, held only by the ranks, so the store frees it when the last
one goes, however it goes. The first rank to come makes it, and posts a notice with its token under
the group's name. The notice is deleted as soon as joining ends, which frees the name.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
from typing import Any, NamedTuple

import pyobjstore
from pyobjstore.collective._native import ffi, lib
from pyobjstore.errors import InvalidArgumentError, NameTakenError, ObjectNotFoundError, StoreError

_FORMAT = 1  # of the notice and of the arena (csrc/collective/arena.h)
_NOTICES = ".pyobjstore/group/"


class Roll(NamedTuple):
    """The ranks that are not at work in the group, by reason."""

    absent: list[int]
    dead: list[int]
    left: list[int]
    timed_out: list[int]
    gave_up: list[int]  # because of another rank

    @property
    def anyone_gone(self) -> bool:
        return bool(self.dead or self.left or self.timed_out or self.gave_up)


class Seat:
    """One rank's view of an arena."""

    def __init__(self, store: pyobjstore.Store, arena: pyobjstore.Ref[Any], rank: int, size: int) -> None:
        self._store = store
        self._arena: pyobjstore.Ref[Any] | None = arena
        self._memory = ffi.from_buffer(arena.frame(shared=True), require_writable=True)
        self.state = ffi.new("group_rank *")
        lib.group_attach(self.state, self._memory, rank, size)

    def sit(self) -> bool:
        return bool(lib.group_sit(self.state, self._store.session, os.getpid()))

    def pid_of(self, rank: int) -> int:
        return int(lib.group_occupant_of(self.state, rank).pid)

    def call_roll(self) -> Roll:
        roll = Roll([], [], [], [], [])
        lists = {
            lib.GROUP_ABSENT: roll.absent,
            lib.GROUP_LEFT: roll.left,
            lib.GROUP_TIMED_OUT: roll.timed_out,
            lib.GROUP_GAVE_UP: roll.gave_up,
        }
        for rank in range(self.state.size):
            member = lib.group_occupant_of(self.state, rank)
            if member.presence != lib.GROUP_PRESENT:
                lists[member.presence].append(rank)
            elif not self._store.session_alive(member.session):
                # It may have left in good order just now.
                lists.get(lib.group_occupant_of(self.state, rank).presence, roll.dead).append(rank)
        return roll

    def late_ranks(self) -> list[int]:
        return [rank for rank in range(self.state.size) if not lib.group_has_arrived(self.state, rank)]

    def release(self) -> None:
        """Let go of the arena now, even if a traceback keeps this object."""
        self._arena = self._memory = self.state = None


def take_seat(store: pyobjstore.Store, name: str, rank: int, size: int) -> tuple[Seat, pyobjstore.Ref[Any]]:
    """Sit down in the group's arena, making it if need be. Returns the seat and the notice."""
    key = _NOTICES + hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:32]
    while True:
        try:
            notice = store.find(key)
        except ObjectNotFoundError:
            with contextlib.suppress(NameTakenError):
                return _found(store, key, rank, size)
            continue
        seat = _live_arena(store, notice, rank)
        if seat is None:
            take_down(store, notice)
            continue
        if seat.state.size != size:
            problem = f"its other ranks gave size {seat.state.size}, not {size}. Give all the same size"
        elif not seat.sit():
            problem = (
                f"process {seat.pid_of(rank)} has that rank. Give each its own, and each group its own name"
            )
        else:
            return seat, notice
        seat.release()
        raise InvalidArgumentError(f"cannot join group {name!r} as rank {rank}: {problem}")


def _found(store: pyobjstore.Store, key: str, rank: int, size: int) -> tuple[Seat, pyobjstore.Ref[Any]]:
    _sweep_notices(store)
    with store.create_frame(lib.group_arena_bytes(size), mutable=True) as draft:
        draft.memory  # noqa: B018 - taking it is what zeroes it
    seat = Seat(store, draft.ref, rank, size)
    seat.sit()
    return seat, store.put((_FORMAT, draft.ref.token, size), name=key)


def _live_arena(store: pyobjstore.Store, notice: pyobjstore.Ref[Any], rank: int) -> Seat | None:
    """The arena that a notice leads to, unless it is left over from a group that failed to form."""
    try:
        version, *details = notice.get()
        if version != _FORMAT:
            raise StoreError(
                f"a group in this store has format {version}, and this pyobjstore uses {_FORMAT}. "
                "Install the same version for every rank"
            )
        token, size = details
        seat = Seat(store, pyobjstore.Ref.from_token(token), rank, size)
    except ObjectNotFoundError:
        return None
    return None if seat.call_roll().anyone_gone else seat


def _sweep_notices(store: pyobjstore.Store) -> None:
    """Remove the notices of groups whose every rank was killed while it waited for the rest."""
    for key in store.names(_NOTICES):
        with contextlib.suppress(ObjectNotFoundError, StoreError):
            notice = store.find(key)
            if _live_arena(store, notice, 0) is None:
                take_down(store, notice)


def take_down(store: pyobjstore.Store, notice: pyobjstore.Ref[Any]) -> None:
    """Delete this very notice, never a newer one under its name."""
    with contextlib.suppress(ObjectNotFoundError):
        store.delete(notice)
