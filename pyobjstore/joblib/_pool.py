"""The workers. As under loky, calls with equal settings share them, and they end once they are long idle."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from pyobjstore import Executor
from pyobjstore._codecs.plain import ATOMS

_current: Pool | None = None
_lock = threading.RLock()  # the collector may end an abandoned call at any point


class Pool:
    def __init__(self, executor: Executor, settings: list[Any]) -> None:
        self.executor = executor
        self._settings = settings
        self._users: weakref.WeakSet[object] = weakref.WeakSet()
        self._timer: threading.Timer | None = None
        self._is_aborted = False

    @staticmethod
    def join(
        user: object,
        workers: int,
        threads: int | None,
        initializer: Callable[..., object] | None,
        initargs: tuple[Any, ...],
    ) -> Pool:
        global _current
        settings = [workers, threads, os.getcwd(), repr(sys.path), initializer, *initargs]
        with _lock:
            if (pool := _current) is None or not _are_same(pool._settings, settings):
                executor = Executor(
                    workers,
                    initializer,
                    initargs,
                    # joblib limits the tasks. Its lock is held in submit, so waiting there would never end.
                    max_queued_bytes=sys.maxsize,
                    threads_per_worker=threads,
                    preload=[str(__package__)],
                )
                if pool is not None:
                    pool._retire()
                pool = _current = Pool(executor, settings)
            pool._users.add(user)
            pool._stop_timer()
        return pool

    def abort(self) -> None:
        """Later calls get new workers. These are killed as soon as no other call is using them."""
        self._is_aborted = True
        self._retire()

    def leave(self, user: object, idle_seconds: float | None) -> None:
        with _lock:
            self._users.discard(user)
            if self._users:
                return
            if self is _current:
                if idle_seconds is not None:
                    self._timer = threading.Timer(idle_seconds, self._retire)
                    self._timer.daemon = True
                    self._timer.start()
                return
        if self._is_aborted:
            self.executor.kill_workers()
        else:
            self.executor.shutdown(wait=False)

    def _retire(self) -> None:
        global _current
        with _lock:
            if self is _current:
                _current = None
            self._stop_timer()
            if not self._users:
                self.executor.shutdown(wait=False)

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None


def _are_same(old: list[Any], new: list[Any]) -> bool:
    """By identity, since == gives no plain answer for arrays."""
    return len(old) == len(new) and all(
        a is b or (type(a) is type(b) and type(a) in ATOMS and a == b) for a, b in zip(old, new, strict=True)
    )


def _after_fork_in_child() -> None:
    global _current, _lock
    _current, _lock = None, threading.RLock()


os.register_at_fork(after_in_child=_after_fork_in_child)
