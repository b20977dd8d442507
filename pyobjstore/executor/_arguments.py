"""Captures a call at submit, storing each large part of it once however many tasks use it.

A small call of plain values takes the short cut in _plain.py.

Any other is one pickle, so that objects which its arguments share stay shared. Large arrays, wherever they
are, are taken out of it. If it is large all the same, so are the large arguments that share nothing with
the others. Each such part is compared, byte for byte, with the copy that an unfinished task already has.
"""

from __future__ import annotations

import contextlib
import enum
import itertools
import operator
import pickle
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from pyobjstore import Error, Pickler, Ref, Serialized, put, serialize
from pyobjstore.executor import _plain, _task
from pyobjstore.executor._fingerprint import fingerprint, goes_by_value
from pyobjstore.executor._queue import BODY_BYTES
from pyobjstore.workers import INLINE_BYTES, Parcel

_Call = tuple[Any, tuple[Any, ...], dict[str, Any]]

_MAX_ARRAYS = 16  # each costs a mapping in the worker
_SAMPLED_ITEMS = 64
_MAX_FRAMES = 64
_WITHOUT_IDENTITY = (
    *(str, bytes, tuple, frozenset, enum.Enum, np.dtype, np.ufunc, Ref),
    *(type, ModuleType, FunctionType, BuiltinFunctionType, CodeType),
)


class Copy:
    """A large part of one or more calls, in the store for as long as one of them is unfinished."""

    __slots__ = ("__weakref__", "nbytes", "parcel")

    def __init__(self, serialized: Serialized) -> None:
        self.parcel = Parcel.of(serialized)
        self.nbytes = serialized.nbytes

    def __reduce__(self) -> tuple[Any, ...]:
        return _task.open_parcel, (self.parcel.frame, self.parcel.refs)


class PackedCall:
    """`body` is what `_task` loads. It names its objects by token, so `refs` and `copies` keep them alive."""

    __slots__ = ("body", "copies", "refs")

    def __init__(self, body: bytes, refs: list[Ref[Any]], copies: Sequence[Copy] = ()) -> None:
        self.body = body
        self.refs = refs
        self.copies = copies


