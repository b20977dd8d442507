"""CachedDataset: each sample is a named object, so that it outlives the worker that loaded it.

A cache has a *ledger*, a shared array of the bytes in use and the dataset's length. A named cache's ledger
has a name too. That of any other is held only by the copies of the CachedDataset, and a *notice* with its
token lets anyone see that they are gone, and delete the samples.
"""

from __future__ import annotations

import contextlib
import hashlib
import numbers
import uuid
import weakref
from collections.abc import Callable, Sized
from typing import Any

import numpy as np
import torch

import pyobjstore
from pyobjstore.collective._counter import add_within
from pyobjstore.errors import Error, InvalidArgumentError, NameTakenError, ObjectNotFoundError
from pyobjstore.limits import parse_size
from pyobjstore.torch._pickling import ByNamePickler

_LEDGERS = ".pyobjstore/cache/ledger/"
_NOTICES = ".pyobjstore/cache/notice/"
_SAMPLES = ".pyobjstore/cache/sample/"
_USED, _LENGTH = range(2)


class CachedDataset(torch.utils.data.Dataset):  # type: ignore[misc]
    """Keeps `dataset[i]` for all workers and epochs, and for all ranks that give the same `name`.

    It fills up to `max_bytes`, by default half the store's capacity, and evicts nothing: in shuffled epochs
    the sample that was used longest ago is the next to be needed. `transform` runs after the cache.
    """

    def __init__(
        self,
        dataset: Any,
        name: str | None = None,
        max_bytes: int | str | None = None,
        transform: Callable[[Any], Any] | None = None,
        store: pyobjstore.Store | None = None,
    ) -> None:
        if isinstance(dataset, torch.utils.data.IterableDataset) or not hasattr(dataset, "__getitem__"):
            raise InvalidArgumentError(
                f"CachedDataset needs a dataset that can be indexed, and {type(dataset).__name__} cannot be"
            )
        if not (name is None or isinstance(name, str)):
            raise InvalidArgumentError(f"a cache's name must be a string or None, not {name!r}")
        if not (transform is None or callable(transform)):
            raise InvalidArgumentError(f"transform must be a function or None, not {transform!r:.60}")
        self.dataset, self.name, self.transform = dataset, name, transform
        self._store = pyobjstore.job_store() if store is None else store
        self.max_bytes = self._store.info().capacity // 2 if max_bytes is None else parse_size(max_bytes)
        self._smallest = 0  # of the samples that this process has offered to the cache
        _sweep(self._store)
        self._key = uuid.uuid4().hex if name is None else _digest(name)
        self._prefix = f"{_SAMPLES}{self._key}/"
        self._ledger = self._open_ledger(len(dataset) if isinstance(dataset, Sized) else 0)

    def _open_ledger(self, length: int) -> _Ledger:
        name = None if self.name is None else _LEDGERS + self._key
        with (
            contextlib.suppress(NameTakenError),
            self._store.create(2, "uint64", name, mutable=True) as draft,
        ):
            draft.array[_LENGTH] = length
        if name is None:
            self._store.put(draft.ref.token, name=_NOTICES + self._key)
            return _Ledger(draft.ref, self._store, self._key)
        ledger = _Ledger(self._store.find(name), self._store, None)
        if (known := ledger.counts[_LENGTH]) != length:
            raise InvalidArgumentError(
                f"the cache {self.name!r} is of a dataset with {known} samples, and this one has {length}: "
                "give each dataset its own name"
            )
        return ledger

    @property
    def nbytes(self) -> int:
        """The size of the samples that are kept."""
        return int(self._ledger.counts[_USED])

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        key = index if type(index) is int else _key_of(index)
        if key is None:
            sample = self.dataset[index]
        else:
            name = f"{self._prefix}{key}"
            try:
                sample = self._store.get(name)
            except ObjectNotFoundError:
                sample = _MISSING
            if sample is _MISSING:  # outside the handler, so that the dataset's errors do not mention it
                sample = self._load(index, name)
        return sample if self.transform is None else self.transform(sample)

    def _load(self, index: Any, name: str) -> Any:
        if self.nbytes + self._smallest > self.max_bytes:  # full: do not make others wait for this one
            return self.dataset[index]
        sample, reserved = _MISSING, 0

        def load_and_reserve() -> Any:
            nonlocal sample, reserved
            sample = self.dataset[index]
            # A bare array has a form of its own, which is quicker to read.
            pickler = None if type(sample) is np.ndarray and not sample.dtype.hasobject else ByNamePickler
            serialized = pyobjstore.serialize(sample, pickler=pickler)
            self._smallest = min(self._smallest or serialized.nbytes, serialized.nbytes)
            if not add_within(self._ledger.counts, serialized.nbytes, self.max_bytes):
                raise _NoRoom
            reserved = serialized.nbytes
            return serialized

        try:
            ref = self._store.get_or_put(name, load_and_reserve)
        except BaseException as error:
            add_within(self._ledger.counts, -reserved, self.max_bytes)
            if sample is _MISSING or not isinstance(error, (_NoRoom, pyobjstore.StoreFullError)):
                raise
        return ref.get() if sample is _MISSING else sample

    def clear(self) -> None:
        """Frees the samples, for every process that shares them. The cache fills again as it is used."""
        add_within(self._ledger.counts, -_delete_samples(self._store, self._key), self.max_bytes)


