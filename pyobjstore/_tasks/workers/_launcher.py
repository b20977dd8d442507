"""The launcher process, and the first and last steps of the workers that it forks.

A request is a marshalled (modules, None) to preload, or (modules, (env, threads, number)) to start a worker.
That comes with descriptors: its channel, a status socket, and the parent's resource tracker if it has one.
The launcher writes the worker's pid to the status socket, and its
exit code once it and its descendants are gone. When the parent closes that socket, the worker is killed.
"""

from __future__ import annotations

import atexit
import contextlib
import gc
import io
import marshal
import os
import selectors
import signal
import socket
import sys
import threading
import traceback
from typing import NoReturn

from pyobjstore._codecs import for_cloudpickle
from pyobjstore._tasks import for_multiprocessing
from pyobjstore._tasks.for_multiprocessing import Parentage
from pyobjstore._tasks.workers import _children, _environment, _logging, _process
from pyobjstore._tasks.workers._channel import Channel, adopt_socket

REQUEST_BYTES = 128 * 1024
# The parent's forked children keep its sockets open, so their end is not the only sign of its death.
_PARENT_CHECK_SECONDS = 0.25
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP)


def run_launcher(settings: int, control: int, threads: int, learn_imports: bool) -> NoReturn:
    _environment.distrust_stale_bytecode()
    _Launcher(settings, adopt_socket(control), threads, learn_imports, must_fork=False).run()


def run_forked_launcher(settings: int, control: int, threads: int, parents_end: socket.socket) -> NoReturn:
    """In a fork of the user's process, for workers that need what only a fork inherits."""
    os.setsid()
    parents_end.close()
    for_multiprocessing.forget_parents_exit_handlers()
    for_cloudpickle.forget_classes()  # they arrive afresh, as in any worker
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    _environment.limit_threads(threads)
    _Launcher(settings, adopt_socket(control), threads, learn_imports=False, must_fork=True).run()


