"""An Executor's unfinished tasks: those in the workers' queue, and those that wait for a place in it.

Any thread may call the methods here. In the caller's thread a signal handler can run between any two lines.
If it raises, as Ctrl-C does, `mend` undoes the damage. If it shuts the Executor down, see `is_interrupted`.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from pyobjstore._tasks.executor import _epoll as epoll
from pyobjstore._tasks.executor._arguments import Copy, PackedCall
from pyobjstore._tasks.executor._queue import TaskQueue

Outcome = tuple["Task", bool, Any]  # whether it succeeded, and its result or exception, unless withdrawn

# Later than this, it makes no difference which thread reads a reply.
_WATCH_SECONDS = 0.01


class Task(Future[Any]):
    """A worker starts it by taking its permit, and tells nobody. So `running` and `cancel` ask the queue."""

    number = 0  # in the queue
    is_withdrawn = False

    def __init__(self, call: PackedCall, backlog: Backlog) -> None:
        super().__init__()
        self.call: PackedCall | None = call
        self.backlog: Backlog | None = backlog

    def cancel(self) -> bool:
        backlog = self.backlog
        try:
            return self._cancel()
        except BaseException:  # Ctrl-C, perhaps with the task out of the queue and its future still pending
            self._cancel()
            if backlog is not None:
                backlog.mend()
            raise

    def _cancel(self) -> bool:
        if (backlog := self.backlog) is not None:
            backlog.withdraw(self)
        if self.is_withdrawn and super().cancel():
            with self._condition:
                if self._state == "CANCELLED":
                    self.set_running_or_notify_cancel()  # wakes concurrent.futures.wait
        return self.is_withdrawn

    def running(self) -> bool:
        has_started = (backlog := self.backlog) is None or backlog.has_started(self)
        return has_started and not (self.is_withdrawn or self.done())

    def result(self, timeout: float | None = None) -> Any:
        try:
            if self.backlog is not None:
                timeout = self._watch(timeout)
            result = super().result(timeout)
            if self._exception is not None:
                raise self._exception  # older Pythons miss one that is falsy
            return result
        finally:
            del self  # as in Future: the traceback of its exception must not lead back to it

    def _watch(self, timeout: float | None) -> float | None:
        """Gives what is left of the timeout."""
        started = time.monotonic()
        if (backlog := self.backlog) is not None and (timeout is None or timeout > _WATCH_SECONDS):
            backlog.watch(self)
        return timeout and timeout - (time.monotonic() - started)

    def set_result_unless_followed(self, result: Any) -> bool:
        """Callbacks are left to the manager's thread, where Ctrl-C and the caller's locks are not."""
        with self._condition:
            if is_alone := not (self._done_callbacks or self.done()):  # type: ignore[attr-defined]
                self.set_result(result)
        return is_alone

    def __repr__(self) -> str:
        text = super().__repr__()
        return text.replace("pending", "running") if self.running() else text


class Backlog:
    def __init__(self, max_workers: int, max_bytes: Callable[[], int]) -> None:
        self._max_workers = max_workers
        self._max_bytes = max_bytes
        self.owner = os.getpid()
        self.workers = 0  # kept up to date by the manager
        self.is_closing = False

        self._lock = threading.RLock()  # a finalizer may shut down from inside any call
        self._room = threading.Condition(self._lock)
        self._waiting_for_room = 0
        self._waiting: OrderedDict[Task, None] = OrderedDict()
        self._sent: dict[int, Task] = {}
        self._bytes = 0
        self._users: Counter[Copy] = Counter()
        self._watched: Task | None = None
        self._has_lost_permits = False
        self._is_closed = False

        with contextlib.ExitStack() as stack:

            def owned(descriptor: int) -> int:
                stack.callback(os.close, descriptor)
                return descriptor

            self.queue = stack.enter_context(contextlib.closing(TaskQueue(max_workers)))
            self._watcher = stack.enter_context(contextlib.closing(epoll.Epoll()))
            self.events = stack.enter_context(contextlib.closing(epoll.Epoll()))  # the manager's
            self._watcher_bell, self._bell = (owned(os.eventfd(0)) for _ in range(2))
            self._outlet = owned(os.dup(self.queue.fileno()))  # an exclusive entry cannot be modified
            # Writing to a bell wakes its thread. It is edge-triggered, so nobody needs to read it empty.
            # A reply is exclusive: it wakes the watcher if one is waiting, and otherwise the manager.
            for poller, bell in ((self._watcher, self._watcher_bell), (self.events, self._bell)):
                poller.register(bell, epoll.EPOLLIN | epoll.EPOLLET)
                poller.register(self.queue, epoll.EPOLLIN | epoll.EPOLLEXCLUSIVE)
            self.events.register(self._outlet, epoll.EPOLLONESHOT)
            self._opened = stack.pop_all()

    def __len__(self) -> int:
        with self._lock:
            return len(self._waiting) + len(self._sent)

    def wake_manager(self) -> None:
        with self._lock:
            if not self._is_closed:
                os.eventfd_write(self._bell, 1)

    def is_interrupted(self) -> bool:
        """Whether a signal handler or a finalizer is calling, amid a step that locks the manager out."""
        return bool(self._lock._is_owned())  # type: ignore[attr-defined]

    def mend(self) -> None:
        """After a step was cut short."""
        with self._lock:
            self._bytes = 0
            self._users.clear()
            for task in self.unfinished():
                self._charge(task)
            self._has_lost_permits = True
            self._room.notify_all()
            self.wake_manager()

    def wait_for_room(self, nbytes: int) -> None:
        """Every worker may have a task, however large. Further ones wait until they fit."""
        with self._lock:
            self._waiting_for_room += 1
            try:
                self._room.wait_for(lambda: self.is_closing or self.has_room(nbytes))
            finally:
                self._waiting_for_room -= 1

    def has_room(self, nbytes: int) -> bool:
        unfinished = len(self._waiting) + len(self._sent)
        return unfinished < self._max_workers or self._bytes + nbytes <= self._max_bytes()

    def add(self, call: PackedCall) -> Task | None:
        """None if it is too late."""
        task = Task(call, self)
        try:
            with self._lock:
                if self.is_closing:
                    return None
                self._charge(task)
                if self._waiting or not self._send(task):
                    self._waiting[task] = None
                if self.workers < self._max_workers and self.workers < len(self):
                    self.wake_manager()
        except BaseException:  # Ctrl-C, perhaps with the task numbered but not sent
            task.cancel()
            self.mend()
            raise
        return task

    def _send(self, task: Task) -> bool:
        """If this fails, the manager is woken when there is a permit or space again."""
        if (number := self.queue.issue()) is None:
            return False
        assert task.call is not None
        task.number = number
        self._sent[number] = task
        if self.queue.write(number, task.call.body):
            return True
        self._take_back(task)
        self.queue.retire(number)
        self.events.modify(self._outlet, epoll.EPOLLOUT | epoll.EPOLLONESHOT)
        return False

    def _take_back(self, task: Task) -> bool:
        return (
            task.number in self._sent and self.queue.claim(task.number) and bool(self._sent.pop(task.number))
        )

    def has_started(self, task: Task) -> bool:
        with self._lock:
            return task.backlog is None or (task.number in self._sent and self.queue.is_claimed(task.number))

    def withdraw(self, task: Task) -> None:
        """Sets `is_withdrawn` unless it is too late. Repeating this finishes what was cut short."""
        if os.getpid() != self.owner:  # the permits are shared with the parent
            return
        with self._lock:
            if task in self._waiting or (task.number in self._sent and self.queue.claim(task.number)):
                task.is_withdrawn = True
            if task.is_withdrawn and task.call is not None:
                self._waiting.pop(task, None)
                self._sent.pop(task.number, None)
                self._release(task)
                self.interrupt_watch(task)
                if self.is_closing:
                    self.wake_manager()

    def stop_adding(self) -> None:
        with self._lock:
            self.is_closing = True
            self._room.notify_all()

    def unfinished(self) -> list[Task]:
        with self._lock:
            return [*self._sent.values(), *self._waiting]

    def watch(self, task: Task) -> None:
        """Wait for the reply to the only task, and read it in this thread, which spares waking another."""
        if self._waiting or len(self._sent) != 1 or os.getpid() != self.owner:
            return
        is_watching = False
        try:
            with self._lock:
                if self._watched is not None or task.backlog is None:
                    return
                is_watching, self._watched = True, task
            self._watcher.poll(_WATCH_SECONDS, 2)
            if not self._settle_watched(task):
                self.wake_manager()  # it was not woken for what woke this thread
            is_watching, self._watched = False, None
        finally:
            if is_watching:  # Ctrl-C
                self._watched = None
                self.mend()
            if self._is_closed:
                self._close_unless_watched()

    def _settle_watched(self, task: Task) -> bool:
        """Whether nothing is left for the manager. The reply stays in the socket until it is dealt with."""
        with self._lock:
            if (reply := self.queue.read(peek=True)) is None:
                return True
            number, body = reply
            is_its_result = body and self._sent.get(number) is task
            if not (is_its_result and task.set_result_unless_followed(pickle.loads(body))):
                return False
            self.finish(number)
            self.queue.read()
            return not (self._sent or self._waiting or self.is_closing or self._has_lost_permits)

    def interrupt_watch(self, task: Task) -> None:
        if task is self._watched:
            with self._lock:
                if not self._is_closed:
                    os.eventfd_write(self._watcher_bell, 1)

    def exchange(self) -> list[Outcome]:
        """Read the plain replies, and fill the queue up."""
        outcomes: list[Outcome] = []
        with self._lock:
            while (reply := self.queue.read()) is not None:
                number, body = reply
                if (task := self.finish(number)) is not None:
                    task.is_withdrawn = not body  # skipped, because Ctrl-C cut its withdrawal short
                    outcomes.append((task, True, pickle.loads(body) if body else None))
            if self._has_lost_permits and not self._sent:
                self._has_lost_permits = not self.queue.recall_permits()
            while self._waiting and self._send(next(iter(self._waiting))):
                self._waiting.popitem(last=False)
        return outcomes

    def finish(self, number: int) -> Task | None:
        """The task whose packet was answered, unless it was withdrawn."""
        with self._lock:
            task = self._sent.pop(number, None)
            self.queue.retire(number)
            if task is not None:
                self._release(task)
            return task

    def recover(self, slot: int) -> Task | None:
        """The task that a dead worker was running, if any. All its replies must have been read."""
        with self._lock:
            number = self.queue.last_read_at(slot)
            if number not in self._sent or not self.queue.is_claimed(number):
                self._send_anew()  # it may have taken a packet, or another's wake-up, with it
            return self.finish(number)

    def unstarted(self) -> set[int]:
        """The numbers of the tasks in the queue that no worker has started."""
        with self._lock:
            return {number for number in self._sent if not self.queue.is_claimed(number)}

    def running_count(self) -> int:
        with self._lock:
            return len(self._sent) - len(self.unstarted())

    def pass_over(self, numbers: set[int]) -> None:
        """Lets others have these tasks, if a worker has read the packet of one and then stopped."""
        with self._lock:
            if not numbers.isdisjoint(map(self.queue.last_read_at, range(self._max_workers))):
                self._send_anew()
                self.wake_manager()

    def _send_anew(self) -> None:
        """Takes back all that have not started. They keep their order."""
        for task in reversed([task for task in list(self._sent.values()) if self._take_back(task)]):
            self._waiting[task] = None
            self._waiting.move_to_end(task, last=False)

    def close(self) -> list[Task]:
        """Gives the tasks that will now never finish."""
        with self._lock:
            abandoned = self.unfinished()
            self._sent.clear()
            self._waiting.clear()
            for task in abandoned:
                self._release(task)
            self._is_closed = True
            self._close_unless_watched()
        return abandoned

    def _close_unless_watched(self) -> None:
        """Waiting for the watcher would never end, if a signal handler there is waiting for the manager."""
        with self._lock:
            if self._watched is None:
                self._opened.close()

    def _charge(self, task: Task) -> None:
        assert task.call is not None
        self._bytes += len(task.call.body)
        for copy in task.call.copies:
            self._users[copy] += 1
            if self._users[copy] == 1:
                self._bytes += copy.nbytes

    def _release(self, task: Task) -> None:
        call, task.call, task.backlog = task.call, None, None
        assert call is not None
        self._bytes -= len(call.body)
        for copy in call.copies:
            self._users[copy] -= 1
            if not self._users[copy]:
                del self._users[copy]
                self._bytes -= copy.nbytes
        if self._waiting_for_room:
            self._room.notify_all()
