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
from typing import Any

from pyobjstore import Ref, serialize
from pyobjstore._codecs import script_classes
from pyobjstore._tasks.executor import _plain
from pyobjstore._tasks.executor._definitions import LoadedFrame, main_globals
from pyobjstore._tasks.executor._queue import WorkerEnd
from pyobjstore._tasks.workers import Channel, Failure, Parcel

READY, FAILED_TO_START, RETIRED = -1, -2, -3  # labels of messages, besides the numbers of tasks
_NOTHING = Parcel(b"", [])
_IDLE_SECONDS = 0.02

_initialized: set[str] = set()
_loaded = LoadedFrame()
_definitions: list[Any] = []  # of the call that is being loaded


def definition(index: int) -> Any:
    return _definitions[index]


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
    return [_run(function, args, {}) for args in chunk]


def serve(channel: Channel, initializer: bytes, seats: int, seat: int, max_tasks: int | None) -> None:
    """Run the initializer, and then tasks from the queue until it ends."""
    queue = WorkerEnd(channel.receive_descriptors(), seats, seat)
    namespace = main_globals()
    built_in = set(namespace)
    if isinstance(reply := _answer(initializer, queue.body_bytes), Parcel):  # it gives None, or fails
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
        reply = _answer(body, 0 if used_channel and channel.has_unread() else queue.body_bytes)
        used_channel = isinstance(reply, Parcel)
        if isinstance(reply, Parcel):
            channel.send_parcel(reply, queue.number)
        else:
            queue.reply(reply)
        del reply
        idler.has_garbage |= script_classes.end_task() or _loaded.may_hold_much()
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
        if self.has_garbage:
            if (body := self._queue.take(self._patience)) is not None:
                return body
            started = time.monotonic()
            _loaded.forget()
            gc.collect()
            self._patience = max(_IDLE_SECONDS, 20 * (time.monotonic() - started))
            self.has_garbage = False
        return self._queue.take()


def _answer(body: Any, plain_bytes: int) -> bytes | Parcel:
    """A plain pickle of up to `plain_bytes`, or else a parcel of (True, result) or (False, Failure)."""
    worker = os.getpid()
    try:
        call = _load(body)
        script_classes.begin_task()
        result = _run(*call)
        plain = _plain.dump_result(result) if plain_bytes else None
        return plain if plain and len(plain) <= plain_bytes else Parcel.of(serialize((True, result)))
    except BaseException as error:
        return Parcel.of(serialize((False, Failure(error))))
    finally:
        if os.getpid() != worker:  # a child that the task forked, and let return
            os._exit(0)


def _load(body: Any) -> Any:
    """A plain call, a spelled Parcel, or the token under which one of these is stored.

    The first two end with the frame of their definitions, or None. A plain call's is its function's.
    """
    call = pickle.loads(body)
    if type(call) is str:
        return _load(Ref.from_token(call).get())
    if call[-1] is None:
        return call[:-1] if type(call) is tuple else Parcel.spelled(*call[:-1]).open()
    definitions = _loaded.load(call[-1], _initialized)
    if type(call) is tuple:
        return definitions[0], *call[1:-1]
    try:
        _definitions[:] = definitions
        return Parcel.spelled(*call[:-1]).open()
    finally:
        _definitions.clear()


def _run(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if kwargs:
        kwargs = {name: _value_of(value) for name, value in kwargs.items()}
    return function(*map(_value_of, args), **kwargs)


def _value_of(argument: Any) -> Any:
    return argument.get() if isinstance(argument, Ref) else argument
