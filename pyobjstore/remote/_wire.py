"""What a server and its clients agree on. Every request is a Ref's token, and nothing is ever unpickled.

DoAction "probe"      a checksum, then in msgpack the version and a Description with the size alone
DoAction "describe"   the same with the object's children; or if it has none, with its frame if small
DoAction "open"       "describe" for a client that already has the children
DoAction "redeem"     "probe", which also uses up the token's ticket
DoGet                 the frame, in batches of one uint8 column. A batch's metadata is its checksum
"""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

import msgpack
import xxhash

from pyobjstore import StoreError

VERSION = 1
PROBE, DESCRIBE, OPEN, REDEEM = "probe", "describe", "open", "redeem"
BATCH_BYTES = 2 << 20
_CHECKSUM_BYTES = 8


class TransferError(StoreError, ConnectionError):
    """An object's origin is out of reach, or what it sent did not arrive whole."""


class Description(NamedTuple):
    nbytes: int = 0  # 0 if the object is gone
    mutable: bool = False
    children: tuple[str, ...] = ()  # tokens
    frame: bytes | None = None

    def pack(self) -> bytes:
        packed: bytes = msgpack.packb((VERSION, self))
        return checksum(packed) + packed

    @staticmethod
    def unpack(message: bytes) -> Description:
        packed = memoryview(message)[_CHECKSUM_BYTES:]
        verify(packed, message[:_CHECKSUM_BYTES])
        version, fields = msgpack.unpackb(packed, use_list=False)
        if version != VERSION:
            raise StoreError(
                f"the origin speaks version {version} of the transfer format, and this machine version "
                f"{VERSION}: install the same pyobjstore on both"
            )
        return Description(*fields)


def checksum(data: Any, offset: int = 0) -> bytes:
    """The offset is part of it, so a batch that is lost or out of place shows too."""
    return xxhash.xxh3_64_digest(data, seed=offset)


def verify(data: Any, expected: bytes, offset: int = 0) -> None:
    if checksum(data, offset) != expected:
        raise TransferError(f"the bytes from offset {offset:,} were corrupted on the way")


def abandon(inherited: object) -> None:
    """For gRPC's objects in a forked child: closing one would wait for threads that are not there."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))
