"""`map`'s chunks. A chunk saves messages and nothing else: each call in it is captured and run by itself."""

from __future__ import annotations

import concurrent.futures
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any

from pyobjstore import Error
from pyobjstore._tasks.executor._arguments import PackedCall, Packer, is_short_atom
from pyobjstore._tasks.executor._manager import open_reply
from pyobjstore._tasks.workers import Parcel


class ChunkMapper(concurrent.futures.Executor):
    """The standard library's `map` does the waiting, the cancelling and the `buffersize`."""

    def __init__(self, packer: Packer, send: Callable[[PackedCall | Error], Future[Any]]) -> None:
        self._packer = packer
        self._send = send

    def submit(self, _: Any, /, *args: Any, **__: Any) -> Future[Any]:
        return self._send(*args)

    def results(
        self, function: Any, calls: Iterator[tuple[Any, ...]], size: int, **options: Any
    ) -> Iterator[Any]:
        return self._opened(self.map(function, self._chunks(function, calls, size), **options))

    def _chunks(
        self, function: Any, calls: Iterator[tuple[Any, ...]], size: int
    ) -> Iterator[PackedCall | Error]:
        try:
            packed_function = self._packer.pack(function, (), {})
        except Error as error:
            yield from (error for _ in itertools.islice(calls, 1))
            return
        chunk: list[tuple[Any, ...] | PackedCall] = []
        for args in calls:
            try:
                chunk.append(args if all(map(is_short_atom, args)) else self._packer.pack(tuple, args, {}))
            except Error as error:
                yield from (self._packer.pack_chunk(packed_function, chunk), error)
                chunk = []
            if len(chunk) == size:
                yield self._packer.pack_chunk(packed_function, chunk)
                chunk = []
        if chunk:
            yield self._packer.pack_chunk(packed_function, chunk)

    def _opened(self, chunks: Iterable[list[Any]]) -> Iterator[Any]:
        """A method, so that the packer's definitions last until the results that name them are opened."""
        try:
            for outcome in itertools.chain.from_iterable(chunks):
                if type(outcome) is not Parcel:
                    yield pickle.loads(outcome[0]) if type(outcome) is tuple else outcome
                    continue
                succeeded, value = open_reply(outcome)
                if not succeeded:
                    raise value
                yield value
        finally:
            chunks.close()  # type: ignore[attr-defined]  # cancels the rest
