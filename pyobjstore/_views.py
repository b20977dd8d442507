"""Ties C's views to the Python objects that are built on their memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pyobjstore._binding import ffi, finalized_last, lib
from pyobjstore._connection import Connection

_VIEW_SLOT = ffi.typeof("pos_view **")


class View:
    """A place for C to open a view or a draft in. It is closed once this and all its memory are gone."""

    __slots__ = ("_closer", "slot")

    def __init__(self, connection: Connection) -> None:
        # The connection is kept too, or each value of a store that nothing else keeps would open another.
        def close(
            slot: Any, close: Callable[[Any], None] = lib.pos_view_close, kept: object = connection
        ) -> None:
            close(slot[0])

        self.slot = ffi.new(_VIEW_SLOT)
        self._closer = finalized_last(ffi.gc(self.slot, close))

    def memory(self) -> memoryview:
        view = self.slot[0]
        return memoryview(ffi.buffer(ffi.gc(view.data, lambda _, kept=self._closer: None), view.size))
