"""What an origin keeps for each large object that is being fetched."""

from __future__ import annotations

import threading
import time
from itertools import takewhile
from typing import Any

from pyobjstore import Ref
from pyobjstore.remote import _wire
from pyobjstore.remote._swarm import Swarm

# Each answer covers as many bytes as all before it, within these bounds, so that the first comes soon.
_DIGESTED_BYTES_MIN, _DIGESTED_BYTES_MAX = 32 << 20, 1 << 30


class Broadcast:
    """Who is fetching one object, and the digests of its blocks. It does not keep the object alive."""

    def __init__(self, nbytes: int) -> None:
        self.swarm = Swarm(nbytes)
        self._digests = bytearray()
        self._digesting = threading.Lock()

    def digests(self, ref: Ref[Any], first: int) -> bytes:
        """The digests of some blocks from number `first` on. Only a relay's readers ask for them."""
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
            for old in list(takewhile(lambda key: self._by_object[key].swarm.is_over(now), self._by_object)):
                del self._by_object[old]
            self._by_object[identity] = broadcast
            return broadcast.swarm.check_in(news, now)

    def find(self, identity: tuple[str, int]) -> Broadcast | None:
        with self._lock:
            return self._by_object.get(identity)
