"""save and load: an object and all that it refers to, as one stream. See docs/formats/values.md.

Frames are written as they lie in the store, children before parents, each once. Neither side seeks
in a stream, and load reads no byte past the end, so pipes, sockets and several saves in a row all work.
"""

from __future__ import annotations

import contextlib
import io
import os
import stat
import struct
from typing import IO, Any, TypeAlias

import pyobjstore
from pyobjstore.datasets._checksummed import Reader, Version1Reader, Writer, read_up_to
from pyobjstore.errors import InvalidArgumentError, ObjectNotFoundError, StoreError

File: TypeAlias = "str | bytes | os.PathLike[Any] | IO[bytes]"
AnyRef: TypeAlias = "pyobjstore.Ref[Any]"
# Each object with the positions of its children.
_Objects: TypeAlias = "list[tuple[AnyRef, list[int]]]"

MAGIC = b"\x89POS\r\n\x1a\n"
VERSION = 2
_START = struct.Struct("<8sIQ")  # the magic, the version, the number of objects
_RECORD = struct.Struct("<QQ?")  # the frame's size, its number of Refs, whether it is mutable
_POSITION = struct.Struct("<Q")
_READ_BUFFER_BYTES = 64 << 10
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
    if isinstance(file, _PATH_TYPES):
        _write_path(os.fsdecode(file), objects)
    else:
        _write_stream(_binary_stream(file, "write"), objects)


def load(
    file: File, *, name: str | None = None, replace: bool = False, store: pyobjstore.Store | None = None
) -> AnyRef:
    """Put what `save` wrote into the store, and return its Ref. A damaged file leaves the store as it was.

    As with pickle, `get` on the result can run code from the file: load only files that you trust.
    """
    store = pyobjstore.job_store() if store is None else store
    if not isinstance(file, _PATH_TYPES):
        return _read_objects(*_read_start(_binary_stream(file, "read"), None), store, name, replace)
    with open(file, "rb", _READ_BUFFER_BYTES) as stream:
        return _read_objects(*_read_start(stream, os.fsdecode(file)), store, name, replace)


def _children_first(root: AnyRef) -> _Objects:
    """Each object once. No recursion: chains can be long."""
    if not root.refs():
        return [(root, [])]
    positions: dict[AnyRef, int] = {}
    objects: _Objects = []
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


def _write_path(path: str, objects: _Objects) -> None:
    if path.endswith("/"):
        raise InvalidArgumentError(f"save writes one file, and {path!r} names a folder: add a file name")
    target, mode = path, _mode_of(path)
    if mode is not None and stat.S_ISLNK(mode):
        target = os.path.realpath(path)
        mode = _mode_of(target)
        if mode is None and os.path.exists(path):  # an open file that has no name, as in /proc/self/fd
            mode = stat.S_IFLNK
    if mode is None or stat.S_ISREG(mode):
        _replace_file(target, mode, objects)
    else:  # a pipe or a device
        with open(path, "wb", 0) as stream:
            _write_stream(stream, objects)


def _mode_of(path: str) -> int | None:
    try:
        return os.lstat(path).st_mode
    except FileNotFoundError:
        return None


def _replace_file(path: str, mode: int | None, objects: _Objects) -> None:
    temporary = f"{path[: path.rfind('/') + 1]}.pyobjstore-{os.urandom(8).hex()}.tmp"
    try:
        with open(temporary, "xb", 0) as stream:
            if mode is not None:
                os.fchmod(stream.fileno(), stat.S_IMODE(mode))
            _write_stream(stream, objects)
            os.fsync(stream.fileno())
        os.replace(temporary, path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        if isinstance(error, OSError) and error.filename == temporary:
            error.filename = path
        raise


def _write_stream(stream: IO[bytes], objects: _Objects) -> None:
    writer = Writer(stream)
    writer.write(_START.pack(MAGIC, VERSION, len(objects)))
    writer.write_checksum()
    for ref, children in objects:
        frame, mutable = ref.frame(shared=True).toreadonly(), ref.mutable
        writer.write(_RECORD.pack(len(frame), len(children), mutable))
        writer.write_checksum()
        if children:
            writer.write(b"".join(map(_POSITION.pack, children)))
        writer.write(frame, may_change=mutable)
        writer.write_checksum()
    writer.flush()


def _read_start(stream: IO[bytes], path: str | None) -> tuple[Reader, int]:
    """A reader for the file's version, and the number of objects."""
    label = "the stream" if path is None else repr(path)
    start = read_up_to(stream, _START.size)
    if not MAGIC.startswith(start[: len(MAGIC)]):
        raise StoreError(
            f"{label} was not written by pyobjstore.save: it starts with {start[: len(MAGIC)]!r}"
        )
    if len(start) < _START.size:
        raise StoreError(f"{label} is empty or truncated: it ends after {len(start)} bytes")
    _, version, count = _START.unpack(start)
    if version > VERSION:
        raise StoreError(
            f"{label} has format version {version}, newer than the {VERSION} that this pyobjstore "
            "reads; upgrade pyobjstore"
        )
    reader = (Version1Reader if version == 1 else Reader)(stream, label, start, path is not None)
    reader.verify_checksum()
    if not (version and count):
        raise reader.corrupted()
    return reader, count


def _read_objects(
    reader: Reader, count: int, store: pyobjstore.Store, name: str | None, replace: bool
) -> AnyRef:
    refs: list[AnyRef] = []
    try:
        for _ in range(count - 1):
            refs.append(_read_object(reader, store, refs, None, False))
        return _read_object(reader, store, refs, name, replace)
    finally:
        # A traceback would otherwise keep every object that was read before the fault.
        refs.clear()


def _read_object(
    reader: Reader, store: pyobjstore.Store, earlier: list[AnyRef], name: str | None, replace: bool
) -> AnyRef:
    nbytes, child_count, mutable = _RECORD.unpack(reader.read(_RECORD.size))
    reader.verify_checksum()
    if not 0 < nbytes <= _MAX_FRAME_BYTES:
        raise reader.corrupted()
    children = _read_children(reader, child_count, earlier) if child_count else []
    try:
        with store.create_frame(nbytes, children, name=name, replace=replace, mutable=mutable) as draft:
            reader.read_into(draft)
            reader.verify_checksum()
    finally:
        children.clear()
    return draft.ref


def _read_children(reader: Reader, count: int, earlier: list[AnyRef]) -> list[AnyRef]:
    positions = [position for (position,) in _POSITION.iter_unpack(reader.read(count * _POSITION.size))]
    if max(positions) >= len(earlier):
        raise reader.corrupted()
    return [earlier[position] for position in positions]


def _binary_stream(file: Any, method: str) -> IO[bytes]:
    if isinstance(file, io.TextIOBase) or not hasattr(file, method):
        raise InvalidArgumentError(
            f"expected a path or a stream opened in binary mode, not {type(file).__name__}"
        )
    stream: IO[bytes] = file
    return stream
