"""Pickling for the code of scripts and notebooks, which a worker cannot import."""

from __future__ import annotations

import functools
from typing import Any

from pyobjstore import Pickler

CachedFunction = type(functools.cache(int))


class ScriptPickler(Pickler):
    """Also sends functools' caches by value, empty. cloudpickle names the one and refuses the other."""

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is CachedFunction and _cannot_be_imported(obj):
            state = {name: value for name, value in vars(obj).items() if name != "cache_parameters"}
            return _cached, (obj.__wrapped__, obj.cache_parameters()), state
        if kind is functools.cached_property:  # it has a lock before Python 3.12
            return kind, (obj.func,), {name: value for name, value in vars(obj).items() if name != "lock"}
        return super().reducer_override(obj)


def _cannot_be_imported(function: Any) -> bool:
    return getattr(function, "__module__", "") == "__main__" or "<" in getattr(function, "__qualname__", "<")


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
