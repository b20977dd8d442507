"""Writing files so that trouble with the disk delays a record but never ends a run."""

from __future__ import annotations

import contextlib
import io
import os
import time
from collections.abc import Callable
from typing import Any

import pyobjstore
from pyobjstore._system import atomic_files, lazy

_RETRY_SECONDS = 0.5
_CHUNK_BYTES = 16 << 20
_FLUSH_BYTES = 64 << 20


class Cancelled(BaseException):
    """Ends a thread that writes, from inside its work."""


def open_to_write(path: str, flags: int) -> int:
    flags |= os.O_WRONLY | os.O_CREAT
    try:
        return os.open(path, flags, 0o666)
    except FileNotFoundError:
        try:
            os.mkdir(os.path.dirname(path))  # much quicker than makedirs, and each trial needs one
        except OSError:
            os.makedirs(os.path.dirname(path), exist_ok=True)
        return os.open(path, flags, 0o666)


def whole_file(path: str) -> contextlib.AbstractContextManager[int]:
    """A descriptor for a file that appears at `path` complete or not at all. Makes its folder too."""
    if not os.path.isdir(folder := os.path.dirname(path)):
        os.makedirs(folder, exist_ok=True)
    return atomic_files.whole_file(path)


def write_whole(path: str, data: bytes | bytearray) -> None:
    with whole_file(path) as descriptor:
        _drain(descriptor, bytearray(data))


def _write(path: str, flags: int, data: bytearray) -> None:
    descriptor = open_to_write(path, flags)
    try:
        _drain(descriptor, data)
    finally:
        os.close(descriptor)


def _drain(descriptor: int, data: bytearray) -> None:
    """If this fails, `data` is left with exactly what was not written."""
    while data:
        del data[: os.write(descriptor, data)]


class _ChunkedStream(io.RawIOBase):
    """Writes in pieces, between which a signal or a cancellation can act."""

    def __init__(self, descriptor: int, check: Callable[[], None]) -> None:
        self._descriptor = descriptor
        self._check = check
        self._unflushed = 0

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        with memoryview(data) as view, view.cast("B") as octets:
            written = 0
            while written < len(octets):
                self._check()
                count = os.write(self._descriptor, octets[written : written + _CHUNK_BYTES])
                written += count
                self._unflushed += count
                if self._unflushed >= _FLUSH_BYTES:  # one long flush at the end would outlast a signal
                    os.fdatasync(self._descriptor)
                    self._unflushed = 0
            return written


def save_object(
    ref: pyobjstore.Ref[Any],
    path: str,
    check: Callable[[], None] = lambda: None,
    save_apart: Callable[[pyobjstore.Ref[Any]], str] | None = None,
) -> None:
    """Save durably. `check` is called often, and raises to abandon the file.

    `save_apart` saves bytes that the object shares with others in a file of their own, and gives its path.
    """
    with whole_file(path) as descriptor:
        stream: Any = _ChunkedStream(descriptor, check)
        if save_apart is None:
            pyobjstore.save(ref, stream)
        else:
            lazy.module("pyobjstore.datasets._files").save_with_homes_apart(ref, stream, save_apart)
        os.fsync(descriptor)
        check()


class Writer:
    """The one owner of the small files. It keeps no file open, and keeps what it cannot write for later."""

    def __init__(self, warn: Callable[[str], None], written: Callable[[str], None]) -> None:
        self._warn = warn
        self._written = written
        self._pending: dict[str, tuple[bool, bytearray]] = {}  # by path: whether to append, and what
        self._failed: dict[str, tuple[bool, bytearray]] = {}
        self._retry_at = 0.0

    @property
    def has_failed(self) -> bool:
        return bool(self._failed)

    def append(self, path: str, data: bytes, *, limit: int | None = None) -> None:
        """With `limit`, data is dropped while more than that many bytes cannot be written."""
        entry = self._failed.get(path) or self._pending.setdefault(path, (True, bytearray()))
        if limit is None or len(entry[1]) <= limit:
            entry[1].extend(data)

    def replace(self, path: str, data: bytes) -> None:
        (self._failed if path in self._failed else self._pending)[path] = (False, bytearray(data))

    def flush(self) -> None:
        if self._failed and time.monotonic() >= self._retry_at:
            self._retry()
        if self._pending:
            self._write_all(self._pending)

    def finish(self) -> list[str]:
        """Try everything once more, and name the files that still lack something."""
        self._retry()
        self._write_all(self._pending)
        return list(self._failed)

    def _retry(self) -> None:
        started = time.monotonic()
        entries, self._failed = self._failed, {}
        self._write_all(entries)
        now = time.monotonic()
        self._retry_at = now + max(_RETRY_SECONDS, 20 * (now - started))

    def _write_all(self, entries: dict[str, tuple[bool, bytearray]]) -> None:
        for path, (appends, data) in entries.items():
            try:
                # _write removes what it has written, so a replacement, which must start again, gets a copy.
                _write(path, os.O_APPEND if appends else os.O_TRUNC, data if appends else data.copy())
            except OSError as error:
                self._failed[path] = (appends, data)
                self._warn(f"Cannot write a record or log ({error.strerror}). The run goes on, and retries.")
            else:
                self._written(path)
        entries.clear()
