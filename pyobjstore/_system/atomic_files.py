"""Writes a file so that others see all of it or none."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

_PREFIX, _SUFFIX = ".pyobjstore-", ".partial"


@contextlib.contextmanager
def whole_file(path: str, mode: int = 0o666, *, replace: bool = True) -> Iterator[int]:
    """A descriptor for a new file, which appears at `path` if the block succeeds.

    Without `replace`, a file that is there by then stays, and FileExistsError is raised. For the file to
    survive a power cut, call `os.fsync` in the block.
    """
    partial = os.path.join(os.path.dirname(path), f"{_PREFIX}{os.urandom(8).hex()}{_SUFFIX}")
    try:
        fd = os.open(partial, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
        try:
            yield fd
        finally:
            os.close(fd)
        if replace:
            os.replace(partial, path)
        else:
            os.link(partial, path)
            os.unlink(partial)
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.unlink(partial)
        if isinstance(error, OSError) and error.filename == partial:
            raise OSError(error.errno, error.strerror, path) from None
        raise


def is_partial(name: str) -> bool:
    """Whether a file of this name is still being written, or was left by a writer that was killed."""
    return name.startswith(_PREFIX) and name.endswith(_SUFFIX)
