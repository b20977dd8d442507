"""Decides what loading a value does to the classes that it carries.

A class from a script or a function cannot be imported, so a pickle carries a snapshot of it. A process has
one class object for all the snapshots, and cloudpickle alone would apply each as it comes. The rules here:

1. A class that was defined in this process, or that a worker's initializer used, never changes.
2. Nor does one that came with the running task. The first snapshot after that task replaces all of it.
3. Otherwise a shared function brings its classes as they were when it was shared.
4. Data changes a class only to a later version, and spares the attributes that this process has set.
"""

from __future__ import annotations

import sys
import time
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

# Private, as are the functions of cloudpickle that every such pickle names.
from cloudpickle.cloudpickle import _DYNAMIC_CLASS_TRACKER_BY_ID


@dataclass
class _Copy:
    """What is known of a class that this process rebuilt."""

    bare: frozenset[str]  # the attributes that it was made with
    version: int = 0
    stage: int = -1  # in which it was last set
    installed: dict[str, Any] = field(default_factory=dict)  # a _mark of each attribute then


_copies: weakref.WeakKeyDictionary[type, _Copy] = weakref.WeakKeyDictionary()
_originals: weakref.WeakKeyDictionary[type, tuple[int | None, int]] = weakref.WeakKeyDictionary()
_stage = 0  # counts the beginnings and ends of tasks
_last_begin = _last_end = 0
_last_update = -1


def begin_task() -> None:
    """For workers, once a task is loaded: the classes that came with it stay as they are."""
    global _stage, _last_begin
    _stage = _last_begin = _stage + 1


def end_task() -> bool:
    """For workers: what was done to the classes must not reach the next task. Says whether any came."""
    global _stage, _last_end
    any_came = _last_update >= _last_end
    _stage = _last_end = _stage + 1
    return any_came


def renew(classes: Iterable[type]) -> None:
    """For workers: these came with the task that is being loaded, and already are as its snapshots say."""
    global _last_update
    for cls in classes:
        if (copy := _copies.get(cls)) is not None:
            copy.stage = _last_update = _stage


def adopt_all() -> None:
    """For workers: the classes that have come so far are this process's own from now on."""
    for cls, copy in list(_copies.items()):
        _originals[cls] = None, copy.version
        del _copies[cls]


def version_of(cls: type, digest_of: Callable[[type], int]) -> int:
    """When the class was first seen as it is now. A copy keeps the version that it was given."""
    if cls in _copies:
        return _copies[cls].version
    digest = digest_of(cls)
    if cls not in _originals or _originals[cls][0] != digest:
        _originals[cls] = digest, time.time_ns()
    return _originals[cls][1]


def insisting(reduction: Any) -> Any:
    """Pickler's reduction of a class, marked as part of a shared function."""
    if reduction is NotImplemented or len(reduction) != 6:
        return reduction
    make, arguments, snapshot, *rest = reduction
    return make, arguments, (*snapshot, True), *rest


def find_or_make(make: Callable[..., type], arguments: tuple[Any, ...]) -> type:
    # Making it again, only to throw it away, would run its bases' __init_subclass__ again.
    cls: type | None = _DYNAMIC_CLASS_TRACKER_BY_ID.get(arguments[-2])
    if cls is None:
        cls = make(*arguments)
        note_copy(cls)
    return cls


def note_copy(cls: type) -> None:
    if cls not in _originals:
        _copies.setdefault(cls, _Copy(frozenset(vars(cls))))


def update(
    cls: type, set_state: Callable[..., object], state: Any, version: int, insist: bool = False
) -> None:
    """Apply as much of a snapshot as the rules allow. `insist` is for a shared function's."""
    global _last_update
    attributes, slots = state
    copy = _copies.get(cls)
    if copy is None:  # an original, or a copy that another framework made and keeps up to date
        is_defined_here = getattr(sys.modules.get(cls.__module__), cls.__qualname__, None) is cls
        if insist and not is_defined_here and cls not in _originals:
            set_state(cls, state)
        return
    own: set[str] = set()
    if copy.stage >= _last_end:
        if copy.stage < _last_begin or (version <= copy.version and not insist):
            return
        own = {name for name, value in vars(cls).items() if copy.installed.get(name) != _mark(value)}
        own -= attributes.keys() if insist else set()
    for name in vars(cls).keys() - attributes.keys() - copy.bare - own:
        type.__delattr__(cls, name)
    set_state(cls, ({name: value for name, value in attributes.items() if name not in own}, slots))
    copy.installed = {name: _mark(value) for name, value in vars(cls).items() if name not in own}
    copy.version = version
    copy.stage = _last_update = _stage


def _mark(value: Any) -> tuple[int, Any]:
    """Tells a value from a later one at its address, without keeping anything that leads to the class."""
    kind = type(value)
    return id(value), repr(value) if kind in (float, complex) else hash(value) if kind in (int, str) else kind
