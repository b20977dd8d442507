"""Store: the calls that put, name, find and delete objects.

`put` and `get` come from its base, csrc/handle/handle.c, which stores and reads arrays and plain values by
itself. Other values come back here, to `_put_with_codecs`, and so does a get that may have to wait.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from pyobjstore._codecs import frames
from pyobjstore._discovery import connection as _connection
from pyobjstore._discovery import spill_folders
from pyobjstore._discovery.connection import Connection
from pyobjstore._store import arguments as _arguments
from pyobjstore._store import info as _info
from pyobjstore._store import versions
from pyobjstore._store.arguments import OWN_PREFIX, encode_name
from pyobjstore._store.children import Children
from pyobjstore._store.draft import Draft, FrameDraft
from pyobjstore._store.fetching import fetch_together
from pyobjstore._store.ref import Ref, acquire
from pyobjstore._system import binding, checks, handle, lazy
from pyobjstore._system.binding import call, ffi, lib
from pyobjstore.errors import (
    InvalidArgumentError,
    NameTakenError,
    ObjectNotFoundError,
    StoreError,
    WaitTimeoutError,
)
from pyobjstore.limits import format_size, parse_size

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

T = TypeVar("T")
_Draft = TypeVar("_Draft", bound=FrameDraft)

# (store id, name, thread) for each loader that is running in this process.
_loading: set[tuple[str, str, int]] = set()
os.register_at_fork(after_in_child=_loading.clear)


class Store(handle.StoreBase):
    """A store of objects in shared memory.

    `Store()` is private: other processes reach it through its Refs, and it ends with the last of them.
    `Store("name")` is shared by all programs of this user, and stays until `destroy()` or a reboot.
    `capacity` and `spill_dir` apply when the store is made.
    """

    def __init__(
        self,
        name: str | None = None,
        capacity: int | str | None = None,
        spill_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        self._is_closed = False
        options = _connection.Options(None if capacity is None else parse_size(capacity), spill_dir)
        self._connection = (
            _connection.to_private(options) if name is None else _connection.to_named(name, options)
        )

    def _put_with_codecs(self, value: Any, name: str | None, replace: bool, version: int) -> Ref[Any]:
        connection, naming = self._open(), _arguments.naming(name, replace, version)
        codecs = lazy.module("pyobjstore._codecs.serialized")
        if not isinstance(value, codecs.Serialized):
            value = codecs.serialize(value, put=self.put, store=self)
        serialized = value.borrowing(self)
        size, children = serialized.nbytes, serialized.refs + serialized.homes
        if not replace:
            self._refuse_taken(name)
        if not children and (buffers := serialized.buffers()):
            parts = list(map(ffi.from_buffer, buffers))
            sizes = list(map(len, parts))
            return acquire(
                connection, size, lib.pos_put_parts, connection.handle, parts, sizes, len(parts), naming
            )
        with self._draft(FrameDraft, size, children, naming, False) as draft:
            serialized.write_to(draft)
        return draft.ref

    def _number_of_version(self, version: object, name: str | None) -> int:
        if name is None:
            raise InvalidArgumentError("version= needs a name")
        return versions.number_of(version)

    def _find_and_get(self, key: Any, timeout: float | None, readonly: bool, device: Any) -> Any:
        # A Ref brings its own connection, so the job's store is not opened for it.
        if self._is_closed or not isinstance(key, Ref):
            self._open()
        if isinstance(key, str):
            key = self.find(key, timeout)
        if isinstance(key, Ref):
            return key.get(readonly=readonly, device=device)
        if not isinstance(key, (list, tuple)):
            raise InvalidArgumentError(f"get takes a Ref, a name or a list of them, not {type(key).__name__}")
        timeout, started = checks.timeout(timeout), time.monotonic()
        fetch_together(key)
        # Never quite 0, which would mean "do not wait" and raise another error.
        return [
            self.get(each, timeout and max(timeout - (time.monotonic() - started), 1e-9), readonly, device)
            for each in key
        ]

    def find(self, name: str, timeout: float | None = 0, *, after: Ref[Any] | None = None) -> Ref[Any]:
        """The Ref of the object that has this name now. With `after`, that object does not count."""
        connection = self._open()
        arguments = lib.pos_find_after, connection.handle, encode_name(name), _id_in(connection, after)
        size = ffi.new("uint64_t *")
        ref = handle.empty_ref(connection, 0, 0)
        if ref._take(*arguments, 0, size) > 0 or binding.wait(
            lambda seconds: ref._take(*arguments, seconds, size), timeout
        ):
            ref.nbytes = size[0]
            return ref
        other = "" if after is None else "other "
        if timeout := checks.timeout(timeout):
            raise WaitTimeoutError(f"no {other}object was named {name!r} within {timeout:.3g} s")
        if other:
            raise ObjectNotFoundError(f"no other object is named {name!r} yet: timeout= waits for one")
        raise _no_such_name(name, ", and timeout= waits for one")

    def names(self, prefix: str = "") -> list[str]:
        """The names that start with `prefix`, sorted."""
        with_own = prefix.startswith(OWN_PREFIX[:-1])
        found = _info.names_in(self._open())
        return sorted(n for n in found if n.startswith(prefix) and (with_own or not n.startswith(OWN_PREFIX)))

    def wait(self, names: Iterable[str], count: int = 1, timeout: float | None = None) -> list[str]:
        """Those of `names` that exist, once `count` of them do."""
        connection = self._open()
        distinct = list(dict.fromkeys([names] if isinstance(names, str) else names))
        kept = [ffi.new("char[]", encode_name(name)) for name in distinct]
        count, timeout = checks.whole_number(count, "count", 0), checks.timeout(timeout)
        if count > len(distinct):
            raise InvalidArgumentError(f"cannot wait for {count} of {len(distinct)} different names")
        pointers, present = ffi.new("char *[]", kept), ffi.new("char[]", len(kept))
        outcome = binding.wait(
            lambda seconds: lib.pos_wait(connection.handle, pointers, len(kept), count, seconds, present),
            timeout,
        )
        ready = [name for name, flag in zip(distinct, ffi.unpack(present, len(kept)), strict=True) if flag]
        if outcome is None:
            missing = sorted(set(distinct).difference(ready))
            raise WaitTimeoutError(
                f"only {len(ready)} of the {count} names wanted existed after {timeout:g} s; "
                f"missing: {missing[:10]}"
            )
        return ready

    def get_or_put(
        self, name: str, load: Callable[[], T], version: object = None, *, timeout: float | None = None
    ) -> Ref[T]:
        """The Ref of this version of the named object. Of any number of racing callers, one calls `load`."""
        connection = self._open()
        encoded, number, timeout = encode_name(name), versions.number_of(version), checks.timeout(timeout)
        if not callable(load):
            raise InvalidArgumentError(
                f"get_or_put needs a function that loads the value, not {type(load).__name__}"
            )
        loader = (connection.store_id, name, threading.get_ident())
        if loader in _loading:
            raise InvalidArgumentError(
                f"the loader of {name!r} asks for {name!r} itself, and would wait for ever"
            )
        size = ffi.new("uint64_t *")
        # Its id becomes 0 if this caller is the one to load.
        ref: Ref[T] = handle.empty_ref(connection, -1, 0)

        def attempt(seconds: float) -> int:
            return ref._take(lib.pos_claim, connection.handle, encoded, number, seconds, size)

        try:
            if binding.wait(attempt, timeout) is None:
                raise WaitTimeoutError(f"gave up after {timeout:g} s: {binding.last_message()}")
            if ref._id:
                ref.nbytes = size[0]
                if ref._has_its_homes():
                    return ref
                with contextlib.suppress(ObjectNotFoundError):
                    self.delete(ref)
                return self.get_or_put(name, load, version, timeout=timeout)
            if earlier := _stored_before_0_2(connection, encoded, version):
                return earlier
            _loading.add(loader)
            return self._put_version(load(), name, number)
        finally:
            if ref._id == 0:
                # The C call comes first, so that not even Ctrl-C can come between here and it.
                try:
                    status = lib.pos_unclaim(connection.handle, encoded)
                finally:
                    _loading.discard(loader)
                if status < 0:
                    call(lib.pos_unclaim, connection.handle, encoded)

    def create(
        self,
        shape: int | Sequence[int],
        dtype: DTypeLike = "float64",
        name: str | None = None,
        *,
        replace: bool = False,
        mutable: bool = False,
    ) -> Draft:
        """An array of zeros to fill in place. Use it in a `with` block, then take its `ref`."""
        lengths, checked, size = _arguments.array_form(shape, dtype)
        head = frames.array_head(checked, lengths, False)
        draft = self._draft(Draft, len(head) + size, (), self._naming(name, replace), mutable)
        draft.write(0, head)
        return draft

    def create_frame(
        self,
        nbytes: int,
        refs: Sequence[Ref[Any]] = (),
        name: str | None = None,
        *,
        replace: bool = False,
        mutable: bool = False,
    ) -> FrameDraft:
        """An object to be written in its serialized form, as `Ref.frame` and `Ref.refs` give it."""
        if not 0 < (size := parse_size(nbytes)) <= _arguments.OBJECT_SIZE_MAX:
            raise InvalidArgumentError(
                f"an object of {size:,} bytes is outside the range of 1 byte to 64 TiB"
            )
        return self._draft(FrameDraft, size, refs, self._naming(name, replace), mutable)

    def delete(self, key: Ref[Any] | str) -> None:
        """Ends an object now, whatever still refers to it. Values already taken from it stay valid."""
        connection = self._open()
        if isinstance(key, Ref):
            call(lib.pos_delete, key._resolve().handle, key._id)
            return
        try:
            call(lib.pos_delete_named, connection.handle, encode_name(key))
        except ObjectNotFoundError:
            raise _no_such_name(key) from None

    def remove_name(self, name: str) -> None:
        """Takes the name off its object, which lives on while anything else refers to it."""
        try:
            call(lib.pos_remove_name, self._open().handle, encode_name(name))
        except ObjectNotFoundError:
            raise _no_such_name(name) from None

    def stats(self) -> _info.Stats:
        return _info.stats_of(self._open())

    def objects(self) -> list[_info.ObjectInfo]:
        return list(_info.objects_in(self._open()))

    def info(self) -> _info.StoreInfo:
        opened = self._open()
        return _info.StoreInfo(
            opened.store_id, opened.name or None, opened.path or None, opened.capacity, opened.spill_folder
        )

    def check(self) -> None:
        """Verifies every invariant of the store, and raises StoreError if one is broken."""
        call(lib.pos_check, self._open().handle)

    def trim(self) -> None:
        """Gives freed memory back to the system now."""
        call(lib.pos_trim, self._open().handle)

    @property
    def session(self) -> int:
        """This process's identity in the store."""
        return call(lib.pos_session, self._open().handle)

    def session_alive(self, session: int) -> bool:
        return bool(lib.pos_session_alive(self._open().handle, session))

    @property
    def destroyed(self) -> bool:
        """Whether any process has called `destroy()`."""
        return bool(lib.pos_is_destroyed(self._open().handle))

    def close(self) -> None:
        """Ends the use of this Store. Refs and values from it stay valid."""
        self._connection, self._is_closed = None, True

    def destroy(self) -> None:
        """Deletes every object, and the store itself, for all processes. Values already taken stay valid."""
        connection = self._open()
        if connection.handle == lib.pos_job_store():
            raise StoreError("the job's store cannot be destroyed: it ends with the job's last process")
        _connection.remove_file(connection)
        call(lib.pos_destroy, connection.handle)
        spill_folders.remove(connection.spill_folder)
        self.close()

    def __enter__(self) -> Store:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Callable[..., Store], tuple[Any, ...]]:
        return _reopen, tuple(self._open().address)

    def __repr__(self) -> str:
        if self._connection is None:
            return "<Store: closed>"
        label = repr(self._connection.name) if self._connection.name else self._connection.store_id[:6]
        try:
            stats = self.stats()
        except StoreError:
            return f"<Store {label}: {'destroyed' if self.destroyed else 'damaged'}>"
        return (
            f"<Store {label}: {stats.objects} objects, {format_size(stats.used_bytes)} of "
            f"{format_size(stats.capacity)} in memory, {format_size(stats.spilled_bytes)} on disk>"
        )

    def _open(self) -> Connection:
        if (connection := self._connection) is None:
            raise StoreError("this Store is closed: open it again, or use the Refs that you took from it")
        return connection

    def _naming(self, name: str | None, replace: bool) -> Any:
        naming = _arguments.naming(name, replace)
        if not replace:
            self._refuse_taken(name)
        return naming

    def _refuse_taken(self, name: str | None) -> None:
        """Fails before the work rather than after it. Sealing checks again."""
        if name is not None and handle.id_named(self._open(), name):
            raise NameTakenError(
                f"an object is already named {name!r}: pass replace=True, or delete it first"
            )

    def _draft(
        self, kind: type[_Draft], size: int, refs: Sequence[Any], naming: Any, mutable: bool
    ) -> _Draft:
        children = Children(self._open())
        return kind(self._open(), size, children.ids_of(refs), naming, mutable)


