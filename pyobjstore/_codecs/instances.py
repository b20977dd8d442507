"""Instances of the user's classes that pickle alone would fail on.

Other pools never pickle a script's globals, so their classes may not be ready for it.
"""

from __future__ import annotations

import copyreg
import enum
import gc
import operator
import sys
from types import FunctionType
from typing import Any

from pyobjstore._codecs import singletons
from pyobjstore._codecs.builder import Call, FrameBuilder, Reducer, pickles_like, set_attributes
from pyobjstore._codecs.mentions import mentions_in
from pyobjstore._codecs.plain import ATOMS
from pyobjstore._system.modules import SCRIPT_NAMES, is_library


def find_reducer(cls: Any) -> Reducer | None:
    is_scripts = cls.__module__ in SCRIPT_NAMES
    if cls.__reduce__ is not object.__reduce__ or cls.__reduce_ex__ is not object.__reduce_ex__:
        return _reduce_maybe_named if is_scripts else None
    has_hooks = is_scripts and (hasattr(cls, "__getattr__") or isinstance(cls.__new__, FunctionType))
    reduce = _reduce_around_hooks if has_hooks else _reduce_as_usual
    if isinstance(cls.__hash__, FunctionType) and not is_library(sys.modules.get(cls.__module__)):
        return lambda builder, obj: _with_hash_first(obj, reduce(builder, obj))
    return reduce if has_hooks else None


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
    if state is None:
        return NotImplemented  # it may be a sentinel
    cls: Any = type(obj)
    attributes = vars(obj) if cls.__dictoffset__ else {}
    if slots := copyreg._slotnames(cls):  # type: ignore[attr-defined]
        attributes = attributes | {name: getattr(obj, name) for name in slots if hasattr(obj, name)}
    if ATOMS.issuperset(map(type, attributes.values())):
        return reduction
    hashed = mentions_in(cls.__hash__.__code__).names if isinstance(cls.__hash__, FunctionType) else ()
    first = {name: value for name, value in attributes.items() if name in hashed or _is_flat(value)}
    if len(first) == len(attributes):
        return reduction
    if not pickles_like(cls, object):
        # Its own methods may leave an attribute out, or replace a private one, such as a cached hash.
        parts = gc.get_referents(state)
        kept = set(map(id, parts + gc.get_referents(*parts)))
        first = {name: value for name, value in first.items() if name[0] != "_" and id(value) in kept}
    return make, arguments, (Call(begin_instance, obj, first), state), *items[:2], fill_instance


def _is_flat(value: object) -> bool:
    """Such a value leads to no node, and __hash__ may reach it through a property."""
    return type(value) in ATOMS or (isinstance(value, tuple) and ATOMS.issuperset(map(type, value)))


# Stored pickles name the functions below.


def begin_instance(obj: Any, first: dict[str, Any]) -> list[str]:
    slots = copyreg._slotnames(type(obj))  # type: ignore[attr-defined]
    for name, value in first.items():
        if name in slots:
            object.__setattr__(obj, name, value)
        else:
            vars(obj)[name] = value
    return [name for name in first if name not in slots]


def fill_instance(obj: Any, begun_and_state: tuple[list[str], Any]) -> None:
    """Sets the state as pickle does."""
    begun, state = begun_and_state
    for name in begun:  # so that the attributes end in their own order
        del vars(obj)[name]
    if hasattr(type(obj), "__setstate__"):
        obj.__setstate__(state)
        return
    in_dict, in_slots = state if type(state) is tuple else (state, None)
    if in_dict:
        vars(obj).update(in_dict)
    set_attributes(obj, in_slots or {})
