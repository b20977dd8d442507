"""Serializes a function together with the state that it reads from the user's own modules.

cloudpickle sends a function or class of an importable module by name, so a global that was set at run
time stays behind. Sending it by value instead would break isinstance, and pickling of its results. So it
still goes by name, and the globals and class attributes that its code mentions go with it.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import io
import logging
import os
import sys
from collections.abc import Iterator
from importlib.util import resolve_name
from types import FunctionType, MappingProxyType, ModuleType
from typing import Any, NamedTuple

from pyobjstore import Pickler, SerializationError, Serialized, serialize
from pyobjstore._codecs import script_classes
from pyobjstore._tasks.share.mentions import mentions_in
from pyobjstore._tasks.share.overlay import SCALARS, Place, Variables, install
from pyobjstore._tasks.workers import is_library, is_library_path

_log = logging.getLogger("pyobjstore.share")
_CachedFunction = type(functools.cache(int))
_NONCE = os.urandom(8)
# Where decorators and descriptors keep the function that they wrap.
_WRAPPED = ("__wrapped__", "__func__", "fget", "fset", "func", "dispatcher")


class Captured(NamedTuple):
    """What the frame made by `capture` holds."""

    target: Any
    variables: Variables
    definitions: dict[str, Any]  # the script's functions and classes among all this, by name
    origin: tuple[bytes, int]

    def is_at_home(self) -> bool:
        return self.origin == _this_process()

    def settle(self) -> Any:
        """The target, with its variables set for good unless this is the process that they came from."""
        if not self.is_at_home():
            install(self.variables)
        return self.target


def capture(target: Any, *, as_data: bool = False) -> Serialized:
    """With `as_data`, loading it treats the script's classes as `get` does."""
    search = _Search()
    definitions: dict[str, Any] = {}  # full by the time that the pickler comes to it

    def make_pickler(*args: Any) -> Pickler:
        pickler = _SearchingPickler(*args)
        pickler.search, pickler.definitions, pickler.as_data = search, definitions, as_data
        return pickler

    folders = SharedCall(_extend_path, _import_folders())
    call = SharedCall(_assemble, folders, target, search, definitions, _this_process())
    try:
        return serialize(call, pickler=make_pickler)
    except SerializationError as error:
        raise SerializationError(
            "Cannot store this function with its arguments and all that it captures: "
            f"{error.__cause__ or error}. Make that object inside the function, or describe its type with "
            "pyobjstore.register_type."
        ) from error.__cause__


class _SearchingPickler(Pickler):
    search: _Search
    definitions: dict[str, Any]
    as_data: bool

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind in _SCAFFOLDING or (kind is FunctionType and obj.__globals__ is globals()):
            return NotImplemented
        if issubclass(kind, (FunctionType, type, _CachedFunction, ModuleType)):
            self.search.meet(obj)
            if not issubclass(kind, ModuleType) and _is_scripts(obj):
                self.definitions[obj.__qualname__] = obj
        reduction = super().reducer_override(obj)
        return (
            script_classes.insisting(reduction) if issubclass(kind, type) and not self.as_data else reduction
        )


def _is_scripts(definition: Any) -> bool:
    name = getattr(definition, "__qualname__", "")
    return vars(sys.modules["__main__"]).get(name) is definition and definition.__module__ == "__main__"


def _this_process() -> tuple[bytes, int]:
    return _NONCE, os.getpid()


def _assemble(_: None, *fields: Any) -> Captured:
    return Captured(*fields)


class SharedCall:
    """Unpickles as the result of a call. Listings show a shared function under this name."""

    def __init__(self, function: Any, *args: Any) -> None:
        self._reduction = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduction


def _import_folders() -> list[str]:
    paths = [path if path[:1] == "/" else os.path.abspath(path) for path in sys.path if isinstance(path, str)]
    return _users_folders(tuple(paths))


@functools.lru_cache(maxsize=1)
def _users_folders(paths: tuple[str, ...]) -> list[str]:
    return [folder for folder in map(os.path.abspath, paths) if not is_library_path(os.path.join(folder, ""))]


def _extend_path(folders: list[str]) -> None:
    """A framework's workers may have started before the user's folders were put on sys.path."""
    sys.path.extend(folder for folder in folders if folder not in sys.path and os.path.isdir(folder))


def _merge(variables: Variables, more: Variables) -> Variables:
    return variables | more


