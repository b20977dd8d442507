"""Checks of run()'s arguments, made before anything starts."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import numbers
from collections.abc import Mapping
from typing import Any

from pyobjstore import InvalidArgumentError, SharedFunction
from pyobjstore.trials._values import plain


def named_values(values: Any, name: str) -> dict[str, Any]:
    if values is None:
        return {}
    if not isinstance(values, Mapping) or not all(isinstance(key, str) for key in values):
        raise InvalidArgumentError(f"{name} must be a dict with string keys, not {values!r:.80}.")
    return dict(values)


def stop_bounds(stop: Any) -> dict[str, float]:
    bounds = named_values(stop, "stop")
    for key, bound in bounds.items():
        if not isinstance(bound, numbers.Real) or math.isnan(bound):
            raise InvalidArgumentError(
                f"stop has {key}={bound!r}, but a bound must be a number. Name a nested value as 'val/loss'."
            )
    return {key: plain(bound) for key, bound in bounds.items()}


def check_trainable(trainable: Any, params: dict[str, Any]) -> None:
    """A mistake here would otherwise fail every trial, one after the other."""
    if isinstance(trainable, SharedFunction):
        trainable = trainable.load()  # it may be a class
    if not callable(trainable) or inspect.iscoroutinefunction(trainable):
        raise InvalidArgumentError(
            "The trainable must be a function that is not async, a class or a registered name, "
            f"not {trainable!r:.80}."
        )
    bound = trainable.func if isinstance(trainable, functools.partial) else None
    if inspect.isclass(bound) and hasattr(bound, "step"):
        raise InvalidArgumentError(
            "A class trainable cannot have arguments bound to it. Pass the class, and give them in params=."
        )
    if inspect.isclass(trainable):
        _check_class(trainable, params)
    else:
        _check_call(trainable, "the trainable", 1, params)


def check_objective(objective: Any, params: dict[str, Any]) -> None:
    if not callable(objective) or inspect.iscoroutinefunction(objective):
        raise InvalidArgumentError(f"The objective must be a function of a trial, not {objective!r:.80}.")
    _check_call(objective, "the objective", 1, params, first="trial")


def check_callback(callback: Any, name: str, arguments: list[str]) -> None:
    if callback is None:
        return
    try:
        with contextlib.suppress(ValueError):  # built-ins have no signature
            inspect.signature(callback).bind(*arguments)
    except TypeError:
        raise InvalidArgumentError(
            f"{name} must be a function of ({', '.join(arguments)}), not {callback!r:.80}."
        ) from None


def _check_class(trainable: Any, params: dict[str, Any]) -> None:
    for needed, given in (("step", None), ("load", "save"), ("save", "load")):
        if not hasattr(trainable, needed) and (given is None or hasattr(trainable, given)):
            raise InvalidArgumentError(
                f"{trainable.__name__} has no {needed}(). A class trainable has setup(config, **params) and "
                "step(), and for checkpoints save() and load(state)."
            )
    _check_call(trainable, trainable.__name__, 0, {})
    if not hasattr(trainable, "setup"):
        raise InvalidArgumentError(f"{trainable.__name__} has no setup(config, **params) to get its config.")
    _check_call(trainable.setup, f"{trainable.__name__}.setup", 2, params)


def _check_call(
    function: Any, name: str, positional: int, params: dict[str, Any], first: str = "config"
) -> None:
    signature = None
    with contextlib.suppress(ValueError, TypeError):  # built-ins have none
        signature = inspect.signature(function, follow_wrapped=False)
    try:
        if signature is not None:
            signature.bind(*[None] * positional, **params)
    except TypeError as error:
        call = ", ".join([first] * bool(positional) + [f"{key}=..." for key in params])
        raise InvalidArgumentError(f"Cannot call {name} with ({call}): {error}. Check params.") from None
