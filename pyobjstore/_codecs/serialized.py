"""A value that is laid out as a frame but not yet copied anywhere."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from pyobjstore._codecs import array_views, borrowing, pieces
from pyobjstore._codecs.builder import FrameBuilder
from pyobjstore._codecs.frames import (
    ALIGNMENT,
    KIND_PICKLE,
    PADDING,
    VERSION,
    FrameWriter,
    array_head,
    is_plain_array,
    pack_head,
)
from pyobjstore._codecs.gather import add_array
from pyobjstore._codecs.pickler import Pickler
from pyobjstore._system import lazy
from pyobjstore.errors import Error, SerializationError

# From here a call of memcmp, which copies nothing and releases the GIL, pays.
_MEMCMP_BYTES = 1 << 16
_libc = ctypes.CDLL(None)


class Serialized:
    """The frame of a value. It points at the value's buffers, so it is no snapshot of them."""

    __slots__ = ("_builder", "_data_start", "_lead", "_prefix", "homes", "nbytes", "refs")

    def __init__(self, prefix: list[Any], builder: FrameBuilder, lead: FrameBuilder | None = None) -> None:
        """`prefix` comes before the builder's data area. `lead` is that area without its parts."""
        self._builder = builder
        self._lead = lead
        self._prefix = prefix
        self._data_start = sum(map(len, prefix))
        self.nbytes: int = self._data_start + builder.data_nbytes
        self.refs: list[Any] = list(builder.refs)
        self.homes: list[Any] = []

    def borrowing(self, store: Any, *, lasting: bool = True) -> Serialized:
        """What `store` needs to keep of the frame. The object must have `homes` as children, after `refs`.

        Unless it is `lasting`, it may keep a home of any size alive for a small part.
        """
        lead = self._lead
        chosen = lead and not self.homes and borrowing.choose(store, lead.parts, lasting)
        if not lead or not chosen:
            return self
        start = pieces.list_size(1 + len(lead.parts))
        listed = {
            each.number: pieces.Piece(home, each.offset, each.nbytes)
            for home, found in enumerate(chosen.values(), 1)
            for each in found
        }
        copied = {number: part for number, part in enumerate(lead.parts) if number not in listed}
        builder, offsets = lead.with_buffers(list(copied.values()))
        for (number, part), offset in zip(copied.items(), offsets, strict=True):
            listed[number] = pieces.Piece(0, start + self._data_start + offset, part.nbytes)
        first = pieces.Piece(0, start, self._data_start + lead.data_nbytes)
        head = pieces.pack_list([first, *(listed[number] for number in sorted(listed))], self.nbytes)
        # With `lead` it keeps the parts, and so the bytes of their homes.
        stored = Serialized([head, *self._prefix], builder, lead)
        stored.homes = list(chosen)
        return stored

    @property
    def places(self) -> tuple[Any, ...]:
        """Equal for frames that borrow the same bytes, and empty for one that borrows none."""
        return (self._prefix[0], *self.homes) if self.homes else ()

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
        if self.homes:
            return ref._children() == self.refs + self.homes and self._equals(ref._stored())
        if ref.refs() != self.refs:
            return False
        if self._lead is None:
            return self._equals(ref.frame())
        first, *others = ref._pieces()
        if not others:
            return self._equals(first)
        return Serialized(self._prefix, self._lead)._equals(first) and all(
            _starts_with(np.frombuffer(other, np.uint8), np.frombuffer(part, np.uint8))
            for other, part in zip(others, self._lead.parts, strict=True)  # equal heads list equal sizes
        )

    def _equals(self, frame: memoryview) -> bool:
        stored = np.frombuffer(frame, np.uint8)
        if len(stored) != self.nbytes:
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
        digest = lazy.module("xxhash").xxh3_128(repr(list(map(hash, self.refs + self.homes))).encode())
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
    obj: Any,
    *,
    pickler: Callable[..., Pickler] | None = None,
    put: Callable[[Any], Any] | None = None,
    store: Any = None,
) -> Serialized:
    """Lay `obj` out as a frame, without copying its large buffers or taking tickets for its Refs.

    `pickler` is a subclass of `Pickler`. `put` stores the pieces of a stream as objects of their
    own; without it, a stream is read into memory. With `store`, a put into that Store need not copy the
    buffers that lie in it already; the frame's bytes then depend on which those are.
    """
    builder = FrameBuilder(put, store)
    if pickler is None and is_plain_array(obj):
        return _array_frame(builder, obj)
    return _pickle(builder, obj, pickler or Pickler)


def _pickle(builder: FrameBuilder, obj: Any, pickler: Callable[..., Pickler]) -> Serialized:
    dumper = pickler(builder, 5, builder.add_pickle_buffer)
    dumper.builder = builder
    try:
        dumper.dump(obj)
        if builder.later_arrays:
            array_views.pickle_arrays(builder, dumper)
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
    whole, lead = builder, None
    if builder.parts:
        lead, (whole, offsets) = builder, builder.with_buffers(builder.parts)
        plans["parts"] = [[offset, part.nbytes] for offset, part in zip(offsets, builder.parts, strict=True)]
    stream_nbytes = sum(map(len, builder.stream))
    package = str(cls.__module__).partition(".")[0]
    type_name = cls.__name__ if package in ("builtins", "__main__") else f"{package}.{cls.__name__}"
    header = [stream_nbytes, whole.data_nbytes, len(builder.refs), builder.pickle_buffers, plans, type_name]
    head = pack_head(KIND_PICKLE, header, VERSION if lead else 1)
    return Serialized([head, *builder.stream, PADDING[-stream_nbytes % ALIGNMENT]], whole, lead)


def _array_frame(builder: FrameBuilder, array: Any) -> Serialized:
    """The same frame as the store's own fast path makes, which C code can read too."""
    fortran = array.flags.fnc or (not array.flags.forc and 0 < abs(array.strides[0]) < abs(array.strides[-1]))
    add_array(builder, array.T if fortran else array)
    whole, lead = (builder.with_buffers(builder.parts)[0], builder) if builder.parts else (builder, None)
    whole.drop_last_padding(array.nbytes)
    return Serialized([array_head(array.dtype, array.shape, fortran)], whole, lead)