class _Search:
    """Follows the code that the pickler meets, and then pickles as the variables that this code reads."""

    def __init__(self) -> None:
        self._met: dict[int, object] = {}
        self._owners: list[ModuleType | type] = []  # those that code can name an attribute of
        self._names: set[str] = set()
        self._wanted: list[Place] = []
        self._considered: set[Place] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickling these variables may meet more code, so a further round follows them.
        variables = dict(self._new_variables())
        return (_merge, (variables, _Round(self))) if variables else (dict, ())

    def meet(self, obj: object) -> None:
        kind = type(obj)
        if not issubclass(kind, (FunctionType, type, ModuleType)) or id(obj) in self._met:
            if kind is _CachedFunction:  # pickled by name, though it is no function
                self._meet_wrapped(obj)
            return
        self._met[id(obj)] = obj
        if isinstance(obj, FunctionType):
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
        for name in mentions.imports:
            self._meet_import(name, function.__globals__.get("__package__"))
        if carried_by_name:
            self._wanted += [(module, name) for name in mentions.globals]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # an empty cell
                self.meet(cell.cell_contents)
        if carried_by_name and _is_importable(function):
            self._wanted += [(function, name) for name in ("__defaults__", "__kwdefaults__", *vars(function))]

    def _meet_import(self, name: str, package: str | None) -> None:
        try:
            name = resolve_name(name, package)
        except (ImportError, TypeError):
            return
        for imported in (name, name.partition(".")[0]):
            self.meet(sys.modules.get(imported))

    def _meet_class(self, cls: type) -> None:
        if not _is_users(sys.modules.get(cls.__module__)):
            return  # a library's, or sent by value with all its attributes
        for base in cls.__bases__:
            self.meet(base)
        for value in list(vars(cls).values()):
            if hasattr(type(value), "__get__"):
                self.meet(value)
                self._meet_wrapped(value)
        # Other metaclasses, such as those of enums and ORMs, give attributes meanings of their own.
        if type(cls) in (type, abc.ABCMeta) and _is_importable(cls):
            self._owners.append(cls)
            self._wanted += [(cls, name) for name in vars(cls) if not name.startswith("_")]

    def _new_variables(self) -> Iterator[tuple[Place, Any]]:
        while places := self._new_places():
            for owner, name in places:
                is_default = isinstance(owner, FunctionType) and name.endswith("defaults__")
                if is_default:
                    value = getattr(owner, name)
                elif name in vars(owner) and not name.startswith("__"):
                    value = vars(owner)[name]
                else:
                    continue
                self.meet(value)
                if not (is_default and value is None) and _should_travel(owner, name, value):
                    yield (owner, name), value

    def _new_places(self) -> list[Place]:
        self._wanted += [(owner, name) for owner in self._owners for name in self._names & vars(owner).keys()]
        places = [place for place in dict.fromkeys(self._wanted) if place not in self._considered]
        self._considered.update(places)
        self._wanted.clear()
        return places


class _Round:
    """The search again, under another identity, or the pickler would refer back to its first round."""

    def __init__(self, search: _Search) -> None:
        self._search = search

    def __reduce__(self) -> tuple[Any, ...]:
        return self._search.__reduce__()


_SCAFFOLDING = (SharedCall, _Search, _Round)


def _is_users(module: object) -> bool:
    """Whether this is one of the user's importable modules, or a namespace package that may hold some."""
    if not isinstance(module, ModuleType):
        return False
    if is_library(module):
        return type(module) is ModuleType and "__path__" in vars(module) and not vars(module).get("__file__")
    return module.__name__ not in ("__main__", "__mp_main__") and sys.modules.get(module.__name__) is module


def _is_importable(definition: FunctionType | type) -> bool:
    found: object = sys.modules.get(definition.__module__)
    for part in definition.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is definition


def _should_travel(owner: Any, name: str, value: Any) -> bool:
    """False for what the worker gets right by importing the module itself."""
    if type(value) in SCALARS:
        return True
    if isinstance(value, ModuleType):
        return value.__name__.rpartition(".")[2] != name and _is_users(value)
    is_definition = isinstance(value, (FunctionType, type)) and value.__name__ == name
    if is_definition and value.__module__ != "__main__" and _is_importable(value):
        return False
    if isinstance(owner, type) and hasattr(type(value), "__get__"):
        return False
    # A sentinel is compared by identity, and a stream would be used up.
    parts = (
        (value.values() if name == "__kwdefaults__" else value) if name.endswith("defaults__") else [value]
    )
    if any(type(part) is object or isinstance(part, (io.IOBase, Iterator)) for part in parts):
        return False
    try:
        serialize(value)
    except SerializationError as error:
        if type(value).__module__ not in ("_thread", "threading", "_abc"):
            _log.warning(
                "share: %s.%s cannot be pickled (%s), so workers will use the value that importing gives it",
                *(owner.__name__, name, error.__cause__ or error),
            )
        return False
    return True
