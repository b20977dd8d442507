"""What a server and its clients agree on. A request is Refs' tokens, and nothing is ever unpickled.

An action's answer is a checksum, and then in msgpack the version and a value. A reader of any release can
read that much, and so refuses another version clearly.

DoAction "probe"      for up to TOKENS_MAX tokens, a line each: a Description of each, with the size alone
DoAction "describe"   the same with each object's children, and the frames that fit in one batch
DoAction "redeem"     "probe", which also uses up the tickets
DoAction "ticket"     "probe", which also takes a new ticket for each object
DoAction "check in"   for a token and, on the next line, a CheckIn: Directions
DoAction "digests"    for a token and the number of a block: the digests of some blocks from that one on
DoGet, of an origin   the frame from an offset, in batches of one uint8 column, with a checksum as metadata
DoGet, of a relay     the same for a permit: a block to a batch, no checksums, empty batches while it waits

The children of an object that borrows bytes end with its homes, and then with a token for its own stored
bytes. That one is read in its place.

A *checksum* is quick, and catches faults between two machines. A *digest* is cryptographic and comes
straight from the origin, so that not even a relay that means to can change a block.
"""

from __future__ import annotations

import ctypes
import hashlib
from typing import Any, NamedTuple

import msgpack
import xxhash

from pyobjstore import StoreError, origins
from pyobjstore.errors import TransferError

VERSION = 3
PROBE, DESCRIBE, REDEEM, TICKET = "probe", "describe", "redeem", "ticket"
CHECK_IN, DIGESTS = "check in", "digests"
BATCH_BYTES = 2 << 20
TOKENS_MAX = 256
SMALL_BYTES = BATCH_BYTES // TOKENS_MAX  # such a frame always comes with its description
DIGEST_BYTES = 16
SIGN_OF_LIFE_SECONDS = 0.2
_CHECKSUM_BYTES = 8
_BLOCK_BYTES_MIN, _BLOCK_BYTES_MAX = 64 << 10, 1 << 20
_BLOCKS = 256  # each relay of a chain adds one block's time, so an object should have many
_PERMIT_MAX = 400
_PERMIT_MARK = b"*"  # no token starts so


class Description(NamedTuple):
    nbytes: int = 0  # 0 if the object is gone
    mutable: bool = False
    children: tuple[str, ...] = ()  # tokens
    frame: bytes | None = None
    ticket: int = 0


class Relay(NamedTuple):
    """A server that passes one object on. The origin tells its permit only to those who show a grant."""

    host: str
    port: int
    tls: bool
    permit: bytes

    @staticmethod
    def parse(fields: Any) -> Relay | None:
        if fields is None:
            return None
        host, port, _, permit = _typed(fields, str, int, bool, bytes)
        if len(host) > origins.HOST_MAX or not 0 < port < 1 << 16 or len(permit) > _PERMIT_MAX:
            raise ValueError("not a relay")
        return Relay(*fields)


class CheckIn(NamedTuple):
    fetch: bytes  # a random id
    relay: Relay | None  # how others can read from this fetch
    received: int
    failed: Relay | None  # a source that it has given up on

    @staticmethod
    def parse(fields: Any) -> CheckIn:
        fetch, relay, received, failed = _typed(fields, bytes, object, int, object)
        return CheckIn(fetch, Relay.parse(relay), received, Relay.parse(failed))


class Directions(NamedTuple):
    relay: Relay | None  # to read from; None is the origin
    seconds: float  # until the next check-in

    @staticmethod
    def parse(fields: Any) -> Directions:
        return Directions(Relay.parse(fields[0]), fields[1])


def _typed(fields: Any, *types: type) -> Any:
    if not isinstance(fields, tuple) or len(fields) != len(types) or not all(map(isinstance, fields, types)):
        raise ValueError("fields of the wrong types")
    return fields


def pack(value: Any) -> bytes:
    packed: bytes = msgpack.packb((VERSION, value))
    return checksum(packed) + packed


def unpack(message: bytes) -> Any:
    packed = memoryview(message)[_CHECKSUM_BYTES:]
    verify(packed, message[:_CHECKSUM_BYTES])
    version, value = msgpack.unpackb(packed, use_list=False)
    if version != VERSION:
        raise StoreError(
            f"the origin speaks version {version} of the transfer format, and this machine version "
            f"{VERSION}: install the same pyobjstore on both"
        )
    return value


def read_request(right: origins.Token | bytes, offset: int) -> bytes:
    """What DoGet takes. `right` is a token for an origin, and a permit for a relay."""
    shown = _PERMIT_MARK + right if isinstance(right, bytes) else origins.encode(right).encode()
    return b"%d\n%b" % (offset, shown)


def parse_read_request(request: bytes) -> tuple[bytes, bool, int]:
    """The token or permit, whether it is a permit, and the offset."""
    offset, _, shown = request.partition(b"\n")
    if not offset.isdigit() or len(offset) > 20:
        return b"", False, 0
    return shown.removeprefix(_PERMIT_MARK), shown.startswith(_PERMIT_MARK), int(offset)


def block_bytes(nbytes: int) -> int:
    """A power of two, so that a batch from the origin is a whole number of blocks."""
    return min(max(1 << (nbytes // (2 * _BLOCKS)).bit_length(), _BLOCK_BYTES_MIN), _BLOCK_BYTES_MAX)


def digest(block: Any) -> bytes:
    return hashlib.sha256(block).digest()[:DIGEST_BYTES]


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def location(host: str, port: int, tls: bool) -> str:
    return f"grpc+{'tls' if tls else 'tcp'}://{address(host, port)}"


def checksum(data: Any, offset: int = 0) -> bytes:
    """The offset is part of it, so a batch that is lost or out of place shows too."""
    return xxhash.xxh3_64_digest(data, seed=offset)


def verify(data: Any, expected: bytes, offset: int = 0) -> None:
    if checksum(data, offset) != expected:
        raise TransferError(f"the bytes from offset {offset:,} were corrupted on the way")


def abandon(inherited: object) -> None:
    """For gRPC's objects in a forked child: closing one would wait for threads that are not there."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))
