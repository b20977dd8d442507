"""The core, through cffi. Turns its statuses into retries and errors."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

import numpy as np

from pyobjstore import errors
from pyobjstore._system import checks, lazy

try:
    import pyobjstore._native as _native
except ModuleNotFoundError as error:
    if error.name == "pyobjstore._native":
        sources = os.path.dirname(os.path.dirname(__file__))
        error.msg += (
            f": pyobjstore was imported from its sources in {sources!r}, which are not "
            "compiled. Run Python from another folder, or `pip install --editable .` in the clone"
        )
    raise

ffi: Any = _native.ffi
lib: Any = _native.lib
LIBRARY_PATH: str = _native.__file__

# C waits no longer than this at a time, so that Python can run signal handlers.
_WAIT_SLICE = 0.05
_FIRST_WARNING = 1.0
_WARNING_INTERVAL = 30.0

_ERRORS: dict[int, type[errors.Error]] = {
    lib.POS_NOT_FOUND: errors.ObjectNotFoundError,
    lib.POS_NAME_TAKEN: errors.NameTakenError,
    lib.POS_FULL: errors.StoreFullError,
    lib.POS_TIMEOUT: errors.WaitTimeoutError,
    lib.POS_INVALID: errors.InvalidArgumentError,
}


def call(function: Callable[..., int], *args: object) -> int:
    """Calls C, waits out a busy lock, and raises if the call fails."""
    stall = None
    while (result := function(*args)) < 0:
        stall = stall or Stall()
        stall.endure(result)
    return result


def wait(attempt: Callable[[float], int], timeout: float | None) -> int | None:
    """Repeats `attempt(seconds)` until it succeeds. Returns None once `timeout` has passed."""
    timeout = checks.timeout(timeout)
    started = time.monotonic()
    deadline = float("inf") if timeout is None else started + timeout
    stall = Stall()
    while (result := attempt(0.0 if _has_greenlets() else _next_slice(deadline))) < 0:
        late = time.monotonic() >= deadline
        if result in (lib.POS_TIMEOUT, lib.POS_NOT_FOUND):
            if late:
                return None
            stall = Stall()
            if _has_greenlets():
                # Looks often at first, and then less.
                time.sleep(min(_next_slice(deadline), 0.001 + (time.monotonic() - started) / 10))
        elif result == lib.POS_BUSY and late and timeout:
            raise errors.WaitTimeoutError(f"gave up after {timeout:g} s: {last_message()}")
        else:
            stall.endure(result)
    return result


def _next_slice(deadline: float) -> float:
    return max(0.0, min(_WAIT_SLICE, deadline - time.monotonic()))


def _has_greenlets() -> bool:
    """Whether gevent or eventlet has patched the process. Only their `sleep` lets other greenlets run."""
    return not isinstance(time.sleep, BuiltinFunctionType)


def finalized_last(value: object) -> object:
    """A box for something whose finalizer frees C memory.

    The cycle collector finalizes garbage in any order, so a user's __del__ could still use that memory. It
    cannot see into an array, and so leaves the value alone until the box itself has been freed.
    """
    box = np.empty((), object)
    box[()] = value
    return box


def warn(message: str) -> None:
    lazy.module("logging").getLogger("pyobjstore").warning("%s", message)


def text(characters: Any) -> str:
    decoded: str = ffi.string(characters).decode(errors="replace")
    return decoded


def last_message() -> str:
    return text(lib.pos_error_message())


class Stall:
    """Reports a lock that stays busy, and raises for every status that no retry can cure."""

    def __init__(self) -> None:
        self._next_warning = time.monotonic() + _FIRST_WARNING

    def endure(self, status: int) -> None:
        if status == lib.POS_NOTICE:
            warn(last_message())
        elif status != lib.POS_BUSY:
            raise _ERRORS.get(status, errors.StoreError)(last_message())
        elif time.monotonic() >= self._next_warning:
            warn(f"still waiting: {last_message()}")
            self._next_warning = time.monotonic() + _WARNING_INTERVAL
        if status == lib.POS_BUSY and _has_greenlets():
            time.sleep(_WAIT_SLICE)
