"""JSON Lines files that are being appended to, or whose writer was killed in mid-line."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable
from typing import Any, TypeVar

from pyobjstore.errors import ExperimentError

T = TypeVar("T")
_encode = json.JSONEncoder(check_circular=False).encode


def encode_line(value: dict[str, Any]) -> bytes:
    return (_encode(value) + "\n").encode()


def field(record: dict[str, Any], name: str, kind: Any) -> Any:
    """Raises TypeError or KeyError unless it has this type. A field that may be None may be absent."""
    if not isinstance(record, dict):
        raise TypeError(f"{record!r:.40} is not a JSON object")
    value = record.get(name) if isinstance(None, kind) else record[name]
    if not isinstance(value, kind) or (isinstance(value, bool) and isinstance(0, kind)):
        raise TypeError(f"{name!r} cannot be {value!r:.40}")
    return value


def read_lines(path: str, parse: Callable[[dict[str, Any]], T]) -> list[T]:
    """A last line that was cut short does not count. A missing file has no lines."""
    parsed = []
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), open(path, "rb") as file:
        for number, line in enumerate((line for run in file for line in run.splitlines(keepends=True)), 1):
            if not _is_whole(line):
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


def _is_whole(line: bytes) -> bool:
    """An editor may leave off the last newline. No object that was cut short is valid JSON."""
    if not line.endswith((b"\n", b"\r")):
        try:
            json.loads(line)
        except ValueError:
            return False
    return True


def prepare_to_append(path: str) -> None:
    """Remove a last line that was cut short, or end one that lacks only its newline."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), open(path, "rb+") as file:
        if file.seek(0, os.SEEK_END) and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
            file.seek(0)
            last = file.read().splitlines(keepends=True)[-1]
            if _is_whole(last):
                file.write(b"\n")
            else:
                file.truncate(file.tell() - len(last))
