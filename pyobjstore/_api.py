"""The module-level functions: a Store's methods, on the job's store."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, overload

from pyobjstore import _connection, _store
from pyobjstore._binding import LIBRARY_PATH, ffi, warn
from pyobjstore._draft import Draft
from pyobjstore._info import Stats
from pyobjstore._ref import Ref
from pyobjstore._store import Store
from pyobjstore.errors import Error

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

T = TypeVar("T")

_NULL = ffi.NULL
_job: Store | None = None
_global_library: object = None


def job_store() -> Store:
    """The store that this process shares with the rest of its job."""
    return _store.wrap(_connection.to_job())


def _open_job() -> Store:
    # Kept apart from what job_store() hands out, which a caller may close.
    global _job
    _job = job_store()
    return _job


def stores(on_error: Callable[[str, Error], None] | None = None) -> list[Store]:
    """This user's stores on this machine. One that cannot be opened goes to `on_error`, or is logged."""
    report = on_error or (lambda name, error: warn(f"skipping the store {name!r}: {error}"))
    return list(map(_store.wrap, _connection.to_all(report)))


def put(value: T, name: str | None = None, replace: bool = False) -> Ref[T]:
    """Stores a copy of `value`. A named object lives until it is deleted."""
    if name is None and not replace:
        return (_job or _open_job())._put(value, _NULL)
    return (_job or _open_job()).put(value, name, replace=replace)


@overload
def get(key: Ref[T], timeout: float | None = 0, readonly: bool = False, device: Any = None) -> T: ...
@overload
def get(key: str, timeout: float | None = 0, readonly: bool = False, device: Any = None) -> Any: ...
@overload
def get(
    key: Sequence[Ref[Any] | str], timeout: float | None = 0, readonly: bool = False, device: Any = None
) -> list[Any]: ...
def get(key: Any, timeout: float | None = 0, readonly: bool = False, device: Any = None) -> Any:
    """The value of a Ref or name, as the caller's own; a list for a list.

    `timeout` is how long to wait for names, in all: 0 fails at once and None waits for ever.
    With `device`, such as "cuda", torch tensors arrive there, and so does a bare array, as a tensor.
    """
    if type(key) is Ref:
        return key._get(readonly, False) if device is None else key.get(device=device)
    if type(key) is str and device is None:
        return (_job or _open_job())._get_named(key, timeout, readonly)
    return (_job or _open_job()).get(key, timeout, readonly=readonly, device=device)


def find(name: str, timeout: float | None = 0) -> Ref[Any]:
    """The Ref of the object that has this name now."""
    return (_job or _open_job()).find(name, timeout)


def names(prefix: str = "") -> list[str]:
    """The names that start with `prefix`, sorted."""
    return (_job or _open_job()).names(prefix)


def wait(names: Iterable[str], count: int = 1, timeout: float | None = None) -> list[str]:
    """Those of `names` that exist, once `count` of them do."""
    return (_job or _open_job()).wait(names, count, timeout)


def get_or_put(
    name: str, load: Callable[[], T], version: object = None, *, timeout: float | None = None
) -> Ref[T]:
    """The Ref of this version of the named object. Of any number of racing callers, one calls `load`."""
    return (_job or _open_job()).get_or_put(name, load, version, timeout=timeout)


def create(
    shape: int | Sequence[int],
    dtype: DTypeLike = "float64",
    name: str | None = None,
    *,
    replace: bool = False,
    mutable: bool = False,
) -> Draft:
    """An array of zeros to fill in place. Use it in a `with` block, then take its `ref`."""
    return (_job or _open_job()).create(shape, dtype, name, replace=replace, mutable=mutable)


def delete(key: Ref[Any] | str) -> None:
    """Ends an object now, whatever still refers to it. Values already taken from it stay valid."""
    (_job or _open_job()).delete(key)


def stats() -> Stats:
    return (_job or _open_job()).stats()


def check() -> None:
    """Verifies every invariant of the store, and raises StoreError if one is broken."""
    (_job or _open_job()).check()


def trim() -> None:
    """Gives freed memory back to the system now."""
    (_job or _open_job()).trim()


def get_include() -> str:
    """The folder that holds pyobjstore.h."""
    return os.path.join(os.path.dirname(__file__), "include")


def c_library() -> str:
    """Lets libraries loaded from now on call what pyobjstore.h declares. Returns the path of its code."""
    global _global_library
    _connection.to_job()
    _global_library = _global_library or ffi.dlopen(LIBRARY_PATH, ffi.RTLD_GLOBAL | ffi.RTLD_NOW)
    return LIBRARY_PATH
