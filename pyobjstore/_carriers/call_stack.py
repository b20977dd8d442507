"""Reads the stack of calls that led to a pickle."""

from __future__ import annotations

from collections.abc import Iterator
from types import FrameType
from typing import Any

_SCRATCH = "<pyobjstore>"  # no variable can have this name


def callers(call: FrameType) -> Iterator[FrameType]:
    while call.f_back is not None:
        yield (call := call.f_back)


def name_of(call: FrameType) -> str:
    """Such as "multiprocessing.queues.put"."""
    return f"{call.f_globals.get('__name__')}.{call.f_code.co_name}"


def variable(call: FrameType, name: str) -> Any:
    """None if the call has no such local variable."""
    variables = call.f_locals
    value = variables.get(name)
    if isinstance(variables, dict):
        # Before Python 3.13 this is a copy that the call keeps. In a thread's main loop, it would keep the
        # last message, and so its Refs, for ever.
        for copied in variables.keys() - {_SCRATCH}:
            del variables[copied]
    return value


def scratch(call: FrameType) -> dict[Any, Any]:
    """A dict that lasts as long as this call."""
    found: dict[Any, Any] = call.f_locals.setdefault(_SCRATCH, {})
    return found
