"""A Flight server. It gives an object to whoever shows its grant, and passes one on for a permit."""

from __future__ import annotations

import atexit
import contextlib
import ipaddress
import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import flight

from pyobjstore import Error, InvalidArgumentError, ObjectNotFoundError, Ref, StoreError, job_store, origins
from pyobjstore._system import checks
from pyobjstore.remote import _client, _relay, _wire
from pyobjstore.remote._broadcasts import Broadcast, Broadcasts
from pyobjstore.remote._copies import copy_of
from pyobjstore.remote._wire import Description

_Path = str | os.PathLike[str]

_SCHEMA = pa.schema([pa.field("frame", pa.uint8(), nullable=False)])
_TOKEN_MAX = 400
_BATCH_SECONDS = 0.01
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

    def __init__(self, *args: Any, **options: Any) -> None:
        self._broadcasts = Broadcasts()
        super().__init__(*args, **options)

    def do_action(self, context: Any, action: Any) -> list[bytes]:
        request = action.body.to_pybytes()
        try:
            if action.type in (_wire.CHECK_IN, _wire.DIGESTS):
                return [_wire.pack(self._guide(action.type, *request.partition(b"\n")[::2]))]
            room, descriptions = _wire.BATCH_BYTES, []
            for token in request.split(b"\n", _wire.TOKENS_MAX - 1):
                descriptions.append(self._describe(action.type, token, room))
                room -= len(descriptions[-1].frame or b"")
            return [_wire.pack(descriptions)]
        except (Error, ValueError, TypeError) as error:
            raise flight.FlightServerError(str(error)) from None

    def _describe(self, verb: str, token: bytes, room: int) -> Description:
        ref, endpoint = _local_ref(self._admit(token), redeem=verb == _wire.REDEEM), self._open_endpoint()
        try:
            if verb == _wire.TICKET:
                return Description(ref.nbytes, ticket=origins.decode(ref._token_with_ticket()).ticket)
            if verb != _wire.DESCRIBE:
                return Description(ref.nbytes, ref.mutable)
            found = ref._children()
            if found and found[-1]._is_home:  # then only its own bytes are read, under a token of their own
                found.append(ref := ref._as_home())
            children = tuple(_signed(child, endpoint) for child in found)
            # A frame with children comes along only if it is small: while those are being fetched, other
            # processes of that machine may ask for it too.
            is_enclosed = ref.nbytes <= (min(_wire.SMALL_BYTES, room) if children else room)
            return Description(ref.nbytes, ref.mutable, children, bytes(ref.frame()) if is_enclosed else None)
        except ObjectNotFoundError:
            return Description()

    def _guide(self, verb: str, text: bytes, packed: bytes) -> Any:
        """The answers that a fetch needs in order to read from relays."""
        token, argument = self._admit(text), _wire.unpack(packed)
        if verb == _wire.DIGESTS:
            broadcast = self._broadcasts.find(_key(token)) or Broadcast(token.nbytes)
            return broadcast.digests(_local_ref(token), checks.whole_number(argument, "a block's number", 0))
        news = _wire.CheckIn.parse(argument)
        news = news._replace(received=checks.whole_number(news.received, "received", 0, token.nbytes))
        return self._broadcasts.check_in(_key(token), token.nbytes, news)

    def do_get(self, context: Any, request: Any) -> Any:
        # "Ticket" is Flight's word for a request's bytes.
        right, is_permit, offset = _wire.parse_read_request(request.ticket)
        if is_permit:
            if (blocks := _relay.blocks_for(right, offset, self._open_endpoint(), copy_of)) is None:
                raise flight.FlightUnauthorizedError("this server did not issue that permit")
            return flight.GeneratorStream(_SCHEMA, self._relayed_batches(blocks))
        token = self._admit(right)
        try:
            frame = pa.py_buffer(_local_ref(token).frame())
        except Error as error:
            raise flight.FlightServerError(str(error)) from None
        return flight.GeneratorStream(_SCHEMA, self._batches(frame, offset))

    def _batches(self, frame: Any, offset: int) -> Iterator[tuple[Any, bytes]]:
        """Large batches cost the least, but on a slow link they would keep a chain of relays waiting."""
        block = _wire.block_bytes(frame.size)
        size = block if frame.size > _wire.BATCH_BYTES else frame.size
        while offset < frame.size:
            part, started = frame.slice(offset, min(size, frame.size - offset)), time.monotonic()
            yield self._batch(part), _wire.checksum(part, offset)
            offset += part.size
            was_quick = time.monotonic() - started < _BATCH_SECONDS
            size = min(2 * size, _wire.BATCH_BYTES) if was_quick else max(size // 2, block)

    def _relayed_batches(self, blocks: Iterator[Any]) -> Iterator[Any]:
        try:
            for block in blocks:
                yield self._batch(pa.py_buffer(block))
        except Error:
            raise flight.FlightUnavailableError("this relay no longer has the object") from None

    def _batch(self, part: Any) -> Any:
        self._open_endpoint()
        column = pa.Array.from_buffers(pa.uint8(), part.size, [None, part])
        return pa.RecordBatch.from_arrays([column], schema=_SCHEMA)

    def _admit(self, request: bytes) -> origins.Token:
        """Nothing is looked up before the grant is verified, and nothing is ever fetched for a client."""
        endpoint = self._open_endpoint()
        with contextlib.suppress(ValueError):
            if len(request) <= _TOKEN_MAX and endpoint.has_signed(token := origins.decode(request.decode())):
                return token
        raise flight.FlightUnauthorizedError("this server did not issue that Ref")

    def _open_endpoint(self) -> origins.Endpoint:
        if (endpoint := self.endpoint) is None:
            raise flight.FlightUnavailableError("the server was closed")
        return endpoint


def _local_ref(token: origins.Token, *, redeem: bool = False) -> Ref[Any]:
    local = origins.Token(token.address, token.object_id, token.nbytes, token.ticket * redeem)
    return Ref.from_token(origins.encode(local))


def _key(token: origins.Token) -> tuple[str, int]:
    """Names the token's object. `token.identity` would not do, since the grant does not cover it."""
    return token.address.store_id, token.object_id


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
