"""Drafts: objects that are filled in place, and that nobody else sees until they are sealed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from pyobjstore._codecs import frames
from pyobjstore._discovery.connection import Connection
from pyobjstore._store.ref import Ref, acquire
from pyobjstore._system.binding import call, ffi, lib
from pyobjstore._system.handle import View
from pyobjstore.errors import InvalidArgumentError, StoreError
from pyobjstore.limits import format_size

if TYPE_CHECKING:
    from numpy.typing import NDArray

_Self = TypeVar("_Self", bound="FrameDraft")


class FrameDraft:
    """A serialized value being written. A `with` block seals it on exit, or discards it on an error."""

    def __init__(
        self, connection: Connection, nbytes: int, children: list[int], naming: Any, mutable: bool
    ) -> None:
        self.nbytes = nbytes
        self._connection = connection
        self._naming = naming
        self._borrows = any(child & lib.POS_BYTES for child in children)
        self._ref: Ref[Any] | None = None
        view = View(connection)
        flags = lib.POS_MUTABLE if mutable else 0
        call(lib.pos_create, connection.handle, nbytes, flags, children, len(children), _slot(view))
        self._view: View | None = view

    def write(self, offset: int, buffer: Any) -> None:
        self.write_many([offset], [buffer])

    def write_many(self, offsets: Sequence[int], buffers: Sequence[Any]) -> None:
        """Copies contiguous buffers, in ascending order of offset, on all allowed cores."""
        if len(offsets) != len(buffers):
            raise InvalidArgumentError(f"{len(offsets)} offsets were given for {len(buffers)} buffers")
        sources = list(map(ffi.from_buffer, buffers))
        view = self._open_view()
        call(lib.pos_write, _slot(view)[0], list(offsets), sources, list(map(len, sources)), len(sources))

    @property
    def memory(self) -> memoryview:
        """The draft's bytes, for filling in place. What was not written reads as zeros."""
        view = self._open_view()
        call(lib.pos_expose, _slot(view)[0])
        return view.bytes().data

    def fill(self, function: Callable[[memoryview], object]) -> None:
        """Calls `function` with the draft's bytes. It is quicker than `memory`, because they are only lent:
        nothing may use them once `function` has returned."""
        view = self._open_view()
        call(lib.pos_lend, _slot(view)[0])
        function(view.bytes().data)

    @property
    def ref(self) -> Ref[Any]:
        if self._ref is None:
            raise StoreError("this draft has no Ref: it gets one when its `with` block ends without an error")
        return self._ref

    def seal(self) -> Ref[Any]:
        """Publishes the object. Later writes to the draft's memory never reach it."""
        if self._ref is None:
            view = self._open_view()
            try:
                self._ref = acquire(self._connection, self.nbytes, lib.pos_seal, _slot(view)[0], self._naming)
            finally:
                self.discard()
            if self._borrows:
                self._ref.nbytes = self.nbytes  # and it adds what is borrowed
        return self._ref

    def discard(self) -> None:
        """Abandons the draft, unless it is sealed."""
        view, self._view = self._view, None
        if view is not None:
            lib.pos_discard(_slot(view)[0])

    def _open_view(self) -> View:
        if self._view is None:
            raise StoreError(f"this draft is already {self._state()}")
        return self._view

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if kind is not None:
            self.discard()
        elif self._view is not None:
            self.seal()

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {format_size(self.nbytes)}, {self._state()}>"

    def _state(self) -> str:
        return "open" if self._view else "sealed" if self._ref else "discarded"

    def __reduce__(self) -> Any:
        raise TypeError(
            "a draft cannot go to another process: use a SharedArray for what many processes fill"
        )


class Draft(FrameDraft):
    """An array being filled in place."""

    _array: NDArray[Any] | None = None

    @property
    def array(self) -> NDArray[Any]:
        """Starts as zeros. Once the draft is sealed it is a private copy, like the result of `get`."""
        if self._array is not None:
            return self._array
        if self._ref is not None:
            value: NDArray[Any] = self._ref.get()
            return value
        self._array = frames.read_array(self.memory)
        return self._array

    @array.setter
    def array(self, value: NDArray[Any]) -> None:
        # `draft.array += 1` assigns the same array back.
        if value is not self._array:
            np.copyto(self.array, value)

    def discard(self) -> None:
        # An idle draft must not keep the object's memory.
        self._array = None
        super().discard()


def _slot(view: View) -> Any:
    return ffi.cast("pos_view **", view.slot)
