"""Whether the files that a build read still hold what they held.

Contents decide. A file's stamp (size, times, inode) only saves reading it again.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from pyobjstore.ops._checked_json import value_digest

_SECOND = 10**9
# Some file systems round times to this, so a younger file could change again and keep its stamp.
_COARSEST_TICK = 2 * _SECOND
_WORTH_A_NOTE = 1 << 20  # fewer bytes than this are simply read again


class Input(NamedTuple):
    digest: str
    stamp: list[int]
    stamp_is_reliable: bool  # the file is old enough that any later write changes its stamp


def file_digest(path: str) -> str:
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        while block := file.read(1 << 16):
            digest.update(block)
    return digest.hexdigest()


def _stamp(path: str) -> list[int]:
    status = os.stat(path)
    return [status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino]


def _is_reliable(stamp: list[int], now: int) -> bool:
    return stamp[0] < now - _COARSEST_TICK


def snapshot(paths: Iterable[str]) -> dict[str, Input]:
    """Describe each file as it is now. One that cannot be read gets an entry that matches nothing."""
    inputs = {}
    for path in paths:
        now = time.time_ns()
        try:
            # The stamp comes second, so that it shows a write made while the file was read.
            digest, stamp = file_digest(path), _stamp(path)
            inputs[path] = Input(digest, stamp, _is_reliable(stamp, now))
        except OSError:
            inputs[path] = Input("", [now], stamp_is_reliable=False)
    return inputs


def written_since(start_ns: int, before: Mapping[str, Input], after: Mapping[str, Input]) -> list[str]:
    """The files of `after` that may have changed since `before` was taken, at `start_ns`."""

    def written(path: str, now: Input) -> bool:
        if path in before:  # compared without a clock, since a file server's clock may be wrong
            return (before[path].digest, before[path].stamp) != (now.digest, now.stamp)
        changed_ns = now.stamp[0]
        return changed_ns > start_ns - (0 if changed_ns % _SECOND else _COARSEST_TICK)

    return [path for path, now in after.items() if written(path, now)]


def unchanged(inputs: Mapping[str, Sequence[Any]], note_prefix: str | None = None) -> bool:
    """Whether a recorded snapshot still holds.

    On another machine or in a new container every stamp differs, and the compiler is tens of megabytes.
    With `note_prefix`, an empty file notes that the present stamps stand for the same contents.
    """
    now = time.time_ns()
    try:
        doubted = {
            path: stamp
            for path, (_, recorded, stamp_is_reliable) in inputs.items()
            if (stamp := _stamp(path)) != recorded or not stamp_is_reliable
        }
        note = None
        if note_prefix and sum(size for _, _, size, _ in doubted.values()) > _WORTH_A_NOTE:
            note = note_prefix + value_digest(doubted)
            if os.access(note, os.F_OK):
                return True
        if any(_digest_at(path, stamp, now) != inputs[path][0] for path, stamp in doubted.items()):
            return False
    except OSError:
        return False
    if note and all(_is_reliable(stamp, now) for stamp in doubted.values()):
        with contextlib.suppress(OSError):  # a read-only cache still serves
            open(note, "x").close()
    return True


def _digest_at(path: str, stamp: list[int], now: int) -> str:
    return _cached_digest(path, *stamp) if _is_reliable(stamp, now) else file_digest(path)


@functools.lru_cache(maxsize=4096)
def _cached_digest(path: str, *stamp: int) -> str:
    """Every build names the compiler, and a process need read it only once."""
    return file_digest(path)
