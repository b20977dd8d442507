"""A value that is laid out as a frame but not yet copied anywhere."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from pyobjstore._codecs.builder import FrameBuilder
from pyobjstore._codecs.for_numpy import DTYPE_NAMES
from pyobjstore._codecs.frames import (
    ALIGNMENT,
    KIND_PICKLE,
    PADDING,
    FrameWriter,
    array_head,
    is_plain_array,
    pack_head,
    remember,
)
from pyobjstore._codecs.gather import add_array
from pyobjstore._codecs.pickler import Pickler
from pyobjstore._system import lazy
from pyobjstore.errors import Error, SerializationError

# From here a call of memcmp, which copies nothing and releases the GIL, pays.
_MEMCMP_BYTES = 1 << 16
_libc = ctypes.CDLL(None)

_BATCH_TYPES = (list, tuple, dict)
_MAX_BATCH_ARRAYS = 32
_MAX_BATCH_PREFIX_BYTES = 2048
# By a batch's type, keys, dtypes and shapes: all of its frame that comes before the data area.
_batch_prefixes: dict[tuple[Any, ...], bytes] = {}


class Serialized:
    """The frame of a value. It points at the value's buffers, so it is no snapshot of them."""

    __slots__ = ("_builder", "_data_start", "_prefix", "nbytes", "refs")

    def __init__(self, prefix: list[Any], builder: FrameBuilder) -> None:
        """`prefix` is the bytes that come before the builder's data area."""
        self._builder = builder
        self._prefix = prefix
        self._data_start = sum(map(len, prefix))
        self.nbytes: int = self._data_start + builder.data_nbytes
        self.refs: list[Any] = list(builder.refs)

    def buffers(self) -> list[Any] | None:
        """The frame as contiguous buffers, back to back. None if a part exists only once it is written."""
        return None if self._builder.fills else self._prefix + self._builder.buffers

    def tobytes(self) -> bytes:
        """The whole frame, copied."""
        if buffers := self.buffers():
            return b"".join(buffers)
        frame = np.empty(self.nbytes, np.uint8)
        for offset, buffer in zip(*self._pieces(), strict=True):
            piece = np.frombuffer(buffer, np.uint8)
            frame[offset : offset + len(piece)] = piece
        self._fill(frame)
        return frame.tobytes()

    def write_to(self, draft: FrameWriter) -> None:
        """Write every byte of the frame into a draft of `nbytes` bytes."""
        draft.write_many(*self._pieces())
        if self._builder.fills:
            draft.fill(self._fill)

    def matches(self, ref: Any) -> bool:
        """Whether the stored object has exactly these bytes and these Refs."""
        stored = np.frombuffer(ref.frame(), np.uint8)
        if len(stored) != self.nbytes or ref.refs() != self.refs:
            return False
        for offset, buffer in zip(*self._pieces(), strict=True):
            if not _starts_with(stored[offset:], np.frombuffer(buffer, np.uint8)):
                return False
        for offset, nbytes, fill in self._builder.fills:
            part = np.empty(nbytes, np.uint8)
            fill(part)
            if not _starts_with(stored[self._data_start + offset :], part):
                return False
        return True

    def digest(self) -> bytes:
        """A hash of the frame and its Refs."""
        digest = lazy.module("xxhash").xxh3_128(repr(list(map(hash, self.refs))).encode())
        for buffer in self.buffers() or [self.tobytes()]:
            digest.update(np.frombuffer(buffer, np.uint8))
        return bytes(digest.digest())

    def _pieces(self) -> tuple[list[int], list[Any]]:
        offsets, buffers, end = [], [], 0
        for piece in filter(None, self._prefix):
            offsets.append(end)
            buffers.append(piece)
            end += len(piece)
        return offsets + [end + offset for offset in self._builder.offsets], buffers + self._builder.buffers

    def _fill(self, frame: Any) -> None:
        data = np.frombuffer(frame, np.uint8)[self._data_start :]
        for offset, nbytes, fill in self._builder.fills:
            fill(data[offset : offset + nbytes])


def _starts_with(whole: Any, part: Any) -> bool:
    """`whole` is at least as long as `part`."""
    if len(part) < _MEMCMP_BYTES:
        return bool(whole[: len(part)].tobytes() == part.tobytes())
    return not _libc.memcmp(whole.ctypes, part.ctypes, ctypes.c_size_t(len(part)))


