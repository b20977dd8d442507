"""A Ref as text. Plain ASCII keeps it equally short under every pickle protocol."""

from __future__ import annotations

import binascii
import struct
from typing import NamedTuple

from pyobjstore._connection import Address
from pyobjstore.errors import InvalidArgumentError

_VERSION = 1
# version, store id, object id, size, ticket, pid, descriptor
_FIELDS = struct.Struct("<B12sqQqIh")
_ENCODED_LENGTH = (_FIELDS.size + 2) // 3 * 4


class Token(NamedTuple):
    address: Address
    object_id: int
    nbytes: int
    ticket: int = 0


def encode(token: Token) -> str:
    store_id, name, pid, fd = token.address
    packed = _FIELDS.pack(_VERSION, bytes.fromhex(store_id), *token[1:], pid, fd if fd < 1 << 15 else -1)
    return binascii.b2a_base64(packed, newline=False).decode() + name


def decode(text: str) -> Token:
    try:
        version, store_id, object_id, nbytes, ticket, pid, fd = _FIELDS.unpack(
            binascii.a2b_base64(text[:_ENCODED_LENGTH])
        )
    except (ValueError, TypeError, struct.error) as error:
        raise InvalidArgumentError(f"{text!r:.100} is not a Ref's token") from error
    if version != _VERSION:
        raise InvalidArgumentError(
            f"this Ref has format version {version}, not {_VERSION}: upgrade pyobjstore"
        )
    return Token(Address(store_id.hex(), text[_ENCODED_LENGTH:], pid, fd), object_id, nbytes, ticket)
