"""What functools makes of a script's functions goes by value, with its caches empty.

cloudpickle alone names an lru_cache, and refuses a cached_property or a singledispatch function.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any

from pyobjstore._codecs.builder import Call, FrameBuilder, Reducer
from pyobjstore._codecs.by_name import goes_by_name
from pyobjstore._codecs.functions import reduce_function

CachedFunction = type(functools.cache(int))
_DISPATCHER_CODE = functools.singledispatch(int).__code__  # type: ignore[attr-defined]
_DISPATCHER_PARTS = ("register", "dispatch", "registry", "_clear_cache")


def find_reducer(cls: type) -> Reducer | None:
    if cls is CachedFunction:
        return _reduce_cached_function
    if cls is functools.singledispatchmethod:
        return _reduce_dispatching_method
    return _reduce_cached_property if cls is functools.cached_property else None


def reduce_wrapper(builder: FrameBuilder, function: Any) -> Any:
    """Any function that goes by value, without the insides of singledispatch."""
    if function.__code__ is not _DISPATCHER_CODE:
        return reduce_function(builder, function, _attributes_of(function) if vars(function) else {})
    names = {name: getattr(function, name) for name in ("__module__", "__name__", "__qualname__", "__doc__")}
    attributes = {name: value for name, value in vars(function).items() if name not in _DISPATCHER_PARTS}
    state = dict(function.registry), names | attributes
    return functools.singledispatch, (function.registry[object],), state, None, None, set_dispatcher_state


def _attributes_of(wrapper: Any) -> dict[str, Any]:
    """functools.wraps copies a dispatcher's parts to whatever wraps it."""
    attributes = dict(vars(wrapper))
    if "dispatch" in attributes:
        inner = inspect.unwrap(wrapper, stop=lambda each: getattr(each, "__code__", None) is _DISPATCHER_CODE)
        for name in _DISPATCHER_PARTS if getattr(inner, "__code__", None) is _DISPATCHER_CODE else ():
            if name in attributes and attributes[name] is getattr(inner, name, None):
                attributes[name] = Call(getattr, inner, name)
    return attributes


def _reduce_dispatching_method(_builder: FrameBuilder, method: Any) -> Any:
    # Some versions of Python give it a cache of weak references.
    return functools.singledispatchmethod, (method.func,), {"dispatcher": method.dispatcher}


def _reduce_cached_function(_builder: FrameBuilder, function: Any) -> Any:
    if goes_by_name(function):
        return NotImplemented
    state = {name: value for name, value in _attributes_of(function).items() if name != "cache_parameters"}
    return cached, (function.__wrapped__, function.cache_parameters()), state


def _reduce_cached_property(_builder: FrameBuilder, attribute: Any) -> Any:
    # It has a lock before Python 3.12.
    state = {name: value for name, value in vars(attribute).items() if name != "lock"}
    return functools.cached_property, (attribute.func,), state


def cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def set_dispatcher_state(dispatcher: Any, state: tuple[dict[type, Any], dict[str, Any]]) -> None:
    registry, attributes = state
    for cls, implementation in registry.items():
        dispatcher.register(cls, implementation)
    for name, value in attributes.items():
        setattr(dispatcher, name, value)
