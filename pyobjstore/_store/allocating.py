"""Arrays that are born in the store. csrc/handle/allocator.c has the allocator that numpy calls."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from pyobjstore._store.api import job_store
from pyobjstore._store.store import Store
from pyobjstore._system import handle, lazy
from pyobjstore.errors import InvalidArgumentError


@contextlib.contextmanager
def allocating(store: Store | None = None) -> Iterator[None]:
    """Large numpy arrays that this thread makes in the block lie in the store, so a put copies nothing.

    They are ordinary arrays in every other way. While the store is full, they get ordinary memory.
    """
    if store is not None and not isinstance(store, Store):
        raise InvalidArgumentError(f"allocating takes a Store or None, not {type(store).__name__}")
    connection = (job_store() if store is None else store)._open()
    lazy.module("pyobjstore._codecs.serialized")  # or this import would be nearly all of the first put
    former = handle.numpy_allocator()
    try:
        handle.set_numpy_allocator(handle.store_allocator(connection, former))
        yield
    finally:
        handle.set_numpy_allocator(former)
