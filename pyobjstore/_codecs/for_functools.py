"""functools' caches go by value, empty. cloudpickle names the one and refuses the other."""

from __future__ import annotations

import functools
from typing import Any

from pyobjstore._codecs.builder import FrameBuilder, Reducer

_CachedFunction = type(functools.cache(int))


def find_reducer(cls: type) -> Reducer | None:
    if cls is _CachedFunction:
        return _reduce_cached_function
    return _reduce_cached_property if cls is functools.cached_property else None


def _reduce_cached_function(_builder: FrameBuilder, function: Any) -> Any:
    if getattr(function, "__module__", "") != "__main__" and "<" not in getattr(
        function, "__qualname__", "<"
    ):
        return NotImplemented  # the reader can import it
    state = {name: value for name, value in vars(function).items() if name != "cache_parameters"}
    return cached, (function.__wrapped__, function.cache_parameters()), state


def _reduce_cached_property(_builder: FrameBuilder, attribute: Any) -> Any:
    # It has a lock before Python 3.12.
    state = {name: value for name, value in vars(attribute).items() if name != "lock"}
    return functools.cached_property, (attribute.func,), state


def cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
