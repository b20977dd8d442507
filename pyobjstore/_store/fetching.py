"""Fetches many Refs' objects from other machines at once, which takes far fewer requests than one by one."""

from __future__ import annotations

from collections.abc import Iterable

from pyobjstore._discovery.token import original_of
from pyobjstore._store import ref as _ref
from pyobjstore._store.ref import Ref


def fetch_together(keys: Iterable[object]) -> None:
    """Leaves out all but remote Refs. One whose object is gone stays as it is, and its use says so."""
    remote = [key for key in keys if isinstance(key, Ref) and key._connection is None and key.is_remote]
    if remote:
        tokens = [ref._unresolved for ref in remote]
        for ref, token, copy in zip(remote, tokens, _ref._remote().fetch_all(tokens), strict=True):
            if copy is not None:
                # Taking a hold empties the Ref that had it, and `copy` may stand for several of the list.
                ref._take_hold(_ref.load(copy.token), original_of(token))
