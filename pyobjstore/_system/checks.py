"""Checks of the numbers that callers pass. Each gives the plain value, or an error that names it."""

from __future__ import annotations

import contextlib
import numbers
import operator
from typing import Any

from pyobjstore.errors import InvalidArgumentError

# 31 years: as good as for ever, and unlike infinity it fits the system's clocks.
_SECONDS_MAX = 1e9


def whole_number(value: Any, name: str, low: int, high: int | None = None) -> int:
    with contextlib.suppress(TypeError):
        number = operator.index(value)
        if low <= number and (high is None or number <= high):
            return number
    allowed = f", {low} or more" if high is None else f" from {low} to {high}"
    raise InvalidArgumentError(f"{name} must be a whole number{allowed}, not {value!r:.60}")


def seconds(value: Any, name: str, *, allow_zero: bool = False) -> float:
    """A length of time, given as a number or a timedelta."""
    length = value.total_seconds() if hasattr(value, "total_seconds") else value
    if isinstance(length, numbers.Real) and (length > 0 or (allow_zero and length == 0)):  # type: ignore[operator]
        return float(min(length, _SECONDS_MAX))  # type: ignore[arg-type]
    allowed = ", 0 or more" if allow_zero else " above zero"
    raise InvalidArgumentError(f"{name} must be a number of seconds{allowed}, not {value!r:.60}")


def timeout(value: Any, name: str = "timeout") -> float | None:
    """How long a call may wait: 0 fails at once, and None waits for ever."""
    return None if value is None else seconds(value, name, allow_zero=True)
