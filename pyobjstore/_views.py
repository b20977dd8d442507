"""Ties C's views to the Python objects that are built on their memory."""

from __future__ import annotations

from typing import Any

from pyobjstore._binding import ffi, lib
from pyobjstore._connection import Connection
from pyobjstore._frames import view_of

_VIEW_SLOT = ffi.typeof("pos_view **")
_new, _gc, _buffer, _close = ffi.new, ffi.gc, ffi.buffer, lib.pos_view_close_at


class View:
    """A place for C to open a view or a draft in. It is closed once this and all its memory are gone.

    Whatever outlasts a call must reach this, and its buffer, through an array: see `finalized_last`.
    """

    __slots__ = ("_kept", "slot")

    def __init__(self, connection: Connection) -> None:
        self.slot = _new(_VIEW_SLOT)
        # The connection is kept too, or each value of a store that nothing else keeps would open another.
        self._kept = connection, _gc(self.slot, _close)

    def buffer(self) -> Any:
        view = self.slot[0]
        # This "finalizer" only keeps the view open. Unlike a lambda, it cannot swallow a Ctrl-C.
        return _buffer(_gc(view.data, self._kept.__eq__), view.size)

    def memory(self) -> memoryview:
        return view_of(self.buffer(), 0, self.slot[0].size)
