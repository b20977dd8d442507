"""How workers that are not forked share the dataset's arrays.

multiprocessing would pickle each numpy array into every worker, and torch would move each tensor to a file
in /dev/shm. Here both are put in the store, once for all workers. Everything else is still pickled by
multiprocessing while it starts the worker, which is the only time that it can send a lock or a queue.
"""

from __future__ import annotations

import io
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch

import pyobjstore

# In a new worker, while its arguments are loaded: the Refs that came with them, and the lists of arrays.
_refs: list[pyobjstore.Ref[Any]] = []
_lists: list[list[Any]] = []


class Arrays:
    """The arrays that have been stored for the workers of one iterator."""

    def __init__(self, store: pyobjstore.Store) -> None:
        self._store = store
        # Most are met with the first worker. A __getstate__ can make new ones, which go in a further list.
        self._stored: list[pyobjstore.Ref[Any]] = []
        self._unstored: list[Any] = []
        # By id: which list, where in it, and the array itself, so that no other takes its id.
        self._places: dict[int, tuple[int, int, Any]] = {}

    def place_of(self, array: Any) -> tuple[int, int]:
        if id(array) not in self._places:
            self._places[id(array)] = len(self._stored), len(self._unstored), array
            self._unstored.append(array)
        return self._places[id(array)][:2]

    def store(self) -> list[pyobjstore.Ref[Any]]:
        if self._unstored:
            self._stored.append(self._store.put(self._unstored))
            self._unstored = []
        return self._stored


class Arguments:
    """A worker's arguments. A forked worker inherits this object, and is spared all of the above."""

    def __init__(self, values: tuple[Any, ...], arrays: Arrays | None = None) -> None:
        self.values = values
        self._arrays = arrays

    def __reduce__(self) -> Any:
        assert self._arrays is not None
        file = io.BytesIO()
        pickler = _Pickler(file, self._arrays)
        pickler.dump(self.values)
        return _load, (file.getvalue(), self._arrays.store(), pickler.refs)


class _Pickler(ForkingPickler):
    def __init__(self, file: io.BytesIO, arrays: Arrays) -> None:
        super().__init__(file)
        self._arrays = arrays
        # The dataset's own. They go outside this pickle, so that a worker that never starts frees them.
        self.refs: list[pyobjstore.Ref[Any]] = []

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, pyobjstore.Ref):
            self.refs.append(obj)
            return _ref_at, (len(self.refs) - 1,)
        return (_array_at, self._arrays.place_of(obj)) if _is_for_the_store(obj) else NotImplemented


def _is_for_the_store(obj: Any) -> bool:
    if type(obj) in (np.ndarray, np.memmap, np.recarray):
        return not obj.dtype.hasobject
    # A program calls share_memory_() in order to see the workers' writes, or they its own.
    is_dense = type(obj) in (torch.Tensor, torch.nn.Parameter) and obj.is_cpu and obj.layout is torch.strided
    return is_dense and not (obj.is_nested or obj.is_shared() or vars(obj))


def _load(pickled: bytes, lists: list[pyobjstore.Ref[Any]], refs: list[pyobjstore.Ref[Any]]) -> Arguments:
    _refs[:], _lists[:] = refs, [ref.get() for ref in lists]
    values = pickle.loads(pickled)
    del _refs[:], _lists[:]
    return Arguments(values)


def _ref_at(index: int) -> pyobjstore.Ref[Any]:
    return _refs[index]


def _array_at(which: int, index: int) -> Any:
    return _lists[which][index]
