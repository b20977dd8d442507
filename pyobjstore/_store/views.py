"""Ties C's views to the Python objects that are built on their memory."""

from __future__ import annotations

import numpy as np

from pyobjstore._discovery.connection import Connection
from pyobjstore._system.binding import ffi, lib

_VIEW_SLOT = ffi.typeof("pos_view **")
_BYTE = np.dtype("u1")
_from_buffer = np.frombuffer
_new, _gc, _buffer, _close = ffi.new, ffi.gc, ffi.buffer, lib.pos_view_close_at


class View:
    """A place for C to open a view or a draft in. It is closed once this and all its memory are gone."""

    __slots__ = ("_kept", "slot")

    def __init__(self, connection: Connection) -> None:
        self.slot = _new(_VIEW_SLOT)
        # The connection is kept too, or each value of a store that nothing else keeps would open another.
        self._kept = connection, _gc(self.slot, _close)

    def memory(self) -> memoryview:
        view = self.slot[0]
        # This "finalizer" only keeps the view open. Unlike a lambda, it cannot swallow a Ctrl-C.
        data = _gc(view.data, self._kept.__eq__)
        # The array does for the view what `finalized_last` does.
        return _from_buffer(_buffer(data, view.size), _BYTE).data
