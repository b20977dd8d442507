"""Queue: first in, first out, between the processes of one machine.

A message is an object of the store, which csrc/queue.c links to the queue's own. `put` and `get` come from
the base, csrc/handle/queues.c, which passes small messages by itself and calls back here for the rest.
"""

from __future__ import annotations

import queue
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from pyobjstore._discovery.connection import Connection
from pyobjstore._store.api import job_store
from pyobjstore._store.ref import Ref, acquire
from pyobjstore._store.store import Store, store_on
from pyobjstore._system import binding, checks, handle
from pyobjstore._system.binding import call, ffi, lib
from pyobjstore.errors import Error, InvalidArgumentError, ObjectNotFoundError, StoreError, WaitTimeoutError

T = TypeVar("T")

if sys.version_info >= (3, 13):
    _StandardShutDown = queue.ShutDown
else:
    _StandardShutDown = Exception


class ShutDown(Error, _StandardShutDown):
    """The queue takes no more messages, or has given its last. From Python 3.13 on, a queue.ShutDown."""

    __module__ = "pyobjstore"


class Queue(handle.QueueBase, Generic[T]):
    """A queue of any values, for any number of processes. It lives while a handle to it exists anywhere.

    With a `maxsize` of 0 or less it is unbounded. Its messages lie in `store`, by default the job's.
    """

    __module__ = "pyobjstore"  # pickles name the class, and outlive any layout of the package

    if TYPE_CHECKING:

        def put(self, value: T, block: bool = True, timeout: float | None = None) -> None: ...
        def get(self, block: bool = True, timeout: float | None = None) -> T: ...

    def __init__(self, maxsize: int = 0, store: Store | None = None) -> None:
        limit = max(checks.whole_number(maxsize, "maxsize", -sys.maxsize, sys.maxsize), 0)
        if not isinstance(store, (Store, type(None))):
            raise InvalidArgumentError(f"store must be a Store, not {type(store).__name__}")
        connection = (store or job_store())._open()
        ref = acquire(connection, 0, lib.pos_queue_create, connection.handle, limit)
        ref.nbytes = ref._describe().size
        self._bind(ref)

    def put_nowait(self, value: T) -> None:
        self.put(value, False)

    def get_nowait(self) -> T:
        return self.get(False)

    def __iter__(self) -> Iterator[T]:
        """Takes messages until the queue is shut down and empty."""
        # Unlike a generator, this keeps no message, and can go on after an error or in another thread.
        return _Messages(self)

    def qsize(self) -> int:
        length: int = self._describe().length
        return length

    def empty(self) -> bool:
        return not self.qsize()

    def full(self) -> bool:
        info = self._describe()
        return bool(0 < info.maxsize <= info.length)

    @property
    def maxsize(self) -> int:
        limit: int = self._describe().maxsize
        return limit

    def shutdown(self, immediate: bool = False) -> None:
        """From now on puts raise ShutDown, and so do gets once the queue is empty. `immediate` empties it."""
        call(lib.pos_queue_shutdown, self._open().handle, self._ref._id, bool(immediate))

    def _put(self, value: T, block: bool, timeout: float | None) -> None:
        # A caller that polls a full queue should not pay for a copy each time.
        if (patience := _patience(block, timeout)) == 0:
            info = self._describe()
            if 0 < info.maxsize <= info.length and not info.is_shut_down:
                raise queue.Full
        elif patience:  # Store.put would wait for a stopped process without limit
            _wait(lambda _: lib.pos_session(self._open().handle), patience, queue.Full)
        self._add(store_on(self._open()).put(value), block, timeout)

    def _add(self, message: Ref[T], block: bool, timeout: float | None) -> None:
        arguments = self._open().handle, self._ref._id, message._id
        if lib.pos_queue_put(*arguments) < 0 and not self._retry(
            lambda: lib.pos_queue_put(*arguments), _patience(block, timeout), for_room=True
        ):
            raise queue.Full

    def _get(self, block: bool, timeout: float | None) -> T:
        connection, patience, size = self._open(), _patience(block, timeout), ffi.new("uint64_t *")
        message: Ref[T] = handle.empty_ref(connection, 0, 0)
        arguments = lib.pos_queue_get, connection.handle, self._ref._id, size
        if not self._retry(lambda: message._take(*arguments), patience, for_room=False):
            raise queue.Empty
        message.nbytes = size[0]
        return message.get()

    def _retry(self, operation: Callable[[], int], patience: float | None, *, for_room: bool) -> bool:
        """Whether `operation` succeeded in time."""
        store, queue_id = self._open().handle, self._ref._id

        def attempt(seconds: float) -> int:
            # Signal handlers run between these two calls, so Ctrl-C in a wait costs no message.
            status: int = lib.pos_queue_wait(store, queue_id, for_room, seconds) or operation()
            if status == lib.POS_SHUT_DOWN:
                raise ShutDown(binding.last_message())
            if status == lib.POS_NOT_FOUND:
                raise ObjectNotFoundError(binding.last_message())
            return status

        return _wait(attempt, patience, queue.Full if for_room else queue.Empty)

    def _open(self) -> Connection:
        ref = self._ref
        if ref._connection is None and ref.is_remote:
            raise StoreError("this Queue is from another machine, and a Queue works only on its own")
        return ref._connection or ref._resolve()

    def _describe(self) -> Any:
        info = ffi.new("pos_queue_info *")
        call(lib.pos_queue_describe, self._open().handle, self._ref._id, info)
        return info

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self)._from_ref, (self._ref,), vars(self) or None

    @classmethod
    def _from_ref(cls, ref: Ref[Any]) -> Queue[T]:
        """Stored pickles name this method."""
        self = cls.__new__(cls)
        self._bind(ref)
        return self

    def __eq__(self, other: object) -> bool:
        return self._ref == other._ref if isinstance(other, Queue) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._ref)

    def __repr__(self) -> str:
        """It waits for no stopped process, and never fails."""
        store_id, queue_id = self._ref._identity()
        connection, info = self._ref._connection, ffi.new("pos_queue_info *")
        state = ""
        if connection and lib.pos_queue_describe(connection.handle, self._ref._id, info) == lib.POS_OK:
            state = f": {info.length}{f' of {info.maxsize}' if info.maxsize else ''} messages"
            state += ", shut down" if info.is_shut_down else ""
        return f"<Queue {store_id[:6]}/{queue_id:x}{state}>"


class _Messages(Generic[T]):
    def __init__(self, source: Queue[T]) -> None:
        self._source = source

    def __iter__(self) -> _Messages[T]:
        return self

    def __next__(self) -> T:
        try:
            return self._source.get()
        except ShutDown:
            raise StopIteration from None


def _wait(attempt: Callable[[float], int], patience: float | None, late: type[Exception]) -> bool:
    """Callers who poll expect only Full or Empty, even when the time went in waiting for the store's lock."""
    try:
        return binding.wait(attempt, patience) is not None
    except WaitTimeoutError as error:
        raise late(str(error)) from None


def _patience(block: bool, timeout: float | None) -> float | None:
    return checks.timeout(timeout) if block else 0
