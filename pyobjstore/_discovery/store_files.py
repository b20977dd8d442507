"""Makes a file a store, and reads which store a file is."""

from __future__ import annotations

import functools
import os
import time
from typing import Any, NamedTuple

from pyobjstore import limits
from pyobjstore._discovery import named, spill_folders
from pyobjstore._system.binding import call, ffi, lib
from pyobjstore._system.descriptors import closing
from pyobjstore.errors import InvalidArgumentError, StoreError

_CAPACITY_MAX = 1 << 44


class Options(NamedTuple):
    """What a new store is made with."""

    capacity: int | str | None = None
    spill_dir: str | os.PathLike[str] | None = None


class Identity(NamedTuple):
    store_id: str
    capacity: int
    spill_folder: str


def is_formatted(fd: int) -> bool:
    return bool(lib.pos_identify(fd, ffi.new("pos_identity *")) != lib.POS_NOT_FOUND)


def identify(fd: int) -> Identity:
    if not is_formatted(fd):
        raise StoreError("the file is empty or is not a pyobjstore store; remove it")
    found = ffi.new("pos_identity *")
    call(lib.pos_identify, fd, found)
    return Identity(bytes(found.id).hex(), found.capacity, os.fsdecode(ffi.string(found.spill_path)))


def format_once(fd: int, store_id: str, options: Options, directory: str | None = None) -> None:
    """Does nothing to a file that is a store already. A named store has a `directory`."""
    if is_formatted(fd):
        return
    capacity = (
        _default_capacity(directory) if options.capacity is None else limits.parse_size(options.capacity)
    )
    if not 0 < capacity <= _CAPACITY_MAX:
        raise InvalidArgumentError(
            f"a capacity of {options.capacity!r} is outside the range of 1 byte to 16 TiB"
        )
    folder = spill_folders.choose(options.spill_dir, store_id, directory)
    if len(os.fsencode(folder)) >= lib.POS_PATH_MAX:
        raise InvalidArgumentError(f"the spill folder's path is too long: {folder!r} has over 1,023 bytes")
    spill_folders.sweep(os.path.dirname(folder), _named_stores)
    identity = {"id": list(bytes.fromhex(store_id)), "capacity": capacity, "spill_path": os.fsencode(folder)}
    call(lib.pos_format, fd, ffi.new("pos_identity *", identity))


def process_limits() -> Any:
    """Reading them takes longer than all the rest of opening a store, so one reading serves for a second."""
    return _read_limits(int(time.monotonic()), os.getpid())


@functools.lru_cache(maxsize=1)
def _read_limits(_second: int, _pid: int) -> Any:
    fields: dict[str, int | bytes] = {"cpus": limits.cpu_count()}
    if cgroup := limits.memory_cgroup():
        fields["memory_limit"] = cgroup.limit
        fields["memory_usage_path"] = os.fsencode(cgroup.usage_path)[: lib.POS_PATH_MAX - 1]
        fields["memory_stat_path"] = os.fsencode(cgroup.stat_path)[: lib.POS_PATH_MAX - 1]
    return ffi.new("pos_limits *", fields)


def _default_capacity(directory: str | None) -> int:
    capacity: int = (process_limits().memory_limit or limits.ram_size()) // 2
    if directory:
        filesystem = os.statvfs(directory)
        capacity = min(capacity, filesystem.f_blocks * filesystem.f_frsize * 3 // 4 or capacity)
    return capacity


def _named_stores() -> tuple[str, set[str]]:
    store_ids = set()
    for _, path in named.files():
        try:
            if (fd := named.open_existing(path)) is not None:
                with closing(fd):
                    store_ids.add(identify(fd).store_id)
        except StoreError as error:
            # A newer release's store, say: any folder might be its own.
            raise OSError(str(error)) from error
    return named.directory(), store_ids
