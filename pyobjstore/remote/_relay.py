"""The relay's side: a machine that serves passes an object on while it is still arriving.

Only its maker can read a draft. If the job's server runs in another process than the fetch, it gets the
blocks through a Unix socket that the fetch opens. Once the copy is sealed, the server reads that.
"""

from __future__ import annotations

import contextlib
import hmac
import ipaddress
import os
import secrets
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from pyobjstore import Error, FrameDraft, Ref, origins
from pyobjstore.remote import _wire

_CopyOf = Callable[[origins.Token], Ref[Any] | None]

_FETCH_ID_BYTES = 16
_PEER = struct.Struct("iII")  # pid, user, group

_arrivals: dict[bytes, Arrival] = {}  # those of this process that are offered, by the id of their fetch
os.register_at_fork(after_in_child=_arrivals.clear)


class Arrival:
    """A draft that is filled from its start, and can be read as far as it is filled."""

    def __init__(self, draft: FrameDraft) -> None:
        self.fetch = secrets.token_bytes(_FETCH_ID_BYTES)
        self.nbytes = draft.nbytes
        self.received = 0
        self._draft = draft
        self._memory: memoryview | None = None
        self._is_wanted = self._has_ended = False
        self._changed = threading.Condition()

    def append(self, data: Any) -> None:
        self._draft.write(self.received, data)
        with self._changed:
            self.received += len(data)
            self._changed.notify_all()

    def end(self) -> None:
        with self._changed:
            self._has_ended = True
            self._changed.notify_all()

    def blocks(self, offset: int) -> Iterator[Any]:
        """The blocks from `offset` on, and empty ones while it waits. It may stop once the fetch ends."""
        size = _wire.block_bytes(self.nbytes)
        with self._changed:
            if not self._is_wanted:
                self._is_wanted = True
                _in_thread(self._map)
        while offset < self.nbytes:
            end = min(offset + size, self.nbytes)
            with self._changed:
                if not self._has_ended and (self._memory is None or self.received < end):
                    self._changed.wait(_wire.SIGN_OF_LIFE_SECONDS)
                memory = self._memory if self.received >= end else None
                if self._has_ended and (memory is None or self.received < self.nbytes):
                    return
            if memory is None:
                yield b""
            else:
                yield memory[offset:end]
                offset = end

    def _map(self) -> None:
        """Mapping a large draft takes a while, so it is left until the first reader comes."""
        try:
            memory = self._draft.memory
        except Error:
            return self.end()
        with self._changed:
            self._memory = memory
            self._changed.notify_all()


@contextlib.contextmanager
def offered(arrival: Arrival, token: origins.Token) -> Iterator[_wire.Relay | None]:
    """How other machines can read the arrival, or None if this job should not pass it on."""
    endpoint, origin = origins.serving_endpoint(), token.source
    assert origin is not None
    if (
        endpoint is None
        or (origin.tls and not endpoint.tls)
        or (_is_loopback(endpoint.host) and not _is_loopback(origin.host))
    ):
        yield None
        return
    subject = arrival.fetch + origins.encode((token.original or token)._replace(source=None)).encode()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(_socket_name(arrival.fetch))
        listener.listen()
        listener.setblocking(True)  # whatever socket.setdefaulttimeout says
        _in_thread(_accept, listener, arrival)
        _arrivals[arrival.fetch] = arrival
        try:
            yield _wire.Relay(*endpoint[:3], _signature(endpoint, subject) + subject)
        finally:
            del _arrivals[arrival.fetch]
            arrival.end()
            listener.shutdown(socket.SHUT_RDWR)


def blocks_for(
    permit: bytes, offset: int, endpoint: origins.Endpoint, copy_of: _CopyOf
) -> Iterator[Any] | None:
    """In the server's process. None if this job did not issue the permit."""
    signature, subject = permit[: _wire.DIGEST_BYTES], permit[_wire.DIGEST_BYTES :]
    if not hmac.compare_digest(signature, _signature(endpoint, subject)):
        return None
    return _blocks(
        subject[:_FETCH_ID_BYTES], origins.decode(subject[_FETCH_ID_BYTES:].decode()), offset, copy_of
    )


def _blocks(fetch: bytes, token: origins.Token, offset: int, copy_of: _CopyOf) -> Iterator[Any]:
    arrival = _arrivals.get(fetch)
    for block in arrival.blocks(offset) if arrival else _blocks_of_another_process(fetch, offset):
        yield block
        offset += len(block)
    if offset < token.nbytes and (copy := copy_of(token)) is not None:
        frame = copy._stored()
        size = _wire.block_bytes(len(frame))
        yield from (frame[start : start + size] for start in range(offset, len(frame), size))


def _blocks_of_another_process(fetch: bytes, offset: int) -> Iterator[bytes]:
    with contextlib.suppress(OSError, EOFError), socket.socket(socket.AF_UNIX) as line:
        line.setblocking(True)
        line.connect(_socket_name(fetch))
        with Connection(line.detach()) as connection:
            connection.send_bytes(b"%d" % offset)
            while connection.poll(5 * _wire.SIGN_OF_LIFE_SECONDS):
                yield connection.recv_bytes()


def _accept(listener: socket.socket, arrival: Arrival) -> None:
    with contextlib.suppress(OSError):
        while True:
            with listener.accept()[0] as line:
                # Such a socket has no file, and so no permissions: any user can connect.
                _, user, _ = _PEER.unpack(line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER.size))
                if user == os.geteuid():
                    line.setblocking(True)
                    _in_thread(_feed, Connection(line.detach()), arrival)


def _feed(connection: Connection, arrival: Arrival) -> None:
    with contextlib.suppress(OSError, EOFError), connection:
        for block in arrival.blocks(int(connection.recv_bytes())):
            connection.send_bytes(block)


def _socket_name(fetch: bytes) -> str:
    return f"\0pyobjstore-fetch-{fetch.hex()}"


def _signature(endpoint: origins.Endpoint, subject: bytes) -> bytes:
    return hmac.digest(endpoint.secret, subject, "sha256")[: _wire.DIGEST_BYTES]


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _in_thread(function: Callable[..., None], *args: object) -> None:
    threading.Thread(target=function, args=args, name="pyobjstore-relay", daemon=True).start()
