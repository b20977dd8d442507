"""Instances of the user's classes that pickle alone would fail on.

Other pools never pickle a script's globals, so their classes may not be ready for it.
"""

from __future__ import annotations

import dataclasses
import enum
import operator
import sys
from types import FunctionType
from typing import Any

from pyobjstore._codecs import singletons
from pyobjstore._codecs.builder import Call, FrameBuilder, Reducer, set_attributes
from pyobjstore._codecs.mentions import mentions_in
from pyobjstore._codecs.plain import ATOMS
from pyobjstore._system.modules import SCRIPT_NAMES, is_library


def find_reducer(cls: Any) -> Reducer | None:
    is_scripts = cls.__module__ in SCRIPT_NAMES
    if cls.__reduce__ is not object.__reduce__ or cls.__reduce_ex__ is not object.__reduce_ex__:
        return _reduce_maybe_named if is_scripts else None
    has_hooks = is_scripts and (hasattr(cls, "__getattr__") or isinstance(cls.__new__, FunctionType))
    reduce = _reduce_around_hooks if has_hooks else _reduce_as_usual
    has_own_hash = isinstance(cls.__hash__, FunctionType) and not is_library(sys.modules.get(cls.__module__))
    if has_own_hash and (not hasattr(cls, "__setstate__") or _is_frozen_with_slots(cls)):
        return lambda builder, obj: _with_hash_first(obj, reduce(builder, obj))
    return reduce if has_hooks else None


def _is_frozen_with_slots(cls: Any) -> bool:
    """Such a dataclass is given methods that pickle its fields as a list."""
    methods = getattr(cls, "__getstate__", None), cls.__setstate__
    return all(getattr(method, "__module__", None) == "dataclasses" for method in methods)


def _reduce_as_usual(_builder: FrameBuilder, obj: Any) -> Any:
    return obj.__reduce_ex__(5)


def _reduce_maybe_named(_builder: FrameBuilder, obj: Any) -> Any:
    """Its class has a reduction of its own, which may be a name that only the script has."""
    if isinstance(obj, enum.Enum) and obj._name_ in type(obj).__members__:
        return operator.getitem, (type(obj), obj._name_)
    reduction = obj.__reduce_ex__(5)
    if not isinstance(reduction, str):
        return reduction
    make, arguments = singletons.reduce_unique(obj, singletons.make_named, type(obj), reduction)
    return make, arguments, getattr(obj, "__dict__", None) or None, None, None, set_attributes


def _reduce_around_hooks(builder: FrameBuilder, obj: Any) -> Any:
    """Unpickling would call its class's __new__ and __getattr__."""
    cls: Any = type(obj)
    make, arguments, state, *items = obj.__reduce_ex__(5)
    compiled_new = next(base.__new__ for base in cls.__mro__ if not isinstance(base.__new__, FunctionType))
    if builder.unfilled_classes and compiled_new is object.__new__ and len(arguments) == 1:
        make = object.__new__  # as for a singleton, whose __new__ needs the attribute that this is
    if type(state) is dict and not hasattr(cls, "__setstate__"):  # pickle would ask the empty instance
        return make, arguments, state, *items, set_attributes
    return make, arguments, state, *items


def _with_hash_first(obj: Any, reduction: tuple[Any, ...]) -> Any:
    """In a cycle, a node joins its neighbours' sets before pickle has given it any of its attributes."""
    make, arguments, state, *items = reduction
    if not state:
        return NotImplemented  # it may be a sentinel
    if type(state) is list:
        state = None, {field.name: value for field, value in zip(dataclasses.fields(obj), state, strict=True)}
    in_dict, in_slots = state if type(state) is tuple else (state, None)
    attributes = {**(in_dict or {}), **in_slots} if in_slots else in_dict
    if ATOMS.issuperset(map(type, attributes.values())):
        return reduction
    code = getattr(type(obj).__hash__, "__code__", None)
    hashed = mentions_in(code).names if code else ()
    first = {name: value for name, value in attributes.items() if name in hashed or _is_flat(value)}
    if len(first) in (0, len(attributes)):
        return reduction
    early = [{name: each[name] for name in each if name in first} for each in (in_dict or {}, in_slots or {})]
    state = Call(set_state, obj, (None, *early)), in_dict or {}, in_slots or {}
    return make, arguments, state, *items[:2], set_state


def _is_flat(value: object) -> bool:
    """Such a value leads to no node, and __hash__ may reach it through a property."""
    return type(value) in ATOMS or (isinstance(value, tuple) and ATOMS.issuperset(map(type, value)))


def set_state(obj: Any, state: tuple[None, dict[str, Any], dict[str, Any]]) -> None:
    """Stored pickles name this."""
    _, in_dict, in_slots = state
    for name, value in in_dict.items():
        vars(obj).pop(name, None)  # so that they end in their own order
        vars(obj)[name] = value
    set_attributes(obj, in_slots)
