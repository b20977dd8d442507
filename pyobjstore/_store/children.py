"""The objects that a new object refers to. One from another store, which may end first, is copied in."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

from pyobjstore._discovery.connection import Connection
from pyobjstore._store.draft import FrameDraft
from pyobjstore._store.fetching import fetch_together
from pyobjstore._store.ref import Ref
from pyobjstore._system.binding import ffi, lib
from pyobjstore.errors import InvalidArgumentError, ObjectNotFoundError

_NO_OBJECT = 1  # an id of generation 0, which no object ever has


class Children:
    """Keeps its copies alive, so keep it until the new object holds them."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._copies: dict[Ref[Any], Ref[Any] | None] = {}

    def ids_of(self, refs: Iterable[Ref[Any]]) -> list[int]:
        fetch_together(refs := list(refs))
        return [self._id_of(ref) for ref in refs]

    def _id_of(self, ref: Ref[Any]) -> int:
        if ref._connection is None:
            # Fetches it, if it is on another machine.
            with contextlib.suppress(ObjectNotFoundError):
                ref._resolve()
        if self._is_here(ref):
            return ref._id
        self._copy_with_descendants(ref)
        return copy._id | (ref._id & lib.POS_BYTES) if (copy := self._copies[ref]) else _NO_OBJECT

    def _is_here(self, ref: Ref[Any]) -> bool:
        return ref._key()[0] == self._connection.store_id

    def _copy_with_descendants(self, ref: Ref[Any]) -> None:
        # A stack instead of recursion: a chain of objects can be very deep.
        pending = [ref]
        while pending:
            source = pending[-1]
            if source in self._copies:
                pending.pop()
            elif not source.exists():
                self._copies[source] = None
            elif missing := [child for child in source.refs() if child not in self._copies]:
                pending += missing
            else:
                self._copies[source] = self._copy(source)

    def _copy(self, source: Ref[Any]) -> Ref[Any]:
        if source.mutable:
            raise InvalidArgumentError(
                "a SharedArray or a Queue cannot go into another store, where it would no longer be shared: "
                "make it in that store, or put a copy of its array instead"
            )
        buffers = source._frame_buffers(False)
        *offsets, nbytes = accumulate(map(len, buffers), initial=0)
        with FrameDraft(self._connection, nbytes, self.ids_of(source.refs()), ffi.NULL, False) as draft:
            draft.write_many(offsets, buffers)
        return draft.ref
