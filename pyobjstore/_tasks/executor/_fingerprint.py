"""Tells whether definitions, that is functions and classes which go by value, are exactly as they were.

Pickling or loading one costs several times as much as an empty task. So one slow walk finds every object that
its pickle is made from, and each later check only reads those that can change, in loops that run in C.
"""

from __future__ import annotations

import abc
import builtins
import collections
import copyreg
import dataclasses
import enum
import gc
import logging
import operator
import pathlib
import re
import sys
import types
import typing
from collections.abc import Container, Iterable
from itertools import chain, repeat
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from cloudpickle.cloudpickle import _extract_code_globals, list_registry_pickle_by_value

_MAX_PARTS = 1500
_MAX_TEXT = 4096
_HEAP_TYPE = 1 << 9
_MISSING = object()
_FROZEN_DICT = getattr(builtins, "frozendict", None)  # from Python 3.15
_CONSTANTS = frozenset(
    {type(None), type(...), bool, int, float, complex, range, np.ufunc, re.Pattern, pathlib.PosixPath}
    | {logging.Logger, logging.RootLogger}  # these go by name
    | {type(dataclasses.MISSING), type(vars(collections.namedtuple("Row", "field"))["field"])}
    | {types.GetSetDescriptorType, types.MemberDescriptorType, types.WrapperDescriptorType}
    | {types.MethodDescriptorType, type(vars(abc.ABC)["_abc_impl"])}  # the last is covered by the cache token
)
# Pickled as nothing but the objects that they refer to.
_RECORDS = frozenset({types.CellType, classmethod, staticmethod, property, types.SimpleNamespace})
_HOOKS = frozenset(
    {"__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getnewargs__", "__getnewargs_ex__"}
    | {"__new__", "__del__", "__getattr__", "__getattribute__"}
)
_TYPE_VARIABLE_FIELDS = "__bound__", "__constraints__", "__supertype__"
_class_fields = operator.attrgetter("__class__", "__bases__", "__name__", "__qualname__")
_function_fields = operator.attrgetter(
    "__code__", "__globals__", "__name__", "__qualname__", "__doc__", "__module__", "__kwdefaults__"
)


def goes_by_value(definition: Any) -> bool:
    """False only if it is certain to go by name."""
    module = definition.__module__
    found = sys.modules.get(module)
    for name in definition.__qualname__.split("."):
        found = getattr(found, name, None)
    return module == "__main__" or found is not definition or bool(list_registry_pickle_by_value())


class _UnknownError(Exception):
    """It is too large to watch, or it can change unseen."""


