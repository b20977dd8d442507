"""Users' text, such as names and configs, made safe for a terminal and laid out for one."""

import os
import sys
import threading
from collections.abc import Container, Sequence


def printable(value: object) -> str:
    """Text that cannot move the cursor or change the terminal's state. Line breaks are escaped too."""
    text = str(value)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def can_redraw() -> bool:
    """Whether stderr can have a live display. Only the main thread gets one, since two would garble."""
    if threading.current_thread() is not threading.main_thread():
        return False
    try:
        return sys.stderr.isatty() and os.environ.get("TERM") not in ("dumb", "unknown")
    except (AttributeError, ValueError):
        return False


def width_of(text: str) -> int:
    """In a terminal's cells, of which a character takes none, one or two."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def shorten(text: str, width: int) -> str:
    """A path loses its start, and other text its end."""
    if width_of(text) <= width:
        return text
    is_path = text.startswith("/")
    kept = text[3 - width :] if is_path else text[: width - 3]
    while width_of(kept) > width - 3:
        kept = kept[1:] if is_path else kept[:-1]
    return f"...{kept}" if is_path else f"{kept}..."


def aligned(rows: Sequence[Sequence[str]], right: Container[int] = ()) -> list[str]:
    """A line for each row, with the columns lined up. Those numbered in `right` are padded on the left."""
    columns = []
    for index, column in enumerate(zip(*rows, strict=True)):
        widths = list(map(width_of, column))
        widest, pad = max(widths), str.rjust if index in right else str.ljust
        columns.append(
            [pad(cell, len(cell) + widest - width) for cell, width in zip(column, widths, strict=True)]
        )
    return ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]
