"""JSON Lines files that are being appended to, or whose writer was killed in mid-line."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable
from typing import Any, TypeVar

from pyobjstore.trials._errors import ExperimentError

T = TypeVar("T")
_encode = json.JSONEncoder(check_circular=False).encode


def encode_line(value: dict[str, Any]) -> bytes:
    return (_encode(value) + "\n").encode()


def read_lines(path: str, parse: Callable[[dict[str, Any]], T]) -> list[T]:
    """A line counts once it has its newline. A missing file has no lines."""
    parsed = []
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), open(path, "rb") as file:
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n"):
                break
            try:
                if line.strip():
                    parsed.append(parse(json.loads(line)))
            except (ValueError, LookupError, TypeError) as error:
                raise ExperimentError(
                    f"Line {number} of {path} is damaged ({type(error).__name__}: {error}). "
                    "Repair or remove that line."
                ) from None
    return parsed


def drop_unfinished_line(path: str) -> None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), open(path, "rb+") as file:
        if file.seek(0, os.SEEK_END) and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
            file.seek(0)
            file.truncate(file.read().rfind(b"\n") + 1)
