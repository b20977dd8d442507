"""Follows code through the user's own modules, to the globals and class attributes that it mentions."""

from __future__ import annotations

import abc
import functools
import io
import sys
from collections.abc import Iterator
from importlib.util import resolve_name
from types import FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

from pyobjstore._codecs.by_name import goes_by_name, is_importable
from pyobjstore._codecs.for_functools import CachedFunction
from pyobjstore._codecs.functions import is_filled
from pyobjstore._codecs.mentions import mentions_in
from pyobjstore._codecs.plain import ATOMS
from pyobjstore._system.modules import SCRIPT_NAMES, is_library
from pyobjstore._tasks.share.captured import ABSENT, Place, read

# Where decorators and descriptors keep the function that they wrap.
_WRAPPED = ("__wrapped__", "__func__", "fget", "fset", "func", "dispatcher")
# Each process has its own of what these define.
_PER_PROCESS = ("_thread", "threading", "_abc", "multiprocessing.synchronize")


class Search:
    def __init__(self) -> None:
        self.caches: list[Any] = []
        self.assigned: set[str] = set()
        self._met: dict[int, object] = {}
        self._owners: list[ModuleType | type] = []  # those that code can name an attribute of
        self._names: set[str] = set()
        self._wanted: list[Place] = []
        self._considered: set[Place] = set()

    def meet_callable(self, obj: Any) -> None:
        while isinstance(obj, functools.partial):
            obj = obj.func
        if isinstance(obj, MethodType):
            self.meet(obj.__func__)
            obj = obj.__self__
        self.meet(obj)
        self.meet(type(obj))

    def meet(self, obj: object) -> None:
        kind = type(obj)
        if not issubclass(kind, (FunctionType, type, ModuleType, CachedFunction)) or id(obj) in self._met:
            return
        self._met[id(obj)] = obj
        if kind is CachedFunction:
            self._meet_wrapped(obj)
            if goes_by_name(obj) and _is_users(sys.modules[obj.__module__]):
                self.caches.append(obj)
        elif isinstance(obj, FunctionType):
            self._meet_function(obj)
        elif isinstance(obj, type):
            self._meet_class(obj)
        elif isinstance(obj, ModuleType) and _is_users(obj):
            self._owners.append(obj)

    def _meet_wrapped(self, obj: object) -> None:
        for attribute in _WRAPPED:
            if isinstance(inner := getattr(obj, attribute, None), FunctionType):
                self.meet(inner)

    def _meet_function(self, function: FunctionType) -> None:
        self.meet(vars(function).get("__wrapped__"))
        if type(registry := vars(function).get("registry")) is MappingProxyType:  # functools.singledispatch
            for implementation in registry.values():
                self.meet(implementation)
        module = sys.modules.get(function.__globals__.get("__name__", ""))
        if module is not None and is_library(module):
            return
        carried_by_name = _is_users(module) and vars(module) is function.__globals__
        mentions = mentions_in(function.__code__)
        self._names.update(mentions.names)
        self.assigned.update(mentions.assigned)
        for name in mentions.imports:
            self._meet_import(name, function.__globals__.get("__package__"))
        if carried_by_name:
            self._wanted += [(module, name) for name in mentions.globals]
        else:
            for name in mentions.globals:
                self.meet(function.__globals__.get(name))
        for cell in filter(is_filled, function.__closure__ or ()):
            self.meet(cell.cell_contents)
        if carried_by_name and goes_by_name(function):
            self._wanted += [(function, name) for name in ("__defaults__", "__kwdefaults__", *vars(function))]

    def _meet_import(self, name: str, package: str | None) -> None:
        try:
            name = resolve_name(name, package)
        except (ImportError, TypeError):
            return
        for imported in (name, name.partition(".")[0]):
            self.meet(sys.modules.get(imported))

    def _meet_class(self, cls: type) -> None:
        if cls.__module__ not in SCRIPT_NAMES and not _is_users(sys.modules.get(cls.__module__)):
            return
        for base in cls.__bases__:
            self.meet(base)
        for value in list(vars(cls).values()):
            if hasattr(type(value), "__get__"):
                self.meet(value)
                self._meet_wrapped(value)
        # Other metaclasses, such as those of enums and ORMs, give attributes meanings of their own.
        if type(cls) in (type, abc.ABCMeta) and goes_by_name(cls):
            self._owners.append(cls)
            self._wanted += [(cls, name) for name in vars(cls) if not name.startswith("_")]

    def new_variables(self) -> list[tuple[Place, Any]]:
        """Those that a worker would not get right by importing their module."""
        found = ((place, read(place)) for place in self.new_places())
        return [(place, value) for place, value in found if _should_travel(place, value)]

    def new_places(self) -> list[Place]:
        found: list[Place] = []
        while self.has_news():
            places, self._wanted = self._wanted, []
            self._considered.update(places)
            for owner, name in places:
                if not name.startswith("__") or name.endswith("defaults__"):
                    found.append((owner, name))
                    self.meet(read((owner, name)))
        return found

    def has_news(self) -> bool:
        self._wanted += [(owner, name) for owner in self._owners for name in self._names & vars(owner).keys()]
        self._wanted = [place for place in dict.fromkeys(self._wanted) if place not in self._considered]
        return bool(self._wanted)


def _is_users(module: object) -> bool:
    """Whether this is one of the user's importable modules, or a namespace package that may hold some."""
    if not isinstance(module, ModuleType):
        return False
    if is_library(module):
        return type(module) is ModuleType and "__path__" in vars(module) and not vars(module).get("__file__")
    return is_importable(module.__name__) and sys.modules[module.__name__] is module


def _should_travel(place: Place, value: Any) -> bool:
    owner, name = place
    is_defaults = name.endswith("defaults__")
    if value is ABSENT or (is_defaults and value is None):
        return False
    if type(value) in ATOMS:
        return True
    if isinstance(value, ModuleType):
        return value.__name__.rpartition(".")[2] != name and _is_users(value)
    if (
        isinstance(value, (FunctionType, type, CachedFunction))
        and value.__name__ == name
        and goes_by_name(value)
    ):
        return False
    if isinstance(owner, type) and hasattr(type(value), "__get__"):
        return False
    parts = (value.values() if type(value) is dict else value) if is_defaults else [value]
    # A stream would be used up.
    return not any(
        type(part) is object
        or type(part).__module__ in _PER_PROCESS
        or isinstance(part, (io.IOBase, Iterator))
        for part in parts
    )
