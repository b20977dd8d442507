"""The cache's small files: JSON behind a checksum, so that damage is never taken for content."""

from __future__ import annotations

import hashlib
import json
from typing import Any

from pyobjstore._system.atomic_files import whole_file
from pyobjstore.errors import BuildError

FORMAT = 1

Fields = dict[str, Any]


def value_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def read_checked(path: str) -> Fields | None:
    """Return the file's fields, or None if it is missing or damaged."""
    try:
        with open(path, "rb", buffering=0) as file:
            checksum, _, body = file.read().partition(b"\n")
    except OSError:
        return None
    if checksum != _checksum(body):
        return None
    fields: Fields = json.loads(body)
    if fields["format"] > FORMAT:
        raise BuildError(
            f"{path!r} has op cache format {fields['format']}, and this pyobjstore reads up to {FORMAT}. "
            "Upgrade pyobjstore, or choose another cache with cache_dir= or PYOBJSTORE_OP_CACHE"
        )
    return fields


def write_checked(path: str, fields: Fields) -> None:
    """Write the file so that readers see all of it or none."""
    body = json.dumps({"format": FORMAT, **fields}).encode()
    with whole_file(path) as fd, open(fd, "wb", closefd=False) as file:
        file.write(_checksum(body) + b"\n" + body)


def _checksum(body: bytes) -> bytes:
    return hashlib.sha256(body).hexdigest().encode()
