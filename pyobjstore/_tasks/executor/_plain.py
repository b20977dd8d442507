"""A short cut for calls and results that are small and made of built-in values and numeric arrays.

They become ordinary pickles, at a fraction of what laying out a frame costs. Loading such a result runs
none of the user's code. The store's own short cut takes no arrays or functions, and makes a frame.
"""

from __future__ import annotations

import pickle
from collections.abc import Set
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np

from pyobjstore import Ref
from pyobjstore._tasks.executor._fingerprint import goes_by_value
from pyobjstore._tasks.executor._queue import BODY_BYTES

_CODES = {type(np.dtype(code)): code for code in "?bBhHiIlLqQefdFD"}
_NUMBERS = frozenset(np.dtype(code).type for code in _CODES.values())


class _NotPlainError(Exception):
    pass


class TooLargeError(Exception):
    """Its pickle is too long for the queue."""


def _refuse(_: object) -> None:
    raise _NotPlainError


class _Stream:
    data = b""

    def write(self, data: Any) -> None:
        if len(self.data) + len(data) > BODY_BYTES:
            raise TooLargeError
        self.data += data


class _ResultPickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        """The pickler asks about every type but the built-in ones."""
        kind = type(obj)
        if kind is np.ndarray:
            dtype = obj.dtype
            is_numeric = type(dtype) in _CODES and dtype.isnative and dtype.metadata is None
            if is_numeric and 0 < obj.nbytes <= BODY_BYTES and obj.flags.c_contiguous:
                return np.ndarray, (obj.shape, _CODES[type(dtype)], bytearray(obj.data))
        elif kind is type and (obj is np.ndarray or obj in _NUMBERS):
            return NotImplemented
        elif kind in _NUMBERS:
            return kind, (obj.item(),)
        return self.reduce_other(obj, kind)

    def reduce_other(self, obj: Any, kind: type) -> Any:
        raise _NotPlainError


class _CallPickler(_ResultPickler):
    refs: list[Ref[Any]]

    def reduce_other(self, obj: Any, kind: type) -> Any:
        if kind is Ref:
            self.refs.append(obj)
            return Ref.from_token, (obj.token,)
        if obj is Ref.from_token or kind is np.ufunc:
            return NotImplemented
        if kind is FunctionType or kind is type:
            if not goes_by_value(obj):
                return NotImplemented
        elif kind is BuiltinFunctionType and isinstance(obj.__self__, ModuleType):
            return NotImplemented
        raise _NotPlainError


def dump_result(result: Any) -> bytes | None:
    stream = _Stream()
    try:
        _ResultPickler(stream, 5, buffer_callback=_refuse).dump(result)
    except Exception:  # `serialize` will manage, or explain
        return None
    return stream.data


def dump_call(call: Any, foreign_ids: Set[int]) -> tuple[bytes, list[Ref[Any]]] | None:
    """A call may also have importable functions, and Refs. These go as tokens, so the caller keeps them.

    It must not have the objects with `foreign_ids`, which travel apart from it. Raises TooLargeError,
    which spares the caller finding that out again.
    """
    stream = _Stream()
    pickler = _CallPickler(stream, 5, buffer_callback=_refuse)
    pickler.refs = []
    try:
        pickler.dump(call)
    except TooLargeError:
        raise
    except Exception:
        return None
    return None if shares_any(pickler.memo, foreign_ids) else (stream.data, pickler.refs)


def shares_any(memo: Any, ids: Set[int]) -> bool:
    return bool(ids) and not ids.isdisjoint(memo.copy())
