"""Captures a call at submit, storing each large part of it once however many tasks use it.

A small call of plain values takes the short cut in _plain.py.

Any other is one pickle, so that objects which its arguments share stay shared. Large arrays, wherever they
are, are taken out of it. If it is large all the same, so are the large arguments that share nothing with
the others. Each such part is compared, byte for byte, with the copy that an unfinished task already has.

Either way, a script's functions and classes go apart from the rest if they can: see _definitions.py.
"""

from __future__ import annotations

import enum
import itertools
import pickle
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from cloudpickle import list_registry_pickle_by_value

from pyobjstore import Pickler, Ref, Serialized, put, serialize
from pyobjstore._tasks.executor import _plain, _task
from pyobjstore._tasks.executor._definitions import Packed, SentFrames, main_globals
from pyobjstore._tasks.executor._fingerprint import goes_by_value
from pyobjstore._tasks.executor._queue import BODY_BYTES
from pyobjstore._tasks.workers import INLINE_BYTES, Parcel

_Call = tuple[Any, tuple[Any, ...], dict[str, Any]]

_MAX_ARRAYS = 16  # each costs a mapping in the worker
_SAMPLED_ITEMS = 64
_NO_IDS: frozenset[int] = frozenset()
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

    def __init__(self, body: bytes, refs: list[Ref[Any]], copies: Sequence[Copy]) -> None:
        self.body = body
        self.refs = refs
        self.copies = copies


class Packer:
    def __init__(
        self, wait_for_room: Callable[[int], None], frames: SentFrames, body_bytes: int = BODY_BYTES
    ) -> None:
        self._wait_for_room = wait_for_room
        self._frames = frames
        self._body_bytes = body_bytes
        self._copies: weakref.WeakValueDictionary[Hashable, Copy] = weakref.WeakValueDictionary()

    def pack(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> PackedCall:
        call = function, args, kwargs
        try:
            if type(function) is not FunctionType or not goes_by_value(function):
                plain = _plain.dump_call((*call, None), _NO_IDS)
            elif (packed := self._pack_definitions([function])) is not None:
                plain = _plain.dump_call((None, args, kwargs, packed.frame), packed.fingerprint.mutable_ids)
            else:
                return self._pack_in_frames(call, is_whole=True)
        except _plain.TooLargeError:
            return self._pack_in_frames(call, is_large=True)
        if plain is None:
            return self._pack_in_frames(call)
        self._wait_for_room(len(plain[0]))
        return self._fitted(*plain)

    def _pack_in_frames(self, call: _Call, *, is_large: bool = False, is_whole: bool = False) -> PackedCall:
        packing = _Packing(self)
        serialized = frame = None
        if not (is_large or is_whole):
            serialized, frame = self._serialize_apart(packing, call)
        if serialized is None and not is_large:
            serialized = packing.serialize(call)
        if serialized is None or serialized.nbytes > INLINE_BYTES:
            smaller = packing.take_out_large(call)
            if smaller is not None or serialized is None:
                serialized, frame = packing.serialize(smaller or call), None
        if serialized.nbytes > INLINE_BYTES:
            parcel = packing.store(serialized, "call").parcel
        else:
            self._wait_for_room(serialized.nbytes)
            parcel = Parcel.of(serialized)
        return self._fitted(pickle.dumps([*parcel.spell(), frame]), parcel.held(), packing.copies)

    def _serialize_apart(self, packing: _Packing, call: _Call) -> tuple[Serialized | None, bytes | None]:
        """The call without its definitions, and their frame. None if it must be serialized whole."""
        if list_registry_pickle_by_value():  # then only cloudpickle knows what is a definition
            return None, None
        definitions: list[Any] = []
        serialized, memo = packing.serialize(call, definitions), packing.memo
        if not definitions:
            return serialized, None
        packed = self._pack_definitions(definitions)
        if packed is None or _plain.shares_any(memo, packed.fingerprint.mutable_ids):
            return None, None
        return serialized, packed.frame

    def _pack_definitions(self, definitions: list[Any]) -> Packed | None:
        return self._frames.pack(definitions, lambda value: _Packing(self).serialize(value))

    def _fitted(self, body: bytes, refs: list[Ref[Any]], copies: Sequence[Copy] = ()) -> PackedCall:
        if len(body) > self._body_bytes:  # thousands of tokens, or a kernel that allows only small packets
            refs = [put(body), *refs]
            body = pickle.dumps(refs[0].token)
        return PackedCall(body, refs, copies)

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
        self.definitions: list[Any] | None = None
        self.memo: Any = None  # of the latest pickler

    def serialize(self, value: Any, definitions: list[Any] | None = None) -> Serialized:
        """If there is a list, definitions are added to it instead of being pickled."""
        self.definitions = definitions
        return serialize(value, pickler=self._make_pickler)

    def _make_pickler(self, *args: Any) -> Pickler:
        pickler = _CallPickler(*args)
        pickler.packing = weakref.proxy(self)
        pickler.globals_ref[id(main_globals())] = _WORKERS_MAIN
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


class _WorkersMain:
    def __reduce__(self) -> tuple[Any, ...]:
        return main_globals, ()


_WORKERS_MAIN = _WorkersMain()


class _CallPickler(Pickler):
    packing: _Packing

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is np.ndarray and (copy := self.packing.take_out_array(obj)) is not None:
            return copy.__reduce__()
        is_code = kind is FunctionType or issubclass(kind, type)
        if is_code and (definitions := self.packing.definitions) is not None and goes_by_value(obj):
            definitions.append(obj)
            return _task.definition, (len(definitions) - 1,)
        reduction = super().reducer_override(obj)
        if kind is FunctionType and reduction is not NotImplemented and obj.__globals__ is main_globals():
            make, args, state, _, _, set_state = reduction
            return make, args, (set_state, state), None, None, _task.set_function_state
        return reduction
