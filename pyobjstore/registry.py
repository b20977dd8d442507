"""Names for trainables and data. The values stay in the store: Redis, if it is used, holds only handles."""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
import time
import uuid
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from pyobjstore import (
    Error,
    InvalidArgumentError,
    ObjectNotFoundError,
    Ref,
    Store,
    StoreError,
    WaitTimeoutError,
    job_store,
)
from pyobjstore._system import checks
from pyobjstore._tasks.sending import subjects_of
from pyobjstore._tasks.share import SharedFunction
from pyobjstore._tasks.share.capture import capture
from pyobjstore._tasks.share.captured import Captured
from pyobjstore.errors import RegistryError

_STORE_PREFIX = ".pyobjstore/registry/"
_IN_REDIS_PREFIX = ".pyobjstore/in-redis/"
_REDIS_PREFIX = "pyobjstore:registry:"
_ENTRY_VERSION = 1
_MAX_NAME_BYTES = 200
_REDIS_TIMEOUT_SECONDS = 5
_POLL_SECONDS = 0.02


class Registry:
    """Names that any process can look up, any number of times.

    With no `url` the names live in the store. With a redis://, rediss:// or unix:// URL they live in
    Redis, as handles. Values are put in `store`, by default the job's, and last as long as it does.
    """

    def __init__(self, url: str | None = None, *, store: Store | None = None) -> None:
        self._url = url
        self._store = store
        self._names = _StoreNames(store) if url is None else _RedisNames(url, store)

    def register(self, name: str, obj: object) -> None:
        """Store `obj` as it is now, with all that it captures. This frees the name's previous value."""
        _checked(name)
        is_code = _is_function(obj) or isinstance(obj, type)
        self._names.set(
            name, capture(obj, subjects_of(obj, (), {}), as_data=not is_code) if callable(obj) else obj
        )

    def lookup(self, name: str, timeout: float | None = 0) -> Any:
        """The caller's own copy-on-write value. Waits `timeout` seconds for the name, or for ever if None."""
        ref = self._find(name, timeout)
        value = ref.get()
        if not isinstance(value, Captured):
            return value
        if value.variables and _is_function(value.target) and not value.is_at_home():
            return SharedFunction._around(ref, value)
        value.install()
        return value.target

    def shared(self, name: str, timeout: float | None = 0) -> SharedFunction[Any]:
        """A registered function or class as `share` would give it, without storing it again."""
        ref = self._find(name, timeout)
        value = ref.get()
        if not isinstance(value, Captured):
            raise InvalidArgumentError(f"{name!r} is registered as a {type(value).__name__}, not a function.")
        return value.target if isinstance(value.target, SharedFunction) else SharedFunction(ref, value.target)

    def _find(self, name: str, timeout: float | None) -> Ref[Any]:
        _checked(name)
        timeout = checks.timeout(timeout)
        started = time.monotonic()
        while (ref := self._names.find(name)) is None:
            if timeout == 0:
                raise ObjectNotFoundError(
                    f"Nothing is registered as {name!r}. Registered: {self.names()[:20]}"
                )
            if timeout is not None and time.monotonic() - started >= timeout:
                raise WaitTimeoutError(f"Nothing was registered as {name!r} within {timeout} s.")
            self._names.wait_briefly(name)
        return ref

    def unregister(self, name: str) -> None:
        """Remove the name and free its value. Values that were already looked up stay valid."""
        if not self._names.remove(_checked(name)):
            raise ObjectNotFoundError(f"Nothing is registered as {name!r}.")

    def names(self) -> list[str]:
        return sorted(self._names.list())

    def __contains__(self, name: str) -> bool:
        try:
            return self._names.find(_checked(name)) is not None
        except ObjectNotFoundError:
            return False

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Registry, store=self._store), (self._url,)

    def __repr__(self) -> str:
        return "Registry()" if self._url is None else f"Registry({_without_secrets(self._url)!r})"


class _StoreNames:
    def __init__(self, store: Store | None) -> None:
        self._store = job_store() if store is None else store

    def set(self, name: str, value: object) -> None:
        self._store.put(value, name=_STORE_PREFIX + name, replace=True)

    def find(self, name: str) -> Ref[Any] | None:
        try:
            return self._store.find(_STORE_PREFIX + name)
        except ObjectNotFoundError:
            return None

    def wait_briefly(self, name: str) -> None:
        with contextlib.suppress(WaitTimeoutError):
            self._store.find(_STORE_PREFIX + name, _POLL_SECONDS)

    def remove(self, name: str) -> bool:
        try:
            self._store.remove_name(_STORE_PREFIX + name)
        except ObjectNotFoundError:
            return False
        return True

    def list(self) -> list[str]:
        return [name.removeprefix(_STORE_PREFIX) for name in self._store.names(_STORE_PREFIX)]


