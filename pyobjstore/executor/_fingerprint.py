"""Tells whether a function that goes by value would pickle as it did before.

Pickling one costs more than running an empty task, mostly in cloudpickle's scan of sys.modules.
"""

from __future__ import annotations

import functools
import sys
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from cloudpickle.cloudpickle import list_registry_pickle_by_value

_MAX_PARTS = 200
_MAX_TEXT = 4096
_CONSTANTS = frozenset({type(None), bool, int, float, complex, range, np.ufunc})


def goes_by_value(definition: Any) -> bool:
    """False only if it is certain to go by name."""
    module = definition.__module__
    is_importable = getattr(sys.modules.get(module), definition.__qualname__, None) is definition
    return module == "__main__" or not is_importable or bool(list_registry_pickle_by_value())


def fingerprint(function: FunctionType) -> list[Any] | None:
    """Everything that the function's pickle is made from, or None if any of it can change in place.

    While each item is the same object, so is the pickle.
    """
    parts: list[Any] = []
    pending: list[Any] = [function]
    followed = set()
    while pending:
        part = pending.pop()
        kind = type(part)
        if kind is FunctionType and goes_by_value(part):
            if part in followed:
                parts.append(part.__code__)
                continue
            followed.add(part)
            if part.__dict__ or part.__kwdefaults__:
                return None
            parts += part.__code__, part.__name__, part.__qualname__, part.__doc__, part.__module__
            pending += part.__defaults__, *part.__annotations__.values()
            pending += [part.__globals__.get(name, ...) for name in _names(part.__code__)]
            try:
                pending += [cell.cell_contents for cell in part.__closure__ or ()]
            except ValueError:  # an empty cell
                return None
        elif kind is tuple and len(part) < _MAX_PARTS:
            parts.append(part)
            pending += part
        elif part is ... or kind in _CONSTANTS or _is_fixed(part, kind):
            parts.append(part)
        else:
            return None
        if len(parts) > _MAX_PARTS:
            return None
    return parts


def _is_fixed(part: Any, kind: type) -> bool:
    if kind is ModuleType:
        return sys.modules.get(part.__name__) is part and not list_registry_pickle_by_value()
    if kind is str or kind is bytes:
        return len(part) <= _MAX_TEXT
    if kind is BuiltinFunctionType:
        return isinstance(part.__self__, ModuleType)
    return kind is FunctionType or (isinstance(part, type) and not goes_by_value(part))


@functools.lru_cache(maxsize=256)
def _names(code: CodeType) -> tuple[str, ...]:
    """Those of its globals, among others."""
    nested = (name for inner in code.co_consts if isinstance(inner, CodeType) for name in _names(inner))
    return (*code.co_names, *nested)
