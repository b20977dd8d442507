"""The calls to an origin. Each ends within PYOBJSTORE_TIMEOUT seconds of the last sign of life."""

from __future__ import annotations

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import flight

from pyobjstore import FrameDraft, InvalidArgumentError, StoreError, origins
from pyobjstore.errors import TransferError
from pyobjstore.remote import _wire
from pyobjstore.remote._bar import Bar
from pyobjstore.remote._wire import Description

_DEFAULT_TIMEOUT = 10.0
_CLIENTS_MAX = 128
_WATCH_SECONDS = 0.1
_CHANNEL_OPTIONS = [
    # A proxy from the environment is for the way out of a cluster, and must not see grants.
    ("grpc.enable_http_proxy", 0),
    # A fixed window bounds what waits in this process. gRPC's own grows for as long as the reader lags.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 8 << 20),
    ("grpc.http2.max_frame_size", 2 * _wire.BATCH_BYTES),
]
_HEAP_KEPT_BYTES = 16 << 20

_clients: dict[tuple[Any, ...], Any] = {}
_grpc_owner: int | None = None


def is_usable() -> bool:
    """False in a fork of a process that had started gRPC, whose threads and poller it cannot share."""
    return _grpc_owner in (None, os.getpid())


def claim_grpc() -> None:
    global _grpc_owner
    if not is_usable():
        raise StoreError(
            "this process was forked from one that had already served or fetched, and gRPC does not survive "
            'a fork. Serve in the parent, which covers the whole job, or use the "spawn" start method'
        )
    _grpc_owner = os.getpid()


def ask(action: str, *tokens: origins.Token) -> list[Description]:
    """The tokens all name one server."""
    request = flight.Action(action, "\n".join(map(origins.encode, tokens)).encode())
    options = flight.FlightCallOptions(timeout=_timeout())
    with _connected(tokens[0]) as client:
        return _wire.unpack(b"".join(reply.body for reply in client.do_action(request, options)))


def read(token: origins.Token, draft: FrameDraft) -> None:
    """Fills the draft with the object's verified bytes, or raises."""
    # Allocating and freeing one large block makes glibc keep twice as much free memory from then on. Else
    # it returns gRPC's buffers to the kernel after each batch, and faulting them in again costs 40%.
    np.empty(_HEAP_KEPT_BYTES, np.uint8)
    with _connected(token) as client, contextlib.closing(Bar(draft.nbytes)) as bar:
        _Download(client, token, draft).wait(bar.show)


class _Download:
    """Flight has deadlines only for whole calls. So a thread reads, and the caller watches its progress."""

    def __init__(self, client: Any, token: origins.Token, draft: FrameDraft) -> None:
        self._reader: Any = None
        self._received = 0
        self._cancelled = False
        self._error: BaseException | None = None
        self._thread = threading.Thread(
            target=self._run, args=(client, token, draft), name="pyobjstore-fetch", daemon=True
        )

    def wait(self, show: Callable[[int], None]) -> None:
        limit, seen, seen_at = _timeout(), 0, time.monotonic()
        try:
            self._thread.start()
            while self._thread.is_alive():
                if seen != self._received:
                    seen, seen_at = self._received, time.monotonic()
                elif time.monotonic() - seen_at > limit:
                    raise TransferError(f"it sent nothing for {limit:g} s, after {seen:,} bytes")
                show(seen)
                self._thread.join(_WATCH_SECONDS)
        except BaseException:
            self._cancelled = True
            if self._reader is not None:
                self._reader.cancel()
            raise
        if self._error is not None:
            raise self._error

    def _run(self, client: Any, token: origins.Token, draft: FrameDraft) -> None:
        try:
            self._reader = client.do_get(flight.Ticket(origins.encode(token)))
            while self._received < draft.nbytes and not self._cancelled:
                batch, expected = self._reader.read_chunk()
                data = batch.column(0).buffers()[1].slice(0, batch.num_rows)
                _wire.verify(data, expected.to_pybytes(), self._received)
                draft.write(self._received, data)
                self._received += data.size
        except StopIteration:
            self._error = TransferError(f"it ended after {self._received:,} of {draft.nbytes:,} bytes")
        except (AttributeError, IndexError):
            self._error = TransferError("a batch was corrupted on the way")
        except BaseException as error:
            self._error = error
        finally:
            if self._reader is not None:
                self._reader.cancel()


@contextlib.contextmanager
def _connected(token: origins.Token) -> Iterator[Any]:
    """A client for the token's server, and an explanation for whatever goes wrong with it."""
    source = token.source
    assert source is not None
    claim_grpc()
    authority = os.environ.get("PYOBJSTORE_TLS_CA") if source.tls else None
    key = (source.host, source.port, source.tls, authority)
    roots = None if key in _clients else _read_authority(authority)
    try:
        client = _clients.pop(key, None) or flight.FlightClient(
            _wire.location(*key[:3]), tls_root_certs=roots, generic_options=_CHANNEL_OPTIONS
        )
        _clients[key] = client  # last, as the most recently used
        for oldest in list(_clients)[:-_CLIENTS_MAX]:
            _clients.pop(oldest, None)
        yield client
    except (pa.ArrowException, OSError) as error:
        _clients.pop(key, None)  # gRPC would back off, and fail even once the server is there again
        raise TransferError(_explain(error, source)) from None


def _explain(error: Exception, source: origins.Source) -> str:
    start = f"cannot fetch this Ref's object from {_wire.address(source.host, source.port)}"
    if isinstance(error, flight.FlightUnauthorizedError):
        return f"{start}: the server there did not issue it. A Ref is good only while its own server runs"
    if isinstance(error, flight.FlightTimedOutError):
        cause = f"no answer within {_timeout():g} s (PYOBJSTORE_TIMEOUT)"
    else:
        cause = str(error).partition(". gRPC client debug")[0].partition(". Detail:")[0][:400]
    trust = ", and that PYOBJSTORE_TLS_CA names the authority that certified that host" if source.tls else ""
    return (
        f"{start}: {cause}. No part of it was kept. Check that its job is still running and serving, "
        f"and that this machine can reach that address{trust}"
    )


def _read_authority(path: str | None) -> bytes | None:
    try:
        return Path(path).read_bytes() if path else None
    except OSError as error:
        raise InvalidArgumentError(f"cannot read PYOBJSTORE_TLS_CA={path!r}: {error.strerror}") from None


def _timeout() -> float:
    setting = os.environ.get("PYOBJSTORE_TIMEOUT") or _DEFAULT_TIMEOUT
    with contextlib.suppress(ValueError):
        if 0 < float(setting) < math.inf:
            return float(setting)
    raise InvalidArgumentError(f"PYOBJSTORE_TIMEOUT must be a number of seconds above 0, not {setting!r}")


def _forget_clients() -> None:
    global _clients
    if _clients:
        _wire.abandon(_clients)
    _clients = {}


os.register_at_fork(after_in_child=_forget_clients)
