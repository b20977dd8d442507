"""A forked child, such as a DataLoader's worker, cannot use its parent's gRPC. A new process asks for it."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any

from pyobjstore import Error, origins
from pyobjstore._tasks.workers import Channel, Launcher
from pyobjstore.origins import Token

_errands: list[tuple[Launcher, Any]] = []
_errand_lock = threading.Lock()


def run_in_new_process(errand: Callable[[list[Token]], Any], tokens: list[Token]) -> Any:
    with _errand_lock:
        if _errands:
            launcher, worker = _errands.pop()
        else:
            launcher = Launcher()
            worker = launcher.start(_run_errands)
        try:
            worker.send((errand, list(map(origins.encode, tokens))))
            reply = worker.receive()
        except BaseException:
            launcher.close()
            raise
        _errands.append((launcher, worker))
    if isinstance(reply, Error):
        raise reply
    return reply


def _run_errands(channel: Channel) -> None:
    for errand, texts in channel:
        try:
            channel.send(errand(list(map(origins.decode, texts))))
        except Error as error:
            channel.send(error)


def _forget_errands() -> None:
    global _errand_lock
    _errand_lock = threading.Lock()
    _errands.clear()


os.register_at_fork(after_in_child=_forget_errands)
