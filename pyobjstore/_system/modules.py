"""Tells the script, the user's own modules and installed libraries apart."""

from __future__ import annotations

import functools
import os
import site
import sys
import sysconfig
from typing import Any

# multiprocessing's spawned children run the script again under the second name.
SCRIPT_NAMES = ("__main__", "__mp_main__")


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    folders += [*site.getsitepackages(), site.getusersitepackages(), *sys.modules["pyobjstore"].__path__]
    return tuple({os.path.join(form(folder), "") for folder in folders for form in (str, os.path.realpath)})


def globals_of(module: object) -> dict[str, Any]:
    """Unlike `vars`, this does not make a lazy module load. sys.modules may hold any object."""
    try:
        namespace: dict[str, Any] = object.__getattribute__(module, "__dict__")
    except AttributeError:
        return {}
    return namespace


def is_library(module: object) -> bool:
    """Whether a module is built in or installed, as opposed to one of the user's own files."""
    namespace = globals_of(module)
    path = namespace.get("__file__")
    return is_library_path(path) if isinstance(path, str) else namespace.get("__name__") not in SCRIPT_NAMES


def is_library_path(path: str) -> bool:
    return path.startswith(_library_folders()) or "/site-packages/" in path or "/dist-packages/" in path
