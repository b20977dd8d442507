"""A worker's standard output and error, sent to the log of the trial that it is running."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import io
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from pyobjstore.trials._folder.files import open_to_write

_FORWARD_SECONDS = 0.2
_MESSAGE_BYTES = 32 * 1024
_flush_c_streams = ctypes.CDLL(None).fflush


class _Stream(io.RawIOBase):
    def __init__(self, descriptor: int, write: Callable[[int, bytes], int]) -> None:
        self._descriptor = descriptor
        self._write = write

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def write(self, data: Any) -> int:
        return self._write(self._descriptor, bytes(data))


class Capture:
    """Points descriptors 1 and 2 at the trial's log, so native code and child processes are included.

    Where that file cannot be opened, they point at a nameless spool file, whose contents go to `forward`.
    A pipe would deadlock native code that prints while it holds the GIL.
    """

    def __init__(self, forward: Callable[[bytes], None]) -> None:
        self._forward = forward
        self._pid = os.getpid()
        self._originals = (os.dup(1), os.dup(2))
        self._spool: int | None = None
        self._offset = 0
        self._spooling = False
        self._lock = threading.RLock()
        # The same two objects for every trial, since logging handlers keep them.
        self._streams = [self._open_stream(1), self._open_stream(2)]

    def _open_stream(self, descriptor: int) -> io.TextIOWrapper:
        buffer = io.BufferedWriter(_Stream(descriptor, self._write))
        return io.TextIOWrapper(buffer, encoding="utf-8", errors="backslashreplace", line_buffering=True)

    @contextlib.contextmanager
    def to(self, path: str | None) -> Iterator[None]:
        self._redirect(path)
        sys.stdout, sys.stderr = self._streams
        try:
            yield
        finally:
            for stream in (sys.stdout, sys.stderr, *self._streams, sys.__stdout__, sys.__stderr__):
                with contextlib.suppress(AttributeError, OSError, ValueError):
                    stream.flush()  # type: ignore[union-attr]
            # A trial that closes or wraps a stream must not silence the next one.
            for index, stream in enumerate((sys.stdout, sys.stderr)):
                if stream is not self._streams[index] or stream.closed:
                    self._streams[index] = self._open_stream(index + 1)
            _flush_c_streams(None)
            os.dup2(self._originals[0], 1)
            os.dup2(self._originals[1], 2)
            with self._lock:
                self._drain()
                if self._spool is not None and self._offset:
                    os.ftruncate(self._spool, 0)
                self._spooling, self._offset = False, 0

    def _redirect(self, path: str | None) -> None:
        try:
            log = None if path is None else open_to_write(path, os.O_APPEND)
        except OSError:
            log = None  # the driver reports it, and retries
        target = self._open_spool() if log is None else log
        os.dup2(target, 1)
        os.dup2(target, 2)
        if log is not None:
            os.close(log)
        self._spooling = log is None

    def _open_spool(self) -> int:
        if self._spool is None:
            import tempfile  # here, as it would slow the start of every worker

            with tempfile.TemporaryFile() as nameless:
                self._spool = os.dup(nameless.fileno())
            fcntl.fcntl(self._spool, fcntl.F_SETFL, os.O_APPEND)
            # Without this thread, native output waits for the next print.
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=self._keep_draining, name="trial-output", daemon=True).start()
        return self._spool

    def _write(self, descriptor: int, data: bytes) -> int:
        in_worker = os.getpid() == self._pid
        try:
            count = os.write(descriptor, data)
        except OSError:  # a full disk must not make print() fail the trial
            if in_worker:
                self._forward(data[:_MESSAGE_BYTES])
            return min(len(data), _MESSAGE_BYTES)
        if self._spooling and in_worker:
            self._drain()
        return count

    def _drain(self) -> None:
        with self._lock:
            while self._spooling and self._spool is not None:
                data = os.pread(self._spool, _MESSAGE_BYTES, self._offset)
                if not data:
                    return
                self._offset += len(data)
                self._forward(data)

    def _keep_draining(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                time.sleep(_FORWARD_SECONDS)
                self._drain()
