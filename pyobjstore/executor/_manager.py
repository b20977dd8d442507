"""The Executor's queue, and the thread that hands its tasks to workers.

Only that thread touches the workers. Other threads share the queue with it, under one lock.
"""

from __future__ import annotations

import contextlib
import logging
import os
import select
import sys
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from pyobjstore import WorkerDiedError
from pyobjstore.executor import _task
from pyobjstore.executor._arguments import Copy, PackedCall
from pyobjstore.workers import Launcher, Worker

_log = logging.getLogger("pyobjstore.executor")
_MAX_FAILED_STARTS = 3  # rounds of them, in a row
_EXIT_SECONDS = 5.0
# While tasks are queued, outcomes are announced this often. Waking the caller for each one is slow.
_ANNOUNCE_MS = 1


class Task(Future[Any]):
    def __init__(self, call: PackedCall, manager: Manager) -> None:
        super().__init__()
        self.call: PackedCall | None = call
        self.manager: Manager | None = manager

    def cancel(self) -> bool:
        manager = self.manager
        if manager is None or not manager.withdraw(self):
            return super().cancel()
        super().cancel()
        self.set_running_or_notify_cancel()  # wakes concurrent.futures.wait
        return True


@dataclass(eq=False)
class _Slot:
    worker: Worker
    tasks_left: float
    is_ready: bool = False
    is_retired: bool = False
    task: Task | None = None


