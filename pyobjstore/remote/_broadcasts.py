"""What an origin keeps for each large object that is being fetched."""

from __future__ import annotations

import threading
import time
from typing import Any

from pyobjstore import Ref
from pyobjstore.remote import _wire
from pyobjstore.remote._swarm import Swarm

# An answer with digests covers as much as all before it, within these bounds. So the first comes soon.
_DIGESTED_BYTES_MIN, _DIGESTED_BYTES_MAX = 32 << 20, 1 << 30


class Broadcast:
    """It does not keep the object alive."""

    def __init__(self, nbytes: int) -> None:
        self.swarm = Swarm(nbytes)
        self._digests = bytearray()
        self._digesting = threading.Lock()

    def digests(self, ref: Ref[Any], first: int) -> bytes:
        """Those of some blocks from this one on. None are computed until someone reads from a relay."""
        block = _wire.block_bytes(ref.nbytes)
        start = first * block
        end = min(ref.nbytes, start + min(max(start, _DIGESTED_BYTES_MIN), _DIGESTED_BYTES_MAX))
        if self._digested_blocks * block < end:
            with self._digesting:
                frame = memoryview(ref.frame())
                for offset in range(self._digested_blocks * block, end, block):
                    self._digests += _wire.digest(frame[offset : offset + block])
        return bytes(self._digests[first * _wire.DIGEST_BYTES :])

    @property
    def _digested_blocks(self) -> int:
        return len(self._digests) // _wire.DIGEST_BYTES


class Broadcasts:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_object: dict[tuple[str, int], Broadcast] = {}  # the longest unused first

    def check_in(self, identity: tuple[str, int], nbytes: int, news: _wire.CheckIn) -> _wire.Directions:
        with self._lock:
            now = time.monotonic()
            broadcast = self._by_object.pop(identity, None) or Broadcast(nbytes)
            while (oldest := next(iter(self._by_object), None)) and self._by_object[oldest].swarm.is_over(
                now
            ):
                del self._by_object[oldest]
            self._by_object[identity] = broadcast
            return broadcast.swarm.check_in(news, now)

    def find(self, identity: tuple[str, int]) -> Broadcast | None:
        with self._lock:
            return self._by_object.get(identity)
