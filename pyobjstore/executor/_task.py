"""The worker's side of the Executor.

Functions from the user's script arrive by value. They all get the worker's own __main__ as their globals,
so that they see what the initializer set. Other globals are as they were when the task was submitted.
"""

from __future__ import annotations

import gc
import importlib
import os
import pickle
import sys
import time
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

from pyobjstore import Ref, script_classes, serialize
from pyobjstore.executor import _plain
from pyobjstore.executor._mappings import Mappings
from pyobjstore.executor._queue import WorkerEnd
from pyobjstore.workers import Channel, Failure, Parcel

READY, FAILED_TO_START, RETIRED = -1, -2, -3  # labels of messages, besides the numbers of tasks
_NOTHING = Parcel(b"", [])
_IDLE_SECONDS = 0.02

_initialized: set[str] = set()
_mappings = Mappings()


class _Reusable(NamedTuple):
    frame: bytes
    functions: list[Any]  # the task's own, and then its helpers
    variables: dict[str, Any]


_last = _Reusable(b"", [], {})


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


def serve(channel: Channel, initializer: bytes, seats: int, seat: int, max_tasks: int | None) -> None:
    """Run the initializer, and then tasks from the queue until it ends."""
    queue = WorkerEnd(channel.receive_descriptors(), seats, seat)
    namespace = main_globals()
    built_in = set(namespace)
    if isinstance(reply := _answer(initializer, allow_plain=True), Parcel):  # it gives None, or fails
        channel.send_parcel(reply, FAILED_TO_START)
        return
    channel.send_parcel(_NOTHING, READY)
    _initialized.update(namespace.keys() - built_in)
    script_classes.adopt_all()
    script_classes.end_task()
    lasting = built_in | _initialized
    used_channel = False
    idler = _Idler(queue)
    for _ in range(max_tasks or sys.maxsize):
        body = idler.next_task()
        # A plain reply must not overtake one that is still in the channel.
        reply = _answer(body, allow_plain=not (used_channel and channel.has_unread()))
        used_channel = isinstance(reply, Parcel)
        if isinstance(reply, Parcel):
            channel.send_parcel(reply, queue.number)
        else:
            queue.reply(reply)
        del reply
        idler.has_garbage |= script_classes.end_task()
        for name in namespace.keys() - lasting:  # they may pin large objects
            del namespace[name]
    channel.send_parcel(_NOTHING, RETIRED)


class _Idler:
    """Lets go of what earlier tasks left in the store, once no task has come for a moment."""

    def __init__(self, queue: WorkerEnd) -> None:
        self._queue = queue
        self._patience = _IDLE_SECONDS
        self.has_garbage = False  # only a collection frees a class, and its attributes may be large

    def next_task(self) -> memoryview | None:
        if _mappings.end_task() or self.has_garbage:
            if (body := self._queue.take(self._patience)) is not None:
                return body
            _mappings.end_task()
            if self.has_garbage:
                started = time.monotonic()
                gc.collect()
                self._patience = max(_IDLE_SECONDS, 20 * (time.monotonic() - started))
                self.has_garbage = False
        return self._queue.take()


def _answer(body: Any, allow_plain: bool) -> bytes | Parcel:
    """A plain result's pickle, or else a parcel of (True, result) or (False, Failure)."""
    worker = os.getpid()
    try:
        call = _load(body)
        script_classes.begin_task()
        result = _run(*call)
        return (allow_plain and _plain.dump_result(result)) or Parcel.of(serialize((True, result)))
    except BaseException as error:
        return Parcel.of(serialize((False, Failure(error))))
    finally:
        if os.getpid() != worker:  # a child that the task forked, and let return
            os._exit(0)


def _load(body: Any) -> Any:
    """The pickle of a plain call, of a spelled Parcel, or of the token of a stored spelling."""
    call = pickle.loads(body)
    if type(call) is tuple:
        return call
    return Parcel.spelled(*(Ref.from_token(call).get() if type(call) is str else call)).open()


def _run(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], frame: bytes | None = None) -> Any:
    """The function may come already serialized, as `frame`."""
    if frame is not None:
        function = _function_in(frame)
    if kwargs:
        kwargs = {name: _value_of(value) for name, value in kwargs.items()}
    return function(*map(_value_of, args), **kwargs)


def _function_in(frame: bytes) -> Any:
    """A script's plain function can be used again once its globals, which are all immutable, are set anew."""
    global _last
    namespace = main_globals()
    is_intact = frame == _last.frame and not any(map(vars, _last.functions))  # a task may set attributes
    if is_intact and _initialized.isdisjoint(_last.variables):
        namespace.update(_last.variables)
        return _last.functions[0]
    before = dict(namespace)
    function = open_parcel(frame, [])
    variables = {name: value for name, value in namespace.items() if name not in before}
    functions = [function, *(value for value in variables.values() if isinstance(value, FunctionType))]
    if all(each.__globals__ is namespace and not each.__closure__ for each in functions):
        _last = _Reusable(frame, functions, variables)
    return function


def _value_of(argument: Any) -> Any:
    return _mappings.value_of(argument) if isinstance(argument, Ref) else argument