class _RedisNames:
    """An entry is the JSON {"version", "token", "keeper"}.

    The last is the name in the store that keeps the value alive. Each registration has its own, and
    whoever displaces an entry removes that entry's, so racing writers cannot free the winner's value.
    """

    def __init__(self, url: str, store: Store | None) -> None:
        if not isinstance(url, str) or not url.startswith(("redis://", "rediss://", "unix://")):
            raise InvalidArgumentError('A registry\'s url must be None, or such as "redis://host:6379/0".')
        try:
            import redis
        except ImportError as error:
            raise ImportError('A Redis registry needs redis-py: pip install "pyobjstore[redis]"') from error
        timeouts = dict.fromkeys(("socket_connect_timeout", "socket_timeout"), _REDIS_TIMEOUT_SECONDS)
        try:
            self._client = redis.Redis.from_url(url, **timeouts)
        except ValueError:  # its text may quote part of a password
            raise InvalidArgumentError(
                "This Redis URL is malformed. Write redis://user:password@host:port/0, and percent-encode "
                "any special characters in the password."
            ) from None
        self._failures = redis.RedisError
        self._address = _without_secrets(url)
        self._store = store

    def set(self, name: str, value: object) -> None:
        with self._explained():
            self._client.ping()  # before a copy that may take seconds
        store = job_store() if self._store is None else self._store
        stored_as = _IN_REDIS_PREFIX + uuid.uuid4().hex
        ref = store.put(value, name=stored_as)
        try:
            old = self._swap(
                name, json.dumps({"version": _ENTRY_VERSION, "token": ref.token, "keeper": stored_as})
            )
        except BaseException:
            store.delete(stored_as)
            raise
        self._free(name, old, unless=stored_as)  # a retried command finds its own entry

    def find(self, name: str) -> Ref[Any] | None:
        stale = None
        while True:
            with self._explained():
                entry = self._client.get(_REDIS_PREFIX + name)
            if entry is None:
                return None
            if entry == stale:
                raise ObjectNotFoundError(
                    f"{name!r} is registered in Redis at {self._address}, but the store that held its value "
                    "is gone or out of reach. A job's store ends with the job: register the name again, or "
                    'register with Registry(url, store=Store("name")). From another machine, the job that '
                    "registers must first call pyobjstore.serve."
                )
            ref: Ref[Any] = Ref.from_token(self._parse(name, entry)[0])
            if ref.exists():
                return ref
            stale = entry  # unless it was replaced just now

    def wait_briefly(self, name: str) -> None:
        time.sleep(_POLL_SECONDS)

    def remove(self, name: str) -> bool:
        old = self._swap(name, None)
        self._free(name, old)
        return old is not None

    def list(self) -> list[str]:
        with self._explained():
            keys = set(self._client.scan_iter(_REDIS_PREFIX + "*", count=1000))
        texts = (key if isinstance(key, str) else key.decode(errors="replace") for key in keys)
        return [text.removeprefix(_REDIS_PREFIX) for text in texts]

    def _swap(self, name: str, entry: str | None) -> bytes | None:
        key = _REDIS_PREFIX + name
        with self._explained(), self._client.pipeline() as transaction:
            transaction.get(key)
            if entry is None:
                transaction.delete(key)
            else:
                transaction.set(key, entry)
            old: bytes | None = transaction.execute()[0]
        return old

    def _free(self, name: str, entry: bytes | None, unless: str | None = None) -> None:
        if entry is None:
            return
        with contextlib.suppress(Error):  # its store is gone, or on another machine
            token, stored_as = self._parse(name, entry)
            ref: Ref[Any] = Ref.from_token(token)
            if (
                stored_as != unless
                and not ref.is_remote
                and ref.exists()
                and ref.store.find(stored_as) == ref
            ):
                ref.store.remove_name(stored_as)

    def _parse(self, name: str, entry: bytes) -> tuple[str, str]:
        with contextlib.suppress(ValueError, TypeError, KeyError):
            fields = json.loads(entry)
            if fields["version"] > _ENTRY_VERSION:
                raise StoreError(f"{name!r} was registered by a newer pyobjstore: upgrade to look it up.")
            if str(fields["keeper"]).startswith(_IN_REDIS_PREFIX):
                return str(fields["token"]), fields["keeper"]
        raise StoreError(
            f"The Redis key {_REDIS_PREFIX + name!r} holds no pyobjstore handle: register it again."
        )

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except self._failures as error:
            raise RegistryError(
                f"Cannot use Redis at {self._address}: {str(error).rstrip('.')}. Check that the server is "
                "running and the URL is right, or use Registry() with no URL, which needs no server."
            ) from error


def _is_function(obj: object) -> bool:
    return inspect.isroutine(obj) or isinstance(obj, functools.partial)


def _checked(name: str) -> str:
    if not isinstance(name, str) or not 0 < len(name.encode(errors="replace")) <= _MAX_NAME_BYTES:
        raise InvalidArgumentError(
            f"A registry name must be a string of 1 to {_MAX_NAME_BYTES} bytes, not {name!r:.80}"
        )
    return name


def _without_secrets(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{(parts.netloc + parts.path).rpartition('@')[2]}"
