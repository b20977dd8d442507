"""Picks the bytes of one storage that its views need.

Views that overlap must still overlap afterwards, and bytes that no view uses should be left behind.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import combinations
from operator import mul
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

# Proving views disjoint takes a test for each pair, and each test is a bounded search.
_MAX_INTERLEAVED_VIEWS = 256
_MAX_OVERLAP_WORK: Any = 100_000
_ANY_ADDRESS = 4096


class View(NamedTuple):
    """Items of a storage. `start` and `end` count bytes; `strides` count items, as in torch."""

    start: int
    end: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    @classmethod
    def of(cls, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> View:
        if 0 in strides:
            # An expanded axis repeats one item.
            shape = tuple(n if step else min(n, 1) for n, step in zip(shape, strides, strict=True))
        last = offset + sum(map(mul, shape, strides)) - sum(strides)
        return cls(offset * itemsize, (last + 1) * itemsize, shape, strides, itemsize)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @property
    def byte_strides(self) -> tuple[int, ...]:
        return tuple(step * self.itemsize for step in self.strides)

    def interface(self, address: int) -> dict[str, Any]:
        """numpy's array interface for these items, in a storage at `address`."""
        return {
            "version": 3,
            "data": (address + self.start, True),
            "typestr": f"|V{self.itemsize}",
            "shape": self.shape,
            "strides": self.byte_strides,
        }


# What to store, in C order, and for each view its byte offset and its strides in that.
Part = tuple[View, dict[View, tuple[int, tuple[int, ...]]]]


def pack_views(views: list[View]) -> Iterator[Part]:
    """The parts of a storage to keep. Views without items are in none."""
    if len(views) == 1 and 0 < (span := (only := views[0]).end - only.start) <= only.nbytes:  # most tensors
        yield View(only.start, only.end, (span,), (1,), 1), {only: (0, only.strides)}
        return
    for run in _touching_runs(views):
        span = max(view.end for view in run) - run[0].start
        if sum(view.nbytes for view in run) < span and _are_disjoint(run):
            yield from map(_compact, run)
        else:
            yield _whole_span(run)


def _touching_runs(views: list[View]) -> Iterator[list[View]]:
    run: list[View] = []
    end = 0
    for view in sorted({view for view in views if view.nbytes}):
        if run and view.start > end:
            yield run
            run = []
        run.append(view)
        end = max(end, view.end)
    if run:
        yield run


def _are_disjoint(views: list[View]) -> bool:
    if len(views) > _MAX_INTERLEAVED_VIEWS:
        return False
    # numpy only does arithmetic on these addresses.
    arrays = [np.asarray(SimpleNamespace(__array_interface__=v.interface(_ANY_ADDRESS))) for v in views]
    try:
        return not any(np.shares_memory(a, b, _MAX_OVERLAP_WORK) for a, b in combinations(arrays, 2))
    except np.exceptions.TooHardError:
        return False


def _whole_span(views: list[View]) -> Part:
    # Every view must begin a whole number of its items from the start.
    start = views[0].start - views[0].start % max(view.itemsize for view in views)
    end = max(view.end for view in views)
    members = {view: (view.start - start, view.strides) for view in views}
    return View(start, end, (end - start,), (1,), 1), members


def _compact(view: View) -> Part:
    axes = sorted(range(len(view.shape)), key=lambda axis: -view.strides[axis])
    strides, step = list(view.strides), 1
    for axis in reversed(axes):
        if strides[axis]:
            strides[axis] = step
            step *= view.shape[axis]
    shape = tuple(view.shape[axis] for axis in axes)
    ordered = view._replace(shape=shape, strides=tuple(view.strides[axis] for axis in axes))
    return ordered, {view: (0, tuple(strides))}
