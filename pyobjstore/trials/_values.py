"""Metrics and configs as plain data: what is recorded, compared and shown."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import datetime
import decimal
import math
import numbers
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from pyobjstore._system.text import printable, shorten
from pyobjstore.errors import InvalidArgumentError

ATOMS = frozenset({type(None), bool, int, float, str})
_BRIEF_ITEMS = 256
INT_LIMIT = 10**4000  # Python refuses to write or read 4,300 decimal digits
_BRIEF_CHARACTERS = 1000


class Goal(NamedTuple):
    metric: str
    mode: str


def plain(value: Any, *, brief: bool = False) -> Any:
    """The nearest value that JSON can hold. With `brief`, a large one is only described."""
    if brief and (description := _describe_large(value)):
        return description
    if type(value) in ATOMS:
        return hex(value) if type(value) is int and abs(value) >= INT_LIMIT else value
    if isinstance(value, Mapping):
        converted: dict[str, Any] = {}
        for key, item in value.items():
            name = key if type(key) is str else str(plain(key))
            converted[_unused(name, converted)] = plain(item, brief=brief)
        return converted
    if isinstance(value, list | tuple | set | frozenset):
        return [plain(item, brief=brief) for item in value]
    if isinstance(value, type) or (callable(value) and hasattr(value, "__qualname__")):
        return value.__qualname__
    with contextlib.suppress(Exception):
        return plain(_simplify(value), brief=brief)
    return f"<{type(value).__name__}>"


def _simplify(value: Any) -> Any:
    kind = getattr(getattr(value, "dtype", None), "kind", None)
    if kind in ("M", "m") and not getattr(value, "ndim", 0):
        return str(value)
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real | decimal.Decimal):
        return float(value)
    if isinstance(value, str):
        return str.__str__(value)
    if hasattr(value, "tolist"):  # numpy, torch, JAX and pandas
        return value.tolist()
    if hasattr(value, "numpy"):  # TensorFlow
        return value.numpy()
    if hasattr(value, "as_py"):  # Arrow
        return value.as_py()
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return os.fsdecode(value) if isinstance(value, os.PathLike) else repr(value)


def _describe_large(value: Any) -> str | None:
    if isinstance(value, str | bytes):
        return f"{value[:_BRIEF_CHARACTERS]!s}..." if len(value) > _BRIEF_CHARACTERS else None
    shape = getattr(value, "shape", None)
    if isinstance(shape, tuple) and all(isinstance(length, int) for length in shape):
        return (
            f"<{type(value).__name__} of shape {tuple(shape)}>" if math.prod(shape) > _BRIEF_ITEMS else None
        )
    if isinstance(value, list | tuple | set | frozenset | dict) and len(value) > _BRIEF_ITEMS:
        return f"<{type(value).__name__} of {len(value)} items>"
    return None


def _unused(name: str, taken: Mapping[str, Any]) -> str:
    while name in taken:
        name += "'"
    return name


def check_choices(name: str, choices: Iterable[Any]) -> None:
    """Optuna finds a parameter's value among its choices by ==, and it is given copies of both."""
    for choice in choices:
        if type(choice) in ATOMS or isinstance(choice, numbers.Number):  # Optuna recognises even NaN
            continue
        copied = copy.deepcopy(choice)
        if not (copied is choice or copied == choice):
            raise InvalidArgumentError(
                f"{show(repr(choice))} among the choices of {name!r} is not equal to a copy of itself, so "
                "Optuna cannot recognise it. Choose among names, and look the object up by its name."
            )


def flatten(values: Mapping[str, Any]) -> dict[str, Any]:
    """{"val": {"loss": 1}} becomes {"val/loss": 1}."""
    flat = {key: value for key, value in values.items() if not (type(value) is dict and value)}
    if len(flat) < len(values):
        for key, value in values.items():
            if type(value) is dict:
                for inner, item in flatten(value).items():
                    flat[_unused(f"{key}/{inner}", flat)] = item
    return flat


def number_at(metrics: Mapping[str, Any], key: str) -> float | None:
    """The number under a key such as "loss" or "val/loss". None if there is none; it may be NaN."""
    value = metrics.get(key)
    if value is None and "/" in key:
        value = flatten(metrics).get(key)
    while type(value) is list and len(value) == 1:  # a tensor of one element
        (value,) = value
    return value if isinstance(value, int | float) else None


def cost(metrics: Mapping[str, Any], metric: str, mode: str) -> float | None:
    """Lower is better in either mode. None if the metric is missing or NaN."""
    value = number_at(metrics, metric)
    if value is None or value != value:
        return None
    return value if mode == "min" else -value


def bound_reached(metrics: Mapping[str, Any], bounds: Mapping[str, float]) -> str | None:
    """The reason for which `stop=` ends a trial at this report, if it does."""
    for key, bound in bounds.items():
        value = number_at(metrics, key)
        if value is not None and value >= bound:
            return f"{key} reached {bound}"
    return None


def show(value: Any, width: int = 40) -> str:
    return shorten(printable(f"{value:.5g}" if isinstance(value, float) else value), width)


def pairs(values: dict[str, Any], limit: int = 10) -> str:
    items = [f"{show(key)}: {show(value)}" for key, value in flatten(values).items()]
    return "{" + ", ".join(items[:limit] + ["..."] * (len(items) > limit)) + "}"
