"""Checks what callers pass to a store, before anything is changed."""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Sequence
from hashlib import blake2b
from typing import TYPE_CHECKING, Any, NamedTuple

import msgpack
import numpy as np

from pyobjstore._system.binding import CHARS, ffi, lib
from pyobjstore.errors import InvalidArgumentError

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

OBJECT_SIZE_MAX = 1 << 46
OWN_PREFIX = ".pyobjstore/"  # of the names that the library gives
_NAME_MAX: int = lib.POS_NAME_MAX
_new = ffi.new


def encode_name(name: object) -> bytes:
    if not isinstance(name, str):
        raise InvalidArgumentError(
            f"an object's name must be a string, not {type(name).__name__} {name!r:.60}"
        )
    try:
        encoded = name.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgumentError(f"{name!r:.100} cannot name an object: it is not valid Unicode") from error
    if not 0 < len(encoded) <= _NAME_MAX or 0 in encoded:
        raise InvalidArgumentError(
            f"{name!r:.100} cannot name an object: use 1 to {_NAME_MAX} bytes of UTF-8 without NUL"
        )
    return encoded


class VersionedName(NamedTuple):
    """What get_or_put gives put for a name."""

    name: str
    digest: int


def naming(name: str | VersionedName | None, replace: bool) -> Any:
    """What cffi turns into a `pos_naming *` for the length of a call."""
    if name is None:
        if replace:
            raise InvalidArgumentError("replace=True needs a name")
        return ffi.NULL
    text, version = name if type(name) is VersionedName else (name, 0)
    return [(_new(CHARS, encode_name(text)), 1 if replace else 0, version)]


def version_digest(version: object) -> int:
    """Equal for equal versions in every process, which hash() and pickles are not."""
    if version is None:
        return 0
    return int.from_bytes(blake2b(_canonical(version), digest_size=8).digest(), "little") | 1


def _canonical(version: object) -> bytes:
    parts: object
    if isinstance(version, np.generic):
        return _canonical(version.item())
    if isinstance(version, dict):
        parts = ["dict", sorted(map(_canonical, version.items()))]
    elif isinstance(version, (set, frozenset)):
        parts = ["set", sorted(map(_canonical, version))]
    elif isinstance(version, (list, tuple)):
        parts = ["list", list(map(_canonical, version))]
    elif isinstance(version, os.PathLike):
        return _canonical(os.fspath(version))
    elif hasattr(version, "__dataclass_fields__"):
        parts = ["fields", [_canonical(getattr(version, field)) for field in version.__dataclass_fields__]]
    elif version is None or isinstance(version, (str, bytes, int, float)) or hasattr(version, "isoformat"):
        parts = repr(version)
    else:
        raise InvalidArgumentError(
            f"a {type(version).__name__} cannot be a version: use strings, numbers, dates and paths, "
            "alone or in tuples, lists, sets, dicts and dataclasses"
        )
    packed: bytes = msgpack.packb(parts)
    return packed


def array_form(shape: int | Sequence[int], dtype: DTypeLike) -> tuple[tuple[int, ...], np.dtype[Any], int]:
    """A checked shape and dtype, with the size of their data."""
    try:
        lengths = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
        checked = np.dtype(dtype)
        if checked.hasobject or checked.kind == "T":
            raise ValueError("its items are Python objects, which cannot be shared")
        lengths, checked = lengths + checked.shape, checked.base
        size = math.prod(lengths) * checked.itemsize
        if size > OBJECT_SIZE_MAX:
            raise ValueError(f"it has {size:,} bytes, and the limit is 64 TiB")
        np.broadcast_to(np.empty((), checked), lengths)
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(
            f"cannot create an array of shape {shape!r:.200} and dtype {dtype!r:.200}: {error}"
        ) from error
    return lengths, checked, size
