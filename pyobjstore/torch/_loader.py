"""DataLoader: torch's own, with another way from the workers to the main process.

torch's iterator and its worker loop do all the sampling, seeding, ordering and pinning, and raise the
errors. They take their queues and processes from a multiprocessing context, so only that is replaced.
"""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable
from multiprocessing.context import BaseContext
from typing import Any, Generic, TypeVar

import torch

import pyobjstore
from pyobjstore.torch import _batches, _internals, _spawning

T_co = TypeVar("T_co", covariant=True)


class DataLoader(_internals.LoaderWithContext, Generic[T_co]):
    """`torch.utils.data.DataLoader`, with the same arguments and batches, which travel through the store."""

    def _new_context(self) -> _Context:
        return _Context(self.multiprocessing_context or multiprocessing.get_context())


class _Context(BaseContext):
    """Makes the queues and the workers of one iterator."""

    def __init__(self, chosen: Any) -> None:
        self._chosen = chosen
        self._store = pyobjstore.job_store()
        self._queues: list[_Queue] = []
        self._arrays = _spawning.Arrays(self._store)

    def Queue(self, maxsize: int = 0) -> Any:
        self._queues.append(_Queue(maxsize, self._store))
        return self._queues[-1]

    def Event(self) -> Any:
        return self._chosen.Event()

    def Process(self, target: Callable[..., None], args: tuple[Any, ...]) -> Any:
        arguments = _spawning.Arguments((self._store, target, args), self._arrays)
        return self._chosen.Process(target=_work, args=(arguments,))

    def release(self) -> None:
        """Frees unread batches now: a traceback may keep the iterator, and a forked process its queues."""
        self._arrays = _spawning.Arrays(self._store)
        while self._queues:
            self._queues.pop().shutdown(immediate=True)


def _work(arguments: _spawning.Arguments) -> None:
    store, worker_loop, args = arguments.values
    _batches.collate_into(store)
    worker_loop(*args)


class _Queue(pyobjstore.Queue[Any]):
    """Carries indexes to a worker, or batches from the workers. A batch comes as (its number, it)."""

    def put(self, value: Any, block: bool = True, timeout: float | None = None) -> None:
        try:
            super().put(_batches.message_for(value), block, timeout)
        except Exception:
            if torch.utils.data.get_worker_info() is None:
                raise
            error = _internals.ExceptionWrapper(where="while a DataLoader worker sent a batch")
            super().put(_batches.message_for((value[0], error)), block, timeout)

    def cancel_join_thread(self) -> None:
        """torch calls this and `close` for the thread and the pipe of a multiprocessing queue."""

    close = cancel_join_thread
