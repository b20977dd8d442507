"""A value that is laid out as a frame but not yet copied anywhere."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from pyobjstore._codecs.builder import PADDING, FrameBuilder
from pyobjstore._codecs.gather import add_array
from pyobjstore._codecs.pickler import Pickler
from pyobjstore._frames import ALIGNMENT, KIND_PICKLE, FrameWriter, array_head, is_plain_array, pack_head
from pyobjstore.errors import Error, SerializationError

# From here a call of memcmp, which copies nothing and releases the GIL, pays.
_MEMCMP_BYTES = 1 << 16
_libc = ctypes.CDLL(None)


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

    def tobytes(self) -> bytes:
        """The whole frame, copied."""
        if not self._builder.fills:
            return b"".join(self._prefix + self._builder.buffers)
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
            self._fill(np.frombuffer(draft.memory, np.uint8))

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

    def _pieces(self) -> tuple[list[int], list[Any]]:
        offsets, buffers, end = [], [], 0
        for piece in filter(None, self._prefix):
            offsets.append(end)
            buffers.append(piece)
            end += len(piece)
        return offsets + [end + offset for offset in self._builder.offsets], buffers + self._builder.buffers

    def _fill(self, frame: Any) -> None:
        data = frame[self._data_start :]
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
    if pickler is None and is_plain_array(obj):
        return _array_frame(builder, obj)
    dumper = (pickler or Pickler)(builder, 5, builder.add_pickle_buffer)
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
        raise SerializationError(
            f"cannot store this {type(obj).__name__}: {type(error).__name__}: {error}. Leave out the part "
            "that cannot be pickled, or describe its type with pyobjstore.register_type"
        ) from error


def _pickle_frame(builder: FrameBuilder, cls: type) -> Serialized:
    plans = {name: plan(builder) for name, plan in builder.planners.items()} if builder.planners else {}
    stream_nbytes = sum(map(len, builder.stream))
    package = str(cls.__module__).partition(".")[0]
    type_name = cls.__name__ if package in ("builtins", "__main__") else f"{package}.{cls.__name__}"
    header = [stream_nbytes, builder.data_nbytes, len(builder.refs), builder.pickle_buffers, plans, type_name]
    padding = PADDING[-stream_nbytes % ALIGNMENT]
    return Serialized([pack_head(KIND_PICKLE, header), *builder.stream, padding], builder)


def _array_frame(builder: FrameBuilder, array: Any) -> Serialized:
    """The same frame as the store's own fast path makes, which C code can read too."""
    fortran = array.flags.fnc or (not array.flags.forc and 0 < abs(array.strides[0]) < abs(array.strides[-1]))
    add_array(builder, array.T if fortran else array)
    builder.drop_last_padding(array.nbytes)
    return Serialized([array_head(array.dtype, array.shape, fortran)], builder)
