"""The one mutable thing in the store: an array whose writes every process sees."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

import pyobjstore


class SharedArray:
    """An array of zeros on the store's own pages. It pickles as a handle, and lives as a Ref does.

    Nothing is locked: give each writer its own part, or bring a lock.
    """

    __slots__ = ("_array", "_ref")

    def __init__(
        self,
        shape: int | Sequence[int],
        dtype: DTypeLike = "float64",
        *,
        store: pyobjstore.Store | None = None,
    ) -> None:
        store = pyobjstore.job_store() if store is None else store
        with store.create(shape, dtype, mutable=True) as draft:
            pass
        self.__setstate__((draft.ref,))

    def __getstate__(self) -> tuple[pyobjstore.Ref[Any]]:
        return (self._ref,)

    def __setstate__(self, state: tuple[pyobjstore.Ref[Any]]) -> None:
        (self._ref,) = state
        self._array: NDArray[Any] | None = None

    @property
    def array(self) -> NDArray[Any]:
        """The shared memory itself. It, or any view of it, stays valid after this object is gone."""
        if self._array is None:
            self._array = self._ref.get(shared=True)
        return self._array

    @array.setter
    def array(self, value: NDArray[Any]) -> None:
        # `shared.array += 1` assigns the array back to itself.
        if value is not self.array:
            raise AttributeError("a SharedArray keeps its memory; fill it with `shared.array[...] = values`")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.array.dtype

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, index: Any) -> Any:
        return self.array[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        self.array[index] = value

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.array, dtype) if copy is None else np.array(self.array, dtype, copy=copy)

    def __repr__(self) -> str:
        if self._array is None and not self._ref.exists():
            return "<SharedArray, gone>"
        return f"<SharedArray {self.shape} {self.dtype}>"
