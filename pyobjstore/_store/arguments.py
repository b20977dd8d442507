"""Checks what callers pass to a store, before anything is changed."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pyobjstore._system.binding import ffi, lib
from pyobjstore.errors import InvalidArgumentError

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

OBJECT_SIZE_MAX = 1 << 46
OWN_PREFIX = ".pyobjstore/"  # of the names that the library gives
_NAME_MAX: int = lib.POS_NAME_MAX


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


def naming(name: str | None, replace: bool, version: int = 0) -> Any:
    """What cffi turns into a `pos_naming *` for the length of a call."""
    if name is None:
        if replace:
            raise InvalidArgumentError("replace=True needs a name")
        return ffi.NULL
    return [(ffi.new("char[]", encode_name(name)), 1 if replace else 0, version)]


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
