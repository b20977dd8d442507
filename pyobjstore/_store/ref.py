"""Ref: a handle that keeps its object alive, and that travels between processes as a pickle.

Its base, csrc/handle/handle.c, owns the hold and has `get`. A pickle is the call `Ref(token)`,
which comes to `load` unless the store is open here already.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from pyobjstore._codecs import pieces
from pyobjstore._discovery import connection as _connection
from pyobjstore._discovery import token as _token
from pyobjstore._discovery.connection import Connection
from pyobjstore._store import servers
from pyobjstore._store.arguments import OWN_PREFIX
from pyobjstore._system import handle, lazy
from pyobjstore._system.binding import call, ffi, lib, text
from pyobjstore.errors import Error, InvalidArgumentError, ObjectNotFoundError
from pyobjstore.limits import format_size

if TYPE_CHECKING:
    from pyobjstore._store.store import Store

T_co = TypeVar("T_co", covariant=True)

# By the name of a module that pickles Refs: a function that knows what becomes of its pickles. It gets the
# Ref and the frame that called pickle, and returns a reduction, or None for the usual one.
CARRIERS: dict[str, Callable[[Ref[Any], FrameType], tuple[Any, ...] | None]] = {}

_remote: Callable[[], Any]


class Ref(handle.Handle, Generic[T_co]):
    """A handle to a stored object. The object lives while a Ref to it exists anywhere."""

    __module__ = "pyobjstore"  # pickles name the class, and outlive any layout of the package
    __slots__ = ("__weakref__", "_unresolved")

    if TYPE_CHECKING:
        _unresolved: _token.Token  # names the object while there is no connection

        def get(self, *, readonly: bool = False, shared: bool = False, device: Any = None) -> T_co: ...

    def _get_elsewhere(self, readonly: bool, shared: bool, device: Any) -> Any:
        """A get whose value lies on a device, or on the store's own pages."""
        if device is not None:
            return lazy.module("pyobjstore._codecs.to_device").load(self, device)
        if not shared:
            return self.get(readonly=readonly)
        if not self.mutable:
            raise InvalidArgumentError("shared=True needs an object that was created with mutable=True")
        return _decode(self._stored(shared=True), 0, self.nbytes, readonly, self)

    def frame(self, *, shared: bool = False) -> memoryview:
        """The object's serialized form: private and writable, or with `shared` the store's own pages.

        For an object that borrows bytes it is always a copy.
        """
        buffers = self._frame_buffers(shared)
        return buffers[0] if len(buffers) == 1 else pieces.joined(buffers)

    def refs(self) -> list[Ref[Any]]:
        """The Refs inside the object, in the order by which its frame names them."""
        connection = self._resolve()
        return [_hold_child(connection, child) for child in self._child_ids() if not child & lib.POS_BYTES]

    def _children(self) -> list[Ref[Any]]:
        """`refs()`, and then its homes. With `_stored()`, this is the object as it lies in the store."""
        connection = self._resolve()
        return [_hold_child(connection, child) for child in self._child_ids()]

    def _child_ids(self) -> list[int]:
        connection = self._resolve()
        count = 0 if self._is_home else call(lib.pos_children, connection.handle, self._id, ffi.NULL, 0)
        if not count:
            return []
        ids = ffi.new("pos_id[]", count)
        call(lib.pos_children, connection.handle, self._id, ids, count)
        return list(ids)

    @property
    def _is_home(self) -> bool:
        """Whether it stands for an object's stored bytes alone. Those can outlive the object."""
        return bool(self._id & lib.POS_BYTES)

    def _as_home(self) -> Ref[Any]:
        """As a child of a new object, it is borrowed from. It holds nothing, so keep this Ref until then."""
        return handle.empty_ref(self._resolve(), self._id | lib.POS_BYTES, self._describe().size)

    def _pieces(self) -> list[memoryview]:
        """The frame for `reader.load_pieces`, with nothing copied."""
        return self._split(self._stored(), False)

    def _frame_buffers(self, shared: bool) -> list[memoryview]:
        """The frame as buffers back to back, with nothing copied."""
        stored = self._stored(shared=shared)
        found = self._split(stored, shared)
        return found if len(found) == 1 else pieces.padded(stored, found)

    def _split(self, stored: memoryview, shared: bool) -> list[memoryview]:
        if not pieces.is_in_pieces(stored):
            return [stored]
        ids = [child for child in self._child_ids() if child & lib.POS_BYTES]
        homes = [handle.empty_ref(self._connection, home, 0)._stored(shared=shared) for home in ids]
        return pieces.split(stored, homes) if homes else [stored]

    def exists(self) -> bool:
        """Whether `get` would find the object. It may ask another machine, but fetches nothing."""
        try:
            if self.is_remote:
                return bool(_remote().exists(self._unresolved))
            return not self._describe().children or self._has_its_homes()
        except Error:
            return False

    def _has_its_homes(self) -> bool:
        """False if another program has removed the spill file of one, or the object has ended."""
        store, info = self._resolve().handle, ffi.new("pos_object_info *")
        try:
            for child in self._child_ids():
                if child & lib.POS_BYTES:
                    call(lib.pos_describe, store, child, info)
        except ObjectNotFoundError:
            return False
        return True

    @property
    def is_remote(self) -> bool:
        """Whether the object has yet to be fetched from another machine. Its first use does that."""
        return self._connection is None and self._unresolved.served is not None

    @property
    def mutable(self) -> bool:
        return bool(self._describe().is_mutable)

    @property
    def store(self) -> Store:
        """The store that holds the object."""
        from pyobjstore._store.store import store_on  # each of the two classes leads to the other

        return store_on(self._resolve())

    @property
    def token(self) -> str:
        """The handle as text. Unlike a pickle it keeps nothing alive."""
        return _token.encode(self._as_token(0))

    @staticmethod
    def from_token(token: str) -> Ref[Any]:
        """The Ref that `token` names. If the object is gone, only `get` says so."""
        return Ref(token)

    def _describe(self) -> Any:
        info = ffi.new("pos_object_info *")
        call(lib.pos_describe, self._resolve().handle, self._id, info)
        return info

    def _as_token(self, ticket: int) -> _token.Token:
        if self._connection is None:
            return self._unresolved._replace(ticket=ticket)
        token = _token.Token(
            self._connection.address, self._id, self.nbytes, ticket, b"", None, self._original
        )
        server = servers.of_this_job()
        return server.sign(token) if server else token

    def _token_with_ticket(self, pipe: int = 0) -> str:
        """A token that keeps the object alive until it is loaded, or the pipe with this inode is closed."""
        if self._connection is None:
            ticket = self._unresolved.ticket  # it is still the pickle that it came as
        else:
            try:
                ticket = self._ticket(pipe)
            except ObjectNotFoundError:
                ticket = 0  # a stale Ref pickles, and stays stale
        return _token.encode(self._as_token(ticket))

    def _resolve(self) -> Connection:
        """Takes the hold that this Ref lacks, or says why it cannot."""
        if self._connection is None and not self._hold_here():
            if not self.is_remote:
                raise ObjectNotFoundError(_explain_missing_store(self._unresolved))
            self._take_hold(_remote().fetch(self._unresolved), _token.original_of(self._unresolved))
        assert self._connection is not None
        return self._connection

    def _hold_here(self) -> bool:
        """Looks on this machine, for the object and then for its original. Never uses the network."""
        token = self._unresolved
        try:
            held = _hold(token)
        except ObjectNotFoundError:
            # No server can have what its own store has lost.
            self._unresolved = token = token._replace(source=None)
            if token.original is None:
                raise
            held = None
        if held is None and token.original and not token.source:
            held = _hold(token.original)
        if held is not None:
            self._take_hold(held, token.original)
        return held is not None

    def _take_hold(self, held: Ref[Any], original: _token.Token | None) -> None:
        if original and (original.address.store_id, original.object_id) != held._key():
            self._original = original
        self._take_from(held)

    def _key(self) -> tuple[str, int]:
        """Where the object is now."""
        return (self._connection or self._unresolved.address).store_id, self._id

    def _identity(self) -> tuple[str, int]:
        """The same before and after a fetch, and on every machine."""
        if self._connection is None:
            return self._unresolved.identity
        return self._original.identity if self._original else (self._connection.store_id, self._id)

    def __eq__(self, other: object) -> bool:
        return self._identity() == other._identity() if isinstance(other, Ref) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._identity())

    def __copy__(self) -> Ref[T_co]:
        return self

    def __deepcopy__(self, memo: object) -> Ref[T_co]:
        return self

    def __dask_tokenize__(self) -> tuple[str, str, int]:
        # Dask would otherwise pickle the Ref to name it, and never load that pickle.
        return "pyobjstore.Ref", *self._identity()

    def __repr__(self) -> str:
        store_id, object_id = self._identity()
        summary = self._summary()
        size = format_size(self.nbytes if summary else self._known_nbytes)
        return f"<Ref {store_id[:6]}/{object_id:x}: {summary}{size}>"

    def _summary(self) -> str:
        """Its name and type. A repr must fetch nothing, wait for no stopped process and never fail."""
        info = ffi.new("pos_object_info *")
        status = self._connection and lib.pos_describe(self._connection.handle, self._id, info)
        if status != lib.POS_OK:
            return "gone, " if status == lib.POS_NOT_FOUND else ""
        try:
            kind = lazy.module("pyobjstore._codecs.reader").describe(self._stored(shared=True))
        except (Error, ImportError):  # nothing can be imported while the interpreter exits
            return ""
        name = text(info.name)
        return f"{name!r}, {kind}, " if name and not name.startswith(OWN_PREFIX) else f"{kind}, "


