"""Gives a worker's own spawn and forkserver children the script's definitions.

multiprocessing would run the script again in each, but a script that uses our workers needs no guard against
that.
"""

from __future__ import annotations

import importlib
import sys
from types import FunctionType
from typing import Any

from pyobjstore import Pickler, SerializationError, Serialized, serialize
from pyobjstore._codecs import script
from pyobjstore._codecs.builder import Call
from pyobjstore._tasks import for_multiprocessing
from pyobjstore._tasks.sending import CodePickler
from pyobjstore._tasks.workers._channel import Parcel


def receive_scripts() -> None:
    """Makes this process one whose `__main__` has what arrives from the script, and passes it on."""
    script.become_worker()
    for_multiprocessing.prepare_children_with(_preparation)


def _preparation() -> object:
    namespace = vars(sys.modules["__main__"])
    values = script.arrived() | {
        name: value for name, value in namespace.items() if not name.startswith("__")
    }
    if not values:
        return None
    left_out: dict[str, Any] = {}
    try:
        serialized = _serialize(values, left_out)
    except SerializationError:  # such as a connection that an initializer opened
        for name in sorted(values, key=lambda name: isinstance(values[name], (FunctionType, type))):
            try:
                _serialize(values[name], left_out)
            except SerializationError:
                left_out[name] = values.pop(name)
        serialized = _serialize(values, left_out)
    # The child sets its path and arguments only after it has unpickled this, which may import.
    system = Call(importlib.import_module, "sys")
    settings = [Call(setattr, system, name, getattr(sys, name)) for name in ("path", "argv")]
    return settings, Call(_load, Parcel.of(serialized))


def _serialize(value: Any, left_out: dict[str, Any]) -> Serialized:
    def make_pickler(builder: Any, *args: Any) -> Pickler:
        builder.workers_globals[id(vars(sys.modules["__main__"]))] = left_out
        builder.variables.append(value)
        pickler = CodePickler(builder, *args)
        pickler.subjects = {}
        return pickler

    return serialize(value, pickler=make_pickler)


def _load(parcel: Parcel) -> None:
    receive_scripts()
    values = script.load_task(parcel.open)
    script.keep_one_namespace()
    vars(sys.modules["__main__"]).update(values)
