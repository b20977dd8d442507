"""The origin's side: a Flight server that gives an object to whoever shows its grant."""

from __future__ import annotations

import atexit
import contextlib
import ipaddress
import os
import re
import secrets
import socket
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import flight

from pyobjstore import Error, InvalidArgumentError, ObjectNotFoundError, Ref, StoreError, job_store, origins
from pyobjstore.remote import _client, _wire
from pyobjstore.remote._wire import Description

_Path = str | os.PathLike[str]

_SCHEMA = pa.schema([pa.field("frame", pa.uint8(), nullable=False)])
_TOKEN_MAX = 400
_GRACE_SECONDS = 0.002
_CLOSE_SECONDS = 0.5
_TCP_LISTENING = "0A"

_running: set[Server] = set()


def serve(
    host: str, port: int = 0, *, advertise: str | None = None, tls: tuple[_Path, _Path] | None = None
) -> Server:
    """Lets other machines get the Refs that this job pickles from now on, until the server is closed.

    `advertise` is the "host" or "host:port" by which they reach it, if that is not where it listens.
    `tls` is the paths of a PEM certificate and its key.
    """
    return Server(host, port, advertise, tls)


class Server:
    """What `serve` returns. It runs until `close()` or the end of its process."""

    def __init__(self, host: str, port: int, advertise: str | None, tls: tuple[_Path, _Path] | None) -> None:
        host, port = _checked_host(host), _checked_port(port)
        public_host, public_port = _public_address(host, advertise)
        certificates = None if tls is None else [_read_certificate(tls)]
        _client.claim_grpc()
        try:
            service = _Service(_wire.location(host, port, tls is not None), tls_certificates=certificates)
        except pa.ArrowException as error:
            raise StoreError(
                f"cannot listen on {host}, port {port}: the address must be one of this machine's, "
                f"and the port free{', and tls a matching PEM certificate and key' if tls else ''}"
            ) from error
        self._service: _Service | None = service
        self._closing = threading.Lock()
        self.host = public_host
        """The name or address that Refs carry."""
        self.port: int = service.port
        """The port on which it listens."""
        self._endpoint = service.endpoint = origins.Endpoint(
            public_host, public_port or self.port, tls is not None, secrets.token_bytes(32)
        )
        self._store = job_store()
        self._announcement = origins.announce(self._store, self._endpoint)
        _running.add(self)

    def token(self, ref: Ref[Any]) -> str:
        """`ref.token`, but naming this server even if the job has an older one."""
        return _signed(ref, self._endpoint)

    def close(self) -> None:
        """Stops listening, and cuts the transfers that are under way. Copies elsewhere stay valid."""
        with self._closing:
            service, self._service = self._service, None
        if service is None:
            return
        _running.discard(self)
        service.endpoint = None
        try:
            origins.withdraw(self._store, self._announcement)
        finally:
            # Flight stops listening at once, but then waits for every client, even one that has stalled.
            ending = threading.Thread(target=service.shutdown, name="pyobjstore-close", daemon=True)
            try:
                ending.start()
            except RuntimeError:  # Python 3.12 starts no thread at exit
                _cut_connections(self.port)
                service.shutdown()
            else:
                ending.join(_GRACE_SECONDS)
                if ending.is_alive():
                    _cut_connections(self.port)
                    ending.join(_CLOSE_SECONDS)

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Server {_wire.address(self.host, self.port)}{'' if self._service else ', closed'}>"


