"""Configs on their way to workers and to disk. A large value is stored once, however many configs have it."""

from __future__ import annotations

import base64
import io
import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import pyobjstore
from pyobjstore import InvalidArgumentError, Ref
from pyobjstore._codecs import script
from pyobjstore._tasks.sending import JOB_STORE
from pyobjstore.trials._aliases import SHORT, is_branch, is_link, keep_aliases
from pyobjstore.trials._values import ATOMS, INT_LIMIT, plain

_LARGE_BYTES = 16 * 1024
_REMEMBERED = 64


class PackedConfig(NamedTuple):
    """A pickle whose persistent ids are ("ref", index), ("value", index) or ("inline", frame)."""

    data: bytes
    refs: list[Ref[Any]]
    has_large_values: bool = False

    def unpacked(self) -> dict[str, Any]:
        return unpack(self.data, self.refs)


def is_plain(value: Any) -> bool:
    """Whether it is small, and JSON gives it back exactly."""
    kind = type(value)
    if kind is dict:
        return len(value) <= SHORT and all(type(key) is str and is_plain(item) for key, item in value.items())
    if kind is list:
        return len(value) <= SHORT and all(map(is_plain, value))
    if kind is int:
        return bool(abs(value) < INT_LIMIT)
    return kind in ATOMS and (kind is not str or len(value) <= 1000)


def snapshot(value: Any) -> Any:
    """Copy the containers, so that a generator may go on changing the one that it yields."""
    if type(value) is dict:
        return {key: snapshot(item) for key, item in value.items()}
    return [snapshot(item) for item in value] if type(value) is list else value


def summary_of(config: dict[str, Any]) -> dict[str, Any]:
    """The config as JSON data, with large values only described."""
    return {str(plain(key)): plain(value, brief=True) for key, value in config.items()}


def as_config(config: object, source: str) -> dict[str, Any]:
    if not isinstance(config, Mapping):
        raise InvalidArgumentError(f"A config must be a dict, but {source} gave a {type(config).__name__}.")
    return dict(config)


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, store: Callable[[pyobjstore.Serialized], Ref[Any]]) -> None:
        super().__init__(file, 5)
        self._store = store
        self.refs: list[Ref[Any]] = []
        self.has_large_values = False
        self._last_content: Any = None

    def persistent_id(self, obj: Any) -> tuple[str, Any] | None:
        kind = type(obj)
        if kind in ATOMS and (kind is not str or len(obj) < _LARGE_BYTES):
            return None
        if is_branch(obj) or is_link(obj) or obj is self._last_content:
            return None
        identity = self._identify(obj)
        # Pickle calls this method for the contents of the id too, which must not get an id of their own.
        self._last_content = identity[1]
        return identity

    def _identify(self, obj: Any) -> tuple[str, Any]:
        if isinstance(obj, Ref):
            self.refs.append(obj)
            return "ref", len(self.refs) - 1
        serialized = pyobjstore.serialize(obj, store=JOB_STORE)
        if serialized.nbytes < _LARGE_BYTES and not serialized.refs:
            return "inline", serialized.tobytes()
        self.refs.append(self._store(serialized))
        self.has_large_values |= serialized.nbytes >= _LARGE_BYTES
        return "value", len(self.refs) - 1


class ConfigPacker:
    def __init__(self) -> None:
        self._recent: list[tuple[int, Ref[Any]]] = []  # sizes and large values, the last used first

    def pack(self, config: dict[str, Any]) -> PackedConfig:
        try:
            if is_plain(config):
                return PackedConfig(pickle.dumps(config, 5), [])
            linked = keep_aliases(config)
        except RecursionError:
            raise InvalidArgumentError("A config contains itself, so it cannot be recorded.") from None
        file = io.BytesIO()
        pickler = _Pickler(file, self._store_once)
        pickler.dump(linked)
        return PackedConfig(file.getvalue(), pickler.refs, pickler.has_large_values)

    def _store_once(self, serialized: pyobjstore.Serialized) -> Ref[Any]:
        """By content, not identity: a buffer may have been refilled since the last config."""
        for index, (nbytes, ref) in enumerate(self._recent):
            if nbytes == serialized.nbytes and serialized.matches(ref):
                self._recent.insert(0, self._recent.pop(index))
                return ref
        stored: Ref[Any] = pyobjstore.put(serialized)
        self._recent.insert(0, (serialized.nbytes, stored))
        budget = pyobjstore.stats().capacity // 4
        while len(self._recent) > _REMEMBERED or sum(nbytes for nbytes, _ in self._recent[2:]) > budget:
            self._recent.pop()
        return stored


def unchanged(config: dict[str, Any], packed: PackedConfig) -> bool:
    """Whether it is still as it was packed. A generator may change an array or estimator that it yielded."""
    try:
        return not packed.has_large_values and ConfigPacker().pack(config).data == packed.data
    except pyobjstore.Error:
        return False


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, refs: Sequence[Ref[Any]]) -> None:
        super().__init__(io.BytesIO(data))
        self._refs = refs

    def persistent_load(self, identity: tuple[str, Any]) -> Any:
        kind, content = identity
        if kind == "inline":
            return pyobjstore.deserialize(memoryview(bytearray(content)))
        return self._refs[content] if kind == "ref" else self._refs[content].get()


def unpack(data: bytes, refs: Sequence[Ref[Any]]) -> dict[str, Any]:
    """A fresh copy of the config, with its Refs still Refs."""
    with script.reading_records():
        config: dict[str, Any] = _Unpickler(data, refs).load()
    return config


class SavedConfig(NamedTuple):
    """A config as it is recorded: its pickle, and the files of its objects."""

    data: bytes
    paths: list[str]

    def load(self, cache: dict[str, Ref[Any]]) -> PackedConfig:
        for path in self.paths:
            if path not in cache:
                cache[path] = pyobjstore.load(path)
        return PackedConfig(self.data, [cache[path] for path in self.paths])


def recorded_config(event: dict[str, Any], objects_folder: str) -> dict[str, Any] | SavedConfig:
    if event.get("pickle") is None:
        return dict(event["config"])
    paths = [f"{objects_folder}/{os.path.basename(name)}" for name in event["objects"]]
    return SavedConfig(base64.b64decode(event["pickle"]), paths)


def as_value(config: dict[str, Any] | SavedConfig) -> dict[str, Any]:
    return config.load({}).unpacked() if isinstance(config, SavedConfig) else config
