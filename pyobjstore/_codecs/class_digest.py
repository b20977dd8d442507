"""Tells one state of a script's class from another, which gives script_classes.py its versions.

The time of each put would do as a version, but equal values would then have different frames.
"""

from __future__ import annotations

import contextlib
import functools
import time
from types import FunctionType, ModuleType
from typing import Any

from cloudpickle.cloudpickle import _extract_code_globals
from xxhash import xxh3_64

from pyobjstore._codecs.pickler import Pickler
from pyobjstore._codecs.serialized import serialize
from pyobjstore.errors import SerializationError

# pickle's own cache, and what every class or abstract class has that cannot be pickled
_SKIPPED = frozenset({"__slotnames__", "__dict__", "__weakref__", "_abc_impl"})


def digest_of(cls: type) -> int:
    """A hash of the class's attributes and of what its methods capture. Only for use in this process."""
    attributes = sorted(item for item in vars(cls).items() if item[0] not in _SKIPPED)
    with contextlib.suppress(SerializationError):  # the real pickler reports it, if it has the same trouble
        serialized = serialize(attributes, pickler=functools.partial(_DigestPickler, cls.__module__))
        if buffers := serialized.buffers():
            digest = xxh3_64()
            for buffer in buffers:
                digest.update(buffer)
            return hash((digest.intdigest(), *serialized.refs))
    return time.time_ns()  # it may have changed


class _DigestPickler(Pickler):
    """Nothing loads its output, so `slice` serves as the maker of whatever it leaves out."""

    def __init__(self, module: str, *args: Any) -> None:
        super().__init__(*args)
        self._module = module

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if obj is slice:
            return NotImplemented
        if kind is FunctionType and obj.__module__ == self._module:
            variables = [*map(obj.__globals__.get, _extract_code_globals(obj.__code__))]
            state = variables, obj.__defaults__, obj.__kwdefaults__
            if "dispatch" in vars(obj) and "registry" in vars(obj):  # singledispatch also captures a cache
                return slice, (), (state, obj.registry)
            return slice, (hash(obj.__code__),), (state, obj.__closure__, vars(obj))
        # Other classes have versions of their own, and reading an Arrow stream would use it up.
        if issubclass(kind, (FunctionType, type, ModuleType)) or hasattr(kind, "read_next_batch"):
            return slice, (id(obj),)
        return super().reducer_override(obj)
