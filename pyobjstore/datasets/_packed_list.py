"""A list that lives in the store, so that its readers do not each grow a copy.

Reading an item of a Python list writes its reference count, and so a forked worker ends up with its own
copy of every page. Here there are no Python objects until an item is indexed.
"""

from __future__ import annotations

import operator
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, SupportsIndex, TypeVar, overload

import pyobjstore
from pyobjstore.datasets._packing import TEXT, decode, pack

T = TypeVar("T")

# The index of its first item, the items' bounds, their bytes, and the table.
_OpenPiece = tuple[int, memoryview, memoryview, list[Any]]


class PackedList(Sequence[T]):
    """A read-only sequence of any picklable items. It pickles as a handle, and lives as a Ref does.

    Indexing decodes a new copy of the item; a slice gives a list.
    """

    __slots__ = ("_ends", "_length", "_pieces", "_refs", "_root")

    def __init__(self, items: Iterable[T] = (), *, store: pyobjstore.Store | None = None) -> None:
        store = pyobjstore.job_store() if store is None else store
        self.__setstate__(pack(items, store))

    def __getstate__(self) -> tuple[pyobjstore.Ref[Any], int]:
        return self._root, self._length

    def __setstate__(self, state: tuple[pyobjstore.Ref[Any], int]) -> None:
        self._root, self._length = state
        # Filled at the first index: as with a Ref, unpickling itself never fails.
        self._ends: list[int] = []
        self._refs: list[pyobjstore.Ref[Any]] = []
        self._pieces: dict[int, _OpenPiece] = {}

    @property
    def nbytes(self) -> int:
        """The size of the packed items in the store, without items that are objects of their own."""
        return sum(ref.nbytes for ref in self._root.refs())

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: SupportsIndex) -> T: ...

    @overload
    def __getitem__(self, index: slice) -> list[T]: ...

    def __getitem__(self, index: Any) -> Any:
        if type(index) is not int or not 0 <= index < self._length:
            if isinstance(index, slice):
                return [self[each] for each in range(*index.indices(self._length))]
            index = self._position(index)
        ends = self._ends or self._open_root()
        number = bisect_right(ends, index)
        first, bounds, data, table = self._pieces.get(number) or self._open_piece(number)
        index -= first
        start = bounds[index]
        payload = data[start + 1 : bounds[index + 1]]
        if data[start] == TEXT:
            return str(payload, "utf-8", "surrogatepass")
        return decode(data[start], payload, table)

    def __iter__(self) -> Iterator[T]:
        return map(self.__getitem__, range(self._length))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, PackedList):
            return NotImplemented
        return self._root == other._root or (len(self) == len(other) and all(map(operator.eq, self, other)))

    def __hash__(self) -> int:
        return self._length  # equal lists may be different objects, and their items unhashable

    def __repr__(self) -> str:
        return f"<PackedList of {self._length:,} items>"

    def _position(self, index: SupportsIndex) -> int:
        position = operator.index(index)
        if not -self._length <= position < self._length:
            raise IndexError(f"index {position} is out of range for a PackedList of {self._length} items")
        return position % self._length

    def _open_root(self) -> list[int]:
        ends, self._refs = self._root.get()
        self._ends = list(ends)  # last: another thread takes it as the sign that _refs is there
        return self._ends

    def _open_piece(self, number: int) -> _OpenPiece:
        bounds, data, table = self._refs[number].get()
        first = self._ends[number - 1] if number else 0
        piece = self._pieces[number] = (first, memoryview(bounds), memoryview(data), table)
        return piece
