"""Captures a call at submit, storing each large part of it once however many tasks use it.

A call is one pickle, so that objects which its arguments share stay shared. Large arrays, wherever they
are, are taken out of it. If it is large all the same, so are the large arguments that share nothing with
the others. Each such part is compared, byte for byte, with the copy that an unfinished task already has.
"""

from __future__ import annotations

import enum
import operator
import pickle
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from pyobjstore import Pickler, Ref, Serialized, put, serialize
from pyobjstore.executor import _plain, _task
from pyobjstore.executor._fingerprint import fingerprint, goes_by_value
from pyobjstore.workers import INLINE_BYTES, PACKET_BYTES, Parcel

_MAX_BODY_BYTES = PACKET_BYTES - 64
_MAX_ARRAYS = 16  # each costs a mapping in the worker
_SAMPLED_ITEMS = 64
_MAX_FRAMES = 64
_WITHOUT_IDENTITY = (
    *(str, bytes, tuple, frozenset, enum.Enum, np.dtype, Ref),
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
        if (plain := _plain.dump_call(call)) is not None:
            self._wait_for_room(len(plain[0]))
            return PackedCall(*plain)
        packing = _Packing(self)
        serialized = packing.serialize(call)
        if frame is not None and packing.met_code:  # an argument may share the function's globals
            serialized = packing.serialize((function, args, kwargs))
        if serialized.nbytes > INLINE_BYTES:
            parts = packing.take_out_large([function, *args, *kwargs.values()])
            if parts is not None:
                keywords = dict(zip(kwargs, parts[1 + len(args) :], strict=True))
                serialized = packing.serialize((parts[0], tuple(parts[1 : 1 + len(args)]), keywords))
        if serialized.nbytes > INLINE_BYTES:
            parcel = packing.store(serialized, "call").parcel
        else:
            self._wait_for_room(serialized.nbytes)
            parcel = Parcel.of(serialized)
        body, refs = pickle.dumps(list(parcel.spell())), parcel.held()
        if len(body) > _MAX_BODY_BYTES:  # hundreds of tokens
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
        self.met_code = False  # a function that goes by value
        self.memo: Any = None  # of the latest pickler

    def serialize(self, value: Any) -> Serialized:
        return serialize(value, pickler=self._make_pickler)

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

    def take_out_large(self, parts: list[Any]) -> list[Any] | None:
        """The parts, with a Copy for each large one that stands alone, or None if there is none."""
        candidates = []
        users: Counter[int] = Counter()
        for index, part in enumerate(parts):
            if part is None or type(part) in (bool, int, float):
                continue
            serialized = self.serialize(part)
            # The objects are kept, so that their ids are not reused.
            contents = {key: obj for key, (_, obj) in self.memo.copy().items() if _has_identity(obj)}
            users.update(contents.keys())
            candidates.append((index, serialized, contents))
        result = None
        for index, serialized, contents in candidates:
            if serialized.nbytes > INLINE_BYTES and all(users[key] == 1 for key in contents):
                result = result or list(parts)
                result[index] = self.store(serialized, id(parts[index]))
        return result


def _has_identity(obj: object) -> bool:
    return not isinstance(obj, _WITHOUT_IDENTITY) and obj is not _WORKERS_MAIN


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
            self.packing.met_code = True
            if obj.__globals__ is _task.main_globals():
                make, args, state, _, _, set_state = reduction
                return make, args, (set_state, state), None, None, _task.set_function_state
        return reduction