def serialize(
    obj: Any, *, pickler: Callable[..., Pickler] | None = None, put: Callable[[Any], Any] | None = None
) -> Serialized:
    """Lay `obj` out as a frame, without copying its large buffers or taking tickets for its Refs.

    `pickler` is a subclass of `Pickler`. `put` stores the pieces of a stream as objects of their
    own; without it, a stream is read into memory.
    """
    builder = FrameBuilder(put)
    if pickler is None:
        if type(obj) in _BATCH_TYPES and (serialized := _batch_frame(builder, obj)):
            return serialized
        if is_plain_array(obj):
            return _array_frame(builder, obj)
    return _pickle(builder, obj, pickler or Pickler)


def _batch_frame(builder: FrameBuilder, batch: Any) -> Serialized | None:
    """For a list, tuple or dict of a few dense arrays: its pickle is that of the last one of its form."""
    if len(batch) > _MAX_BATCH_ARRAYS:
        return None
    kind = type(batch)
    batch = kind(batch)  # another thread may change the original
    arrays = batch.values() if kind is dict else batch
    facts: list[Any] = [kind]
    for array in arrays:
        if type(array) is not np.ndarray or not array.flags.c_contiguous:
            return None
        facts += DTYPE_NAMES.get(id(array.dtype)), array.shape
    if None in facts or len(set(map(id, arrays))) < len(arrays):
        return None
    if kind is dict:
        if set(map(type, batch)) != {str}:  # keys of other types can be equal and not the same
            return None
        facts += batch
    form = tuple(facts)
    if prefix := _batch_prefixes.get(form):
        for array in arrays:
            builder.add_buffer(array, array.nbytes)
        return Serialized([prefix], builder)
    serialized = _pickle(builder, batch, Pickler)
    if serialized._data_start <= _MAX_BATCH_PREFIX_BYTES:
        remember(_batch_prefixes, form, b"".join(serialized._prefix))
    return serialized


def _pickle(builder: FrameBuilder, obj: Any, pickler: Callable[..., Pickler]) -> Serialized:
    dumper = pickler(builder, 5, builder.add_pickle_buffer)
    dumper.builder = builder
    try:
        dumper.dump(obj)
        return _pickle_frame(builder, type(obj))
    except BaseException as error:
        # The traceback keeps these two, which must not keep the pieces of a stream in the store.
        dumper.clear_memo()
        builder.refs.clear()
        if (
            builder.source_failed
            or isinstance(error, (Error, MemoryError))
            or not isinstance(error, Exception)
        ):
            raise
        raise SerializationError(dumper.explain(obj, error)) from error
    finally:
        dumper.latest = None


def _pickle_frame(builder: FrameBuilder, cls: type) -> Serialized:
    plans = {name: plan(builder) for name, plan in builder.planners.items()} if builder.planners else {}
    stream_nbytes = sum(map(len, builder.stream))
    facts = stream_nbytes, builder.data_nbytes, len(builder.refs), str(cls.__module__), cls.__name__
    if plans or builder.pickle_buffers:
        head = _head(*facts, builder.pickle_buffers, plans)
    else:
        head = _usual_head(*facts)
    return Serialized([head, *builder.stream, PADDING[-stream_nbytes % ALIGNMENT]], builder)


def _head(
    stream_nbytes: int,
    data_nbytes: int,
    ref_count: int,
    module: str,
    name: str,
    spans: Any = (),
    plans: Any = None,
) -> bytes:
    package = module.partition(".")[0]
    type_name = name if package in ("builtins", "__main__") else f"{package}.{name}"
    return pack_head(KIND_PICKLE, [stream_nbytes, data_nbytes, ref_count, spans, plans or {}, type_name])


_usual_head = functools.lru_cache(maxsize=1024)(_head)


def _array_frame(builder: FrameBuilder, array: Any) -> Serialized:
    """The same frame as the store's own fast path makes, which C code can read too."""
    fortran = array.flags.fnc or (not array.flags.forc and 0 < abs(array.strides[0]) < abs(array.strides[-1]))
    add_array(builder, array.T if fortran else array)
    builder.drop_last_padding(array.nbytes)
    return Serialized([array_head(array.dtype, array.shape, fortran)], builder)
