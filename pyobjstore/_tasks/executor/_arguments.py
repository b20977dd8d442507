"""Captures a call at submit, in one pass, since pickling can use up a stream. Its body is a pickle of:

    a tuple   (module, name, args, kwargs), for an importable function and small built-in arguments
    a list    [frame, tokens, outside, keywords, keys]. The frame has the function and the arguments
              in one pickle, so that what they share stays shared. `outside` has the small ones left out
    a str     the token under which one of these is stored

Large arrays are taken out of the frame. Each of them, and a large frame, is compared byte for byte with the
copy that an unfinished task has. So tasks that differ only in small arguments share one copy of the rest.
Buffers that lie in the store already are neither copied nor compared.
"""

from __future__ import annotations

import pickle
import sys
import weakref
from collections.abc import Callable, Hashable, Sequence
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np

from pyobjstore import Ref, Serialized, put, serialize
from pyobjstore._codecs import array_views, functions, plain
from pyobjstore._codecs.builder import Call as Deferred
from pyobjstore._codecs.by_name import goes_by_name, name_in_script
from pyobjstore._codecs.plain import ATOMS
from pyobjstore._tasks import mapped_arrays, sending
from pyobjstore._tasks.executor import _task
from pyobjstore._tasks.executor._queue import BODY_BYTES
from pyobjstore._tasks.executor._task import Call
from pyobjstore._tasks.for_multiprocessing import Lender
from pyobjstore._tasks.workers import INLINE_BYTES, Parcel

_MAX_ARRAYS = 16  # each costs a mapping in the worker
_SAMPLED_ITEMS = 64
_SMALL_ITEMS = 256


class Copy:
    """A large part of one or more calls, in the store for as long as one of them is unfinished."""

    __slots__ = ("__weakref__", "nbytes", "parcel")

    def __init__(self, parcel: Parcel, nbytes: int) -> None:
        self.parcel = parcel
        self.nbytes = nbytes


class PackedCall:
    """`body` is what `_task` loads. It only names its objects and pipes, so `kept` and `copies` keep them."""

    __slots__ = ("body", "copies", "kept")

    def __init__(self, body: bytes, kept: Sequence[object] = (), copies: Sequence[Copy] = ()) -> None:
        self.body = body
        self.kept = kept
        self.copies = copies


