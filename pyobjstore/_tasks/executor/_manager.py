"""The thread that starts an Executor's workers, reads their replies and buries them.

Only that thread touches the workers. It shares the backlog with the others.
"""

from __future__ import annotations

import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pyobjstore import WorkerDiedError
from pyobjstore._tasks.executor import _epoll, _task
from pyobjstore._tasks.executor._arguments import PackedCall
from pyobjstore._tasks.executor._backlog import Backlog, Outcome, Task
from pyobjstore._tasks.workers import Launcher, Parcel, Worker

_log = logging.getLogger("pyobjstore._tasks.executor")
_MAX_FAILED_STARTS = 3  # rounds of them, in a row
_EXIT_SECONDS = 5.0
_STALL_SECONDS = 0.5
# While tasks are queued, outcomes are announced this often. Waking the caller for each one is slow.
_ANNOUNCE_SECONDS = 0.001


@dataclass(eq=False)
class _Member:
    worker: Worker
    slot: int | None  # in the queue, until it retires
    is_ready: bool = False


class Manager:
    def __init__(
        self,
        launcher: Launcher,
        modules: list[str],
        initializer: PackedCall | None,
        max_workers: int,
        max_tasks: int | None,
        max_bytes: Callable[[], int],
        keep: object,
    ) -> None:
        """`keep` is needed until the last reply has been opened."""
        self._keep = keep
        self._modules = modules
        self._initializer = initializer
        self._launcher = launcher
        self._max_workers = max_workers
        self._max_tasks = max_tasks
        self._backlog = Backlog(max_workers, max_bytes)
        self.body_bytes = self._backlog.queue.body_bytes
        self._cancelling = self._terminating = self._killing = False
        self._broken: tuple[str, BaseException] | None = None

        self._members: dict[int, _Member] = {}
        self._free_slots = list(range(max_workers))
        self._outcomes: list[Outcome] = []
        self._announced_at = 0.0
        self._failed_starts = 0
        self._unstarted: set[int] = set()  # tasks, at the last check for a stall
        self._stall_check_at = 0.0
        self._finished = threading.Event()
        self._thread = threading.Thread(target=self._run, name="pyobjstore-executor", daemon=True)
        _managers.add(self)
        self._thread.start()

    def check_open(self) -> None:
        if os.getpid() != self._backlog.owner:
            raise RuntimeError("An Executor cannot be used after a fork: make a new one in this process.")
        if self._broken or self._backlog.is_closing:
            raise self._refusal()

    def wait_for_room(self, nbytes: int) -> None:
        # A done-callback would wait for its own thread.
        if not self._backlog.has_room(nbytes) and threading.current_thread() is not self._thread:
            self._backlog.wait_for_room(nbytes)

    def add(self, call: PackedCall) -> Task:
        if (task := self._backlog.add(call)) is None:
            raise self._refusal()
        return task

    def shut_down(self, *, cancel: bool = False, terminate: bool = False, kill: bool = False) -> None:
        if os.getpid() != self._backlog.owner:
            return
        try:
            self._backlog.stop_adding()
            if cancel and not self._backlog.is_interrupted():
                self._cancel_waiting()
        finally:
            self._cancelling |= cancel  # for any that are left
            self._terminating |= terminate
            self._killing |= kill
            self._backlog.wake_manager()

    def _cancel_waiting(self) -> None:
        for task in reversed(self._backlog.unfinished()):  # workers are taking from the front
            task.cancel()

    def join(self) -> None:
        is_in_its_way = threading.current_thread() is self._thread or self._backlog.is_interrupted()
        if is_in_its_way or os.getpid() != self._backlog.owner:
            return
        try:
            self._finished.wait()
        except KeyboardInterrupt:  # workers do not hear Ctrl-C
            self.shut_down(cancel=True, kill=True)
            self._finished.wait()
            raise
        self._thread.join()

    def summary(self) -> str:
        if self._broken or self._finished.is_set():
            return "broken" if self._broken else "shut down"
        tasks = self._backlog.unfinished()
        running = sum(task.running() for task in tasks)
        workers = f"{self._backlog.workers} of {self._max_workers} workers started"
        return f"{workers}, tasks: {running} running and {len(tasks) - running} waiting"

    def _run(self) -> None:
        try:
            while self._take_turn():
                pass
        except BaseException as error:
            self._broken = f"it could not run its workers ({error!r})", error
        try:
            self._announce()
            self._stop_workers()
        finally:
            self._initializer = self._keep = None
            _managers.discard(self)
            self._finished.set()

    def _take_turn(self) -> bool:
        backlog = self._backlog
        is_terminating, is_killing = self._terminating, self._killing  # set after _cancelling, so read before
        if self._cancelling:
            self._cancelling = False
            self._cancel_waiting()
        self._outcomes += backlog.exchange()
        if is_killing or self._broken or (backlog.is_closing and not backlog):
            return False
        if is_terminating:
            self._terminating = False
            for member in self._members.values():
                member.worker.terminate()
        while self._free_slots and backlog.workers < len(backlog):
            self._start_worker()
        if time.monotonic() >= self._stall_check_at:
            self._check_for_stall()
        if len(backlog) <= self._max_workers or time.monotonic() - self._announced_at >= _ANNOUNCE_SECONDS:
            self._announce()
        events = backlog.events.poll(_ANNOUNCE_SECONDS if self._outcomes else _STALL_SECONDS, 64)
        for descriptor, _ in events:
            if descriptor in self._members:
                self._receive(self._members[descriptor])
        return True

    def _check_for_stall(self) -> None:
        """A task that stays unstarted while a worker is idle means that the worker is stopped."""
        unstarted = self._backlog.unstarted()
        stalled, self._unstarted = unstarted & self._unstarted, unstarted
        self._stall_check_at = time.monotonic() + _STALL_SECONDS
        members = [member for member in self._members.values() if member.slot is not None]
        if stalled and self._backlog.running_count() < sum(member.is_ready for member in members):
            self._backlog.pass_over(stalled)
            if self._free_slots and all(member.is_ready for member in members):
                self._start_worker()

    def _start_worker(self) -> None:
        slot = self._free_slots.pop()
        self._backlog.workers += 1
        setup = self._modules, self._initializer and self._initializer.body
        worker = self._launcher.start(_task.serve, *setup, self._max_workers, slot, self._max_tasks)
        worker.send_descriptors(self._backlog.queue.descriptors)
        self._members[worker.fileno()] = _Member(worker, slot)
        self._backlog.events.register(worker, _epoll.EPOLLIN)

    def _receive(self, member: _Member) -> None:
        self._outcomes += self._backlog.exchange()  # what it sent earlier
        try:
            label, parcel = member.worker.receive_parcel()
        except WorkerDiedError as error:
            self._bury(member, error.with_traceback(None))
            return
        if label == _task.READY:
            member.is_ready = True
            self._failed_starts = 0
        elif label == _task.RETIRED:
            self._free_slot(member)
        elif label == _task.FAILED_TO_START:
            cause = open_reply(parcel)[1]
            self._broken = f"its preload or initializer raised {cause!r}", cause
        elif (task := self._backlog.finish(label)) is not None:
            self._outcomes.append((task, *open_reply(parcel)))

    def _announce(self) -> None:
        if self._outcomes:
            outcomes, self._outcomes = self._outcomes, []
            for outcome in outcomes:
                _resolve(*outcome)
                self._backlog.interrupt_watch(outcome[0])
            self._announced_at = time.monotonic()

    def _bury(self, member: _Member, error: WorkerDiedError) -> None:
        self._backlog.events.unregister(member.worker)
        del self._members[member.worker.fileno()]
        member.worker.kill()
        if not member.is_ready:
            self._failed_starts += 1
            if self._failed_starts >= _MAX_FAILED_STARTS * self._max_workers:
                self._broken = f"its workers keep dying before their first task ({error})", error
        elif member.slot is not None:
            self._outcomes += self._backlog.exchange()
            if (task := self._backlog.recover(member.slot)) is not None:
                self._outcomes.append((task, False, error))
        self._free_slot(member)

    def _free_slot(self, member: _Member) -> None:
        if member.slot is not None:
            self._free_slots.append(member.slot)
            self._backlog.workers -= 1
            member.slot = None

    def _stop_workers(self) -> None:
        self._backlog.stop_adding()
        try:
            if not (self._killing or self._broken):
                self._backlog.queue.dismiss_workers()
                deadline = time.monotonic() + _EXIT_SECONDS
                for member in self._members.values():
                    if member.is_ready:
                        member.worker.close(deadline - time.monotonic())
        finally:
            self._launcher.close()
            self._members.clear()
            for task in self._backlog.close():
                killed = WorkerDiedError("This task's worker was killed by SIGKILL, to stop its Executor.")
                _resolve(task, False, self._refusal() if self._broken else killed)

    def _refusal(self) -> BaseException:
        if self._broken is None:
            return RuntimeError("cannot schedule new futures after shutdown")
        from concurrent.futures.process import BrokenProcessPool  # slow to import

        error = BrokenProcessPool(f"This Executor cannot run tasks, because {self._broken[0]}.")
        error.__cause__ = self._broken[1]
        return error


def open_reply(reply: Parcel) -> tuple[bool, Any]:
    try:
        succeeded, value = reply.open()
        return succeeded, value if succeeded else value.exception()
    except BaseException as error:  # a result that cannot be unpickled here
        return False, error


def _resolve(task: Task, succeeded: bool, value: Any) -> None:
    try:
        if task.done():  # by its watcher, which Ctrl-C then interrupted
            return
        if task.is_withdrawn:
            task.cancel()
        elif succeeded:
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
