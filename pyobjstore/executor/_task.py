"""The worker's side of the Executor.

Functions from the user's script arrive by value. They all get the worker's own __main__ as their globals,
so that they see what the initializer set. Other globals are as they were when the task was submitted.
"""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

from pyobjstore import Ref, script_classes, serialize
from pyobjstore.executor._mappings import Mappings
from pyobjstore.workers import Channel, Failure, Parcel

_IDLE_SECONDS = 0.02

_initialized: set[str] = set()
_mappings = Mappings()
_last_function: tuple[bytes, Any, dict[str, Any]] = b"", None, {}  # its frame, itself, and its globals


def main_globals() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def set_function_state(function: Any, state: tuple[Callable[..., None], Any]) -> None:
    set_state, (attributes, slots) = state
    for name in _initialized.intersection(slots["__globals__"]):
        del slots["__globals__"][name]
    set_state(function, (attributes, slots))


def open_parcel(frame: Any, refs: list[Ref[Any]]) -> Any:
    return Parcel(frame, refs).open()


def initialize(modules: list[str], initializer: Callable[..., object], args: tuple[Any, ...]) -> None:
    for name in modules:  # the launcher has tried, and kept any error to itself
        importlib.import_module(name)
    _run(initializer, args, {})


def run_chunk(function: Callable[..., Any], chunk: list[tuple[Any, ...]]) -> list[Any]:
    results: list[Any] = []
    for args in chunk:
        if results:
            _mappings.end_task()
        results.append(_run(function, args, {}))
    return results


def serve(channel: Channel) -> None:
    """Answer each call with (True, result) or (False, Failure). The first is the initializer."""
    namespace = main_globals()
    built_in = set(namespace)
    worker = os.getpid()
    is_first = True
    while channel.wait():
        try:
            outcome: tuple[bool, Any] = True, _run(*channel.receive())
            reply = Parcel.of(serialize((True, None) if is_first else outcome))
        except BaseException as error:
            reply = Parcel.of(serialize((False, Failure(error))))
        if os.getpid() != worker:  # a child that the task forked, and let return
            os._exit(0)
        outcome = True, None
        if is_first:
            _initialized.update(namespace.keys() - built_in)
            script_classes.adopt_all()
            is_first = False
        script_classes.end_task()
        for name in namespace.keys() - _initialized - built_in:  # they may pin large objects
            del namespace[name]
        holds_mappings = _mappings.end_task()
        channel.send_parcel(reply)
        del reply
        if holds_mappings and not channel.poll(_IDLE_SECONDS):
            _mappings.end_task()


def _run(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], frame: bytes | None = None) -> Any:
    """The function may come already serialized, as `frame`."""
    if frame is not None:
        function = _function_in(frame)
    if kwargs:
        kwargs = {name: _value_of(value) for name, value in kwargs.items()}
    return function(*map(_value_of, args), **kwargs)


def _function_in(frame: bytes) -> Any:
    """A script's plain function can be used again once its globals, which are all immutable, are set anew."""
    global _last_function
    namespace = main_globals()
    if frame == _last_function[0] and _initialized.isdisjoint(_last_function[2]):
        namespace.update(_last_function[2])
        return _last_function[1]
    before = dict(namespace)
    function = open_parcel(frame, [])
    variables = {name: value for name, value in namespace.items() if name not in before}
    functions = [function, *(value for value in variables.values() if isinstance(value, FunctionType))]
    if all(each.__globals__ is namespace and not each.__closure__ for each in functions):
        _last_function = frame, function, variables
    return function


def _value_of(argument: Any) -> Any:
    return _mappings.value_of(argument) if isinstance(argument, Ref) else argument