def load(token: str) -> Ref[Any]:
    """The Ref of any token. An error here would break a whole pool or queue, so errors wait for `get`."""
    ref = _unheld(_token.decode(token))
    with contextlib.suppress(Error, OSError):
        ref._hold_here()
    return ref


def acquire(connection: Connection, nbytes: int, function: Callable[..., int], *args: object) -> Ref[Any]:
    """The Ref for the hold that a C call returns."""
    ref = handle.empty_ref(connection, 0, nbytes)
    call(ref._take, function, *args)
    return ref


def reach_other_machines_with(remote: Callable[[], Any]) -> None:
    """`remote()` gives what has `fetch(token)` and `exists(token)`."""
    global _remote
    _remote = remote


def _decode(memory: Any, start: int, size: int, readonly: bool, ref: Ref[Any] | None) -> Any:
    """The value of a frame that needs the codecs. Without `ref`, there are no Refs inside it."""
    load_pieces = lazy.module("pyobjstore._codecs.reader").load_pieces
    stored = memoryview(memory)[start : start + size]
    if ref is None:
        return load_pieces([stored], (), readonly)
    return load_pieces(ref._split(stored, False), ref.refs, readonly)


def _unheld(token: _token.Token) -> Ref[Any]:
    ref = handle.empty_ref(None, token.object_id, token.nbytes)
    ref._unresolved = token
    return ref


