"""Lets pickles find what has moved since they were stored.

A pickle names each function by its module. Values in named stores, saved files and users' own pickles of
handles all outlive releases, so the old modules stay importable. They have no files: this table serves them.
"""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each old module, and where its private names are now. Its public names are found in the package itself.
_MOVED = {
    "_api": "_store.api",
    "_draft": "",
    "_info": "",
    "_ref": "_store.ref",
    "_share": "",
    "_share.capture": "_tasks.share.captured",
    "_share.function": "",
    "datasets.explanation": "datasets",
    "datasets.files": "",
    "datasets.packed_list": "",
    "datasets.packing": "datasets._packing",
    "datasets.shared_array": "",
    "executor": "",
    "executor._executor": "",
    "trials._errors": "errors",
    "workers": "",
    "workers._failure": "_tasks.workers",
}


class _OldModules:
    """An import finder and loader. It comes last, so it is asked only about modules that do not exist."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        is_moved = package == __package__ and old in _MOVED
        return ModuleSpec(name, self, is_package=True) if is_moved else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        package, _, old = module.__name__.partition(".")

        def __getattr__(name: str) -> Any:
            if name.startswith("__"):
                raise AttributeError(name)
            home = importlib.import_module(f"{package}.{_MOVED[old]}".rstrip("."))
            return getattr(home if hasattr(home, name) else sys.modules[package], name)

        vars(module)["__getattr__"] = __getattr__


def install() -> None:
    sys.meta_path.append(_OldModules())
