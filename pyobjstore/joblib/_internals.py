"""joblib's private names. Its documented interface for backends leaves these out."""

from __future__ import annotations

from typing import Any

from joblib._parallel_backends import AutoBatchingMixin, FallbackToBackend

__all__ = ["AutoBatchingMixin", "Call", "FallbackToBackend", "calls_in", "drop_unsent_batches", "has_failed"]

Call = tuple[Any, tuple[Any, ...], dict[str, Any]]


def calls_in(batch: Any) -> list[Call]:
    """The function and arguments of each task in what Parallel hands to a backend's `submit`."""
    calls: list[Call] = batch.items
    return calls


def has_failed(parallel: Any) -> bool:
    """Whether a task of its present call has raised, or the iterable of its tasks."""
    return bool(parallel._aborting)


def drop_unsent_batches(parallel: Any) -> None:
    """joblib keeps those of a call that failed, and would add their results to the next call's."""
    while not parallel._ready_batches.empty():
        parallel._ready_batches.get()