def _hold(token: _token.Token) -> Ref[Any] | None:
    """None if the object's store is not here."""
    is_worth_a_search = token.is_from_here or (token.address.name and not token.source)
    connection = _connection.to_address(token.address, search=bool(is_worth_a_search))
    if connection is None:
        return None
    return handle.redeem(connection, token.object_id, token.nbytes, token.ticket)


def _hold_child(connection: Connection, object_id: int) -> Ref[Any]:
    try:
        ref = handle.redeem(connection, object_id, 0, 0)
        info = ref._describe()
    except ObjectNotFoundError:
        return _unheld(_token.Token(connection.address, object_id, 0))
    ref.nbytes = info.size
    if original := _token.original_named(text(info.name)):
        if ref._is_home:
            original = original._replace(object_id=original.object_id | lib.POS_BYTES)
        ref._original = original
    return ref


def _explain_missing_store(token: _token.Token) -> str:
    if reason := _connection.why_out_of_reach(token.address):
        return reason
    if not token.is_from_here:
        return (
            "this Ref is from another machine or container (or from before a reboot), and its job does not "
            "serve. Call pyobjstore.serve(host) in that job before the Ref is pickled, and keep it running"
        )
    if token.address.name:
        return f"this Ref's store {token.address.name!r} was destroyed, or is in another PYOBJSTORE_DIR"
    return (
        "this Ref's store is gone: every process of the job that made it has ended. "
        "To keep objects between runs, use a named Store or pyobjstore.save()"
    )


handle.set_ref_type(Ref, _decode)
load.__module__ = "pyobjstore._ref"  # so an older release gets as far as saying that the versions differ
handle.set_pickling(CARRIERS, servers.FLAG.encode(), _token.blank, _connection.already_open, load)
