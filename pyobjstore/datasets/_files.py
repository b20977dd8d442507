"""save and load: an object and all that it refers to, as one stream. See docs/formats/values.md.

Neither side seeks in a stream, and load reads no byte past the end, so pipes, sockets and several saves in a
row all work.
"""

from __future__ import annotations

import io
import os
import stat
import struct
from typing import IO, Any, TypeAlias

import pyobjstore
from pyobjstore._system.atomic_files import whole_file
from pyobjstore.datasets._checksummed import Reader, Version1Reader, Writer, read_up_to
from pyobjstore.datasets._records import BORROWS, ELSEWHERE, MUTABLE, AnyRef, Record, SaveApart, records_of
from pyobjstore.errors import InvalidArgumentError, StoreError

File: TypeAlias = "str | bytes | os.PathLike[Any] | IO[bytes]"

MAGIC = b"\x89POS\r\n\x1a\n"
VERSION = 3  # of a file in which an object borrows. Others say 2, which earlier releases read
_START = struct.Struct("<8sIQ")  # the magic, the version, the number of objects
_RECORD = struct.Struct("<QQB")  # the size of its content, its number of children, its kind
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
    records = records_of(ref, None)
    if isinstance(file, _PATH_TYPES):
        _write_path(os.fsdecode(file), records)
    else:
        _write_stream(_binary_stream(file, "write"), records)


def save_with_homes_apart(ref: AnyRef, stream: IO[bytes], save_apart: SaveApart) -> None:
    """Like `save`, but the file only names the homes that others use too, so that files can share them.

    `save_apart(home)` must `save` the home, unless it has already, and return its path from this folder.
    """
    _write_stream(stream, records_of(ref, save_apart))


def homes_apart(path: str) -> list[str]:
    """The paths that a file names, as `save_apart` returned them. It skips, and does not verify, the rest."""
    with open(path, "rb") as stream:
        reader, count = _read_start(stream, path)
        found = []
        for _ in range(count if reader.version >= 3 else 0):
            start = stream.read(_RECORD.size + _POSITION.size)  # a checksum is as long as a position
            if len(start) < _RECORD.size + _POSITION.size:
                raise reader.corrupted()
            nbytes, child_count, kind = _RECORD.unpack_from(start)
            end = stream.tell() + nbytes + (child_count + 1) * _POSITION.size
            if end > os.fstat(stream.fileno()).st_size:
                raise reader.corrupted()
            if kind == ELSEWHERE:
                found.append(os.fsdecode(stream.read(nbytes)))
            stream.seek(end)
        return found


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


def _write_path(path: str, records: list[Record]) -> None:
    if path.endswith("/"):
        raise InvalidArgumentError(f"save writes one file, and {path!r} names a folder: add a file name")
    target, mode = path, _mode_of(path)
    if mode is not None and stat.S_ISLNK(mode):
        target = os.path.realpath(path)
        mode = _mode_of(target)
        if mode is None and os.path.exists(path):  # an open file that has no name, as in /proc/self/fd
            mode = stat.S_IFLNK
    if mode is None or stat.S_ISREG(mode):
        _replace_file(target, mode, records)
    else:  # a pipe or a device
        with open(path, "wb", 0) as stream:
            _write_stream(stream, records)


def _mode_of(path: str) -> int | None:
    try:
        return os.lstat(path).st_mode
    except FileNotFoundError:
        return None


def _replace_file(path: str, mode: int | None, records: list[Record]) -> None:
    with whole_file(path) as fd, open(fd, "wb", 0, closefd=False) as stream:
        if mode is not None:
            os.fchmod(fd, stat.S_IMODE(mode))
        _write_stream(stream, records)
        os.fsync(fd)


def _write_stream(stream: IO[bytes], records: list[Record]) -> None:
    writer = Writer(stream)
    borrows = any(child & BORROWS for record in records for child in record.children)
    writer.write(_START.pack(MAGIC, VERSION if borrows else 2, len(records)))
    writer.write_checksum()
    for kind, children, content in records:
        buffers = [buffer.toreadonly() for buffer in content()]
        writer.write(_RECORD.pack(sum(map(len, buffers)), len(children), kind))
        writer.write_checksum()
        if children:
            writer.write(b"".join(map(_POSITION.pack, children)))
        if len(buffers) == 1:
            writer.write(buffers[0], may_change=kind == MUTABLE)
        else:
            writer.write_joined(buffers)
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
    reader = (Version1Reader if version == 1 else Reader)(stream, label, start, path, version)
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
    nbytes, child_count, kind = _RECORD.unpack(reader.read(_RECORD.size))
    reader.verify_checksum()
    if not 0 < nbytes <= _MAX_FRAME_BYTES or kind > ELSEWHERE:
        raise reader.corrupted()
    if kind == ELSEWHERE:
        return _load_home(reader, nbytes, store)
    children = _read_children(reader, child_count, earlier) if child_count else []
    try:
        with store.create_frame(
            nbytes, children, name=name, replace=replace, mutable=kind == MUTABLE
        ) as draft:
            reader.read_into(draft)
            reader.verify_checksum()
    finally:
        children.clear()
    return draft.ref


def _read_children(reader: Reader, count: int, earlier: list[AnyRef]) -> list[AnyRef]:
    positions = [position for (position,) in _POSITION.iter_unpack(reader.read(count * _POSITION.size))]
    if max(position & ~BORROWS for position in positions) >= len(earlier):
        raise reader.corrupted()
    return [earlier[at & ~BORROWS]._as_home() if at & BORROWS else earlier[at] for at in positions]


def _load_home(reader: Reader, nbytes: int, store: pyobjstore.Store) -> AnyRef:
    relative = os.fsdecode(reader.read(nbytes))
    reader.verify_checksum()
    if reader.path is None:
        raise StoreError(
            f"this stream shares bytes with the file {relative!r}: load it by its path, where it lies"
        )
    path = os.path.normpath(os.path.join(os.path.dirname(os.path.realpath(reader.path)), relative))
    try:
        return load(path, store=store)
    except FileNotFoundError:
        raise StoreError(
            f"{reader.path!r} shares bytes with {path!r}, which is missing. Move the whole folder, or make a "
            "file that stands alone with save(load(path), new_path)"
        ) from None


def _binary_stream(file: Any, method: str) -> IO[bytes]:
    if isinstance(file, io.TextIOBase) or not hasattr(file, method):
        raise InvalidArgumentError(
            f"expected a path or a stream opened in binary mode, not {type(file).__name__}"
        )
    stream: IO[bytes] = file
    return stream
