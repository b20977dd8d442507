"""The versions of get_or_put, as the number that a store keeps beside an object.

A version gives one number in every process, which hash() and pickles do not. Named stores keep these numbers,
so the way to them must not change. They are even. Before 0.2 they were odd, and left out every type's name.
"""

from __future__ import annotations

import enum
import numbers
import os
from collections import OrderedDict
from hashlib import blake2b
from types import MemberDescriptorType
from typing import Any

import msgpack
import numpy as np

from pyobjstore.errors import InvalidArgumentError

_ATOMS = (type(None), bool, int, float, complex, str, bytes)
_COLLECTIONS = (dict, list, tuple, set, frozenset)


def number_of(version: object) -> int:
    if version is None:
        return 0
    try:
        return _digest(_described(version)) & ~1
    except RecursionError:
        raise InvalidArgumentError("a version cannot contain itself, or be nested so deeply") from None


def old_number_of(version: object) -> int | None:
    """Its number before 0.2. None if that left out too much to be trusted, as it did of a dataclass."""
    try:
        return _digest(_described_as_before(version)) | 1
    except LookupError:
        return None


def _digest(description: bytes) -> int:
    return int.from_bytes(blake2b(description, digest_size=8).digest(), "little")


def _packed(parts: object) -> bytes:
    packed: bytes = msgpack.packb(parts)
    return packed


def _described(version: Any) -> bytes:
    """The same for versions of one type that are equal, and different for all others."""
    kind = type(version)
    if kind in _ATOMS:
        return _packed(repr(version))
    if kind in _COLLECTIONS:
        return _packed(_contents(version))
    if _is_python_scalar(version):
        return _described(version.item())
    if isinstance(version, np.generic):
        # A long double has bytes that are no part of its value.
        value = str(version) if version.dtype.char in "gG" else version.tobytes()
        return _packed(["numpy", str(version.dtype), value])
    if isinstance(version, os.PathLike) and not _is_dataclass(version):
        return _packed(["path", repr(os.fspath(version))])
    if isinstance(version, type):
        return _packed(["class", _name_of(version)])
    return _packed([_name_of(kind), _contents(version), _described(_attributes(version))])


def _contents(version: Any) -> object:
    """What a value holds as an instance of a built-in type, or as a date or a number."""
    if isinstance(version, dict):
        items = list(map(_described, version.items()))
        return ["dict", items if isinstance(version, OrderedDict) else sorted(items)]
    if isinstance(version, (set, frozenset)):
        return ["set", sorted(map(_described, version))]
    if isinstance(version, (list, tuple)):
        return ["list" if isinstance(version, list) else "tuple", list(map(_described, version))]
    if isinstance(version, _ATOMS):
        # A subclass's own repr may hide the value.
        base: Any = next(atom for atom in _ATOMS if isinstance(version, atom))
        return base.__repr__(version)
    if _is_date_or_number(version):
        return [repr(version), str(version)]
    if isinstance(version, enum.Enum) or _is_dataclass(version):
        return None
    raise InvalidArgumentError(
        f"a {type(version).__name__} cannot be a version: use strings, numbers, enums, dates and paths, "
        "alone or in tuples, lists, sets, dicts and dataclasses"
    )


def _attributes(version: Any) -> object:
    """What an instance of a class has besides its contents."""
    if isinstance(version, enum.Enum):
        return version.name, version.value
    if _is_dataclass(version):
        return {name: getattr(version, name, None) for name in version.__dataclass_fields__}
    if not isinstance(version, _ATOMS + _COLLECTIONS):
        return None
    slots = [
        name
        for base in type(version).__mro__
        if hasattr(base, "__slots__")
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    ]
    in_slots = {name: getattr(version, name, None) for name in slots}
    return getattr(type(version), "_fields", None), in_slots | dict(getattr(version, "__dict__", ()))


def _name_of(kind: type) -> str:
    # A spawned worker knows the script by another name.
    return f"{'__main__' if kind.__module__ == '__mp_main__' else kind.__module__}.{kind.__qualname__}"


def _is_python_scalar(version: object) -> bool:
    """Whether it is a numpy scalar whose `item()` loses nothing, such as a unit."""
    return isinstance(version, np.generic) and version.dtype.char in "?bBhHiIlLqQefdFDSU"


def _is_dataclass(version: object) -> bool:
    return hasattr(type(version), "__dataclass_fields__")  # importing dataclasses would take milliseconds


def _is_date_or_number(version: object) -> bool:
    return hasattr(version, "isoformat") or isinstance(version, numbers.Number)


def _described_as_before(version: Any) -> bytes:
    kind = type(version)
    if _is_python_scalar(version):
        return _described_as_before(version.item())
    if isinstance(version, os.PathLike):
        return _described_as_before(os.fspath(version))
    if kind is dict:
        return _packed(["dict", sorted(map(_described_as_before, version.items()))])
    if kind in (set, frozenset):
        return _packed(["set", sorted(map(_described_as_before, version))])
    if kind in (list, tuple):
        return _packed(["list", list(map(_described_as_before, version))])
    if kind in _ATOMS or (hasattr(version, "isoformat") and not _is_dataclass(version)):
        return _packed(repr(version))
    raise LookupError
