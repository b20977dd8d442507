"""Decides whether a function or class goes by name, for the reader to import, or by value."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from pyobjstore._system import lazy
from pyobjstore._system.modules import SCRIPT_NAMES


def goes_by_name(definition: Any) -> bool:
    """`definition` is anything that pickle would name by its `__module__` and `__qualname__`."""
    module = getattr(definition, "__module__", None)
    if type(module) is not str or not is_importable(module):
        return False
    name = getattr(definition, "__qualname__", None) or _name_of(definition)
    found = sys.modules[module]
    return (look_up(found, name, None) if "." in name else getattr(found, name, None)) is definition


def is_importable(module: str) -> bool:
    if module in SCRIPT_NAMES:
        return False
    if module not in sys.modules and module.startswith("numpy."):  # numpy imports numpy.rec on demand
        with contextlib.suppress(ImportError):
            lazy.module(module)
    if "cloudpickle" in sys.modules:
        for package in sys.modules["cloudpickle"].list_registry_pickle_by_value():
            if f"{module}.".startswith(f"{package}."):
                return False
    return module in sys.modules


def name_in_script(definition: Any) -> str | None:
    """The name under which pickle finds it in the script, if it does."""
    module, name = getattr(definition, "__module__", None), _name_of(definition)
    return (
        name if module in SCRIPT_NAMES and "<" not in name and found_in_script(name) is definition else None
    )


def found_in_script(name: str) -> Any:
    return look_up(sys.modules["__main__"], name, None)


def _name_of(definition: Any) -> str:
    return getattr(definition, "__qualname__", None) or getattr(definition, "__name__", "")


def look_up(owner: Any, qualified_name: str, *default: Any) -> Any:
    for part in qualified_name.split("."):
        owner = getattr(owner, part, *default)
    return owner