class _Service(flight.FlightServerBase):  # type: ignore[misc]
    endpoint: origins.Endpoint | None = None  # None while it starts, and once it is closed

    def do_action(self, context: Any, action: Any) -> list[bytes]:
        tokens = action.body.to_pybytes().split(b"\n", _wire.TOKENS_MAX - 1)
        # Only a request for one object gets a whole batch, which bounds the size of the answer.
        enclosed_bytes = _wire.BATCH_BYTES if len(tokens) == 1 else _wire.SMALL_BYTES
        return [_wire.pack([self._describe(action.type, token, enclosed_bytes) for token in tokens])]

    def _describe(self, verb: str, token: bytes, enclosed_bytes: int) -> Description:
        ref, endpoint = self._admit(token, redeem=verb == _wire.REDEEM)
        try:
            if verb == _wire.TICKET:
                return Description(ref.nbytes, ticket=origins.decode(ref._token_with_ticket()).ticket)
            if verb != _wire.DESCRIBE:
                return Description(ref.nbytes, ref.mutable)
            children = tuple(_signed(child, endpoint) for child in ref.refs())
            # While they wait for its children, several processes of a machine may ask for one object.
            is_enclosed = ref.nbytes <= (_wire.SMALL_BYTES if children else enclosed_bytes)
            return Description(ref.nbytes, ref.mutable, children, bytes(ref.frame()) if is_enclosed else None)
        except ObjectNotFoundError:
            return Description()
        except Error as error:
            raise flight.FlightServerError(str(error)) from None

    def do_get(self, context: Any, request: Any) -> Any:
        ref, _ = self._admit(request.ticket)  # Flight's word for a request's bytes
        try:
            return flight.GeneratorStream(_SCHEMA, self._batches(pa.py_buffer(ref.frame())))
        except Error as error:
            raise flight.FlightServerError(str(error)) from None

    def _batches(self, frame: Any) -> Iterator[tuple[Any, bytes]]:
        for offset in range(0, frame.size, _wire.BATCH_BYTES):
            if self.endpoint is None:
                raise flight.FlightUnavailableError("the server was closed")
            part = frame.slice(offset, min(_wire.BATCH_BYTES, frame.size - offset))
            column = pa.Array.from_buffers(pa.uint8(), part.size, [None, part])
            yield pa.RecordBatch.from_arrays([column], schema=_SCHEMA), _wire.checksum(part, offset)

    def _admit(self, request: bytes, *, redeem: bool = False) -> tuple[Ref[Any], origins.Endpoint]:
        """Nothing is looked up before the grant is verified, and nothing is ever fetched for a client."""
        if (endpoint := self.endpoint) is None:
            raise flight.FlightUnavailableError("the server was closed")
        with contextlib.suppress(ValueError):
            if len(request) <= _TOKEN_MAX and endpoint.has_signed(token := origins.decode(request.decode())):
                local = origins.Token(token.address, token.object_id, token.nbytes, token.ticket * redeem)
                return Ref.from_token(origins.encode(local)), endpoint
        raise flight.FlightUnauthorizedError("this server did not issue that Ref")


def _cut_connections(port: int) -> None:
    """Ends the connections that this process has accepted on the port. Flight has no call for it."""
    accepted = set()
    for table in Path("/proc/self/net").glob("tcp*"):
        for fields in map(str.split, table.read_text().splitlines()):
            if fields[1].endswith(f":{port:04X}") and fields[3] != _TCP_LISTENING:
                accepted.add(f"socket:[{fields[9]}]")
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if os.readlink(descriptor) in accepted:
                with socket.socket(fileno=os.dup(int(descriptor.name))) as connection:
                    connection.shutdown(socket.SHUT_RDWR)


def _signed(ref: Ref[Any], endpoint: origins.Endpoint) -> str:
    token = origins.decode(ref.token)
    return origins.encode(endpoint.sign(token) if token.is_from_here else token)


def _checked_host(host: object) -> str:
    if isinstance(host, str) and len(host) <= origins.HOST_MAX:
        with contextlib.suppress(ValueError):
            return str(ipaddress.IPv6Address(host.removeprefix("[").removesuffix("]").replace("%", "?")))
        if re.fullmatch(r"[A-Za-z0-9_.-]+", host):
            return host
    raise InvalidArgumentError(
        f"{host!r:.100} is not a host: give an IP address or a name of at most {origins.HOST_MAX} "
        'characters, such as "10.0.0.5", with no scheme or port'
    )


def _checked_port(port: object) -> int:
    if type(port) is not int or not 0 <= port < 1 << 16:
        raise InvalidArgumentError(f"a port is a number from 0 (any free one) to 65535, not {port!r:.60}")
    return port


def _public_address(host: str, advertise: str | None) -> tuple[str, int]:
    if advertise is None:
        return _checked_host(socket.gethostname()) if host in ("0.0.0.0", "::") else host, 0
    with_port = isinstance(advertise, str) and re.fullmatch(r"([^:]+|\[.+\]):(\d+)", advertise)
    if with_port:
        return _checked_host(with_port[1]), _checked_port(int(with_port[2]))
    return _checked_host(advertise), 0


def _read_certificate(tls: tuple[_Path, _Path]) -> tuple[bytes, bytes]:
    try:
        certificate, key = tls
        return Path(certificate).read_bytes(), Path(key).read_bytes()
    except OSError as error:
        raise InvalidArgumentError(f"cannot read the TLS certificate and key: {error.strerror}") from None
    except (TypeError, ValueError):
        raise InvalidArgumentError("tls must be two paths: (certificate file, key file)") from None


@atexit.register
def _close_all() -> None:
    for server in list(_running):
        server.close()


def _disown_all() -> None:
    """A forked child's Refs still name the server, but it is the parent's to close."""
    while _running:
        server = _running.pop()
        _wire.abandon(server._service)
        server._service, server._closing = None, threading.Lock()


os.register_at_fork(after_in_child=_disown_all)
