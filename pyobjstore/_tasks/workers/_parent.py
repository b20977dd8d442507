"""The parent's side: a Launcher, and a Worker for each process that it starts."""

from __future__ import annotations

import contextlib
import marshal
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from pyobjstore import InvalidArgumentError, WorkerDiedError, serialize
from pyobjstore._tasks import for_multiprocessing
from pyobjstore._tasks.workers import _logging
from pyobjstore._tasks.workers._channel import Link, Parcel, is_readable, socket_pair
from pyobjstore._tasks.workers._environment import thread_variables
from pyobjstore._tasks.workers._process import describe_exit, interpreter_command, write_settings

_MODULES_PER_REQUEST = 500
_MAX_SETTINGS_BYTES = 64 * 1024
_KILL_WAIT_SECONDS = 1.0


class Worker:
    """One worker process. Use it from one thread at a time."""

    def __init__(self, channel: socket.socket, status: socket.socket, imports: list[str]) -> None:
        self._link = Link(channel)
        self._status = status
        self._imports = imports
        self._news: list[Any] = []  # from the launcher: the pid, then the exit code; None if it ended first
        self._closed = False

    @property
    def pid(self) -> int | None:
        """Waits until the process has been forked. None if it never was."""
        self._await_news(1, None)
        return self._news[0] if self._news and isinstance(self._news[0], int) else None

    @property
    def exitcode(self) -> int | None:
        """As in subprocess: None while it runs, and minus the signal that killed it."""
        if not self._await_news(2, 0):
            return None
        return -signal.SIGKILL if self._news[1] is None else int(self._news[1])

    def fileno(self) -> int:
        return self._link.socket.fileno()

    def poll(self, timeout: float | None = 0) -> bool:
        """Whether receive() would return or raise without waiting."""
        return is_readable(self._link.socket, timeout)

    def send(self, message: Any) -> None:
        """Send a value. If the worker is dead it is dropped, and receive() says why."""
        self.send_parcel(Parcel.of(serialize(message)))

    def send_parcel(self, parcel: Parcel) -> None:
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):
            self._link.write(parcel)

    def send_descriptors(self, descriptors: list[int]) -> None:
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):
            socket.send_fds(self._link.socket, [b"\0"], descriptors, socket.MSG_NOSIGNAL)

    def receive(self) -> Any:
        """Wait for the next message. Raises WorkerDiedError when a dead worker has no more."""
        return self.receive_parcel()[1].open()

    def receive_parcel(self) -> tuple[int, Parcel]:
        """The next message's label, and the message unopened."""
        try:
            parcel, (label, imports), wants_receipt = self._link.read()
        except EOFError:
            raise self._death() from None
        assert parcel is not None  # workers send no bare receipts
        if imports:
            self._imports += imports
        if wants_receipt:
            try:
                self._link.write_receipt()
            except (BrokenPipeError, ConnectionResetError):
                if not all(ref.exists() for ref in parcel.held()):  # they ended with their sender
                    raise self._death() from None
        return label, parcel

    def terminate(self) -> None:
        """Send SIGTERM, if it is running."""
        if self._await_news(1, 0) and self.pid is not None and self.exitcode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGTERM)

    def dismiss(self) -> None:
        """Ask the worker to exit: its next receive() raises EOFError."""
        with contextlib.suppress(OSError):
            self._link.socket.shutdown(socket.SHUT_WR)

    def close(self, timeout: float | None = 5.0) -> None:
        """Dismiss the worker, and kill it if it has not exited in time."""
        try:
            self.dismiss()
            self._await_news(2, timeout)
        finally:
            self.kill()

    def kill(self) -> None:
        """End the worker and its descendants, and release its descriptors and holds."""
        if self._closed:
            return
        self._end_process(_KILL_WAIT_SECONDS)
        self._closed = True
        self._news += [None] * (2 - len(self._news))
        self._link.socket.close()
        self._status.close()

    def _end_process(self, timeout: float | None) -> None:
        with contextlib.suppress(OSError):
            self._status.shutdown(socket.SHUT_WR)  # the launcher kills it, even if it has yet to be forked
        self._link.unconfirmed.clear()
        if not self._await_news(1, 0 if timeout else None) or self.pid is None:
            return
        if not self._await_news(2, timeout) or self._news[1] is None:
            # The launcher is dead or busy importing. This misses only descendants that left the group.
            with contextlib.suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)
            self._news[1:] = [-signal.SIGKILL]

    def _await_news(self, count: int, timeout: float | None) -> bool:
        while len(self._news) < count:
            if not is_readable(self._status, timeout):
                return False
            packet = self._status.recv(4096)
            self._news.append(marshal.loads(packet) if packet else None)
        return True

    def _death(self) -> WorkerDiedError:
        self._end_process(None)
        if self.pid is not None:
            return WorkerDiedError(f"Worker process {self.pid} {describe_exit(self.exitcode)}.")
        self._news[1:] = [None]
        reason = self._news[0] or "was not started, because its launcher ended: see any error printed above"
        return WorkerDiedError(f"A worker process {reason}.")


