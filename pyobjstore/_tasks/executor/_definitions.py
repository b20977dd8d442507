"""A call's definitions travel in a frame of their own, which both ends reuse while nothing in it changes.

Definitions are the functions and classes that go by value. The caller skips pickling them again, and a worker
that is sent the same frame again skips loading it, unless a task has changed what came out of it.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import Any

from pyobjstore import Serialized
from pyobjstore._codecs import script_classes
from pyobjstore._tasks.executor._fingerprint import Fingerprint, are_twins
from pyobjstore._tasks.workers import INLINE_BYTES, Parcel

_MAX_FRAMES = 64
_CALLS_BETWEEN_TRIES = 100  # finding that there can be no fingerprint takes time too
_CALLS_AFTER_WASTE = 16  # for definitions that change from one call to the next


def main_globals() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


@dataclass
class Packed:
    definitions: Sequence[Any]
    fingerprint: Fingerprint
    frame: bytes
    was_reused: bool = False


class SentFrames:
    """The caller's end. Any thread may use it."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], Packed | int] = {}  # a number counts down to the next try

    def pack(self, definitions: Sequence[Any], serialize: Callable[[Any], Serialized]) -> Packed | None:
        """None if they must be pickled with the rest of the call."""
        key = tuple([id(each if isinstance(each, type) else each.__code__) for each in definitions])
        known = self._known.get(key, 0)
        if isinstance(known, Packed):
            if all(map(are_twins, definitions, known.definitions)) and known.fingerprint.is_current():
                known.was_reused = True
                return known
            if not known.was_reused:
                self._known[key] = _CALLS_AFTER_WASTE
                return None
        elif known:
            self._known[key] = known - 1
            return None
        if len(self._known) >= _MAX_FRAMES:
            self.clear()
        self._known[key] = _CALLS_BETWEEN_TRIES
        if (fingerprint := Fingerprint.of(definitions)) is None:
            return None
        serialized = serialize(definitions)
        if serialized.refs or serialized.nbytes > INLINE_BYTES:
            return None
        if not fingerprint.is_current():  # pickling imported a module, or another thread was at work
            self._known[key] = 0
            return None
        packed = self._known[key] = Packed(definitions, fingerprint, serialized.tobytes())
        return packed

    def clear(self) -> None:
        """It keeps the caller's objects alive, with whatever is put into them later."""
        self._known.clear()


@dataclass
class LoadedFrame:
    """A worker's end. Definitions are kept from the second time in a row that their frame comes."""

    frame: bytes = b""
    is_worth_keeping: bool = True
    definitions: Sequence[Any] = ()
    variables: dict[str, Any] = field(default_factory=dict)  # what loading put into __main__
    fingerprint: Fingerprint | None = None

    def load(self, frame: bytes, workers_globals: Container[str]) -> Sequence[Any]:
        namespace, is_repeated = main_globals(), frame == self.frame
        if is_repeated and self.fingerprint is not None:
            namespace.update(self.variables)
            if self.fingerprint.is_current():
                script_classes.renew(self.fingerprint.classes)
                return self.definitions
        should_keep = is_repeated and self.is_worth_keeping
        self.forget()
        self.frame, self.is_worth_keeping = frame, not is_repeated  # one try is enough
        before = set(namespace)
        definitions: Sequence[Any] = Parcel(frame, []).open()
        if should_keep and (fingerprint := Fingerprint.of(definitions, workers_globals)) is not None:
            self.variables = {name: value for name, value in namespace.items() if name not in before}
            self.definitions, self.fingerprint = definitions, fingerprint
        return definitions

    def may_hold_much(self) -> bool:
        """A task may have put something large into it."""
        return self.fingerprint is not None and bool(self.fingerprint.mutable_ids)

    def forget(self) -> None:
        self.frame, self.definitions, self.variables, self.fingerprint = b"", (), {}, None
