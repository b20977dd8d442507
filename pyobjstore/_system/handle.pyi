"""The native handle, csrc/handle/. A `connection` is anything whose `pointer` is a `pos_store *`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, overload

from numpy.typing import NDArray
from typing_extensions import Self

from pyobjstore._discovery.connection import Address, Connection
from pyobjstore._discovery.token import Token
from pyobjstore._store.ref import Ref

_T = TypeVar("_T")

BORROW_MIN: int
COPY_MAX: int

class Handle:
    """The base of Ref. It owns at most one hold, which ends with it.

    For the rest Ref supplies `_resolve()`, `_get_elsewhere(readonly, shared, device)` and
    `_token_with_ticket()`.
    """

    nbytes: int
    """Of the whole frame. Assign it the size that the core reports, which leaves out what is borrowed."""
    _known_nbytes: int
    """The one or the other, without asking the store."""
    _original: Token | None
    @property
    def _connection(self) -> Connection | None: ...
    @property
    def _id(self) -> int: ...
    def __new__(cls, token: str, /) -> Self:
        """Loads a pickle."""
    def get(self, *, readonly: bool = False, shared: bool = False, device: Any = None) -> Any: ...
    def _stored(self, *, shared: bool = False) -> memoryview:
        """The object's own bytes: its frame, unless it borrows (see _codecs/pieces.py)."""
    def _take(self, function: Callable[..., int], /, *args: object) -> int:
        """Makes a cffi call that returns a hold or a status, and makes that its `_id`, in one step."""
    def _take_from(self, giver: Handle, /) -> None:
        """Takes over the giver's connection and hold, unless it has a connection already."""
    def _ticket(self, pipe: int, /) -> int: ...

class StoreBase:
    """The base of Store. It puts and gets arrays and plain values.

    For the rest Store supplies `_open()`, `_refuse_taken(name)`, `_put_with_codecs(value, name, replace,
    version)`, `_number_of_version(version, name)` and `_find_and_get(key, timeout, readonly, device)`.
    """

    _connection: Connection | None
    def put(
        self, value: _T, name: str | None = None, replace: bool = False, *, version: object = None
    ) -> Ref[_T]: ...
    @overload
    def get(
        self, key: Ref[_T], timeout: float | None = 0, readonly: bool = False, device: Any = None
    ) -> _T: ...
    @overload
    def get(self, key: str, timeout: float | None = 0, readonly: bool = False, device: Any = None) -> Any: ...
    @overload
    def get(
        self,
        key: Sequence[Ref[Any] | str],
        timeout: float | None = 0,
        readonly: bool = False,
        device: Any = None,
    ) -> list[Any]: ...
    def _put_version(self, value: _T, name: str, version: int, /) -> Ref[_T]: ...
    def _locate(self, buffer: Any, /) -> tuple[int, int, int] | None:
        """The home that a contiguous buffer lies in, that home's size, and the buffer's offset in it."""
    def _may_borrow(self, buffer: Any, /) -> bool: ...

class QueueBase:
    """The base of Queue. It passes small messages.

    For the rest Queue supplies `_put(value, block, timeout)`, `_add(message, block, timeout)` and
    `_get(block, timeout)`.
    """

    @property
    def _ref(self) -> Ref[Any]: ...
    def _bind(self, ref: Ref[Any], /) -> None: ...
    def put(self, value: Any, block: bool = True, timeout: float | None = None) -> None: ...
    def get(self, block: bool = True, timeout: float | None = None) -> Any: ...

class View:
    """A place for the core to open a draft in. That is closed once this and all its bytes are gone."""

    def __new__(cls, connection: Connection, /) -> Self: ...
    @property
    def slot(self) -> int:
        """The address of its `pos_view *`."""
    def bytes(self) -> NDArray[Any]: ...

def set_ref_type(ref_type: type[Handle], decode: Callable[[Any, int, int, bool, Any], Any], /) -> None:
    """Says what `put` returns, and who reads the frames that need a codec."""

def set_pickling(
    carriers: dict[str, Any],
    serving_flag: bytes,
    blank_token: Callable[[Address], bytes],
    already_open: Callable[[str], Connection | None],
    load_any: Callable[[str], Ref[Any]],
    /,
) -> None: ...
def empty_ref(connection: Connection | None, object_id: int, nbytes: int, /) -> Ref[Any]:
    """A Ref that holds nothing yet."""

def redeem(connection: Connection, object_id: int, nbytes: int, ticket: int, /) -> Ref[Any]:
    """Takes a hold, and uses up the ticket, unless that is 0."""

def id_named(connection: Connection, name: str, /) -> int:
    """The id of the object that has this name now, or 0."""

def pickle_plain(value: object, /) -> bytes | None:
    """The pickle of a small value made of built-in types alone, or None for any other value."""

def numpy_allocator() -> object:
    """numpy's handler of array memory in this context."""

def set_numpy_allocator(allocator: object, /) -> None: ...
def store_allocator(connection: Connection, fallback: object, /) -> object: ...
