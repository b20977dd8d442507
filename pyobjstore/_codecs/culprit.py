"""Says where in a value an object is, such as "the global LOCK of work". It pickles nothing."""

from __future__ import annotations

import functools
import gc
from collections import deque
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

from pyobjstore._codecs.by_name import goes_by_name
from pyobjstore._codecs.functions import importable_globals, is_filled, mentioned_globals
from pyobjstore._codecs.plain import ATOMS

_MAX_OBJECTS = 1_000_000
_MAX_STEPS = 6


def path_to(culprit: object, roots: dict[str, Any]) -> str | None:
    """`roots` has the values to search, each under the words that describe it."""
    waiting: deque[tuple[Any, tuple[str, ...]]] = deque((value, (words,)) for words, value in roots.items())
    seen: dict[int, Any] = {}
    while waiting and len(seen) < _MAX_OBJECTS:
        obj, steps = waiting.popleft()
        if obj is culprit:
            return " of ".join(filter(None, steps))
        if id(obj) not in seen:
            seen[id(obj)] = obj
            if len(steps) > _MAX_STEPS:
                steps = (*steps[: _MAX_STEPS - 2], "a part", steps[-1])
            waiting += ((part, (words, *steps)) for words, part in _parts(obj) if type(part) not in ATOMS)
    return None


def _parts(obj: Any) -> Iterator[tuple[str, Any]]:
    kind = type(obj)
    if issubclass(kind, ModuleType) or (issubclass(kind, (FunctionType, type)) and goes_by_name(obj)):
        return
    if kind is FunctionType:
        if not importable_globals(obj):
            yield from ((f"the global {name}", value) for name, value in mentioned_globals(obj).items())
        for name, cell in zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True):
            if is_filled(cell):
                yield f"the variable {name}", cell.cell_contents
        for value in (*(obj.__defaults__ or ()), *(obj.__kwdefaults__ or {}).values()):
            yield "a default argument", value
    elif kind is MethodType:
        yield from (("", obj.__func__), ("self", obj.__self__))
        return
    elif kind is functools.partial:
        yield from named_arguments(obj.args, obj.keywords).items()
        yield "", obj.func
    elif issubclass(kind, dict):
        yield from ((f"the item {key!r:.60}", value) for key, value in dict.items(obj))
    elif kind in (list, tuple):
        yield from ((f"the item {index}", value) for index, value in enumerate(obj))
    if kind.__dictoffset__:
        yield from ((f"the attribute {name}", value) for name, value in list(vars(obj).items()))
    if issubclass(kind, type):
        yield from ((f"the base {base.__name__}", base) for base in obj.__bases__)
    elif kind is not FunctionType:
        yield f"the class {kind.__name__}", kind
        yield from (("", part) for part in gc.get_referents(obj))


def named_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    named = {f"argument {number}": value for number, value in enumerate(args, 1)}
    return named | {f"the argument {name}": value for name, value in kwargs.items()}
