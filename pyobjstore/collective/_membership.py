"""How the ranks of a group find one another, and see who has gone.

The *arena* is the memory that the ranks share. It is an unnamed mutable object that only they hold, so the
store frees it when the last one goes, however it goes. The first rank to come makes it, and puts a *notice*:
a small object under the group's name, with the arena's token. The notice is deleted as soon as joining
ends, which frees the name.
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


class Attendance(NamedTuple):
    """The ranks that are not at work in the group, by reason."""

    absent: list[int]
    dead: list[int]
    left: list[int]
    timed_out: list[int]
    gave_up: list[int]  # because of another rank

    @property
    def anyone_gone(self) -> bool:
        return bool(self.dead or self.left or self.timed_out or self.gave_up)


class Membership:
    """One rank's use of an arena."""

    def __init__(self, store: pyobjstore.Store, arena: pyobjstore.Ref[Any], rank: int, size: int) -> None:
        self._store = store
        self._arena: pyobjstore.Ref[Any] | None = arena
        self._memory = ffi.from_buffer(arena.frame(shared=True), require_writable=True)
        self.state = ffi.new("group_rank *")
        lib.group_attach(self.state, self._memory, rank, size)

    def claim_rank(self) -> bool:
        return bool(lib.group_claim_rank(self.state, self._store.session, os.getpid()))

    def pid_of(self, rank: int) -> int:
        return int(lib.group_member_of(self.state, rank).pid)

    def attendance(self) -> Attendance:
        attendance = Attendance([], [], [], [], [])
        lists = {
            lib.GROUP_ABSENT: attendance.absent,
            lib.GROUP_LEFT: attendance.left,
            lib.GROUP_TIMED_OUT: attendance.timed_out,
            lib.GROUP_GAVE_UP: attendance.gave_up,
        }
        for rank in range(self.state.size):
            member = lib.group_member_of(self.state, rank)
            if member.presence != lib.GROUP_PRESENT:
                lists[member.presence].append(rank)
            elif not self._store.session_alive(member.session):
                # Look again: it may have closed the group, and then exited, since the first look.
                lists.get(lib.group_member_of(self.state, rank).presence, attendance.dead).append(rank)
        return attendance

    def late_ranks(self) -> list[int]:
        return [rank for rank in range(self.state.size) if not lib.group_has_arrived(self.state, rank)]

    def release(self) -> None:
        """Let go of the arena now, even if a traceback keeps this object."""
        self._arena = self._memory = self.state = None


def join(store: pyobjstore.Store, name: str, rank: int, size: int) -> tuple[Membership, pyobjstore.Ref[Any]]:
    """Claims a rank in the group's arena, making that if need be. Returns the notice too."""
    # The trial runner sets this for the ranks of each trial, so that all trials may use the same name.
    scoped = os.environ.get("_PYOBJSTORE_GROUP_SCOPE", "") + name
    key = _NOTICES + hashlib.sha256(scoped.encode(errors="surrogatepass")).hexdigest()[:32]
    while True:
        try:
            notice = store.find(key)
        except ObjectNotFoundError:
            with contextlib.suppress(NameTakenError):
                return _make_arena(store, key, rank, size)
            continue
        membership = _live_arena(store, notice, rank)
        if membership is None:
            delete_notice(store, notice)
            continue
        if membership.state.size != size:
            problem = f"its other ranks gave size {membership.state.size}, not {size}. Give all the same size"
        elif not membership.claim_rank():
            owner = membership.pid_of(rank)
            problem = f"process {owner} has that rank. Give each its own, and each group its own name"
        else:
            return membership, notice
        membership.release()
        raise InvalidArgumentError(f"cannot join group {name!r} as rank {rank}: {problem}")


def _make_arena(
    store: pyobjstore.Store, key: str, rank: int, size: int
) -> tuple[Membership, pyobjstore.Ref[Any]]:
    _sweep_notices(store)
    with store.create_frame(lib.group_arena_bytes(size), mutable=True) as draft:
        draft.memory  # noqa: B018 - asking for the memory fills it with zeros
    membership = Membership(store, draft.ref, rank, size)
    membership.claim_rank()
    return membership, store.put((_FORMAT, draft.ref.token, size), name=key)


def _live_arena(store: pyobjstore.Store, notice: pyobjstore.Ref[Any], rank: int) -> Membership | None:
    """The arena that a notice leads to, unless it is left over from a group that failed to form."""
    try:
        version, *details = notice.get()
        if version != _FORMAT:
            raise StoreError(
                f"a group in this store has format {version}, and this pyobjstore uses {_FORMAT}. "
                "Install the same version for every rank"
            )
        token, size = details
        membership = Membership(store, pyobjstore.Ref.from_token(token), rank, size)
    except ObjectNotFoundError:
        return None
    return None if membership.attendance().anyone_gone else membership


def _sweep_notices(store: pyobjstore.Store) -> None:
    """Remove the notices of groups whose every rank was killed while it waited for the rest."""
    for key in store.names(_NOTICES):
        with contextlib.suppress(ObjectNotFoundError, StoreError):
            notice = store.find(key)
            if _live_arena(store, notice, 0) is None:
                delete_notice(store, notice)


def delete_notice(store: pyobjstore.Store, notice: pyobjstore.Ref[Any]) -> None:
    """Delete this very notice, never a newer one under its name."""
    with contextlib.suppress(ObjectNotFoundError):
        store.delete(notice)
