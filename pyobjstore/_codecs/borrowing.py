"""Decides which parts of a new frame stay where they already are in the store.

A buffer is always found in the object whose memory it lies in, so one that is handed from value to value
keeps its first home, and no chain forms.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from pyobjstore._codecs.frames import ALIGNMENT
from pyobjstore._system import handle


class Found(NamedTuple):
    offset: int
    nbytes: int
    number: int  # of the part


def choose(store: Any, parts: Sequence[Any], lasting: bool) -> dict[Any, list[Found]]:
    """For each home, as a Ref that holds nothing, the parts to borrow from it."""
    by_home: dict[tuple[int, int], list[Found]] = defaultdict(list)
    for number, part in enumerate(parts):
        if located := store._locate(part):
            home, home_nbytes, offset = located
            # What get returns is aligned. A task gets a slice as its caller had it.
            if not (lasting and offset % ALIGNMENT):
                by_home[home, home_nbytes].append(Found(offset, part.nbytes, number))

    chosen = {}
    for (home, home_nbytes), found in by_home.items():
        # Or a small object could keep a large one alive.
        least = home_nbytes / 2 if lasting else 1
        found = _apart(found)
        # Asked last, since an allocation that was asked copies each page that is written from then on.
        if _nbytes(found) >= least:
            found = [each for each in found if store._may_borrow(parts[each.number])]
        if _nbytes(found) >= least:
            chosen[handle.empty_ref(store._connection, home, home_nbytes)] = found
    return chosen if sum(map(_nbytes, chosen.values())) > handle.COPY_MAX else {}


def _apart(found: list[Found]) -> list[Found]:
    """Without those that overlap another. They come back on one mapping, and would share their writes."""
    kept: list[Found] = []
    for each in sorted(found, key=lambda each: (each.offset, -each.nbytes)):
        if not kept or each.offset >= kept[-1].offset + kept[-1].nbytes:
            kept.append(each)
    return kept


def _nbytes(found: list[Found]) -> int:
    return sum(each.nbytes for each in found)