def _stored_before_0_2(connection: Connection, name: bytes, version: object) -> Ref[Any] | None:
    """This version of the object, under its old number. The caller's claim keeps this from making one."""
    if version is None or (number := versions.old_number_of(version)) is None:
        return None
    size = ffi.new("uint64_t *")
    try:
        ref = acquire(connection, 0, lib.pos_claim, connection.handle, name, number, 0, size)
    except WaitTimeoutError:
        return None
    ref.nbytes = size[0]
    return ref


def _id_in(connection: Connection, after: object) -> int:
    """0 for None, and for an object of another store."""
    if after is None:
        return 0
    if not isinstance(after, Ref):
        raise InvalidArgumentError(f"after= takes the Ref that you have, not {type(after).__name__}")
    return dict([after._identity(), after._key()]).get(connection.store_id, 0)


def _no_such_name(name: str, more: str = "") -> ObjectNotFoundError:
    return ObjectNotFoundError(f"no object is named {name!r}: names() lists the names{more}")


def store_on(connection: Connection) -> Store:
    store = Store.__new__(Store)
    store._connection, store._is_closed = connection, False
    return store


def _reopen(*address: Any) -> Store:
    if connection := _connection.to_address(_connection.Address(*address)):
        return store_on(connection)
    store = Store.__new__(Store)
    store.close()
    return store
