"""Text and JSON output."""

from __future__ import annotations

import io
import json
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from rich.cells import cell_len

from pyobjstore.text import printable

ROWS_SHOWN = 20


class Answer(NamedTuple):
    data: Any
    lines: Iterable[str]
    """A generator here costs nothing when JSON is asked for."""
    failed: bool = False

    def print(self, *, as_json: bool) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        if as_json:
            print(json.dumps(_finite(self.data), default=str))
        else:
            sys.stdout.writelines(f"{printable(line)}\n" for line in self.lines)
        sys.stdout.flush()


def table(header: Sequence[str], rows: Iterable[Sequence[object]], numeric: Iterable[str] = ()) -> list[str]:
    """One whole line a row, which grep needs. rich's tables wrap, and take minutes over a large store."""
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    to_right = [title in numeric for title in header]

    def padded(cell: str, width: int, right: bool) -> str:
        padding = " " * (width - cell_len(cell))
        return padding + cell if right else cell + padding

    return ["  ".join(map(padded, line, widths, to_right)).rstrip() for line in lines]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def left_out(total: int, shown: int, noun: str) -> list[str]:
    return [f"... and {counted(total - shown, f'more {noun}')}; --all shows them"] if total > shown else []


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