class Fingerprint:
    def __init__(self, ignored_globals: Container[str]) -> None:
        self.classes: list[type] = []
        self.mutable_ids: set[int] = set()  # of the data in which a task could see its own changes
        self._ignored_globals = ignored_globals
        self._records: list[Any] = []
        self._containers: list[Any] = []
        self._sized: list[Any] = []
        self._namespaces: list[dict[str, Any]] = []
        self._names: list[str] = []  # one for each namespace
        self._counts: list[Any] = []
        self._parts: list[Any] = []

    @classmethod
    def of(cls, definitions: Iterable[Any], ignored_globals: Container[str] = ()) -> Fingerprint | None:
        """None if they hold anything large, or of a kind that could change without a sign."""
        if list_registry_pickle_by_value():  # whole modules may go with them
            return None
        self = cls(ignored_globals)
        pending, seen = list(definitions), set()
        try:
            for part in pending:
                if type(part) not in _CONSTANTS and id(part) not in seen:
                    seen.add(id(part))
                    pending += self._visit(part)
                    if len(pending) > _MAX_PARTS:
                        return None
        except (_UnknownError, NameError):  # from Python 3.14, annotations are evaluated on demand
            return None
        self._counts, self._parts = self._count(), self._read()
        return self

    def is_current(self) -> bool:
        return self._count() == self._counts and _are_same(self._read(), self._parts)

    def _count(self) -> list[Any]:
        # A function's pickle names the submodules that are imported.
        return [
            len(sys.modules),
            abc.get_cache_token(),
            list_registry_pickle_by_value(),
            *map(len, self._sized),
        ]

    def _read(self) -> list[Any]:
        parts = gc.get_referents(*self._records)
        parts += map(dict.get, self._namespaces, self._names, repeat(_MISSING))
        parts += chain(*self._containers, *map(_class_fields, self.classes))
        return parts

    def _visit(self, part: Any) -> Iterable[Any]:
        """Watch it if it can change, and give the objects that it is made of."""
        kind = type(part)
        if kind is FunctionType or issubclass(kind, type):
            return self._visit_definition(part)
        if kind in (str, bytes) and len(part) <= _MAX_TEXT:
            return ()
        if kind in (tuple, frozenset) and len(part) <= _MAX_PARTS:
            return typing.cast("Iterable[Any]", part)
        if kind in (list, set, dict) and len(part) <= _MAX_PARTS:
            self.mutable_ids.add(id(part))
            return self._watch(part, part.values()) if kind is dict else self._watch(part)
        if kind is _FROZEN_DICT and len(part) <= _MAX_PARTS:
            return *part, *part.values()
        if kind is types.MappingProxyType:
            return gc.get_referents(part)
        if kind is ModuleType and self._look_up(sys.modules, part.__name__) is part:
            return ()
        if kind is types.BuiltinFunctionType:
            return [part.__self__]
        if kind in (types.GenericAlias, types.UnionType) or kind.__module__ == "typing":
            named = (getattr(part, name, None) for name in _TYPE_VARIABLE_FIELDS)
            return typing.get_origin(part), *typing.get_args(part), *named
        if kind in _RECORDS or kind.__module__ == dataclasses.__name__ or _is_plain_instance(part):
            if not issubclass(kind, enum.Enum):
                self.mutable_ids.add(id(part))
            attributes = [vars(part)] if kind.__dictoffset__ else []  # it is made on demand, so make it now
            self._records.append(part)
            return *attributes, *gc.get_referents(part)
        raise _UnknownError

    def _visit_definition(self, part: Any) -> Iterable[Any]:
        if type(part) is not FunctionType and not part.__flags__ & _HEAP_TYPE:
            return ()
        if part.__module__ != "__main__" and (module := sys.modules.get(part.__module__)) is not None:
            self._look_up(vars(module), part.__qualname__.partition(".")[0])  # a reload changes its pickle
        if not goes_by_value(part):
            return ()
        if type(part) is FunctionType:
            namespace, names = part.__globals__, _extract_code_globals(part.__code__)
            if namespace is vars(sys.modules["__main__"]):
                names = [name for name in names if name not in self._ignored_globals]
            else:
                self._sized.append(namespace)
            variables = [value for name in names if (value := self._look_up(namespace, name)) is not _MISSING]
            attributes, annotations = vars(part), part.__annotations__  # both are made on demand
            self._records.append(part)
            inside = self._watch(attributes, attributes.values(), annotations, annotations.values())
            return *variables, *inside, part.__defaults__, part.__kwdefaults__, part.__doc__, part.__closure__
        if type(part) not in (type, abc.ABCMeta, enum.EnumMeta):
            raise _UnknownError
        copyreg._slotnames(part)  # type: ignore[attr-defined]  # or pickling an instance would change it
        self.classes.append(part)
        self._watch(vars(part))
        registered = abc._get_dump(part)[0] if type(part) is abc.ABCMeta else ()  # type: ignore[attr-defined]
        return part.__bases__, *(each() for each in registered), *self._watch(vars(part).values())

    def _watch(self, *containers: Any) -> Iterable[Any]:
        self._containers += filter(None, containers)
        self._sized += containers
        return chain(*containers)

    def _look_up(self, namespace: dict[str, Any], name: str) -> Any:
        self._namespaces.append(namespace)
        self._names.append(name)
        return namespace.get(name, _MISSING)


def _is_plain_instance(obj: Any) -> bool:
    """Of a script's class that leaves pickling to Python."""
    if isinstance(obj, enum.Enum):
        return goes_by_value(type(obj))
    classes = [cls for cls in type(obj).__mro__ if cls not in (object, abc.ABC, typing.Generic)]
    return bool(classes) and all(
        cls.__module__ == "__main__" and _HOOKS.isdisjoint(vars(cls)) for cls in classes
    )


def are_twins(first: Any, second: Any) -> bool:
    """Whether two definitions pickle alike, as the lambdas that one line makes in a loop often do."""
    if first is second:
        return True
    if not (type(first) is type(second) is FunctionType) or vars(first) or vars(second):
        return False
    return _are_same(_fields_of(first), _fields_of(second))


def _fields_of(function: FunctionType) -> list[Any]:
    captured = gc.get_referents(*function.__closure__ or ())
    defaults, annotations = function.__defaults__ or (), function.__annotations__.values()
    return [*_function_fields(function), len(captured), len(defaults), *captured, *defaults, *annotations]


def _are_same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))
