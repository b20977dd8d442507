"""Packs a batch of tasks, and runs it in a worker.

A batch is one pickle, as under loky, unless it has large arrays. joblib sizes batches by the clock, so a task
that wrote to an array would change the results of an unknown number of others. Each gets its own instead.
"""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np

from pyobjstore import Error, Ref, put, serialize
from pyobjstore._codecs import script
from pyobjstore._codecs.array_views import ARRAYS
from pyobjstore._codecs.plain import ATOMS
from pyobjstore._tasks import mapped_arrays
from pyobjstore._tasks.for_multiprocessing import Lender
from pyobjstore._tasks.sending import CodePickler, subjects_of, value_of
from pyobjstore._tasks.workers import Parcel
from pyobjstore.joblib._internals import Call

_SIMPLE = ATOMS | {np.int64, np.float64}

# A call's parts are its function and then its arguments. A Task has the index of a Parcel that lists them;
# by position, the simple parts and the large arrays that are left out of it; and the keywords.
Task = tuple[int, dict[int, Any], dict[int, Ref[Any]], tuple[str, ...]]


class LargeArrays:
    """Those that one call of a Parallel has met. Each is stored once, while it and the call last."""

    def __init__(self, max_nbytes: int | None) -> None:
        self._max_nbytes = max_nbytes
        self._stored: dict[int, tuple[Ref[Any], object]] = {}

    def includes(self, obj: Any) -> bool:
        if type(obj) not in ARRAYS or self._max_nbytes is None or obj.nbytes <= self._max_nbytes:
            return False
        return not obj.dtype.hasobject and mapped_arrays.file_behind(obj) is None

    def ref_of(self, array: Any) -> Ref[Any]:
        key, stored = id(array), self._stored
        if key not in stored:
            stored[key] = put(array), weakref.ref(array, lambda _: stored.pop(key, None))
        return stored[key][0]

    def clear(self) -> None:
        self._stored.clear()


class PackedBatch:
    """`arguments` are for `run`. The pipes and proxies that they name live as long as this does."""

    def __init__(self, calls: list[Call], arrays: LargeArrays) -> None:
        self._arrays = arrays
        self._lender = Lender()
        self.arguments: tuple[list[Parcel], list[Task] | None]
        try:
            self.arguments = [self._pickle(calls, calls, may_store=len(calls) == 1)], None
        except _SharesLargeArray:
            self.arguments = self._pack_apart(calls)

    def _pack_apart(self, calls: list[Call]) -> tuple[list[Parcel], list[Task]]:
        parcels: list[Parcel] = []
        tasks: list[Task] = []
        indexes: dict[tuple[int, ...], int] = {}
        for call in calls:
            function, args, kwargs = call
            parts, simple, refs = [function, *args, *kwargs.values()], {}, {}
            for position, part in enumerate(parts):
                if type(part) in _SIMPLE:
                    simple[position], parts[position] = part, None
                elif self._arrays.includes(part):
                    refs[position], parts[position] = self._arrays.ref_of(part), None
            index = indexes.setdefault(tuple(map(id, parts)), len(parcels))
            if index == len(parcels):
                parcels.append(self._pickle(parts, [call], may_store=True))
            tasks.append((index, simple, refs, tuple(kwargs)))
        return parcels, tasks

    def _pickle(self, value: object, calls: list[Call], may_store: bool) -> Parcel:
        def make_pickler(*args: Any) -> _BatchPickler:
            pickler = _BatchPickler(*args)
            pickler.arrays, pickler.calls, pickler.may_store = self._arrays, calls, may_store
            pickler.lender = self._lender
            return pickler

        return Parcel.of(serialize(value, pickler=make_pickler))


class _SharesLargeArray(Error):
    """Ends the attempt to pickle a batch's tasks together."""


class _BatchPickler(CodePickler):
    arrays: LargeArrays
    calls: list[Call]
    may_store: bool

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) in ARRAYS:
            if self.arrays.includes(obj):
                if not (self.may_store or self.builder.has_read_stream):  # which cannot be read again
                    raise _SharesLargeArray
                return value_of, (self.arrays.ref_of(obj),)
            # joblib's users write their results into a mapped file.
            if obj.size and (whole := mapped_arrays.file_behind(obj)) is not None:
                return mapped_arrays.reduce_file_view(obj, whole)
        return super().reducer_override(obj)

    def explain(self, obj: Any, error: Exception) -> str:
        self.subjects = subjects_of(*self.calls[0]) if len(self.calls) == 1 else {"the tasks": self.calls}
        return super().explain(obj, error)


def run(parcels: list[Parcel], tasks: list[Task] | None) -> list[Any]:
    if tasks is not None:
        return _run_apart(parcels, tasks)
    return [function(*args, **kwargs) for function, args, kwargs in script.load_task(parcels[0].open)]


def _run_apart(parcels: list[Parcel], tasks: list[Task]) -> list[Any]:
    loaded, parts, results = None, [], []
    for index, simple, refs, keywords in tasks:
        if index != loaded or parcels[index].held():
            script.end_task()  # or the script's functions would keep their globals, arrays among them
            script.begin_task()
            loaded, parts = index, script.load_task(parcels[index].open)
        arrays = {ref: ref.get() for ref in set(refs.values())}
        own = parts.copy()
        for position, part in simple.items():
            own[position] = part
        for position, ref in refs.items():
            own[position] = arrays[ref]
        end = len(own) - len(keywords)
        results.append(own[0](*own[1:end], **dict(zip(keywords, own[end:], strict=True))))
    return results
