"""Who serves this job to other machines. A Ref's token names that server.

Each server leaves an announcement in the job's store, and then renews a flag. So a pickle costs one
failed look-up while nothing serves, and the announcements are read again only when the flag has changed.
"""

from __future__ import annotations

import contextlib
from hashlib import blake2b
from typing import Any, NamedTuple

from pyobjstore._discovery import connection as _connection
from pyobjstore._discovery.connection import Connection
from pyobjstore._discovery.token import GRANT_BYTES, Source, Token
from pyobjstore._store.info import names_in
from pyobjstore._system import handle, lazy
from pyobjstore._system.binding import call, ffi, lib
from pyobjstore.errors import Error, ObjectNotFoundError

ANNOUNCEMENT_PREFIX = ".pyobjstore/server/"
FLAG = ".pyobjstore/serving"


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
        is_same = lazy.module("hmac").compare_digest
        return token.source is not None and bool(is_same(token.source.grant, self._grant(token)))

    def _grant(self, token: Token) -> bytes:
        subject = f"{token.address.store_id} {token.object_id} {token.nbytes} {token.address.name}".encode()
        return blake2b(subject, key=self.secret, digest_size=GRANT_BYTES).digest()


# The flag's id, and (session, endpoint) for each announcement that came before it, oldest first.
_known: tuple[int, list[tuple[int, Endpoint]]] = (0, [])


def of_this_job() -> Endpoint | None:
    """The oldest server that still runs."""
    global _known
    try:
        job = _connection.job_if_used()
        if job is None or not (flag := handle.id_named(job, FLAG)):
            return None
    except Error:
        return None
    if _known[0] != flag:
        _known = (flag, announced_in(job))
    return next((server for session, server in _known[1] if lib.pos_session_alive(job.handle, session)), None)


def announced_in(job: Connection) -> list[tuple[int, Endpoint]]:
    """The living servers. It removes the announcements of the others."""
    living = []
    for name in sorted(name for name in names_in(job) if name.startswith(ANNOUNCEMENT_PREFIX)):
        with contextlib.suppress(ObjectNotFoundError):
            session, fields = _value_named(job, name)
            if lib.pos_session_alive(job.handle, session):
                living.append((session, Endpoint(*fields)))
            else:
                call(lib.pos_delete_named, job.handle, name.encode())
    return living


def _value_named(job: Connection, name: str) -> Any:
    held, size = handle.empty_ref(job, 0, 0), ffi.new("uint64_t *")
    call(held._take, lib.pos_find, job.handle, name.encode(), 0, size)
    held.nbytes = size[0]
    return held.get()
