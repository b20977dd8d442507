"""A short cut for values made of built-in types alone, which have no buffers or Refs to look for.

The result is an ordinary pickle frame. Its header has the plan "plain", which tells a reader that
pickle.loads is all that it takes.
"""

from __future__ import annotations

import functools
import pickle
from collections import deque
from types import SimpleNamespace
from typing import Any

from pyobjstore._codecs.frames import ALIGNMENT, KIND_PICKLE, PADDING, head_size, pack_head, unpack_head

# Past this the short cut gains a container little, and a failed attempt would waste more.
_ITEMS_MAX = 1024

_ATOMS = frozenset([type(None), bool, int, float, str])
_CONTAINERS = frozenset([tuple, list, dict, set, frozenset])
_PLANS = {"plain": True}
_BYTES_OPENING = pickle.PROTO + b"\x05" + pickle.BINBYTES8


class _NotPlainError(Exception):
    pass


class _Pickler(pickle.Pickler):
    __slots__ = ("written",)

    def __init__(self) -> None:
        # It writes once, unless the value is over 64 KiB. A second write raises IndexError.
        self.written: deque[bytes] = deque(maxlen=1)
        stream = SimpleNamespace(write=functools.partial(self.written.insert, 0))
        # Protocol 4 refuses a PickleBuffer, which asks to be shared.
        super().__init__(stream, 4)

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
    try:
        pickler.dump(value)
        body = pickler.written.pop()
    except (_NotPlainError, IndexError, RecursionError, pickle.PicklingError):
        pickler.written.clear()
        body = b""
    if 0 < len(body) < 4096:
        pickler.clear_memo()
    else:
        pickler.memo = {}  # its table may be large, and clearing would keep it so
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


def dumps(value: object) -> bytes | None:
    """The pickle of a small value made of built-in types alone, or None for any other value."""
    return _dump_container(value) or None
