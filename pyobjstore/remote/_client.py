"""Connections, and the short calls to an origin. Each waits PYOBJSTORE_TIMEOUT seconds at most."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import flight

from pyobjstore import InvalidArgumentError, StoreError, origins
from pyobjstore._system import checks
from pyobjstore.errors import TransferError
from pyobjstore.remote import _wire
from pyobjstore.remote._wire import Description

_DEFAULT_TIMEOUT = 10.0
_LATE_SECONDS = 0.1
_CLIENTS_MAX = 128
_CHANNEL_OPTIONS = [
    # A proxy from the environment is for the way out of a cluster, and must not see grants.
    ("grpc.enable_http_proxy", 0),
    # A fixed window bounds what waits in this process. gRPC's own grows for as long as the reader lags.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 8 << 20),
    ("grpc.http2.max_frame_size", 2 * _wire.BATCH_BYTES),
]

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
    request = "\n".join(map(origins.encode, tokens)).encode()
    return [Description(*fields) for fields in _act(action, tokens[0], request, timeout())]


def call(action: str, token: origins.Token, argument: Any, seconds: float | None = None) -> Any:
    request = origins.encode(token).encode() + b"\n" + _wire.pack(argument)
    return _act(action, token, request, seconds or timeout())


def _act(action: str, token: origins.Token, request: bytes, seconds: float, retries: int = 2) -> Any:
    assert token.source is not None
    options, deadline = flight.FlightCallOptions(timeout=seconds), time.monotonic() + seconds
    try:
        with connected(token.source.host, token.source.port, token.source.tls) as client:
            replies = client.do_action(flight.Action(action, request), options)
            return _wire.unpack(b"".join(reply.body for reply in replies))
    except TransferError as error:
        # A timeout that is noticed late is no fault of the server: this process was stopped, or another
        # thread kept the GIL, while the answer waited.
        is_late = time.monotonic() > deadline + _LATE_SECONDS
        if not (retries and is_late and isinstance(error.__cause__, flight.FlightTimedOutError)):
            raise failure(token, error) from None
    return _act(action, token, request, seconds, retries - 1)


@contextlib.contextmanager
def connected(host: str, port: int, tls: bool) -> Iterator[Any]:
    """A client for this server. Whatever goes wrong with it becomes a TransferError."""
    claim_grpc()
    authority = os.environ.get("PYOBJSTORE_TLS_CA") if tls else None
    key = (host, port, tls, authority)
    client = _clients.pop(key, None)
    roots = None if client else _read_authority(authority)
    try:
        client = client or flight.FlightClient(
            _wire.location(host, port, tls), tls_root_certs=roots, generic_options=_CHANNEL_OPTIONS
        )
        _clients[key] = client  # last, as the most recently used
        for oldest in list(_clients)[:-_CLIENTS_MAX]:
            _clients.pop(oldest, None)
        yield client
    except flight.FlightCancelledError as error:  # by this process, so the connection is good
        raise TransferError(str(error)) from error
    except (pa.ArrowException, OSError) as error:
        _clients.pop(key, None)  # gRPC would back off, and fail even once the server is there again
        raise TransferError(str(error)) from error


def failure(token: origins.Token, error: TransferError) -> TransferError:
    """The error for the user, when the trouble is with the token's own server."""
    source = token.source
    assert source is not None
    start = f"cannot fetch this Ref's object from {_wire.address(source.host, source.port)}"
    if isinstance(error.__cause__, flight.FlightUnauthorizedError):
        return TransferError(
            f"{start}: the server there did not issue it. A Ref is good only while its own server runs"
        )
    if isinstance(error.__cause__, flight.FlightTimedOutError):
        cause = f"no answer within {timeout():g} s (PYOBJSTORE_TIMEOUT)"
    else:
        cause = str(error).partition(". gRPC client debug")[0].partition(". Detail:")[0][:400]
    trust = ", and that PYOBJSTORE_TLS_CA names the authority that certified that host" if source.tls else ""
    return TransferError(
        f"{start}: {cause}. No part of it was kept. Check that its job is still running and serving, "
        f"and that this machine can reach that address{trust}"
    )


def _read_authority(path: str | None) -> bytes | None:
    try:
        return Path(path).read_bytes() if path else None
    except OSError as error:
        raise InvalidArgumentError(f"cannot read PYOBJSTORE_TLS_CA={path!r}: {error.strerror}") from None


def timeout() -> float:
    setting: Any = os.environ.get("PYOBJSTORE_TIMEOUT") or _DEFAULT_TIMEOUT
    with contextlib.suppress(ValueError):
        setting = float(setting)
    return checks.seconds(setting, "PYOBJSTORE_TIMEOUT")


def _forget_clients() -> None:
    global _clients
    if _clients:
        _wire.abandon(_clients)
    _clients = {}


os.register_at_fork(after_in_child=_forget_clients)
