"""A short cut for small values made of built-in types alone, which have no buffers or Refs to look for.

The result is an ordinary pickle frame. Its header has the plan "plain", which tells a reader that
pickle.loads is all that it takes.
"""

from __future__ import annotations

import functools
import pickle
from typing import Any

from pyobjstore._frames import ALIGNMENT, KIND_PICKLE, align, head_size, pack_head, unpack_head

# Past these the short cut gains little, and a failed attempt would waste more.
_BYTES_MAX = 64 * 1024
_ITEMS_MAX = 1024

_SCALARS = frozenset([type(None), bool, int, float])
_STRINGS = frozenset([str, bytes])
_CONTAINERS = frozenset([tuple, list, dict, set, frozenset])
_PLANS = {"plain": True}


class _NotPlainError(Exception):
    pass


class _Stream:
    """The pickler writes only once, unless the value is large."""

    data = b""

    def write(self, data: Any) -> None:
        if self.data or type(data) is not bytes or len(data) > _BYTES_MAX:
            raise _NotPlainError
        self.data = data


class _Pickler(pickle.Pickler):
    def reducer_override(self, obj: object) -> Any:
        # The C pickler asks about every type but the built-in ones.
        raise _NotPlainError


def pack(value: Any) -> tuple[bytes, bytes] | None:
    """The head and body of a plain value's frame, or None for any other value."""
    kind: Any = type(value)
    if kind in _SCALARS or (kind in _STRINGS and len(value) <= _BYTES_MAX):
        body = pickle.dumps(value, 5)
    elif kind in _CONTAINERS and len(value) <= _ITEMS_MAX:
        stream = _Stream()
        try:
            # Protocol 4 refuses a PickleBuffer, which asks to be shared.
            _Pickler(stream, 4).dump(value)
        except (_NotPlainError, RecursionError, pickle.PicklingError):
            return None
        body = stream.data
    else:
        return None
    size = align(len(body))
    return _head(size, kind), body.ljust(size, b"\0")


@functools.lru_cache(maxsize=4096)
def _head(size: int, kind: type) -> bytes:
    return pack_head(KIND_PICKLE, [size, 0, 0, [], _PLANS, kind.__name__])


@functools.lru_cache(maxsize=4096)
def is_head(start: bytes) -> bool:
    """Whether these first 64 bytes of a frame are a plain value's whole head."""
    if head_size(start) > ALIGNMENT:
        return False
    kind, header, _ = unpack_head(start)
    return kind == KIND_PICKLE and isinstance(header, list) and header[1:5] == [0, 0, [], _PLANS]