class _Ledger:
    """This process's hold on a cache's ledger. The last to let go of an unnamed cache deletes the samples."""

    def __init__(self, ref: pyobjstore.Ref[Any], store: pyobjstore.Store, unnamed_key: str | None) -> None:
        self._arguments = ref, store, unnamed_key
        self.counts = ref.get(shared=True)
        if unnamed_key is not None:  # unlike __del__, this runs before an exit takes the modules apart
            weakref.finalize(self, _let_go, vars(self), store, unnamed_key)

    def __reduce__(self) -> Any:
        return _Ledger, self._arguments


def _let_go(holds: dict[str, Any], store: pyobjstore.Store, key: str) -> None:
    holds.clear()
    with contextlib.suppress(Error):  # the store is closed
        _delete_if_unused(store, key)


_MISSING: Any = object()


class _NoRoom(Exception):
    """Ends a `get_or_put` with nothing stored."""


def _key_of(index: Any) -> int | str | None:
    """None for what may stand for many samples, such as a slice or a list."""
    if isinstance(index, (torch.Tensor, np.ndarray, np.generic)) and not index.ndim:
        index = index.item()
    if isinstance(index, numbers.Integral):
        return int(index)
    if isinstance(index, (str, bytes)):
        return "#" + _digest(repr(index))
    if isinstance(index, tuple) and None not in (parts := list(map(_key_of, index))):
        return "#" + _digest(repr(parts))
    return None


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def _sweep(store: pyobjstore.Store) -> None:
    """Deletes the unnamed caches whose last user was killed."""
    for notice in store.names(_NOTICES):
        _delete_if_unused(store, notice.removeprefix(_NOTICES))


def _delete_if_unused(store: pyobjstore.Store, key: str) -> None:
    store.stats()  # releases what ended processes held, such as the last epoch's workers
    with contextlib.suppress(ObjectNotFoundError):  # another process was quicker
        if not pyobjstore.Ref.from_token(store.get(_NOTICES + key)).exists():
            _delete_samples(store, key)
            store.delete(_NOTICES + key)


def _delete_samples(store: pyobjstore.Store, key: str) -> int:
    """Returns their size."""
    nbytes = 0
    for name in store.names(f"{_SAMPLES}{key}/"):
        with contextlib.suppress(ObjectNotFoundError):
            sample = store.find(name)
            store.delete(sample)
            nbytes += sample.nbytes
    return nbytes
