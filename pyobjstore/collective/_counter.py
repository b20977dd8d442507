"""A count in shared memory that any number of processes add to. It has no lock for one of them to die in."""

from __future__ import annotations

from typing import Any

from pyobjstore.collective._native import ffi, lib

_COUNTS = ffi.typeof("uint64_t[]")


def add_within(counts: Any, amount: int, limit: int) -> bool:
    """Adds to `counts[0]`, a uint64, unless that would take it above `limit`. It never goes below zero."""
    return bool(lib.counter_add_within(ffi.from_buffer(_COUNTS, counts, True), amount, limit))
