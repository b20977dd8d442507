"""save and load: an object and all that it refers to, as one stream. See docs/formats/values.md.

Frames are written as they lie in the store, children before parents, each once. Neither side seeks,
and load reads no byte past the end, so pipes, sockets and several saves in one stream all work.
"""

from __future__ import annotations

import contextlib
import io
import os
import secrets
import stat
import struct
import zlib
from collections.abc import Iterator
from typing import IO, Any, TypeAlias

import pyobjstore
from pyobjstore.errors import InvalidArgumentError, ObjectNotFoundError, StoreError

File: TypeAlias = "str | bytes | os.PathLike[Any] | IO[bytes]"
AnyRef: TypeAlias = "pyobjstore.Ref[Any]"

MAGIC = b"\x89POS\r\n\x1a\n"
VERSION = 1
_VERSION = struct.Struct("<I")
_COUNT = struct.Struct("<Q")
_RECORD = struct.Struct("<QQ?")  # the frame's size, its number of Refs, whether it is mutable
_CHECKSUM = struct.Struct("<I")
_CHUNK_BYTES = 2 << 20
_MAX_FRAME_BYTES = 1 << 46
_PATH_TYPES = (str, bytes, os.PathLike)


def save(ref: AnyRef | str, file: File) -> None:
    """Write an object, given by Ref or name, and the objects that it refers to, to a path or binary stream.

    A path is replaced in one step: it holds the old file or the whole new one, whatever happens.
    """
    if isinstance(ref, str):
        ref = pyobjstore.find(ref)
    if not isinstance(ref, pyobjstore.Ref):
        raise InvalidArgumentError(
            f"save takes a Ref or a name, not a {type(ref).__name__}; use save(put(value), file)"
        )
    objects = _children_first(ref)
    with _open_for_writing(file) as stream:
        writer = _Writer(stream)
        writer.write(MAGIC + _VERSION.pack(VERSION) + _COUNT.pack(len(objects)))
        writer.write_checksum()
        for each, children in objects:
            _write_object(writer, each, children)


def load(
    file: File, *, name: str | None = None, replace: bool = False, store: pyobjstore.Store | None = None
) -> AnyRef:
    """Put what `save` wrote into the store, and return its Ref. A damaged file leaves the store as it was.

    As with pickle, `get` on the result can run code from the file: load only files that you trust.
    """
    store = pyobjstore.job_store() if store is None else store
    refs: list[AnyRef] = []
    try:
        with _open_for_reading(file) as stream:
            reader = _Reader(
                stream, repr(os.fsdecode(file)) if isinstance(file, _PATH_TYPES) else "the stream"
            )
            count = _read_start(reader)
            for _ in range(count - 1):
                refs.append(_read_object(reader, store, refs, None, False))
            return _read_object(reader, store, refs, name, replace)
    finally:
        # A traceback would otherwise keep every object that was read before the fault.
        refs.clear()


def _children_first(root: AnyRef) -> list[tuple[AnyRef, list[int]]]:
    """Each object once, with the positions of its children. No recursion: chains can be long."""
    positions: dict[AnyRef, int] = {}
    objects: list[tuple[AnyRef, list[int]]] = []
    stack: list[tuple[AnyRef, list[AnyRef] | None]] = [(root, None)]
    while stack:
        ref, children = stack.pop()
        if children is not None:
            positions[ref] = len(objects)
            objects.append((ref, [positions[child] for child in children]))
        elif ref not in positions:
            if ref is not root and not ref.exists():
                raise ObjectNotFoundError(f"cannot save {root!r}: it refers to {ref!r}, which was deleted")
            children = ref.refs()
            stack.append((ref, children))
            stack.extend((child, None) for child in reversed(children))
    return objects


def _write_object(writer: _Writer, ref: AnyRef, children: list[int]) -> None:
    frame, mutable = ref.frame(), ref.mutable
    writer.write(_RECORD.pack(len(frame), len(children), mutable))
    writer.write_checksum()
    writer.write(struct.pack(f"<{len(children)}Q", *children))
    for start in range(0, len(frame), _CHUNK_BYTES):
        chunk = frame[start : start + _CHUNK_BYTES]
        # Another process may write to a mutable object between the checksum and the write.
        writer.write(bytes(chunk) if mutable else chunk)
    writer.write_checksum()


def _read_start(reader: _Reader) -> int:
    try:
        magic = reader.read(len(MAGIC))
    except StoreError:
        raise StoreError(
            f"{reader.label} is empty or truncated, or was not written by pyobjstore.save"
        ) from None
    if magic != MAGIC:
        raise StoreError(f"{reader.label} was not written by pyobjstore.save: it starts with {magic!r}")
    (version,) = reader.unpack(_VERSION)
    if version > VERSION:
        raise StoreError(
            f"{reader.label} has format version {version}, newer than the {VERSION} that this pyobjstore "
            "reads; upgrade pyobjstore"
        )
    count: int = reader.unpack(_COUNT)[0]
    reader.verify_checksum()
    if not (version and count):
        raise reader.corrupted()
    return count


