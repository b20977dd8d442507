"""One object's bytes, from the origin or from the relays that it names.

Flight has deadlines only for whole calls. So a thread reads, while the caller watches it, checks in with
the origin, and replaces the thread when the source changes. A new source goes on from the last verified
batch. Trouble with a relay is reported to the origin, and only trouble with the origin is an error.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
from typing import Any

import numpy as np
from pyarrow import flight

from pyobjstore import FrameDraft, origins
from pyobjstore.errors import TransferError
from pyobjstore.remote import _client, _relay, _wire
from pyobjstore.remote._bar import Bar
from pyobjstore.remote._relay import Arrival
from pyobjstore.remote._wire import CheckIn, Directions, Relay

_WATCH_SECONDS = 0.1
_CHECK_IN_SECONDS = 1.0  # a routine one is given up after that, since the transfer can do without it
_RELAY_SILENCE_SECONDS = 1.0  # or a tenth of PYOBJSTORE_TIMEOUT, if that is longer
_HEAP_KEPT_BYTES = 16 << 20


def download(token: origins.Token, draft: FrameDraft) -> None:
    """Fills the draft with the object's verified bytes and seals it, or raises."""
    # Allocating and freeing one large block makes glibc keep twice as much free memory from then on. Else
    # it returns gRPC's buffers to the kernel after each batch, and faulting them in again costs 40%.
    np.empty(_HEAP_KEPT_BYTES, np.uint8)
    arrival, is_large = Arrival(draft), draft.nbytes > _wire.BATCH_BYTES
    with (
        _relay.offered(arrival, token) if is_large else contextlib.nullcontext() as offer,
        contextlib.closing(Bar(draft.nbytes)) as bar,
    ):
        fetch = _Download(token, arrival, offer, bar)
        fetch.run(fetch.check_in() if is_large else None)
        draft.seal()  # before the offer ends, so that readers always find one or the other
    if is_large:
        with contextlib.suppress(TransferError):
            fetch.check_in(seconds=_CHECK_IN_SECONDS)


class _Download:
    def __init__(self, token: origins.Token, arrival: Arrival, offer: Relay | None, bar: Bar) -> None:
        self._token = token
        self._arrival = arrival
        self._offer = offer
        self._bar = bar
        self._digests = _Digests(token)
        self._timeout = _client.timeout()
        self._check_in_at = math.inf
        self._answered_at = time.monotonic()

    def run(self, relay: Relay | None) -> None:
        while self._arrival.received < self._arrival.nbytes:
            with contextlib.closing(_Stream(self._token, relay, self._arrival, self._digests)) as stream:
                try:
                    relay = self._watch(stream)
                    continue
                except TransferError as error:
                    if relay is None:
                        raise _client.failure(self._token, error) from None
            if self._digests.error is not None:
                raise self._digests.error
            relay = self.check_in(failed=relay)

    def check_in(self, failed: Relay | None = None, seconds: float | None = None) -> Relay | None:
        """Gives the source to read from: None is the origin."""
        news = CheckIn(self._arrival.fetch, self._offer, self._arrival.received, failed)
        directions = Directions.parse(_client.call(_wire.CHECK_IN, self._token, news, seconds))
        self._answered_at = time.monotonic()
        self._check_in_at = self._answered_at + directions.seconds
        return directions.relay

    def _watch(self, stream: _Stream) -> Relay | None:
        """Returns when the object is whole, or with another source."""
        relay = stream.relay
        patience = self._timeout if relay is None else max(_RELAY_SILENCE_SECONDS, self._timeout / 10)
        silence, looked_at = 0.0, time.monotonic()
        while not stream.wait(min(_WATCH_SECONDS, max(self._check_in_at - time.monotonic(), 0.01))):
            now, received = time.monotonic(), self._arrival.received
            # One long gap between looks proves nothing: this process was stopped, or a thread kept the GIL.
            silence += min(now - looked_at, patience / 3)
            silence, looked_at = max(0.0, min(silence, now - stream.listening_since)), now
            # A relay may rightly have nothing for long, but only while the origin knows of it.
            if silence > patience or (
                relay and now - max(stream.advanced_at, self._answered_at) > self._timeout
            ):
                raise TransferError(f"it sent nothing for {patience:g} s, after {received:,} bytes")
            self._bar.show(received)
            if now >= self._check_in_at:
                self._check_in_at = now + _CHECK_IN_SECONDS
                with contextlib.suppress(TransferError):
                    if (source := self.check_in(seconds=_CHECK_IN_SECONDS)) != relay:
                        return source
        return relay


