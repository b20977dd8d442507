"""Messages between a parent and one worker.

A message is one packet of a SOCK_SEQPACKET socket, so it arrives whole or not at all, whoever is
killed or interrupted. The packet is a marshalled tuple (received, note, body):

    received   how many messages the sender has read. The other end keeps a message's Refs until then
    note       for the other end's own use, not part of the message
    body       None (only a receipt), (frame, tokens), or the token of a stored (frame, tokens)
    frame      the serialized value, or the token of a raw object that holds it
"""

from __future__ import annotations

import fcntl
import marshal
import select
import socket
import termios
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from pyobjstore import Ref, Serialized, deserialize, job_store, put, serialize
from pyobjstore._codecs.reader import load_pieces

INLINE_BYTES = 48 * 1024
_PACKET_BYTES = 64 * 1024
_RECHECK_SECONDS = 0.002
_MAX_DESCRIPTORS = 16


def socket_pair() -> tuple[socket.socket, socket.socket]:
    ends = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    for end in ends:
        end.setblocking(True)  # whatever socket.setdefaulttimeout says
    return ends


def adopt_socket(descriptor: int) -> socket.socket:
    """For a new process, before it has threads."""
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)  # or the socket would stop blocking, for all who share it
    end = socket.socket(fileno=descriptor)
    socket.setdefaulttimeout(timeout)
    end.setblocking(True)  # gevent, in the parent, makes every socket non-blocking
    end.set_inheritable(False)
    return end


def is_readable(end: socket.socket, timeout: float | None) -> bool:
    poller = select.poll()
    poller.register(end, select.POLLIN)
    return bool(poller.poll(None if timeout is None else max(timeout, 0) * 1000))


class Parcel:
    """A value in transit, captured as it was and decoded only by open(). Large ones wait in the store."""

    __slots__ = ("frame", "refs")

    def __init__(self, frame: bytes | Ref[Any], refs: list[Ref[Any]]) -> None:
        self.frame = frame
        self.refs = refs

    @classmethod
    def of(cls, serialized: Serialized) -> Parcel:
        if serialized.nbytes <= INLINE_BYTES and not serialized.homes:
            return cls(serialized.tobytes(), serialized.refs)
        # The Refs stay outside the object, which would copy those of other stores into this one.
        serialized = serialized.borrowing(store := job_store())  # as for a put, since a result may last
        with store.create_frame(serialized.nbytes, serialized.homes) as draft:
            serialized.write_to(draft)
        return cls(draft.ref, serialized.refs)

    def open(self) -> Any:
        if isinstance(self.frame, bytes):
            return deserialize(bytearray(self.frame), self.refs)
        return load_pieces(self.frame._pieces(), self.refs)

    def spell(self) -> tuple[bytes | str, list[str]]:
        """With tokens for its Refs, so the sender must keep `held()` until it has been opened."""
        frame = self.frame if isinstance(self.frame, bytes) else self.frame.token
        return frame, [ref.token for ref in self.refs]

    @classmethod
    def spelled(cls, frame: bytes | str, tokens: list[str]) -> Parcel:
        refs: list[Ref[Any]] = [Ref.from_token(token) for token in tokens]
        return cls(frame if isinstance(frame, bytes) else Ref.from_token(frame), refs)

    def matches(self, serialized: Serialized) -> bool:
        """`serialized` comes from `borrowing`. Borrowed bytes are compared by their place, and not read."""
        if self.refs != serialized.refs:
            return False
        if isinstance(self.frame, bytes):
            return self.frame == serialized.tobytes()
        return self.frame._children() == serialized.homes and serialized._equals(self.frame._stored())

    def held(self) -> list[Ref[Any]]:
        return self.refs if isinstance(self.frame, bytes) else [self.frame, *self.refs]


