"""What joblib's Parallel calls: configure, then for each call start_call, submit and stop_call."""

from __future__ import annotations

import contextlib
import copy
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import joblib

from pyobjstore import InvalidArgumentError
from pyobjstore.joblib import _batches
from pyobjstore.joblib._batches import LargeArrays, PackedBatch
from pyobjstore.joblib._internals import (
    AutoBatchingMixin,
    FallbackToBackend,
    calls_in,
    drop_unsent_batches,
    has_failed,
)
from pyobjstore.joblib._pool import Pool

_DEFAULTS = {"initializer": None, "initargs": (), "idle_worker_timeout": 300}  # loky's
# Parallel passes these to every backend.
_JOBLIBS_OPTIONS = {"max_nbytes", "temp_folder", "mmap_mode", "prefer", "require", "verbose", "context"}
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


class PyobjstoreBackend(AutoBatchingMixin, joblib.ParallelBackendBase):  # type: ignore[misc]
    supports_retrieve_callback = True
    supports_inner_max_num_threads = True

    parallel: Any = None
    _pool: Pool | None = None

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise InvalidArgumentError("n_jobs cannot be 0: give a number of workers, or -1 for one a core")
        return 1 if n_jobs is None else n_jobs if n_jobs > 0 else max(joblib.cpu_count() + 1 + n_jobs, 1)

    def configure(self, n_jobs: int = 1, parallel: Any = None, **options: Any) -> int:
        if parallel is not self.parallel:
            # parallel_config gives one backend to every Parallel in its block, and their calls may overlap.
            own = copy.copy(self)
            own.parallel = parallel
            raise FallbackToBackend(own)
        self._options = _DEFAULTS | self.backend_kwargs | options
        if unknown := self._options.keys() - _DEFAULTS.keys() - _JOBLIBS_OPTIONS:
            raise InvalidArgumentError(
                f"the pyobjstore backend has no option {min(unknown)!r}. It has {', '.join(_DEFAULTS)}"
            )
        self._workers = self.effective_n_jobs(n_jobs)
        return self._workers

    def start_call(self) -> None:
        drop_unsent_batches(self.parallel)
        self._arrays = LargeArrays(self._options["max_nbytes"])
        self._unfinished: dict[Future[Any], PackedBatch] = {}
        self._progress = threading.Event()
        setup = self._options["initializer"], tuple(self._options["initargs"])
        self._pool = Pool.join(self, self._workers, self._threads(), *setup)

    def _threads(self) -> int | None:
        asked = [int(text) for name in _THREAD_VARIABLES if (text := os.environ.get(name, "")).isdecimal()]
        return self.inner_max_num_threads or min(asked, default=0) or None

    def submit(self, func: Any, callback: Callable[[Future[Any]], None]) -> Future[Any]:
        try:
            assert self._pool is not None
            batch = PackedBatch(calls_in(func), self._arrays)
            future = self._pool.executor.submit(_run, self.nesting_level, *batch.arguments)
            self._unfinished[future] = batch
        except Exception as error:  # raised in another task's callback, it would leave Parallel waiting
            future = Future()
            future.set_exception(error)
        future.add_done_callback(callback)  # submits the next batch
        future.add_done_callback(self._note_done)
        return future

    def _note_done(self, future: Future[Any]) -> None:
        self._unfinished.pop(future, None)
        self._progress.set()

    @contextlib.contextmanager
    def retrieval_context(self) -> Iterator[None]:
        """Parallel looks for results every 10 ms. If it needs them all, waiting here spares that delay."""
        if not self.parallel.return_generator and self.parallel.timeout is None:
            while self._unfinished and not has_failed(self.parallel):
                self._progress.wait()
                self._progress.clear()
        yield

    def retrieve_result_callback(self, out: Future[Any]) -> Any:
        return out.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        if self._pool is not None:
            self._pool.abort()
            for future in list(self._unfinished):
                future.cancel()

    def stop_call(self) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            self._arrays.clear()
            pool.leave(self, self._options["idle_worker_timeout"])

    def terminate(self) -> None:
        self.reset_batch_stats()


def _run(nesting_level: int, *batch: Any) -> Any:
    """Runs in a worker. A task may ask for this backend by name, as it may for loky."""
    joblib.register_parallel_backend("pyobjstore", PyobjstoreBackend)
    backend, n_jobs = PyobjstoreBackend(nesting_level=nesting_level).get_nested_backend()
    with joblib.parallel_config(backend, n_jobs=n_jobs):
        return _batches.run(*batch)
