"""Imports that wait until they are needed, and that a fork never interrupts.

A child forked while another thread is importing a module inherits that module's lock, held for ever.
"""

import functools
import importlib
import os
import threading
from collections.abc import Callable
from typing import Any

from pyobjstore._system.signals import handlers_postponed

# An import in one thread may itself be waiting for a module that the forking thread is importing.
_FORK_PATIENCE = 10.0

_importing = threading.RLock()
_forking = threading.local()


@functools.cache
def module(name: str) -> Any:
    # A signal handler that puts would find the module half imported.
    with handlers_postponed(), _importing:
        return importlib.import_module(name)


def exporter(package: dict[str, Any], places: dict[str, str]) -> Callable[[str], Any]:
    """A `__getattr__` for the package with these globals. `places` gives each name's submodule."""

    def __getattr__(name: str) -> Any:
        if name not in places:
            raise AttributeError(f"module {package['__name__']!r} has no attribute {name!r}")
        value = package[name] = getattr(module(f"{package['__name__']}.{places[name]}"), name)
        return value

    return __getattr__


def _before_fork() -> None:
    _forking.has_lock = _importing.acquire(timeout=_FORK_PATIENCE)


def _after_fork_in_parent() -> None:
    if _forking.has_lock:
        _importing.release()


def _after_fork_in_child() -> None:
    global _importing
    _importing = threading.RLock()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
