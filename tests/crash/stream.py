"""The storm's queue, with books outside the store that show what became of each message."""

import mmap

import numpy as np

import pyobjstore
from tests.crash import payloads

_WORKERS_MAX = 1 << 20
_PER_WORKER = 1 << 32
_TIMEOUT = 0.0005


def _shared_zeros(count, dtype):
    size = count * np.dtype(dtype).itemsize
    return np.frombuffer(mmap.mmap(-1, size), dtype)


class Stream:
    """A worker inherits this by a fork. A message's seed gives its producer and its place in line."""

    def __init__(self, store):
        self._queue = pyobjstore.Queue(64, store)
        # For each worker: the puts and the gets that returned, and whether it is in the middle of either.
        self._books = _shared_zeros(
            _WORKERS_MAX, [(field, "i8") for field in ("put", "got", "putting", "getting")]
        )
        self._worker = 0
        self._last_seen = {}

    def expect_worker(self):
        self._worker += 1

    def put(self, length):
        own = self._books[self._worker]
        message = payloads.make(self._worker * _PER_WORKER + int(own["put"]), length)
        own["putting"] = True
        try:
            self._queue.put(message, timeout=_TIMEOUT)
            own["put"] += 1
        finally:
            own["putting"] = False

    def get(self):
        own = self._books[self._worker]
        own["getting"] = True
        try:
            message = self._queue.get(timeout=_TIMEOUT)
            own["got"] += 1
        finally:
            own["getting"] = False
        producer, place = divmod(payloads.seed_of(message), _PER_WORKER)
        assert place > self._last_seen.get(producer, -1), "a message came twice, or out of order"
        self._last_seen[producer] = place

    def finish(self):
        """Takes what is left, once all workers are dead. Returns how many messages were put, and lost."""
        self.expect_worker()
        while not self._queue.empty():
            self.get()
        del self._queue
        books = self._books[: self._worker + 1]
        put, got, putting, getting = (int(books[field].sum()) for field in books.dtype.names)
        assert got <= put + putting, "a message came twice"
        assert put - got <= getting, "a message was lost, though no consumer died with it"
        return put, max(put - got, 0)
