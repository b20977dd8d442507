"""multiprocessing loads a pickle at most once, and only while its pipe is open. So the ticket is tied to it.

This covers Pipe, the queues and Process, and so Pool, ProcessPoolExecutor and torch's DataLoader.
"""

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from multiprocessing import context, util
from multiprocessing.connection import Connection
from multiprocessing.queues import SimpleQueue
from types import FrameType
from typing import Any

from pyobjstore._carriers import Reduction, call_stack, descriptors
from pyobjstore._store.ref import Ref

# By connection, and by the buffer in which a new process's arguments are pickled.
_pipes: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def reduce(ref: Ref[Any], call: FrameType) -> Reduction | None:
    if (sender := call.f_back) is None:
        return None
    match call_stack.name_of(sender):
        case "multiprocessing.connection.send":
            pipe = _pipe_of(call_stack.variable(sender, "self"))
        case "multiprocessing.queues.put":
            pipe = _pipe_of(getattr(call_stack.variable(sender, "self"), "_writer", None))
        case "multiprocessing.queues._feed":
            pipe = _pipe_of(getattr(call_stack.variable(sender, "send_bytes"), "__self__", None))
        case "multiprocessing.popen_spawn_posix._launch" | "multiprocessing.popen_forkserver._launch":
            pipe = _pipe_for_new_process(call_stack.variable(call, "file"))
        case _:
            return None
    token = ref._token_with_ticket(pipe)
    match sender.f_back and call_stack.name_of(sender.f_back):
        case "multiprocessing.pool._handle_tasks":
            _close_with_pool(pipe)
        case "multiprocessing.pool.worker":
            return _load_pool_result, (token, pipe)
    return Ref, (token,)


def _pipe_of(connection: object) -> int:
    if not isinstance(connection, Connection):
        return 0
    if connection not in _pipes:
        _pipes[connection] = descriptors.receiving_end(connection.fileno())
    return _pipes[connection]


def _pipe_for_new_process(buffer: object) -> int:
    """The pipe for the arguments does not exist yet, so the child inherits one that stands for it."""
    if buffer is None or (launcher := context.get_spawning_popen()) is None:
        return 0
    if buffer not in _pipes:
        inherited, unused = os.pipe()
        os.close(unused)
        weakref.finalize(buffer, os.close, inherited)  # the buffer lasts until the child has started
        launcher.duplicate_for_child(inherited)
        _pipes[buffer] = descriptors.receiving_end(inherited)
    return _pipes[buffer]


def _load_pool_result(token: str, pipe: int) -> Ref[Any]:
    _close_with_pool(pipe)
    return Ref(token)


@functools.lru_cache(maxsize=64)  # only to do it once for a pipe
def _close_with_pool(pipe: int) -> None:
    """A terminated Pool keeps its pipes open for as long as a variable names it. Makes it close them."""
    for finalizer in list(getattr(util, "_finalizer_registry", {}).values()):
        terminate = getattr(finalizer, "_callback", None)
        if getattr(terminate, "__qualname__", None) == "Pool._terminate_pool":
            queues = [argument for argument in finalizer._args or () if isinstance(argument, SimpleQueue)]
            with contextlib.suppress(OSError):  # its pipes are closed already
                if any(_pipe_of(queue._writer) == pipe for queue in queues):  # type: ignore[attr-defined]
                    finalizer._callback = functools.partial(_terminate_and_close, terminate, queues)


def _terminate_and_close(terminate: Any, queues: list[Any], *arguments: Any) -> None:
    terminate(*arguments)
    for queue in queues:
        queue.close()
