"""Gives module globals and class attributes their captured values for the length of a call.

Afterwards they are put back, so a call changes nothing for its caller or for a worker's other tasks, and
pins no data. Calls on different threads that need different values in one place take turns.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

Place = tuple[Any, str]  # a module, class or function, and the name of one of its attributes
Variables = dict[Place, Any]

_ABSENT = object()
SCALARS = (bool, int, float, complex, str, bytes)


@dataclass(eq=False)
class _Layer:
    source: object
    variables: Variables
    thread: int

    def agrees_with(self, other: _Layer, place: Place) -> bool:
        ours, theirs = self.variables[place], other.variables[place]
        if self.source == other.source or ours is theirs:
            return True
        return type(ours) is type(theirs) and type(ours) in SCALARS and bool(ours == theirs)

    def must_wait_for(self, other: _Layer) -> bool:
        shared = self.variables.keys() & other.variables.keys()
        return self.thread != other.thread and not all(self.agrees_with(other, place) for place in shared)


_layers: list[_Layer] = []
_originals: Variables = {}
_changed = threading.Condition()


def install(variables: Variables) -> None:
    """Set the variables for good."""
    for place, value in variables.items():
        _write(place, value)


@contextlib.contextmanager
def replaced(variables: Variables) -> Iterator[None]:
    """Set the variables for the block, with no regard for other threads."""
    before = {place: _read(place) for place in variables}
    install(variables)
    try:
        yield
    finally:
        install(before)


@contextlib.contextmanager
def overlaid(source: object, variables: Variables) -> Iterator[None]:
    """Set the variables for the block. What it assigns to them is kept in `variables`."""
    layer = _Layer(source, variables, threading.get_ident())
    with _changed:
        _changed.wait_for(lambda: not any(layer.must_wait_for(other) for other in _layers))
        for place, value in variables.items():
            below = _top_layer(place)
            if below is None:
                _originals[place] = _read(place)
            if below is None or not layer.agrees_with(below, place):
                _write(place, value)
        _layers.append(layer)
    try:
        yield
    finally:
        with _changed:
            _remove(layer)
            _changed.notify_all()


def _remove(layer: _Layer) -> None:
    on_top = [place for place in layer.variables if _top_layer(place) is layer]
    _layers.remove(layer)
    for place in on_top:
        below = _top_layer(place)
        if below is None or not layer.agrees_with(below, place):
            layer.variables[place] = _read(place)
            _write(place, _originals.pop(place) if below is None else below.variables[place])


def _top_layer(place: Place) -> _Layer | None:
    return next((layer for layer in reversed(_layers) if place in layer.variables), None)


def _read(place: Place) -> Any:
    owner, name = place
    return getattr(owner, name) if name.startswith("__") else vars(owner).get(name, _ABSENT)


def _write(place: Place, value: Any) -> None:
    if value is not _ABSENT:
        setattr(*place, value)
    elif _read(place) is not _ABSENT:
        delattr(*place)


def _forget_other_threads() -> None:
    global _changed
    _changed = threading.Condition()
    for layer in _layers:
        layer.thread = threading.get_ident()


os.register_at_fork(after_in_child=_forget_other_threads)
