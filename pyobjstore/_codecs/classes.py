"""Keeps a get from rewriting the caller's own classes.

cloudpickle sends a class from __main__ or a function by value. Loaded in the process that defined it, it
resolves to the original class, and then overwrites its attributes with the snapshot and its methods
with copies whose globals are frozen. Here an original is left as it is.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

_originals: weakref.WeakSet[type] = weakref.WeakSet()
_rebuilt: weakref.WeakSet[type] = weakref.WeakSet()


def spare_original(cls: type, reduction: Any) -> Any:
    """cloudpickle's reduction of `cls`, with a state setter that skips the original."""
    if reduction is NotImplemented or len(reduction) != 6:
        return reduction
    if cls not in _rebuilt:
        _originals.add(cls)
    make, arguments, state, _, _, set_state = reduction
    return make, arguments, (set_state, state), None, None, set_class_state


def set_class_state(cls: type, how: tuple[Callable[[type, Any], Any], Any]) -> None:
    if cls not in _originals:
        set_state, state = how
        set_state(cls, state)
        _rebuilt.add(cls)