class _Launcher:
    def __init__(
        self, settings: int, control: socket.socket, threads: int, learn_imports: bool, must_fork: bool
    ) -> None:
        os.set_inheritable(settings, False)
        _children.receive_scripts()
        self._settings = settings
        self._control = control
        self._parent = Parentage(*_process.read_settings(settings)[0]).pid
        self._must_fork = must_fork
        self._threads = threads
        self._learn_imports = learn_imports
        self._statuses: dict[int, socket.socket] = {}
        self._started_by_imports: set[int] = set()
        self._can_fork = True
        self._selector = selectors.PollSelector()
        self._wakeup, self._wakeup_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def run(self) -> NoReturn:
        _process.adopt_orphans()
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        signal.set_wakeup_fd(self._wakeup_writer, warn_on_full_buffer=False)
        # Handlers, not SIG_IGN, which the programs that tasks run would inherit.
        signal.signal(signal.SIGINT, _do_nothing)
        signal.signal(signal.SIGCHLD, _do_nothing)
        for number in _STOP_SIGNALS:
            signal.signal(number, self._stop)
        self._selector.register(self._control, selectors.EVENT_READ)
        self._selector.register(self._wakeup, selectors.EVENT_READ)
        try:
            while os.getppid() == self._parent:
                for key, _ in self._selector.select(_PARENT_CHECK_SECONDS):
                    if key.fileobj is self._control:
                        self._serve_request()
                    elif key.data is None:
                        os.read(self._wakeup, 4096)
                    else:
                        self._selector.unregister(key.fileobj)
                        os.kill(key.data, signal.SIGKILL)
                self._reap()
        except Exception:
            traceback.print_exc()
        self._stop()

    def _serve_request(self) -> None:
        request, descriptors, _, _ = socket.recv_fds(self._control, REQUEST_BYTES, 3)
        if not request:
            self._stop()
        modules, settings = marshal.loads(request)
        if modules and self._can_fork:
            before = _process.children()
            _environment.preload(modules)
            self._started_by_imports |= _process.children() - before
            self._can_fork = self._must_fork or _environment.is_safe_to_fork()
        if len(descriptors) >= 2:  # otherwise there was no room, and the parent sees the worker end at once
            with adopt_socket(descriptors.pop(0)) as channel:
                self._fork(channel, adopt_socket(descriptors.pop(0)), descriptors, *settings)
        for descriptor in descriptors:
            os.close(descriptor)

    def _fork(
        self,
        channel: socket.socket,
        status: socket.socket,
        tracker: list[int],
        env: dict[str, str],
        threads: int,
        number: int,
    ) -> None:
        if threads != self._threads:
            _environment.preload(["threadpoolctl"])
            _environment.loaded_thread_pools(len(sys.modules))
        _flush_output()
        gc.freeze()  # a collection in a worker would otherwise copy every page of the preloaded modules
        launcher = os.getpid()
        # Until the child has dropped our handlers, a signal would make it stop its siblings.
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        try:
            pid = os.fork()
        except OSError as error:
            pid = -1
            _tell(status, f"could not be started: {error}")
        if pid == 0:
            try:
                status.close()
                self._leave_launcher(launcher, env, threads)
                self._run_worker(channel.detach(), number, tracker)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        if pid > 0:
            self._statuses[pid] = status
            self._selector.register(status, selectors.EVENT_READ, pid)
            _tell(status, pid)
        else:
            status.close()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)

    def _leave_launcher(self, launcher: int, env: dict[str, str], threads: int) -> None:
        signal.set_wakeup_fd(-1)
        for number in (*_STOP_SIGNALS, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
        for end in (self._control, *self._statuses.values()):
            end.close()
        os.close(self._wakeup)
        os.close(self._wakeup_writer)
        os.setsid()
        _process.die_with(launcher)
        _process.adopt_orphans()
        if threads != self._threads:
            _environment.limit_threads(threads)
        os.environ.update(env)

    def _run_worker(self, channel: int, number: int, tracker: list[int]) -> None:
        if self._can_fork:
            _environment.reseed()
            run_worker(self._settings, channel, number, tracker, self._learn_imports)
        for descriptor in (self._settings, channel, *tracker):
            os.set_inheritable(descriptor, True)
        command = _process.interpreter_command("run_worker", self._settings, channel, number, tracker, False)
        os.execv(sys.executable, command)

    def _reap(self) -> None:
        ended: list[tuple[socket.socket, int]] = []
        with contextlib.suppress(ChildProcessError):
            while (outcome := os.waitpid(-1, os.WNOHANG))[0]:
                if outcome[0] in self._statuses:
                    ended.append((self._statuses.pop(outcome[0]), os.waitstatus_to_exitcode(outcome[1])))
        if ended:
            # A living worker adopts its own orphans, so those that reach us belong to a dead one.
            _process.end_children(spared=self._started_by_imports.union(self._statuses))
        for status, exitcode in ended:
            with contextlib.suppress(KeyError):
                self._selector.unregister(status)
            _tell(status, exitcode)
            status.close()

    def _stop(self, *_: object) -> NoReturn:
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        for pid in self._statuses:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        _process.end_children(spared=())
        os._exit(0)


def run_worker(
    settings: int, descriptor: int, number: int, tracker: list[int], learn_imports: bool
) -> NoReturn:
    parentage, logging = _process.read_settings(settings)
    for_multiprocessing.become_child(Parentage(*parentage), number, tracker)
    _logging.set_up(logging)
    os.close(settings)
    _children.receive_scripts()
    signal.signal(signal.SIGINT, _do_nothing)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # a worker that is killed loses no finished line
    end = adopt_socket(descriptor)
    os.register_at_fork(after_in_child=end.close)  # a task's children must not hide the worker's death
    channel = Channel(end, _environment.ImportWatcher() if learn_imports else _do_nothing)
    exitcode = 0
    try:
        target, args = channel.receive()
        target(channel, *args)
    except (EOFError, BrokenPipeError, ConnectionResetError):
        pass  # dismissed, or the parent is gone
    except SystemExit as request:
        exitcode = request.code if isinstance(request.code, int) else int(request.code is not None)
    except BaseException:
        traceback.print_exc()
        exitcode = 1
    try:
        # What the interpreter does at exit, short of tearing down every preloaded module.
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        _flush_output()
    finally:
        os._exit(exitcode)


def _tell(status: socket.socket, value: int | str) -> None:
    with contextlib.suppress(OSError):
        status.send(marshal.dumps(value), socket.MSG_NOSIGNAL)


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def _do_nothing(*_: object) -> None:
    pass