def _read_object(
    reader: _Reader, store: pyobjstore.Store, earlier: list[AnyRef], name: str | None, replace: bool
) -> AnyRef:
    nbytes, child_count, mutable = reader.unpack(_RECORD)
    reader.verify_checksum()
    positions = [position for (position,) in _COUNT.iter_unpack(reader.read(child_count * _COUNT.size))]
    if not 0 < nbytes <= _MAX_FRAME_BYTES or any(position >= len(earlier) for position in positions):
        raise reader.corrupted()
    children = [earlier[position] for position in positions]
    try:
        with store.create_frame(nbytes, children, name=name, replace=replace, mutable=mutable) as draft:
            offset = 0
            for chunk in reader.chunks(nbytes):
                draft.write(offset, chunk)
                offset += len(chunk)
            reader.verify_checksum()
    finally:
        children.clear()
    return draft.ref


class _Writer:
    """Writes whole buffers, and keeps a checksum of everything so far."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._checksum = 0

    def write(self, data: bytes | memoryview) -> None:
        self._checksum = zlib.crc32(data, self._checksum)
        self._write_all(data)

    def write_checksum(self) -> None:
        self._write_all(_CHECKSUM.pack(self._checksum))

    def _write_all(self, data: bytes | memoryview) -> None:
        while data:
            written: int | None = self._stream.write(data)
            if written is None and isinstance(self._stream, io.RawIOBase):
                raise InvalidArgumentError("save needs a blocking stream")
            data = b"" if written is None else data[written:]


class _Reader:
    """Reads exact counts of bytes, and keeps a checksum of everything so far."""

    def __init__(self, stream: IO[bytes], label: str) -> None:
        self.label = label
        self._stream = stream
        self._checksum = 0
        self._position = 0

    def chunks(self, nbytes: int) -> Iterator[bytes]:
        while nbytes:
            chunk: bytes | None = self._stream.read(min(nbytes, _CHUNK_BYTES))
            if chunk is None:
                raise InvalidArgumentError("load needs a blocking stream")
            if not chunk:
                raise StoreError(f"{self.label} is truncated: it ends after {self._position} bytes")
            self._checksum = zlib.crc32(chunk, self._checksum)
            self._position += len(chunk)
            nbytes -= len(chunk)
            yield chunk

    def read(self, nbytes: int) -> bytes:
        return b"".join(self.chunks(nbytes))

    def unpack(self, layout: struct.Struct) -> tuple[Any, ...]:
        return layout.unpack(self.read(layout.size))

    def verify_checksum(self) -> None:
        expected = self._checksum
        if self.unpack(_CHECKSUM) != (expected,):
            raise self.corrupted()
        self._checksum = expected

    def corrupted(self) -> StoreError:
        return StoreError(
            f"{self.label} is corrupted within its first {self._position} bytes; use another copy"
        )


def _binary_stream(file: Any, method: str) -> IO[bytes]:
    if isinstance(file, io.TextIOBase) or not hasattr(file, method):
        raise InvalidArgumentError(
            f"expected a path or a stream opened in binary mode, not {type(file).__name__}"
        )
    stream: IO[bytes] = file
    return stream


def _open_for_reading(file: File) -> contextlib.AbstractContextManager[IO[bytes]]:
    if isinstance(file, _PATH_TYPES):
        return open(file, "rb")
    return contextlib.nullcontext(_binary_stream(file, "read"))


def _open_for_writing(file: File) -> contextlib.AbstractContextManager[IO[bytes]]:
    if not isinstance(file, _PATH_TYPES):
        return contextlib.nullcontext(_binary_stream(file, "write"))
    target = os.path.realpath(os.fsdecode(file))
    if os.fsdecode(file).endswith("/"):
        raise InvalidArgumentError(f"save writes one file, and {file!r} names a folder: add a file name")
    if os.path.exists(file) and not os.path.isfile(target):
        return open(file, "wb")  # a pipe, a device, or an open file that has no name
    return _replacing(target)


@contextlib.contextmanager
def _replacing(path: str) -> Iterator[IO[bytes]]:
    temporary = os.path.join(os.path.dirname(path), f".pyobjstore-{secrets.token_hex(8)}.tmp")
    try:
        with open(temporary, "xb") as stream:
            with contextlib.suppress(FileNotFoundError):
                os.fchmod(stream.fileno(), stat.S_IMODE(os.stat(path).st_mode))
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(temporary, path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        if isinstance(error, OSError) and error.filename == temporary:
            error.filename = path
        raise
