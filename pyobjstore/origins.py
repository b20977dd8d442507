"""What the store knows of other machines: who serves this job, and which objects are copies.

This is the interface to `pyobjstore.remote`, which has all the network code. Programs do not need it.

Each server leaves an announcement in the job's store, and then renews a flag. So a pickle costs one
failed look-up while nothing serves, and the announcements are read again only when the flag has changed.
"""

from __future__ import annotations

import contextlib
import hmac
import time
from hashlib import blake2b
from typing import TYPE_CHECKING, NamedTuple

from pyobjstore._discovery import connection as _connection
from pyobjstore._discovery.token import GRANT_BYTES, HOST_MAX, Source, Token, decode, encode
from pyobjstore._system.binding import ffi, lib, retry
from pyobjstore.errors import Error, ObjectNotFoundError

if TYPE_CHECKING:
    from pyobjstore._store.store import Store

__all__ = [
    "HOST_MAX", "WEAK_PREFIX", "Endpoint", "Source", "Token", "announce", "copy_name", "decode", "encode",
    "machine_store", "withdraw",
]  # fmt: skip

WEAK_PREFIX = ".pyobjstore/weak/"
"""A name that starts so does not keep its object alive."""

_COPY_PREFIX = WEAK_PREFIX + "="
_SERVER_PREFIX = ".pyobjstore/server/"
_FLAG = ".pyobjstore/serving"
_FLAG_BYTES = _FLAG.encode()
_UNUSED_SIZE = ffi.new("uint64_t *")


class Endpoint(NamedTuple):
    """A server, as the processes of its job know it."""

    host: str
    port: int
    tls: bool
    secret: bytes

    def sign(self, token: Token) -> Token:
        """`token`, with the right to fetch its object from this server."""
        original = token.original and token.original._replace(source=None)
        return token._replace(
            source=Source(self._grant(token), self.port, self.tls, self.host), original=original
        )

    def has_signed(self, token: Token) -> bool:
        return token.source is not None and hmac.compare_digest(token.source.grant, self._grant(token))

    def _grant(self, token: Token) -> bytes:
        subject = f"{token.address.store_id} {token.object_id} {token.nbytes} {token.address.name}".encode()
        return blake2b(subject, key=self.secret, digest_size=GRANT_BYTES).digest()


# The flag's id, and (session, endpoint) for each announcement that came before it, oldest first.
_known: tuple[int, list[tuple[int, Endpoint]]] = (0, [])


def announce(store: Store, endpoint: Endpoint) -> str:
    """Makes the Refs that the job pickles from now on name `endpoint`. Returns what `withdraw` needs."""
    name = f"{_SERVER_PREFIX}{time.monotonic_ns():020}-{store.session}"
    store.put((store.session, tuple(endpoint)), name)
    store.put(None, _FLAG, replace=True)
    return name


def withdraw(store: Store, name: str) -> None:
    with contextlib.suppress(ObjectNotFoundError):
        store.delete(name)
    if not _read_announcements(store):
        with contextlib.suppress(ObjectNotFoundError):
            store.delete(_FLAG)
    if _read_announcements(store):  # again, since one may have come before the flag went
        store.put(None, _FLAG, replace=True)


def signed(token: Token) -> Token:
    """`token`, with a source if this job serves."""
    global _known
    job = _connection.job_if_used()
    if job is None or (flag := lib.pos_find(job.handle, _FLAG_BYTES, 0, _UNUSED_SIZE)) == lib.POS_NOT_FOUND:
        return token
    if flag < 0:
        try:
            flag = retry(flag, lib.pos_find, job.handle, _FLAG_BYTES, 0, _UNUSED_SIZE)
        except Error:
            return token
    lib.pos_release(job.handle, flag)
    if _known[0] != flag:
        _known = (flag, _read_announcements(job.as_store()))
    for session, endpoint in _known[1]:
        if lib.pos_session_alive(job.handle, session):
            return endpoint.sign(token)
    return token


def _read_announcements(store: Store) -> list[tuple[int, Endpoint]]:
    living = []
    for name in store.names(_SERVER_PREFIX):
        with contextlib.suppress(ObjectNotFoundError):
            session, fields = store.get(name)
            if store.session_alive(session):
                living.append((session, Endpoint(*fields)))
            else:
                store.delete(name)
    return living


def machine_store() -> Store:
    """A small store that all of this user's processes on this machine share, whatever their job."""
    return _connection.to_machine().as_store()


def original_of(token: Token) -> Token:
    """What a copy of the token's object remembers, whichever process sent the token."""
    first = token.original or token
    return first._replace(address=first.address._replace(pid=0, fd=-1), ticket=0)


def copy_name(token: Token) -> str:
    """The weak name of a copy of the token's object. It is how a Ref to that copy learns the original."""
    return _COPY_PREFIX + encode(original_of(token))


def original_named(name: str) -> Token | None:
    return decode(name.removeprefix(_COPY_PREFIX)) if name.startswith(_COPY_PREFIX) else None