class Packer:
    def __init__(self, wait_for_room: Callable[[int], None]) -> None:
        self._wait_for_room = wait_for_room
        self._copies: weakref.WeakValueDictionary[Hashable, Copy] = weakref.WeakValueDictionary()
        self._frames: dict[int, tuple[list[Any], int, bytes | None]] = {}

    def pack(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> PackedCall:
        frame = self._frame_of(function) if type(function) is FunctionType else None
        call = (function, args, kwargs) if frame is None else (None, args, kwargs, frame)
        try:
            plain, is_large = _plain.dump_call(call), False
        except _plain.TooLargeError:
            plain, is_large = None, True
        if plain is None:
            return self._pack_in_frames((function, args, kwargs), frame, is_large=is_large)
        self._wait_for_room(len(plain[0]))
        return PackedCall(*plain)

    def _pack_in_frames(self, call: _Call, frame: bytes | None, *, is_large: bool) -> PackedCall:
        packing = _Packing(self)
        serialized = None if is_large else packing.serialize_call(call, frame)
        if serialized is None or serialized.nbytes > INLINE_BYTES:
            smaller = packing.take_out_large(call)
            if smaller is not None or serialized is None:
                serialized = packing.serialize(smaller or call)
        if serialized.nbytes > INLINE_BYTES:
            parcel = packing.store(serialized, "call").parcel
        else:
            self._wait_for_room(serialized.nbytes)
            parcel = Parcel.of(serialized)
        body, refs = pickle.dumps(list(parcel.spell())), parcel.held()
        if len(body) > BODY_BYTES:  # thousands of tokens
            refs = [put(parcel.spell()), *refs]
            body = pickle.dumps(refs[0].token)
        return PackedCall(body, refs, packing.copies)

    def _frame_of(self, function: FunctionType) -> bytes | None:
        """The serialized form of a function that goes by value, if it can be used again."""
        if not goes_by_value(function) or (parts := fingerprint(function)) is None:
            return None
        key = id(function.__code__)
        before, modules, frame = self._frames.get(key, ([], 0, None))
        if (
            modules != len(sys.modules)
            or len(before) != len(parts)
            or any(map(operator.is_not, before, parts))
        ):
            if len(self._frames) >= _MAX_FRAMES:
                self._frames.clear()
            serialized = _Packing(self).serialize(function)
            frame = None if serialized.refs else serialized.tobytes()
            self._frames[key] = parts, len(sys.modules), frame
        return frame

    def copy_of(self, serialized: Serialized, hint: Hashable) -> Copy:
        """`hint` only chooses which copy to compare with."""
        key = serialized.nbytes, hint
        copy = self._copies.get(key)
        if copy is None or not copy.parcel.matches(serialized):
            del copy
            self._wait_for_room(serialized.nbytes)
            copy = self._copies[key] = Copy(serialized)
        return copy


class _Packing:
    """The state of one call's capture."""

    def __init__(self, packer: Packer) -> None:
        self._packer = packer
        self._arrays: dict[int, tuple[Any, Copy]] = {}
        self.copies: list[Copy] = []
        self.refuses_code = False  # that is, functions that go by value
        self.memo: Any = None  # of the latest pickler

    def serialize(self, value: Any) -> Serialized:
        return serialize(value, pickler=self._make_pickler)

    def serialize_call(self, call: _Call, frame: bytes | None) -> Serialized:
        """`frame` stands in for the function, unless an argument has code that may share its globals."""
        if frame is not None:
            self.refuses_code = True
            try:
                with contextlib.suppress(_MetCodeError):
                    return self.serialize((None, *call[1:], frame))
            finally:
                self.refuses_code = False
        return self.serialize(call)

    def _make_pickler(self, *args: Any) -> Pickler:
        pickler = _CallPickler(*args)
        pickler.packing = weakref.proxy(self)
        pickler.globals_ref[id(_task.main_globals())] = _WORKERS_MAIN
        self.memo = pickler.memo
        return pickler

    def store(self, serialized: Serialized, hint: Hashable) -> Copy:
        self.copies.append(self._packer.copy_of(serialized, hint))
        return self.copies[-1]

    def take_out_array(self, array: Any) -> Copy | None:
        if array.nbytes <= INLINE_BYTES:
            return None
        if id(array) in self._arrays:
            return self._arrays[id(array)][1]
        if len(self._arrays) == _MAX_ARRAYS or array.dtype.hasobject or not array.flags.forc:
            return None
        if any(np.may_share_memory(array, other) for other, _ in self._arrays.values()):
            return None  # overlapping views cost less together
        sample = array.ravel("K")[:: max(1, array.size // _SAMPLED_ITEMS)].tobytes()
        copy = self.store(serialize(array), sample)
        self._arrays[id(array)] = array, copy
        return copy

    def take_out_large(self, call: _Call) -> _Call | None:
        """The call, with a Copy for each large part that stands alone, or None if there is none."""
        function, args, kwargs = call
        parts = [function, *args, *kwargs.values()]
        candidates = [
            (index, self.serialize(part), self.memo)
            for index, part in enumerate(parts)
            if index == 0 or type(part) not in (type(None), bool, int, float)
        ]
        # The memos keep their objects, so no id is reused. The largest is read only if it could matter.
        candidates.sort(key=lambda candidate: candidate[1].nbytes)
        contents = [_identities(memo) for _, _, memo in candidates[:-1]]
        contents.append(_identities(candidates[-1][2]) if any(contents) else [])
        users = Counter(itertools.chain(*contents))
        is_changed = False
        for (index, serialized, _), identities in zip(candidates, contents, strict=True):
            if serialized.nbytes > INLINE_BYTES and all(users[key] == 1 for key in identities):
                parts[index] = self.store(serialized, id(parts[index]))
                is_changed = True
        keywords = dict(zip(kwargs, parts[1 + len(args) :], strict=True))
        return (parts[0], tuple(parts[1 : 1 + len(args)]), keywords) if is_changed else None


def _identities(memo: Any) -> list[int]:
    return [
        key
        for key, (_, obj) in memo.copy().items()
        if not isinstance(obj, _WITHOUT_IDENTITY) and obj is not _WORKERS_MAIN
    ]


class _MetCodeError(Error):
    pass


class _WorkersMain:
    def __reduce__(self) -> tuple[Any, ...]:
        return _task.main_globals, ()


_WORKERS_MAIN = _WorkersMain()


class _CallPickler(Pickler):
    packing: _Packing

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is np.ndarray and (copy := self.packing.take_out_array(obj)) is not None:
            return copy.__reduce__()
        reduction = super().reducer_override(obj)
        if kind is FunctionType and reduction is not NotImplemented:
            if self.packing.refuses_code:
                raise _MetCodeError
            if obj.__globals__ is _task.main_globals():
                make, args, state, _, _, set_state = reduction
                return make, args, (set_state, state), None, None, _task.set_function_state
        return reduction
