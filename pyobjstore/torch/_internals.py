"""All the private names of torch that this package uses. tests/torch_parts fails when they change."""

from __future__ import annotations

import copy
import datetime
from typing import Any, Protocol

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

__all__ = ["ExceptionWrapper", "collate_tensor_fn", "default_collate_fn_map"]


class Context(Protocol):
    """A multiprocessing context for one iterator."""

    def release(self) -> None:
        """Called once the workers have ended."""


class LoaderWithContext(torch.utils.data.DataLoader):  # type: ignore[misc]
    """A DataLoader that gives each iterator a context of its own, and leaves its attributes as they were
    given: Lightning reads them to build the loader again."""

    def _new_context(self) -> Context:
        raise NotImplementedError

    def _get_iterator(self) -> Any:
        if not self.num_workers:
            return super()._get_iterator()
        self.check_worker_number_rationality()
        settings = copy.copy(self)
        settings.multiprocessing_context = self._new_context()
        return _Iterator(settings)


class _Iterator(_MultiProcessingDataLoaderIter):  # type: ignore[misc]
    def __init__(self, loader: Any) -> None:
        self._context: Context = loader.multiprocessing_context
        super().__init__(loader)

    def _shutdown_workers(self) -> None:
        super()._shutdown_workers()
        if self._shutdown:  # not while Python exits, when torch leaves the workers running
            self._context.release()


def timeout_of(process_group: Any) -> datetime.timedelta:
    """How long the process group waits for a late rank."""
    options = getattr(process_group._get_backend(torch.device("cpu")), "options", None)  # MPI has none
    timeout: datetime.timedelta = options._timeout if options else torch.distributed.default_pg_timeout
    return timeout


def key_value_store_of(process_group: Any) -> Any:
    """Where the ranks of the process group told each other their addresses."""
    return torch.distributed.distributed_c10d._get_process_group_store(process_group)
