"""Whether the files that a build read still hold what they held.

Contents decide. A file's stamp (size, times, inode) only saves reading it again.
"""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

_SECOND = 10**9
# The coarsest file times in use: a younger file could change again and keep its stamp.
_COARSEST_TICK = 2 * _SECOND


class Input(NamedTuple):
    digest: str
    stamp: list[int]
    settled: bool  # any later write changes the stamp


def file_digest(path: str) -> str:
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        while block := file.read(1 << 16):
            digest.update(block)
    return digest.hexdigest()


def _stamp(path: str) -> list[int]:
    status = os.stat(path)
    return [status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino]


def snapshot(paths: Iterable[str]) -> dict[str, Input]:
    """Describe each file as it is now. One that cannot be read gets an entry that matches nothing."""
    inputs = {}
    for path in paths:
        now = time.time_ns()
        try:
            # The stamp comes second, so that it shows a write made while the file was read.
            digest, stamp = file_digest(path), _stamp(path)
            inputs[path] = Input(digest, stamp, settled=stamp[0] < now - _COARSEST_TICK)
        except OSError:
            inputs[path] = Input("", [now], settled=False)
    return inputs


def written_since(start_ns: int, before: Mapping[str, Input], after: Mapping[str, Input]) -> list[str]:
    """The files of `after` that may have changed since `before` was taken, at `start_ns`."""

    def written(path: str, now: Input) -> bool:
        if path in before:  # needs no clock, so a file server's may be wrong
            return (before[path].digest, before[path].stamp) != (now.digest, now.stamp)
        changed_ns = now.stamp[0]
        return changed_ns > start_ns - (0 if changed_ns % _SECOND else _COARSEST_TICK)

    return [path for path, now in after.items() if written(path, now)]


def unchanged(
    inputs: Mapping[str, Sequence[Any]],
    absent: Iterable[str] = (),
    digest_of: Callable[[str], str] = file_digest,
) -> bool:
    """Whether a recorded snapshot still holds, and nothing has appeared at the `absent` paths."""
    try:
        for path, (digest, stamp, settled) in inputs.items():
            if not (settled and _stamp(path) == stamp) and digest_of(path) != digest:
                return False
    except OSError:
        return False
    return not any(os.access(path, os.F_OK) for path in absent)
