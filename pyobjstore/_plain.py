"""A short cut for values made of built-in types alone, which have no buffers or Refs to look for.

The result is an ordinary pickle frame. Its header has the plan "plain", which tells a reader that
pickle.loads is all that it takes.
"""

from __future__ import annotations

import functools
import pickle
from typing import Any

from pyobjstore._frames import ALIGNMENT, KIND_PICKLE, PADDING, head_size, pack_head, unpack_head

# Past these the short cut gains a container little, and a failed attempt would waste more.
_BYTES_MAX = 64 * 1024
_ITEMS_MAX = 1024

_ATOMS = frozenset([type(None), bool, int, float, str])
_CONTAINERS = frozenset([tuple, list, dict, set, frozenset])
_PLANS = {"plain": True}
_BYTES_OPENING = pickle.PROTO + b"\x05" + pickle.BINBYTES8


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
    def __init__(self) -> None:
        self.stream = _Stream()
        # Protocol 4 refuses a PickleBuffer, which asks to be shared.
        super().__init__(self.stream, 4)

    def reducer_override(self, obj: object) -> Any:
        # The C pickler asks about every type but the built-in ones.
        raise _NotPlainError


# Making a pickler takes longer than pickling a small dict.
_idle_picklers: list[_Pickler] = []


def pack(value: Any) -> tuple[bytes, bytes, bytes] | None:
    """A plain value's frame in three parts, or None for any other value."""
    kind: Any = type(value)
    if kind is bytes:
        head, tail = _around_bytes(len(value))
        return head, value, tail
    if kind in _ATOMS:
        body = pickle.dumps(value, 5)
    elif kind not in _CONTAINERS or len(value) > _ITEMS_MAX or not (body := _dump_container(value)):
        return None
    gap = -len(body) % ALIGNMENT
    return _head(len(body) + gap, kind), body, PADDING[gap]


def _dump_container(value: object) -> bytes:
    """Empty if it is not plain."""
    try:
        pickler = _idle_picklers.pop()
    except IndexError:
        pickler = _Pickler()
    stream = pickler.stream
    try:
        pickler.dump(value)
        body = stream.data
    except (_NotPlainError, RecursionError, pickle.PicklingError):
        body = b""
    stream.data = b""
    pickler.memo = {}  # clear_memo would keep a large table, and wipe all of it every time
    _idle_picklers.append(pickler)
    return body


@functools.lru_cache(maxsize=4096)
def _around_bytes(length: int) -> tuple[bytes, bytes]:
    """What pickle would write before and after them. Pickling them would copy them once more."""
    opening = _BYTES_OPENING + length.to_bytes(8, "little")
    size = len(opening) + length + len(pickle.STOP)
    gap = -size % ALIGNMENT
    return _head(size + gap, bytes) + opening, pickle.STOP + PADDING[gap]


@functools.lru_cache(maxsize=4096)
def _head(size: int, kind: type) -> bytes:
    return pack_head(KIND_PICKLE, [size, 0, 0, [], _PLANS, kind.__name__])


def is_head(start: bytes) -> bool:
    """Whether these first 64 bytes of a frame are a plain value's whole head."""
    if b"plain" not in start or head_size(start) > len(start):
        return False
    kind, header, _ = unpack_head(start)
    return kind == KIND_PICKLE and isinstance(header, list) and header[1:5] == [0, 0, [], _PLANS]