class Link:
    """What both ends have in common: packets, receipts, and holds on what is still on its way."""

    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        self.unconfirmed: deque[tuple[int, list[Ref[Any]]]] = deque()
        self._sent = 0
        self._received = 0

    def write(self, parcel: Parcel, note: Any = None) -> bool:
        """Send a message, and say whether it holds any objects."""
        held = parcel.held()
        body = parcel.spell()
        packet = marshal.dumps((self._received, note, body))
        if len(packet) > _PACKET_BYTES:
            overflow = put((note, body))
            held = [overflow, *held]
            packet = marshal.dumps((self._received, None, overflow.token))
        if held:
            self.unconfirmed.append((self._sent + 1, held))
        self.socket.send(packet, socket.MSG_NOSIGNAL)
        self._sent += 1
        return bool(held)

    def write_receipt(self) -> None:
        self.socket.send(marshal.dumps((self._received, None, None)), socket.MSG_NOSIGNAL)

    def read(self) -> tuple[Parcel | None, Any, bool]:
        """The next packet's message, its note, and whether its sender holds objects for it."""
        try:
            packet = self.socket.recv(_PACKET_BYTES)
        except ConnectionResetError:
            # A peer that left packets unread is reported once, ahead of those that it had sent.
            packet = self.socket.recv(_PACKET_BYTES)
        if not packet:
            raise EOFError("the other end of this worker's channel has closed it")
        received, note, body = marshal.loads(packet)
        while self.unconfirmed and self.unconfirmed[0][0] <= received:
            self.unconfirmed.popleft()
        if body is None:
            return None, note, False
        overflowed = isinstance(body, str)
        if overflowed:
            overflow = Ref.from_token(body)
            if not overflow.exists():
                raise EOFError("the sender ended while its message was on the way")
            note, body = overflow.get()
        parcel = Parcel.spelled(*body)
        self._received += 1
        return parcel, note, overflowed or bool(parcel.held())


class Channel:
    """A worker's line to its parent."""

    def __init__(self, end: socket.socket, make_note: Callable[[], Any]) -> None:
        self._link = Link(end)
        self._make_note = make_note
        self._inbox: deque[Parcel] = deque()
        self._sending = threading.RLock()
        self._reading = threading.Lock()

    def send(self, message: Any) -> None:
        """Send a value. If it cannot be serialized or stored, nothing is sent."""
        self.send_parcel(Parcel.of(serialize(message)))

    def send_parcel(self, parcel: Parcel, label: int = 0) -> None:
        """`label` can be read even if the parcel cannot be opened."""
        with self._sending:
            # Waiting for the receipt means that a crash after send() cannot lose what was sent.
            if self._link.write(parcel, (label, self._make_note())):
                self._read_until(lambda: not self._link.unconfirmed)

    def receive(self) -> Any:
        """Wait for the parent's next message. Raises EOFError once the worker is dismissed."""
        self._read_until(self._inbox.__len__)
        return self._inbox.popleft().open()

    def receive_descriptors(self) -> list[int]:
        """What the parent passed to send_descriptors. It must be the next thing that it sent."""
        return socket.recv_fds(self._link.socket, 1, _MAX_DESCRIPTORS)[1]

    def has_unread(self) -> bool:
        """Whether the parent has yet to receive something that was sent."""
        return any(fcntl.ioctl(self._link.socket, termios.TIOCOUTQ, bytes(4)))

    def poll(self, timeout: float | None = 0) -> bool:
        """Whether receive() would return or raise without waiting."""
        return bool(self._inbox) or is_readable(self._link.socket, timeout)

    def __iter__(self) -> Iterator[Any]:
        while True:
            try:
                self._read_until(self._inbox.__len__)
            except EOFError:
                return
            yield self.receive()

    def _read_until(self, satisfied: Callable[[], object]) -> None:
        """One thread at a time reads the socket, for all that are waiting."""
        while not satisfied():
            # The reader may be waiting for more than we are, so look again now and then.
            if self._reading.acquire(timeout=_RECHECK_SECONDS):
                try:
                    if not satisfied():
                        self._read_one()
                finally:
                    self._reading.release()

    def _read_one(self) -> None:
        if (parcel := self._link.read()[0]) is not None:
            self._inbox.append(parcel)