class Manager:
    def __init__(
        self,
        launcher: Launcher,
        initializer: PackedCall,
        max_workers: int,
        max_tasks: float,
        max_bytes: Callable[[], int],
    ) -> None:
        self._initializer: PackedCall | None = initializer
        self._launcher = launcher
        self._max_workers = max_workers
        self._max_tasks = max_tasks
        self._max_bytes = max_bytes
        self._owner = os.getpid()

        self._lock = threading.RLock()  # a finalizer may shut down from inside any call
        self._room = threading.Condition(self._lock)
        self._waiting_for_room = 0
        self._queue: OrderedDict[Task, None] = OrderedDict()
        self._unfinished = 0
        self._bytes = 0
        self._users: Counter[Copy] = Counter()
        self._closing = False
        self._killing = False
        self._broken: tuple[str, BaseException] | None = None

        self._slots: dict[int, _Slot] = {}
        self._idle: list[_Slot] = []
        self._resend: list[Task] = []  # running, but their worker died before it read them
        self._outcomes: list[tuple[Task, bool, Any]] = []
        self._announced_at = 0.0
        self._active = 0
        self._starting = 0
        self._failed_starts = 0
        self._poller = select.poll()
        self._wakeup = os.eventfd(0)
        self._poller.register(self._wakeup, select.POLLIN)
        self._finished = threading.Event()
        self._thread = threading.Thread(target=self._run, name="pyobjstore-executor", daemon=True)
        _managers.add(self)
        self._thread.start()

    def check_open(self) -> None:
        if os.getpid() != self._owner:
            raise RuntimeError("An Executor cannot be used after a fork: make a new one in this process.")
        if self._broken:
            raise self._broken_error()
        if self._closing:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def wait_for_room(self, nbytes: int) -> None:
        """Every worker may have a task, however large. Further ones wait until they fit."""
        if self._has_room(nbytes) or threading.current_thread() is self._thread:  # a done-callback
            return
        with self._lock:
            self._waiting_for_room += 1
            try:
                self._room.wait_for(lambda: self._closing or self._has_room(nbytes))
            finally:
                self._waiting_for_room -= 1

    def _has_room(self, nbytes: int) -> bool:
        return self._unfinished < self._max_workers or self._bytes + nbytes <= self._max_bytes()

    def add(self, call: PackedCall) -> Task:
        task = Task(call, self)
        with self._lock:
            self.check_open()
            self._queue[task] = None
            self._unfinished += 1
            self._bytes += call.inline_bytes
            for copy in call.copies:
                self._users[copy] += 1
                if self._users[copy] == 1:
                    self._bytes += copy.nbytes
            if self._unfinished <= self._max_workers:
                self._wake()
        return task

    def withdraw(self, task: Task) -> bool:
        with self._lock:
            if task not in self._queue:
                return False
            del self._queue[task]
            self._release(task)
            if self._closing:
                self._wake()
            return True

    def shut_down(self, *, cancel: bool = False, kill: bool = False) -> None:
        if os.getpid() != self._owner:
            return
        with self._lock:
            self._closing = True
            self._room.notify_all()
            queued = list(self._queue) if cancel else []
        for task in queued:
            task.cancel()
        with self._lock:
            self._killing |= kill
            self._wake()

    def join(self) -> None:
        if os.getpid() != self._owner or threading.current_thread() is self._thread:
            return
        try:
            self._finished.wait()
        except KeyboardInterrupt:  # workers do not hear Ctrl-C
            self.shut_down(cancel=True, kill=True)
            self._finished.wait()
            raise
        self._thread.join()

    def _wake(self) -> None:
        if self._wakeup >= 0:
            os.eventfd_write(self._wakeup, 1)

    def _release(self, task: Task) -> None:
        with self._lock:
            call, task.call, task.manager = task.call, None, None
            assert call is not None
            self._unfinished -= 1
            self._bytes -= call.inline_bytes
            for copy in call.copies:
                self._users[copy] -= 1
                if not self._users[copy]:
                    del self._users[copy]
                    self._bytes -= copy.nbytes
            if self._waiting_for_room:
                self._room.notify_all()

    def _run(self) -> None:
        try:
            while not (self._killing or self._broken or (self._closing and not self._unfinished)):
                self._dispatch()
                if not self._queue or time.monotonic() - self._announced_at >= _ANNOUNCE_MS / 1000:
                    self._announce()
                for descriptor, _ in self._poller.poll(_ANNOUNCE_MS if self._outcomes else None):
                    if descriptor == self._wakeup:
                        os.eventfd_read(self._wakeup)
                    else:
                        self._receive(self._slots[descriptor])
        except BaseException as error:
            self._broken = f"it could not run its workers ({error!r})", error
        try:
            self._announce()
            self._stop_workers()
        finally:
            self._initializer = None
            with self._lock:
                os.close(self._wakeup)
                self._wakeup = -1
            _managers.discard(self)
            self._finished.set()

    def _dispatch(self) -> None:
        while self._idle and (task := self._next_task()) is not None:
            slot = self._idle.pop()
            slot.task = task
            assert task.call is not None
            try:
                slot.worker.send_parcel(task.call.parcel)
            except MemoryError as error:
                self._idle.append(slot)
                self._settle(slot, False, error)
        while self._active < self._max_workers and self._starting < len(self._queue) + len(self._resend):
            assert self._initializer is not None
            worker = self._launcher.start(_task.serve)
            worker.send_parcel(self._initializer.parcel)
            self._slots[worker.fileno()] = _Slot(worker, self._max_tasks)
            self._poller.register(worker, select.POLLIN)
            self._active += 1
            self._starting += 1

    def _next_task(self) -> Task | None:
        if self._resend:
            return self._resend.pop()
        with self._lock:
            if not self._queue:
                return None
            task = self._queue.popitem(last=False)[0]
            task.set_running_or_notify_cancel()
            return task

    def _receive(self, slot: _Slot) -> None:
        try:
            succeeded, value = slot.worker.receive()
        except WorkerDiedError as error:
            self._bury(slot, error.with_traceback(None))
            return
        except BaseException as error:  # a result that cannot be unpickled here
            succeeded, value = False, error
        else:
            value = value if succeeded else value.exception()
        if not slot.is_ready:
            slot.is_ready = True
            self._starting -= 1
            self._failed_starts = 0
            self._idle.append(slot)
            if not succeeded:
                self._broken = f"its preload or initializer raised {value!r}", value
            return
        slot.tasks_left -= 1
        if slot.tasks_left:
            self._idle.append(slot)
        else:
            slot.is_retired = True
            self._active -= 1
            slot.worker.dismiss()
        self._settle(slot, succeeded, value)

    def _settle(self, slot: _Slot, succeeded: bool, value: Any) -> None:
        task, slot.task = slot.task, None
        assert task is not None
        self._release(task)
        self._outcomes.append((task, succeeded, value))

    def _announce(self) -> None:
        if self._outcomes:
            outcomes, self._outcomes = self._outcomes, []
            for outcome in outcomes:
                _resolve(*outcome)
            self._announced_at = time.monotonic()

    def _bury(self, slot: _Slot, error: WorkerDiedError) -> None:
        self._poller.unregister(slot.worker)
        del self._slots[slot.worker.fileno()]
        slot.worker.kill()
        self._active -= not slot.is_retired
        if not slot.is_ready:
            self._starting -= 1
            self._failed_starts += 1
            if self._failed_starts >= _MAX_FAILED_STARTS * self._max_workers:
                self._broken = f"its workers keep dying before their first task ({error})", error
        elif slot.task is None:
            with contextlib.suppress(ValueError):
                self._idle.remove(slot)
        elif slot.worker.missed_message:
            self._resend.append(slot.task)
        else:
            self._settle(slot, False, error)

    def _stop_workers(self) -> None:
        with self._lock:
            self._closing = True
            self._room.notify_all()
            abandoned = [*self._resend, *(slot.task for slot in self._slots.values() if slot.task)]
            self._resend.clear()
            abandoned += iter(self._next_task, None)
        try:
            if not (self._killing or self._broken):
                ready = [slot.worker for slot in self._slots.values() if slot.is_ready]
                for worker in ready:
                    worker.dismiss()
                for worker in ready:
                    worker.close(_EXIT_SECONDS)
        finally:
            self._launcher.close()
            self._slots.clear()
            for task in abandoned:
                self._release(task)
                killed = WorkerDiedError("This task's worker was killed by SIGKILL, to stop its Executor.")
                _resolve(task, False, self._broken_error() if self._broken else killed)

    def _broken_error(self) -> BaseException:
        from concurrent.futures.process import BrokenProcessPool  # slow to import

        assert self._broken is not None
        error = BrokenProcessPool(f"This Executor cannot run tasks, because {self._broken[0]}.")
        error.__cause__ = self._broken[1]
        return error


def _resolve(task: Task, succeeded: bool, value: Any) -> None:
    try:
        if succeeded:
            task.set_result(value)
        else:
            task.set_exception(value)
    except BaseException:  # such as sys.exit() in a done-callback
        _log.exception("A future's callback failed")


_managers: set[Manager] = set()


def _finish_at_exit() -> None:
    interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    managers = list(_managers)
    for manager in managers:
        manager.shut_down(cancel=interrupted, kill=interrupted)
    for manager in managers:
        manager.join()


# As concurrent.futures does: this runs before atexit handlers, which close launchers and the store.
threading._register_atexit(_finish_at_exit)  # type: ignore[attr-defined]
