"""Writes and reads the bytes of a saved file, and keeps their checksum.

Bytes are hashed a block at a time, while the block is in the cache. The checksum is the sum of the
blocks' hashes, each seeded with its position, so threads can read blocks in any order.
"""

from __future__ import annotations

import contextlib
import io
import os
import struct
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO

from xxhash import xxh3_64_intdigest

import pyobjstore
from pyobjstore.errors import InvalidArgumentError, StoreError

BLOCK_BYTES = 512 << 10
_CHECKSUM = struct.Struct("<Q")
_CRC = struct.Struct("<I")
# Smaller blocks are collected, to spare the stream a call for each.
_COLLECT_BYTES = 32 << 10
_BYTES_PER_THREAD = 4 << 20
_MAX_THREADS = 8


class Writer:
    """Call `flush` at the end."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._collected = bytearray()
        self._position = self._sum = 0

    def write(self, data: bytes | memoryview, *, may_change: bool = False) -> None:
        """With `may_change`, others may write to `data` between its hash and its write."""
        for start in range(0, len(data), BLOCK_BYTES):
            block = data[start : start + BLOCK_BYTES]
            if may_change:
                block = bytes(block)
            self._sum += xxh3_64_intdigest(block, self._position)
            self._position += len(block)
            if len(self._collected) + len(block) < _COLLECT_BYTES:
                self._collected += block
            else:
                self.flush()
                self._write_all(block)

    def write_joined(self, buffers: Iterable[bytes | memoryview]) -> None:
        """Like `write` of them all joined. Only a block that spans two is copied."""
        begun = bytearray()
        for buffer in buffers:
            head = -len(begun) % BLOCK_BYTES
            begun += buffer[:head]
            if len(buffer) > head:
                tail = len(buffer) - (len(buffer) - head) % BLOCK_BYTES
                self.write(bytes(begun))
                self.write(buffer[head:tail])
                begun = bytearray(buffer[tail:])
        self.write(bytes(begun))

    def write_checksum(self) -> None:
        self._collected += _CHECKSUM.pack(self._sum % 2**64)
        self._position += _CHECKSUM.size

    def flush(self) -> None:
        self._write_all(bytes(self._collected))
        self._collected.clear()

    def _write_all(self, data: bytes | memoryview) -> None:
        while data:
            written: int | None = self._stream.write(data)
            if written is None and isinstance(self._stream, io.RawIOBase):
                raise InvalidArgumentError("save needs a blocking stream")
            data = b"" if written is None else data[written:]


class Reader:
    """Reads exact counts of bytes, in the same steps as they were written."""

    _layout = _CHECKSUM

    def __init__(self, stream: IO[bytes], label: str, start: bytes, path: str | None, version: int) -> None:
        """`start` was read already. With `path`, `stream` is a file that `load` opened itself."""
        self._stream = stream
        self._label = label
        self.path = path
        self.version = version
        self._position = self._sum = 0
        self._add(start)

    def read(self, nbytes: int) -> bytes:
        if nbytes > BLOCK_BYTES:
            return b"".join(map(self.read, _block_sizes(nbytes)))
        block = self._read_exactly(nbytes)
        self._add(block)
        return block

    def read_into(self, draft: pyobjstore.FrameDraft) -> None:
        if draft.nbytes >= 2 * _BYTES_PER_THREAD and (threads := self._threads_for(draft.nbytes)) > 1:
            self._read_in_parallel(draft, threads)
            return
        for offset in range(0, draft.nbytes, BLOCK_BYTES):
            draft.write(offset, self.read(min(BLOCK_BYTES, draft.nbytes - offset)))

    def verify_checksum(self) -> None:
        (stored,) = self._layout.unpack(self._read_exactly(self._layout.size))
        self._position += self._layout.size
        if stored != self._sum % 2**64:
            raise self.corrupted()

    def corrupted(self) -> StoreError:
        return StoreError(
            f"{self._label} is corrupted within its first {self._position} bytes; use another copy"
        )

    def _truncated(self, length: int) -> StoreError:
        return StoreError(f"{self._label} is truncated: it ends after {length} bytes")

    def _add(self, block: bytes) -> None:
        self._sum += xxh3_64_intdigest(block, self._position)
        self._position += len(block)

    def _read_exactly(self, nbytes: int) -> bytes:
        block = read_up_to(self._stream, nbytes)
        if len(block) < nbytes:
            raise self._truncated(self._position + len(block))
        return block

    def _threads_for(self, nbytes: int) -> int:
        if self.path is None:
            return 1
        # A pipe has no size, and a truncated file should not be given memory for what it lacks.
        if os.fstat(self._stream.fileno()).st_size < self._position + nbytes:
            return 1
        return min(nbytes // _BYTES_PER_THREAD, len(os.sched_getaffinity(0)), _MAX_THREADS)

    def _read_in_parallel(self, draft: pyobjstore.FrameDraft, threads: int) -> None:
        descriptor, start = self._stream.fileno(), self._stream.tell()

        def read_block(offset: int) -> int:
            block, nbytes = b"", min(BLOCK_BYTES, draft.nbytes - offset)
            while len(block) < nbytes:
                if not (part := os.pread(descriptor, nbytes - len(block), start + offset + len(block))):
                    raise self._truncated(start + offset + len(block))
                block += part
            # Not through lent memory: after Ctrl-C a thread can outlive the draft, and `write` refuses it.
            draft.write(offset, block)
            return xxh3_64_intdigest(block, self._position + offset)

        self._sum += sum(_map_in_threads(read_block, range(0, draft.nbytes, BLOCK_BYTES), threads))
        self._position += draft.nbytes
        self._stream.seek(start + draft.nbytes)


class Version1Reader(Reader):
    """The checksum of version 1 is a running CRC-32."""

    _layout = _CRC

    def _add(self, block: bytes) -> None:
        self._sum = zlib.crc32(block, self._sum)
        self._position += len(block)

    def _threads_for(self, nbytes: int) -> int:
        return 1


def read_up_to(stream: IO[bytes], nbytes: int) -> bytes:
    """Fewer bytes only at the end of the stream."""
    data = part = stream.read(nbytes)
    if part and len(part) < nbytes:
        collected = bytearray(part)
        while len(collected) < nbytes and (part := stream.read(nbytes - len(collected))):
            collected += part
        data = bytes(collected)
    if part is None:
        raise InvalidArgumentError("load needs a blocking stream")
    return data


def _map_in_threads(function: Callable[[int], int], items: Sequence[int], threads: int) -> list[int]:
    """The results, in any order. Unlike a ThreadPoolExecutor, this works while Python exits."""
    waiting = list(reversed(items))
    results: list[int] = []
    errors: list[BaseException] = []

    def work() -> None:
        try:
            while waiting:
                with contextlib.suppress(IndexError):  # another thread took the last one
                    results.append(function(waiting.pop()))
        except BaseException as error:
            errors.append(error)
            waiting.clear()

    helpers = []
    with contextlib.suppress(RuntimeError):  # no further thread can start
        for _ in range(threads - 1):
            (helper := threading.Thread(target=work)).start()
            helpers.append(helper)
    work()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors.pop()
    return results


def _block_sizes(nbytes: int) -> Iterator[int]:
    return (min(BLOCK_BYTES, nbytes - start) for start in range(0, nbytes, BLOCK_BYTES))
