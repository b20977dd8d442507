"""A shared function as it is loaded, and what running it does to the process's modules.

At home, in the process that shared it, nothing is done: the modules are its own. Anywhere else its variables
are installed before it runs, and stay afterwards, for whatever it leaves running.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from pyobjstore import Error, InvalidArgumentError, serialize
from pyobjstore._codecs import script
from pyobjstore._codecs.plain import ATOMS

Place = tuple[Any, str]  # a module, class or function, and the name of one of its attributes
Origin = tuple[bytes, int]

ABSENT = object()
_NONCE = os.urandom(8)

initialized: set[Place] = set()
"""What this worker's initializer set. No shared function replaces it."""

_installer: dict[Place, tuple[object, weakref.ref[Captured]]] = {}  # the last one, and its source
_running: list[tuple[Captured, int]] = []  # each with its thread
_changes = 0
_cleared_at: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # a cache: `_changes` then
_lock = threading.RLock()


@dataclass(eq=False)
class Captured:
    target: Any
    variables: dict[Place, Any]
    caches: list[Any]  # the cached functions of the user's modules that its code reaches
    origin: Origin
    source: object  # equal for all that are loaded from one stored function

    def is_at_home(self) -> bool:
        return self.origin == this_process()

    def install(self, *, insist: bool = False) -> None:
        """Unless it insists, this leaves alone the variables of calls that are running."""
        global _changes
        if self.is_at_home():
            return
        with _lock:
            places = [place for place in self.variables if insist or not self._must_leave(place)]
            _changes += sum(self._take(place) for place in places if place not in initialized)
            for cache in self.caches:
                _cleared_at.setdefault(cache, 0)
            for cache in [cache for cache, changes in _cleared_at.items() if changes != _changes]:
                cache.cache_clear()
                _cleared_at[cache] = _changes

    @contextlib.contextmanager
    def running(self, *, insist: bool = False) -> Iterator[None]:
        entry = self, threading.get_ident()
        try:
            with _lock:
                self.install(insist=insist)
                _running.append(entry)
            yield
        finally:
            with _lock, contextlib.suppress(ValueError):
                _running.remove(entry)

    def _must_leave(self, place: Place) -> bool:
        users = [(other, thread) for other, thread in _running if place in other.variables]
        # A call from inside another sees that one's values, as both would see the module's at home.
        is_nested = any(thread == threading.get_ident() for _, thread in users)
        if not users or is_nested or place in initialized or _installer.get(place, (None,))[0] == self.source:
            return bool(users)
        if not _are_equal(read(place), self.variables[place]):
            raise InvalidArgumentError(
                f"This shared function needs another value of {place[0].__name__}.{place[1]} than one "
                "that is running on another thread. Pass it as an argument, or run one task in each process."
            )
        return True

    def _take(self, place: Place) -> bool:
        """Says whether the variable may now have another value."""
        source, installer = _installer.get(place, (None, None))
        if (previous := installer and installer()) is self:
            return False
        old, new = read(place), self.variables[place]
        if previous and old is not ABSENT:  # its next call goes on from there
            previous.variables[place] = old
        setattr(*place, new)
        _installer[place] = self.source, weakref.ref(self)
        return not _are_equal(old, new) if type(new) in ATOMS else source != self.source


def this_process() -> Origin:
    return _NONCE, os.getpid()


def read(place: Place) -> Any:
    owner, name = place
    is_default = isinstance(owner, FunctionType) and name.endswith("defaults__")
    return getattr(owner, name) if is_default else vars(owner).get(name, ABSENT)


def _are_equal(one: Any, other: Any) -> bool:
    if type(one) is not type(other) or type(one) in ATOMS:
        return type(one) is type(other) and bool(one == other)
    with contextlib.suppress(Error):
        return serialize(one).digest() == serialize(other).digest()
    return False


def _after_fork_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    _running[:] = [entry for entry in _running if entry[1] == threading.get_ident()]


os.register_at_fork(after_in_child=_after_fork_in_child)


# Stored pickles name the functions below.


def arrive(folders: list[str], origin: Origin | None = None) -> None:
    # A framework's workers may have started before the user's folders were put on sys.path.
    sys.path.extend(folder for folder in folders if folder not in sys.path and os.path.isdir(folder))
    if origin is not None:
        script.note_shared_function(origin != this_process() and not _running)


def assemble(_: None, target: Any, found: dict[Any, Any], *fields: Any) -> Captured:
    variables: dict[Place, Any] = {}
    while found:  # under None are the variables that were found later
        variables |= found
        found = variables.pop(None, {})  # type: ignore[call-overload]
    return Captured(target, variables, *fields)


def same(value: Any) -> Any:
    return value


# Releases up to e7ebbb6 stored these three.
_extend_path = arrive


def _merge(variables: dict[Place, Any], more: dict[Place, Any]) -> dict[Place, Any]:
    return variables | more


def _assemble(
    _: None, target: Any, variables: dict[Place, Any], _definitions: Any, origin: Origin
) -> Captured:
    return Captured(target, variables, [], origin, object())