class _Stream:
    """A thread that reads from one source."""

    def __init__(
        self, token: origins.Token, relay: Relay | None, arrival: Arrival, digests: _Digests
    ) -> None:
        self.relay = relay
        self.listening_since = self.advanced_at = time.monotonic()
        self._token = token
        self._arrival: Arrival | None = arrival  # None once the stream is closed
        self._digests = digests
        self._reader: Any = None
        self._appending = threading.Lock()
        self._error: BaseException | None = None
        self._thread = threading.Thread(
            target=self._run, args=(arrival.received, arrival.nbytes), name="pyobjstore-fetch", daemon=True
        )
        if relay is not None:
            digests.start()
        self._thread.start()

    def wait(self, seconds: float) -> bool:
        """Whether the object is whole. Raises what went wrong."""
        self._thread.join(seconds)
        has_ended = not self._thread.is_alive()
        if has_ended and self._error is not None:
            raise self._error
        return has_ended

    def close(self) -> None:
        """Once this returns, the thread writes nothing more to the arrival."""
        # An error's traceback leads back here. That cycle must not keep the object until the next collection.
        with self._appending:
            self._arrival = self._error = None
        if self._reader is not None:
            self._reader.cancel()

    def _run(self, offset: int, nbytes: int) -> None:
        server, origin = self.relay or self._token.source, self._token.source
        assert server is not None and origin is not None
        request = _wire.read_request(self.relay.permit if self.relay else self._token, offset)
        try:
            with _client.connected(server.host, server.port, server.tls or origin.tls) as client:
                self._reader = client.do_get(flight.Ticket(request))
                while offset < nbytes and self._arrival is not None:
                    offset += self._read_batch(offset)
        except StopIteration:
            self._error = TransferError(f"it ended after {offset:,} of {nbytes:,} bytes")
        except (AttributeError, IndexError):
            self._error = TransferError("a batch was corrupted on the way")
        except BaseException as error:
            self._error = error
        finally:
            if self._reader is not None:
                self._reader.cancel()

    def _read_batch(self, offset: int) -> int:
        self.listening_since = time.monotonic()
        batch, checksum = self._reader.read_chunk()
        if self.relay is not None and not batch.num_rows:
            return 0
        self.listening_since = math.inf  # what follows is no fault of the source, however long it takes
        data = batch.column(0).buffers()[1].slice(0, batch.num_rows)
        if self.relay is None:
            _wire.verify(data, checksum.to_pybytes(), offset)
        else:
            self._digests.verify(data, offset)
        with self._appending:
            if self._arrival is not None:
                self._arrival.append(data)
        self.advanced_at = time.monotonic()
        return len(data)


class _Digests:
    """The origin's digests, which check a relay's blocks. A thread asks ahead, so that no block waits."""

    def __init__(self, token: origins.Token) -> None:
        self.error: Exception | None = None
        self._token = token
        self._block_bytes = _wire.block_bytes(token.nbytes)
        self._known = b""
        self._changed = threading.Condition()
        self._is_started = False

    def start(self) -> None:
        if not self._is_started:
            self._is_started = True
            threading.Thread(target=self._ask, name="pyobjstore-digests", daemon=True).start()

    def verify(self, block: Any, offset: int) -> None:
        start = offset // self._block_bytes * _wire.DIGEST_BYTES
        with self._changed:
            self._changed.wait_for(lambda: len(self._known) > start or self.error)
        if _wire.digest(block) != self._known[start : start + _wire.DIGEST_BYTES]:
            raise TransferError(f"the bytes from offset {offset:,} are not the origin's")

    def _ask(self) -> None:
        try:
            while (count := len(self._known) // _wire.DIGEST_BYTES) * self._block_bytes < self._token.nbytes:
                self._known += _client.call(_wire.DIGESTS, self._token, count)
                self._announce()
        except Exception as error:
            self.error = error
            self._announce()

    def _announce(self) -> None:
        with self._changed:
            self._changed.notify_all()
