"""The Executor's public face."""

from __future__ import annotations

import concurrent.futures
import functools
import importlib.util
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from multiprocessing.context import BaseContext
from typing import Any, TypeVar

from pyobjstore import Error, InvalidArgumentError, job_store
from pyobjstore._system import checks
from pyobjstore._tasks.executor import _task
from pyobjstore._tasks.executor._arguments import PackedCall, Packer
from pyobjstore._tasks.executor._chunks import ChunkMapper
from pyobjstore._tasks.executor._manager import Manager
from pyobjstore._tasks.for_multiprocessing import Lender
from pyobjstore._tasks.workers import Launcher, default_threads
from pyobjstore.limits import cpu_count, parse_size

T = TypeVar("T")

_DEFAULT_QUEUED_BYTES = 1 << 30


class Executor(concurrent.futures.Executor):
    """A process pool whose large arguments and results pass through the store.

    A `Ref` argument arrives as its value. Lambdas and functions from a script or notebook work. A worker
    that crashes fails only its own task, with `WorkerDiedError`, and is replaced.

    Args:
        max_workers: By default, the cores that this process may use.
        initializer: Called with `initargs` in each new worker.
        mp_context: Its start method is the default for the workers' own children.
        max_tasks_per_child: Replace a worker after this many tasks.
        max_queued_bytes: `submit` waits while the arguments of unfinished tasks would exceed this, unless
            a worker has nothing to do. By default 1 GiB, or a quarter of the store if that is less.
        threads_per_worker: The limit for BLAS and OpenMP. By default, an equal share of the cores.
        preload: Modules to import once, before workers are forked.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        mp_context: BaseContext | None = None,
        max_tasks_per_child: int | None = None,
        max_queued_bytes: int | str | None = None,
        threads_per_worker: int | None = None,
        preload: Iterable[str] = (),
    ) -> None:
        self._max_workers = _positive("max_workers", max_workers) or cpu_count()  # Dask reads this name
        threads = _positive("threads_per_worker", threads_per_worker) or default_threads(self._max_workers)
        max_tasks = _positive("max_tasks_per_child", max_tasks_per_child)
        limit = None if max_queued_bytes is None else parse_size(max_queued_bytes)
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        modules = [_findable(name) for name in ([preload] if isinstance(preload, str) else preload)]
        self._packer = Packer()
        lender = Lender(may_fork=True)
        setup = (
            None
            if initializer is None
            else self._packer.pack_initializer(initializer, tuple(initargs), lender)
        )

        launcher = Launcher(
            [_task.__name__, *modules],
            threads=threads,
            start_method=None if mp_context is None else mp_context.get_start_method(),
            is_forked=lender.needs_fork,
        )
        max_bytes = functools.cache(lambda: _default_queued_bytes() if limit is None else limit)
        self._manager = Manager(
            launcher, modules, setup, self._max_workers, max_tasks, max_bytes, self._packer
        )
        self._packer.wait_for_room, self._packer.body_bytes = (
            self._manager.wait_for_room,
            self._manager.body_bytes,
        )
        weakref.finalize(self, self._manager.shut_down).atexit = False

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Run `fn(*args, **kwargs)` in a worker, with the arguments as they are now."""
        self._manager.check_open()
        try:
            call = self._packer.pack(fn, args, kwargs)
        except Error as error:
            return self._send(error)
        return self._manager.add(call)

    def _send(self, call: PackedCall | Error) -> Future[Any]:
        self._manager.check_open()
        if isinstance(call, PackedCall):
            return self._manager.add(call)
        # As in ProcessPoolExecutor, it is the future that reports an argument that cannot be sent.
        failed: Future[Any] = Future()
        failed.set_exception(_without_frames(call))
        return failed

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        **options: Any,
    ) -> Iterator[T]:
        """Like the built-in `map`, with `fn` as it is now. A worker is sent `chunksize` calls at a time."""
        size = checks.whole_number(chunksize, "chunksize", 1)
        calls = zip(*iterables, strict=False)
        return ChunkMapper(self._packer, self._send).results(fn, calls, size, timeout=timeout, **options)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._manager.shut_down(cancel=cancel_futures)
        if wait:
            self._manager.join()

    def terminate_workers(self) -> None:
        """Shut down without waiting: cancel the waiting tasks, and send each worker SIGTERM."""
        self._manager.shut_down(cancel=True, terminate=True)

    def kill_workers(self) -> None:
        """Shut down now: cancel the waiting tasks, and fail the running ones with `WorkerDiedError`."""
        self._manager.shut_down(cancel=True, kill=True)
        self._manager.join()

    def __repr__(self) -> str:
        return f"<Executor: {self._manager.summary()}>"

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None and issubclass(kind, KeyboardInterrupt):  # workers do not hear Ctrl-C
            self.kill_workers()
        else:
            self.shutdown()


def _positive(name: str, value: int | None) -> int | None:
    return None if value is None else checks.whole_number(value, name, 1)


def _findable(module: str) -> str:
    """Finding a submodule would import its package here, so the rest is checked in the workers."""
    if not isinstance(module, str) or not all(module.split(".")):
        raise InvalidArgumentError(f'preload takes names of modules, such as "torch.nn", not {module!r}')
    package = module.partition(".")[0]
    if package not in sys.modules and importlib.util.find_spec(package) is None:
        raise InvalidArgumentError(
            f"preload names {module!r}, but there is no module {package!r}. Correct it, or install it."
        )
    return module


def _default_queued_bytes() -> int:
    return min(_DEFAULT_QUEUED_BYTES, job_store().stats().capacity // 4)


def _without_frames(error: BaseException) -> BaseException:
    """Its frames would keep the parts of the call that were already stored."""
    cause: BaseException | None = error
    while cause is not None:
        cause = cause.with_traceback(None).__cause__
    return error
