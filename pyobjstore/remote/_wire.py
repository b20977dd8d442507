"""What a server and its clients agree on. A request is Refs' tokens, and nothing is ever unpickled.

DoAction "probe"      for up to TOKENS_MAX tokens, a line each: a checksum, then in msgpack the version and a
                      Description of each, with the size alone
DoAction "describe"   the same with each object's children, and its frame if that is small
DoAction "redeem"     "probe", which also uses up the tickets
DoAction "ticket"     "probe", which also takes a new ticket for each object
DoGet                 the frame, in batches of one uint8 column. A batch's metadata is its checksum
"""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

import msgpack
import xxhash

from pyobjstore import StoreError
from pyobjstore.errors import TransferError

VERSION = 3
PROBE, DESCRIBE, REDEEM, TICKET = "probe", "describe", "redeem", "ticket"
BATCH_BYTES = 2 << 20
TOKENS_MAX = 256
SMALL_BYTES = BATCH_BYTES // TOKENS_MAX  # such a frame always comes with its description
_CHECKSUM_BYTES = 8


class Description(NamedTuple):
    nbytes: int = 0  # 0 if the object is gone
    mutable: bool = False
    children: tuple[str, ...] = ()  # tokens
    frame: bytes | None = None
    ticket: int = 0


def pack(descriptions: list[Description]) -> bytes:
    packed: bytes = msgpack.packb((VERSION, descriptions))
    return checksum(packed) + packed


def unpack(message: bytes) -> list[Description]:
    packed = memoryview(message)[_CHECKSUM_BYTES:]
    verify(packed, message[:_CHECKSUM_BYTES])
    version, descriptions = msgpack.unpackb(packed, use_list=False)
    if version != VERSION:
        raise StoreError(
            f"the origin speaks version {version} of the transfer format, and this machine version "
            f"{VERSION}: install the same pyobjstore on both"
        )
    return [Description(*fields) for fields in descriptions]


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
