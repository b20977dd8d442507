"""The shared libraries that ops link to. A process loads each once, and never sees a later version."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pyobjstore.errors import BuildError

# By path, the digest of each that an op made this process load.
_loaded: dict[str, str] = {}


@contextlib.contextmanager
def same_dependencies(inputs: Mapping[str, Sequence[Any]]) -> Iterator[None]:
    """Surrounds the loading of a build, and refuses one that would run a library's old code."""
    digests = {
        os.path.abspath(path): digest
        for path, (digest, *_) in inputs.items()
        if ".so" in path and re.search(r"\.so[.\d]*$", path)
    }
    for path, digest in digests.items():
        if _loaded.get(path, digest) != digest:
            raise BuildError(
                f"{path!r} has changed since this process loaded it, and a process cannot load a shared "
                "library twice. Start a new process, or link to a static library"
            )
    missing = [path for path in digests if not _is_loaded(path)]
    yield
    _loaded.update((path, digests[path]) for path in missing if _is_loaded(path))


def _is_loaded(path: str) -> bool:
    try:
        ctypes.CDLL(path, os.RTLD_NOLOAD)  # cffi's dlopen crashes when this flag finds nothing
    except (OSError, UnicodeError):
        return False
    return True
