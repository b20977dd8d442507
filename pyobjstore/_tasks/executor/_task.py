"""The worker's side of the Executor. _arguments.py describes the bodies that it loads."""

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
from pyobjstore._codecs import builder, plain, script
from pyobjstore._codecs.by_name import look_up
from pyobjstore._codecs.frames import is_plain_array, read_array
from pyobjstore._codecs.plain import ATOMS
from pyobjstore._tasks import sending
from pyobjstore._tasks.executor._queue import WorkerEnd
from pyobjstore._tasks.for_multiprocessing import Lender
from pyobjstore._tasks.sending import value_of
from pyobjstore._tasks.share.function import load_now
from pyobjstore._tasks.share.initializer import watching
from pyobjstore._tasks.workers import INLINE_BYTES, Channel, Failure, Parcel

Call = tuple[Any, tuple[Any, ...], dict[str, Any]]

READY, FAILED_TO_START, RETIRED = -1, -2, -3  # labels of messages, besides the numbers of tasks
_NOTHING = Parcel(b"", [])
_IDLE_SECONDS = 0.02
_COLLECTION_SHARE = 0.05  # of a worker's time, at most


def open_parcel(frame: Any, refs: list[Ref[Any]]) -> Any:
    return Parcel(frame, refs).open()


def serve(
    channel: Channel,
    modules: list[str],
    initializer: bytes | None,
    slots: int,
    slot: int,
    max_tasks: int | None,
) -> None:
    """Run the initializer, and then tasks from the queue until it ends."""
    queue = WorkerEnd(channel.receive_descriptors(), slots, slot)
    if isinstance(reply := _answer(_initialize, (modules, initializer)), Parcel):  # it gives None, or fails
        channel.send_parcel(reply, FAILED_TO_START)
        return
    script.end_task()
    channel.send_parcel(_NOTHING, READY)
    used_channel = False
    for _ in range(max_tasks or sys.maxsize):
        reply = _answer(_run_task, (_collector.next_task(queue),))
        # A plain reply must not overtake one that is still in the channel.
        if type(reply) is bytes and (
            len(reply) > queue.body_bytes or (used_channel and channel.has_unread())
        ):
            reply = _parcel_of(pickle.loads(reply))
        used_channel = isinstance(reply, Parcel)
        if isinstance(reply, Parcel):
            channel.send_parcel(reply, queue.number)
        else:
            queue.reply(reply)
        del reply
        _collector.has_garbage |= script.end_task()
    channel.send_parcel(_NOTHING, RETIRED)


def run_chunk(function_body: bytes, calls: list[Any]) -> list[Any]:
    """Each of `calls` is a tuple of atoms, or a body without a function. Each runs as a task of its own.

    An outcome is an atom, a plain pickle in a tuple, or a Parcel as from `_answer`.
    """
    imported = _load(function_body)[0] if type(pickle.loads(function_body)) is tuple else None

    def run(call: Any) -> Any:
        function = imported or _load(function_body)[0]
        return function(*call) if type(call) is tuple else _run(function, *_load(call)[1:])

    outcomes = []
    for call in calls:
        script.begin_task()
        outcomes.append(_answer(run, (call,), _chunks_outcome))
        _collector.has_garbage |= script.end_task()
    return outcomes


def _chunks_outcome(result: Any) -> Any:
    if type(result) in ATOMS:
        return result
    reply = _reply_of(result)
    return (reply,) if type(reply) is bytes else reply


class _Collector:
    """A task's functions and globals refer to each other, so only a collection frees the data among them."""

    def __init__(self) -> None:
        self.has_garbage = False
        self._pause = _IDLE_SECONDS
        self._due = 0.0

    def next_task(self, queue: WorkerEnd) -> memoryview | None:
        if self.has_garbage:
            if (left := self._due - time.monotonic()) > 0 and (body := queue.take(left)) is not None:
                return body
            started = time.monotonic()
            gc.collect()
            ended = time.monotonic()
            self._due = ended + max(_IDLE_SECONDS, (ended - started) / _COLLECTION_SHARE)
            self.has_garbage = False
        return queue.take()


_collector = _Collector()


def _reply_of(result: Any) -> bytes | Parcel:
    """Bytes are for a result that loads without any of the user's code, so that any thread may load it."""
    if is_plain_array(result) and result.nbytes <= INLINE_BYTES:
        return pickle.dumps(builder.Call(read_array, bytearray(serialize(result).tobytes())), 5)
    return plain.dumps(result) or _parcel_of(result)


def _parcel_of(result: Any) -> Parcel:
    return Parcel.of(sending.serialize_reply((True, result), result, Lender()))


def _answer(
    work: Callable[..., Any], args: tuple[Any, ...], capture: Callable[[Any], Any] = _reply_of
) -> Any:
    """A plain pickle of the result, or else a Parcel of (True, result) or (False, Failure)."""
    worker = os.getpid()
    try:
        return capture(work(*args))
    except BaseException as error:
        return Parcel.of(sending.serialize_reply((False, Failure(error)), error))
    finally:
        if os.getpid() != worker:  # a child that the task forked, and let return
            os._exit(0)


def _initialize(modules: list[str], body: bytes | None) -> None:
    for name in modules:  # the launcher has tried, and kept any error to itself
        importlib.import_module(name)
    if body is not None:
        call = _load(body)
        with watching(call[0]):
            _run(*call)
        script.keep_one_namespace()


def _run_task(body: Any) -> Any:
    script.begin_task()
    return _run(*_load(body))


def _load(body: Any) -> Call:
    call = pickle.loads(body)
    if type(call) is tuple:
        module, name, args, kwargs = call
        return look_up(sys.modules.get(module) or importlib.import_module(module), name), args, kwargs
    if type(call) is str:
        return _load(Ref.from_token(call).get())
    frame, tokens, outside, keywords, keys = call
    sending.kept_by_caller.update(keys)
    _collector.has_garbage |= bool(tokens) or type(frame) is str  # a stored argument may be in a cycle
    parts, inside = script.load_task(Parcel.spelled(frame, tokens).open)
    for index, part in (outside | inside).items():
        parts[index] = part
    end = len(parts) - len(keywords)
    return parts[0], tuple(parts[1:end]), dict(zip(keywords, parts[end:], strict=True))


def _run(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    load_now(function)
    if kwargs:
        kwargs = {name: value_of(value) for name, value in kwargs.items()}
    return function(*map(value_of, args), **kwargs)
