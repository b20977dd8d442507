"""Text and JSON output."""

from __future__ import annotations

import io
import json
import math
import os
import shutil
import sys
import textwrap
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from pyobjstore._system.text import aligned, printable, shorten, width_of

ROWS_SHOWN = 20
# Ids, sizes and dates are no wider, and so are never cut.
_NARROWEST_CUT = 16
_GAP = 2


class Answer(NamedTuple):
    data: Any
    lines: Iterable[str]
    """A generator here costs nothing when JSON is asked for."""
    failed: bool = False

    def print(self, *, as_json: bool) -> None:
        text = _as_json(self.data) if as_json else "\n".join(map(printable, self.lines))
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            print(text, flush=True)
        except OSError:
            # Or the interpreter's last flush would complain too.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise


def terminal_width() -> int | None:
    """None for a pipe or a file, whose reader wants lines whole."""
    return shutil.get_terminal_size().columns if sys.stdout and sys.stdout.isatty() else None


def table(
    header: Sequence[str], rows: Iterable[Sequence[object]], numeric: Collection[str] = ()
) -> list[str]:
    """In a pipe, one line a row, which grep needs. rich's tables take minutes over a large store."""
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    if room := terminal_width():
        widths = _fitted([max(map(width_of, column)) for column in zip(*cells, strict=True)], room)
        cells = [line for row in cells for line in _within(row, widths)]
    lines = aligned(cells, right={index for index, title in enumerate(header) if title in numeric})
    if dropped := len(header) - len(cells[0]):
        lines.append(f"... and {counted(dropped, 'more column')}; `| less -S` shows all")
    return lines


def _fitted(widths: list[int], room: int) -> list[int]:
    """Narrows the widest columns, and leaves out the last ones if that is not enough."""

    def capped(limit: int) -> list[int]:
        return [min(width, limit) for width in widths]

    def fits(limit: int) -> bool:
        return sum(capped(limit)) + _GAP * (len(widths) - 1) <= room

    while len(widths) > 1 and not fits(_NARROWEST_CUT):
        widths = widths[:-1]
    return capped(next(filter(fits, range(room, _NARROWEST_CUT, -1)), _NARROWEST_CUT))


def _within(row: list[str], widths: list[int]) -> Iterator[list[str]]:
    """The last column holds lists and messages, so it goes on in further lines where the others are cut."""
    line = list(map(shorten, row, widths))
    if len(row) > len(widths) or line[-1] == row[-1]:
        yield line
        return
    for piece in textwrap.wrap(row[-1], widths[-1], break_on_hyphens=False):
        yield [*line[:-1], piece]
        line = [""] * len(line)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def left_out(total: int, shown: int, noun: str) -> list[str]:
    return [f"... and {counted(total - shown, f'more {noun}')}; --all shows them"] if total > shown else []


def _as_json(data: Any) -> str:
    try:
        return json.dumps(data, default=str, allow_nan=False)
    except ValueError:
        return json.dumps(_finite(data), default=str)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
