"""Keeps a pickled Ref's object for as long as the framework that carries the pickle can deliver it.

A plain pickle has a *ticket*, which keeps the object until the pickle is first loaded. That is too long if
the pickle is thrown away, and too short if it is loaded twice. A pickle does not say which will happen, but
the code that makes it does. So a Ref looks up the module that called the pickler, and lets that framework's
adapter choose how to keep the object. Unlike registering a reducer, this needs no import of the framework.

An adapter is `reduce(ref, call)`, where `call` is the stack frame that called the pickler. It returns what
`__reduce__` would. When it does not recognise what it sees, it returns None for a plain ticket. Each adapter
uses private names of its framework, and tests/carriers fails when those change.

    for_multiprocessing.py, for_dask.py, for_ray.py    the adapters
    tickets.py       taking and ending tickets, here or on the machine that serves the object
    descriptors.py   the pipes and sockets that tickets are tied to
    call_stack.py    who is pickling, and with what variables
"""

from __future__ import annotations

from collections.abc import Callable
from types import FrameType
from typing import Any

from pyobjstore._store.ref import CARRIERS, Ref
from pyobjstore._system import lazy

Reduction = tuple[Callable[..., Ref[Any]], tuple[Any, ...]]

_DASK_MODULES = ("distributed.protocol.pickle", "dask.tokenize")


def install() -> None:
    CARRIERS["multiprocessing.reduction"] = _adapter("for_multiprocessing")
    CARRIERS["ray.cloudpickle.cloudpickle"] = _adapter("for_ray")
    CARRIERS.update(dict.fromkeys(_DASK_MODULES, _adapter("for_dask")))
    CARRIERS["cloudpickle.cloudpickle"] = _reduce_for_cloudpickle


def _adapter(name: str) -> Callable[[Ref[Any], FrameType], Any]:
    return lambda ref, call: lazy.module(f"{__name__}.{name}").reduce(ref, call)


def _reduce_for_cloudpickle(ref: Ref[Any], call: FrameType) -> Any:
    """Many libraries call cloudpickle. Of those that have an adapter, only Dask does."""
    caller = call
    while caller.f_globals is call.f_globals and caller.f_back:
        caller = caller.f_back
    module = caller.f_globals.get("__name__")
    return CARRIERS[module](ref, caller) if module in _DASK_MODULES else None