class Launcher:
    """A clean helper process from which workers are forked. Use it from one thread at a time.

    It has this process's store, sys.path, environment and working directory as they are now, and imports
    `preload` once for all workers. With `learn_imports`, it also imports the installed libraries that
    earlier workers turned out to need. If an import starts a thread or a GPU, workers are started as
    fresh interpreters instead. `threads` is the workers' default limit for BLAS and OpenMP.

    Workers are children of multiprocessing, with `argv` (by default this process's) and `start_method` for
    their own children. With `is_forked`, the launcher is a fork of this process rather than a clean one.
    """

    def __init__(
        self,
        preload: Iterable[str] = (),
        *,
        threads: int = 1,
        learn_imports: bool = False,
        argv: Sequence[str] | None = None,
        start_method: str | None = None,
        is_forked: bool = False,
    ) -> None:
        self._modules = list(dict.fromkeys(preload))
        parentage = for_multiprocessing.Parentage.of_this_process(start_method)
        self._settings = write_settings(sys.argv if argv is None else argv, parentage, _logging.describe())
        self._close_settings = weakref.finalize(self, os.close, self._settings)
        self._is_forked = is_forked
        self._threads = threads
        self._learn_imports = learn_imports
        self._environment = {**os.environ, **thread_variables(threads)}
        self._workers: weakref.WeakSet[Worker] = weakref.WeakSet()
        self._closed = False
        self._spawn()
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):
            self._send_modules()

    @property
    def pid(self) -> int:
        return int(self._process.pid)

    def start(
        self,
        target: Callable[..., object],
        *args: Any,
        env: Mapping[str, str] | None = None,
        threads: int | None = None,
    ) -> Worker:
        """Start a worker that calls target(channel, *args) and then exits. `env` adds to its environment."""
        if self._closed:
            raise InvalidArgumentError("This Launcher is closed: make a new one to start workers.")
        settings = dict(env or {}), threads or self._threads, for_multiprocessing.next_child_number()
        request = marshal.dumps(((), settings))
        if len(request) > _MAX_SETTINGS_BYTES:
            raise InvalidArgumentError("A worker's env is limited to 64 KiB: pass large values as arguments.")
        first_message = Parcel.of(serialize((target, args)))
        worker = self._request_worker(request)
        self._workers.add(worker)
        worker.send_parcel(first_message)
        return worker

    def close(self) -> None:
        """Kill the launcher, its workers and their descendants, and wait until they are gone."""
        self._closed = True
        self._finalizer()
        self._close_settings()
        for worker in list(self._workers):
            worker.kill()

    def __enter__(self) -> Launcher:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _spawn(self) -> None:
        self._control, theirs = socket_pair()
        with theirs:
            common = self._settings, theirs.fileno(), self._threads
            self._process: Any
            if self._is_forked:
                from pyobjstore._tasks.workers._launcher import run_forked_launcher

                fork = multiprocessing.get_context("fork")
                self._process = fork.Process(target=run_forked_launcher, args=(*common, self._control))
                self._process.start()
            else:
                self._process = subprocess.Popen(
                    interpreter_command("run_launcher", *common, self._learn_imports),
                    stdin=subprocess.DEVNULL,
                    env=self._environment,
                    pass_fds=common[:2],
                    start_new_session=True,
                )
        self._modules_sent = 0
        self._finalizer = weakref.finalize(self, _end_launcher, self._process, self._control, os.getpid())

    def _send_modules(self) -> None:
        while batch := self._modules[self._modules_sent : self._modules_sent + _MODULES_PER_REQUEST]:
            self._control.send(marshal.dumps((batch, None)), socket.MSG_NOSIGNAL)
            self._modules_sent += len(batch)

    def _send(self, request: bytes, descriptors: list[int]) -> bool:
        """False if the launcher has ended."""
        try:
            self._send_modules()
            socket.send_fds(self._control, [request], descriptors, socket.MSG_NOSIGNAL)
        except (BrokenPipeError, ConnectionResetError):
            return False
        return True

    def _request_worker(self, request: bytes) -> Worker:
        self._modules[:] = dict.fromkeys(self._modules)  # several workers report the same imports
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            kept, given = [], []
            for _ in ("channel", "status"):
                near, far = socket_pair()
                kept.append(ours.enter_context(near))
                given.append(theirs.enter_context(far).fileno())
            given += for_multiprocessing.tracker_descriptors()
            if not self._send(request, given):
                self._finalizer()
                self._spawn()
                self._send(request, given)  # if this launcher has ended too, the Worker says so
            ours.pop_all()
        return Worker(kept[0], kept[1], self._modules)


def _end_launcher(process: Any, control: socket.socket, owner: int) -> None:
    control.close()
    if os.getpid() != owner:
        return
    wait = process.wait if isinstance(process, subprocess.Popen) else process.join
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        wait(_KILL_WAIT_SECONDS)
    process.kill()
    wait()