class Packer:
    """One for each Executor. Any thread may use it."""

    def __init__(self) -> None:
        self.wait_for_room: Callable[[int], None] = lambda nbytes: None
        self.body_bytes = BODY_BYTES
        self._copies: weakref.WeakValueDictionary[Hashable, Copy] = weakref.WeakValueDictionary()
        self._definitions: dict[Hashable, Any] = {}  # the script's, by key. Replies only name them
        self._workers_globals: dict[str, Any] = {}

    def pack(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> PackedCall:
        is_named = type(function) in (FunctionType, BuiltinFunctionType, type) and goes_by_name(function)
        if is_named and (body := plain.dumps((function.__module__, function.__qualname__, args, kwargs))):
            return self._fitted(body)
        return self._pack_frame(_Packing(self, (function, args, kwargs), Lender()))

    def pack_initializer(self, function: Any, args: tuple[Any, ...], lender: Lender) -> PackedCall:
        """The script's data that goes with it is the workers' own, and later tasks do not bring theirs."""
        packing = _Packing(self, (function, args, {}), lender)
        packed = self._pack_frame(packing)
        for sent in packing.functions:
            if sent.__globals__ is _script_globals():
                values = functions.mentioned_globals(sent).items()
                # Functions and classes go each time, since they lead to other globals.
                self._workers_globals |= {k: v for k, v in values if not isinstance(v, (FunctionType, type))}
        return packed

    def pack_chunk(self, function: PackedCall, calls: list[tuple[Any, ...] | PackedCall]) -> PackedCall:
        packed = [function, *(call for call in calls if isinstance(call, PackedCall))]
        arguments = function.body, [call.body if isinstance(call, PackedCall) else call for call in calls]
        body = pickle.dumps((_task.__name__, _task.run_chunk.__name__, arguments, {}), 5)
        return self._fitted(body, packed, [copy for call in packed for copy in call.copies])

    def _pack_frame(self, packing: _Packing) -> PackedCall:
        serialized = packing.serialize()
        if serialized.nbytes > INLINE_BYTES:
            parcel = packing.store(serialized, lambda: "call").parcel
        else:
            parcel = Parcel.of(serialized)
        for key, definition in packing.definitions.items():
            if self._definitions.get(key) is not definition:
                self._definitions[key] = sending.sent[key] = definition
        body = [*parcel.spell(), packing.outside, list(packing.call[2]), list(packing.definitions)]
        return self._fitted(pickle.dumps(body, 5), [packing.lender, *parcel.held()], packing.copies)

    def _fitted(self, body: bytes, kept: Sequence[object] = (), copies: Sequence[Copy] = ()) -> PackedCall:
        self.wait_for_room(len(body))
        if len(body) > self.body_bytes:  # a long chunk, or a kernel that allows only small packets
            stored: Ref[bytes] = put(body)
            body, kept = pickle.dumps(stored.token), [stored, *kept]
        return PackedCall(body, kept, copies)

    def workers_globals(self) -> dict[int, dict[str, Any]]:
        """Those that the script has not assigned since. One that it has is sent from then on."""
        namespace = _script_globals()
        for name, value in list(self._workers_globals.items()):
            if namespace.get(name, self) is not value:
                self._workers_globals.pop(name, None)
        return {id(namespace): self._workers_globals.copy()}

    def copy_of(self, whole: Serialized, hint: Callable[[], Hashable]) -> Copy:
        """`hint` only chooses which copy to compare with."""
        serialized = whole.borrowing(sending.JOB_STORE, lasting=False)
        key = whole.nbytes, serialized.places or hint()
        copy = self._copies.get(key)
        if copy is None or not copy.parcel.matches(serialized):
            del copy
            self.wait_for_room(whole.nbytes)  # the task may be all that keeps what it borrows
            copy = self._copies[key] = Copy(Parcel.of(serialized), whole.nbytes)
        return copy


class _Packing:
    """The state of one call's capture."""

    def __init__(self, packer: Packer, call: Call, lender: Lender) -> None:
        self._packer = packer
        self._arrays: list[Any] = []
        self.call = call
        self.lender = lender
        self.outside: dict[int, Any] = {}  # by index among the function and its arguments
        self.copies: list[Copy] = []
        self.definitions: dict[Hashable, Any] = {}
        self.functions: list[FunctionType] = []

    def serialize(self) -> Serialized:
        function, args, kwargs = self.call
        parts = [function, *args, *kwargs.values()]
        self.outside = {index: part for index, part in enumerate(parts) if _is_small(part)}
        for index in self.outside:
            parts[index] = None
        has_containers = any(type(part) not in ATOMS for part in self.outside.values())
        return serialize(
            (parts, self if has_containers else {}), pickler=self._make_pickler, store=sending.JOB_STORE
        )

    def _make_pickler(self, builder: Any, *args: Any) -> _CallPickler:
        builder.workers_globals = self._packer.workers_globals()
        pickler = _CallPickler(builder, *args)
        pickler.packing, pickler.lender = self, self.lender
        return pickler

    def bring_inside(self, pickler: _CallPickler) -> dict[int, Any]:
        """The small containers that the rest of the call shares. In a small call, all: asking costs more."""
        builder = pickler.builder
        is_large = (
            builder.stream or builder.parts or builder.later_arrays or builder.data_nbytes > INLINE_BYTES
        )
        met = pickler.memo.copy() if is_large else None
        inside = [index for index, part in self.outside.items() if met is None or id(part) in met]
        return {index: self.outside.pop(index) for index in inside if type(self.outside[index]) not in ATOMS}

    def store(self, serialized: Serialized, hint: Callable[[], Hashable]) -> Copy:
        self.copies.append(self._packer.copy_of(serialized, hint))
        return self.copies[-1]

    def take_out_array(self, array: Any) -> Copy | None:
        if array.nbytes <= INLINE_BYTES or len(self._arrays) == _MAX_ARRAYS or array.dtype.hasobject:
            return None
        if any(np.may_share_memory(array, other) for other in self._arrays):
            return None  # overlapping views cost less together
        self._arrays.append(array)
        return self.store(
            serialize(array, store=sending.JOB_STORE),
            lambda: array.flat[:: max(1, array.size // _SAMPLED_ITEMS)].tobytes(),
        )


class _CallPickler(sending.CodePickler):
    packing: _Packing

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is Deferred:
            return obj.reduction
        if kind is FunctionType or issubclass(kind, type):
            return self._reduce_definition(obj)
        if kind in array_views.ARRAYS and array_views.is_in_variables(self.builder, obj):
            # One on shared memory stays there, as after a fork. Others return once their overlaps are known.
            self.latest = obj
            return mapped_arrays.reduce_if_shared(obj) or super().reducer_override(obj)
        if kind is np.ndarray and (copy := self.packing.take_out_array(obj)) is not None:
            return _task.open_parcel, (copy.parcel.frame, copy.parcel.refs)
        if obj is self.packing:
            return dict, (self.packing.bring_inside(self),)
        return super().reducer_override(obj)

    def _reduce_definition(self, definition: Any) -> Any:
        if goes_by_name(definition):
            return NotImplemented
        reduction = super().reducer_override(definition)
        if type(definition) is FunctionType:
            self.packing.functions.append(definition)
        is_method = type(definition) is FunctionType and "." in definition.__qualname__
        if not is_method and name_in_script(definition):
            self.packing.definitions[sending.key_of(definition)] = definition
        return reduction

    def explain(self, obj: Any, error: Exception) -> str:
        self.subjects = sending.subjects_of(*self.packing.call)
        return super().explain(obj, error)


def _is_small(value: Any) -> bool:
    """Whether it is a short atom, or a short container of them."""
    if type(value) in (list, tuple, dict) and len(value) <= _SMALL_ITEMS:
        return all(map(is_short_atom, value if type(value) is not dict else (*value, *value.values())))
    return is_short_atom(value)


def is_short_atom(value: Any) -> bool:
    return type(value) in ATOMS and (type(value) not in (str, bytes) or len(value) <= _SMALL_ITEMS)


def _script_globals() -> dict[str, Any]:
    return vars(sys.modules["__main__"])
