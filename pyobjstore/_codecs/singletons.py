"""Objects that mean something by which one they are: sentinels, and state that belongs to a whole process.

One that a module has goes by name. Any other goes with a token, for which each process has one object.
"""

from __future__ import annotations

import importlib
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

from pyobjstore._codecs import script
from pyobjstore._codecs.builder import FrameBuilder, Reduction, pickles_like
from pyobjstore._codecs.by_name import is_importable
from pyobjstore._system.modules import globals_of

# By a type's name: the module, and how to find the one instance that all of a process uses.
_PROCESS_WIDE: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "Random": ("random", lambda random: random.random.__self__),
    "RandomState": ("numpy.random", lambda random: random.rand.__self__),
    "MT19937": ("numpy.random", lambda random: random.get_bit_generator()),
    "Generator": ("torch", lambda torch: torch.default_generator),
    "_Environ": ("os", lambda os: os.environ),
}
_IMMUTABLE_TYPE = 1 << 8


class _Known:
    """An object with its token, and the module and name under which it can be imported, if any."""

    def __init__(self, obj: Any, token: bytes, place: tuple[str, str] | None) -> None:
        self.token, self.place = token, place
        self._is_weak = bool(type(obj).__weakrefoffset__)
        self._held = weakref.ref(obj) if self._is_weak else obj

    @property
    def obj(self) -> Any:
        return self._held() if self._is_weak else self._held

    def is_in_use(self) -> bool:
        return self.obj is not None if self._is_weak else self._references() > _UNUSED._references()

    def _references(self) -> int:
        return sys.getrefcount(self._held)


_UNUSED = _Known(object(), b"", None)
_known: dict[int | bytes, _Known] = {}  # by id, and by token
_known_after_pruning = 0


def may_be_process_wide(cls: type) -> bool:
    module = _PROCESS_WIDE.get(cls.__name__, ("",))[0]
    return _is_numpys_generator(cls) or (bool(module) and f"{cls.__module__}.".startswith(f"{module}."))


def _is_numpys_generator(cls: type) -> bool:
    return cls is getattr(sys.modules.get("numpy.random"), "Generator", None)


def reduce_process_wide(_builder: FrameBuilder, obj: Any) -> Any:
    """A copy of a global generator would give every task the same numbers, and ignore its seed."""
    if _is_numpys_generator(type(obj)):  # numpy 1 pickles the state of its bits, and not that object
        return (
            (type(obj), (obj.bit_generator,))
            if obj.bit_generator is process_wide("MT19937")
            else NotImplemented
        )
    kind = type(obj).__name__
    return (process_wide, (kind,)) if process_wide(kind) is obj else NotImplemented


def is_sentinel(builder: FrameBuilder, obj: Any) -> bool:
    """Whether it is a global that has nothing but its class and its identity, or arrived as one."""
    cls: Any = type(obj)
    if cls.__new__ is not object.__new__ or _has_state(obj) or not pickles_like(cls, object):
        return False
    if (
        any(base.__flags__ & _IMMUTABLE_TYPE for base in cls.__mro__[:-1])
        or cls.__basicsize__ > _Known.__basicsize__
    ):
        return False  # written in C, where it may have any state
    modules = "__main__", cls.__module__
    return bool(_find(obj)) or any(id(obj) in _globals_by_id(builder, module) for module in modules)


def _has_state(obj: object) -> bool:
    cls = type(obj)
    return bool(cls.__dictoffset__ and vars(obj)) or any(vars(base).get("__slots__") for base in cls.__mro__)


def reduce_sentinel(builder: FrameBuilder, obj: Any) -> Reduction:
    known = _find(obj) or _add(obj, os.urandom(12), _place_of(builder, obj))
    return sentinel, (known.token, known.place, type(obj))


def reduce_unique(obj: Any, make: Callable[..., Any], *arguments: Any) -> Reduction:
    """For an object that compares by identity and never changes. A reader calls `make` once."""
    return unique, ((_find(obj) or _add(obj, os.urandom(12), None)).token, make, arguments)


def _find(obj: object) -> _Known | None:
    known = _known.get(id(obj))
    return known if known and known.obj is obj else None


def _globals_by_id(builder: FrameBuilder, module: str) -> dict[int, str]:
    key = f"globals of {module}"
    if key not in builder.scratch:
        names = list(globals_of(sys.modules.get(module)).items())
        builder.scratch[key] = {id(value): name for name, value in reversed(names)}
    found: dict[int, str] = builder.scratch[key]
    return found


def _place_of(builder: FrameBuilder, obj: Any) -> tuple[str, str] | None:
    if type(obj) is not object:
        module = type(obj).__module__
        name = _globals_by_id(builder, module).get(id(obj))
        return (module, name) if name and is_importable(module) else None
    if "sentinels" not in builder.scratch:
        # A module comes before those that import from it, so the last entry is where a sentinel was made.
        builder.scratch["sentinels"] = {
            id(value): (module, name)
            for module, content in reversed(list(sys.modules.items()))
            for name, value in list(globals_of(content).items())
            if type(value) is object and is_importable(module)
        }
    place: tuple[str, str] | None = builder.scratch["sentinels"].get(id(obj))
    return place


def _add(obj: Any, token: bytes, place: tuple[str, str] | None) -> _Known:
    global _known_after_pruning
    if len(_known) > 2 * _known_after_pruning + 256:
        for key in [key for key, known in list(_known.items()) if not known.is_in_use()]:
            _known.pop(key, None)
        _known_after_pruning = len(_known)
    known = _known[token] = _find(obj) or _Known(obj, token, place)
    _known[id(obj)] = known
    return known


# Stored pickles name the functions below.


def process_wide(kind: str) -> Any:
    module, find = _PROCESS_WIDE[kind]
    return find(importlib.import_module(module))


def sentinel(token: bytes, place: tuple[str, str] | None, cls: type) -> Any:
    if (known := _known.get(token)) and (obj := known.obj) is not None and not _has_state(obj):
        return obj
    found = place and getattr(importlib.import_module(place[0]), place[1], None)
    obj = found if type(found) is cls else object.__new__(cls)
    _add(obj, token, place)
    return obj


def make_named(cls: type, name: str) -> Any:
    inherited = script.inherited(name, cls)
    return object.__new__(cls) if inherited is None else inherited


def unique(token: bytes, make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    if (known := _known.get(token)) is None or (obj := known.obj) is None:
        _add(obj := make(*arguments), token, None)
    return obj
