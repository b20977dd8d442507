"""A Ref as text. Plain ASCII keeps it equally short under every pickle protocol.

token  = fields, store name, [" " source], ["|" token of the original]
source = fields, host
"""

from __future__ import annotations

import binascii
import functools
import os
import struct
from hashlib import blake2b
from typing import NamedTuple

from pyobjstore._discovery.connection import Address
from pyobjstore._system import procfs
from pyobjstore.errors import InvalidArgumentError

GRANT_BYTES = 16
HOST_MAX = 80  # what the longest token leaves of a name's 255 bytes and a pickle's 400
WEAK_PREFIX = ".pyobjstore/weak/"  # a name that starts so does not keep its object alive

_COPY_PREFIX = WEAK_PREFIX + "="
_VERSION = 1
# version, store id, object id, size, ticket, pid, descriptor, machine
_FIELDS = struct.Struct("<B12sqQqIh5s")
# grant, port, TLS
_SOURCE_FIELDS = struct.Struct(f"<{GRANT_BYTES}sH?")
_FIELDS_LENGTH, _SOURCE_LENGTH = ((fields.size + 2) // 3 * 4 for fields in (_FIELDS, _SOURCE_FIELDS))


class Source(NamedTuple):
    """The server that gives an object to other machines, and the secret that it asks for."""

    grant: bytes
    port: int
    tls: bool
    host: str


class Token(NamedTuple):
    address: Address
    object_id: int
    nbytes: int
    ticket: int = 0
    machine: bytes = b""  # empty for this one
    source: Source | None = None
    original: Token | None = None  # if the object is a copy of one on another machine

    @property
    def identity(self) -> tuple[str, int]:
        """The same for an object and all its copies."""
        first = self.original or self
        return first.address.store_id, first.object_id

    @property
    def is_from_here(self) -> bool:
        return self.machine in (b"", _this_machine())

    @property
    def served(self) -> Token | None:
        """Whichever of the object and its original can be fetched."""
        return self if self.source else self.original and self.original.served


@functools.cache
def _this_machine() -> bytes:
    return blake2b(procfs.machine_id().encode(), digest_size=5).digest()


def encode(token: Token) -> str:
    source, original = token.source, token.original
    text = binascii.b2a_base64(_pack_fields(token), newline=False).decode() + token.address.name
    if source:
        text += (
            f" {binascii.b2a_base64(_SOURCE_FIELDS.pack(*source[:3]), newline=False).decode()}{source.host}"
        )
    return f"{text}|{encode(original)}" if original else text


@functools.lru_cache(maxsize=64)
def blank(address: Address) -> bytes:
    """The fields and name in each of a store's tokens, with zeros for csrc/handle/pickles.c to fill in."""
    return _pack_fields(Token(address, 0, 0)) + address.name.encode()


def _pack_fields(token: Token) -> bytes:
    (store_id, _, pid, fd), object_id, nbytes, ticket, machine, _, _ = token
    hint = fd if fd < 1 << 15 else -1
    return _FIELDS.pack(
        _VERSION, bytes.fromhex(store_id), object_id, nbytes, ticket, pid, hint, machine or _this_machine()
    )


def decode(text: str) -> Token:
    try:
        own, _, original = text.partition("|")
        place, _, served = own.partition(" ")
        packed = binascii.a2b_base64(place[:_FIELDS_LENGTH])
        if len(packed) < _FIELDS.size or packed[0] == _VERSION:
            _, store_id, object_id, nbytes, ticket, pid, fd, machine = _FIELDS.unpack(packed)
            address = Address(store_id.hex(), place[_FIELDS_LENGTH:], pid, fd)
            source = _decode_source(served) if served else None
            first = decode(original.partition("|")[0]) if original else None
            return Token(address, object_id, nbytes, ticket, machine, source, first)
    except (ValueError, TypeError, AttributeError, struct.error) as error:
        raise InvalidArgumentError(f"{text!r:.60} is not a Ref's token") from error
    raise InvalidArgumentError(f"this Ref has format version {packed[0]}, not {_VERSION}: upgrade pyobjstore")


def original_of(token: Token) -> Token:
    """What a copy of the token's object remembers, whichever process sent the token."""
    first = token.original or token
    return first._replace(address=first.address._replace(pid=0, fd=-1), ticket=0)


def copy_name(token: Token) -> str:
    """The weak name of a copy of the token's object. It is how a Ref to that copy learns the original."""
    return _COPY_PREFIX + encode(original_of(token))


def original_named(name: str) -> Token | None:
    return decode(name.removeprefix(_COPY_PREFIX)) if name.startswith(_COPY_PREFIX) else None


def _decode_source(text: str) -> Source:
    grant, port, tls = _SOURCE_FIELDS.unpack(binascii.a2b_base64(text[:_SOURCE_LENGTH]))
    return Source(grant, port, tls, text[_SOURCE_LENGTH:])


# A child may be in a new PID namespace, which counts as another machine.
os.register_at_fork(after_in_child=_this_machine.cache_clear)
os.register_at_fork(after_in_child=blank.cache_clear)
