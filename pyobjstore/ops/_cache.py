"""The cache's folders (docs/formats/op-cache.md): one for each request, and in it finished builds.

A build is made in a private folder, appears by one rename, and its files are never changed afterwards.
"""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pyobjstore.limits
from pyobjstore._system.atomic_files import whole_file
from pyobjstore.errors import BuildError, InvalidArgumentError
from pyobjstore.ops._checked_json import Fields, read_checked, value_digest, write_checked
from pyobjstore.ops._inputs import file_digest, unchanged
from pyobjstore.ops._lock import locked
from pyobjstore.ops._request import StrPath, absolute
from pyobjstore.ops._unique_symbols import has_unique_symbols

LIBRARY = "op.so"
_MANIFEST = "manifest"
_NOTE_PREFIX = "verified-"
_BUILD_PREFIX = "build-"
_PRIVATE_PREFIX = "private-"
_INLINE = "inline"
_ABANDONED_SECONDS = 24 * 3600
_CHOOSE_ANOTHER = "Choose another folder with cache_dir= or PYOBJSTORE_OP_CACHE"


class Build(NamedTuple):
    library: str
    manifest: Fields


@dataclass(frozen=True)
class CacheEntry:
    """One build in the cache."""

    path: Path  # the shared library
    sources: tuple[str, ...]  # empty if the manifest is damaged
    nbytes: int
    last_used: float  # seconds since the epoch
    state: str  # "ready"; "stale": a file that it was built from has changed or gone; "damaged"


def default_cache_dir() -> Path:
    """PYOBJSTORE_OP_CACHE if it is set, or else pyobjstore/ops in the user's cache folder."""
    return Path(locate(None))


def locate(cache_dir: StrPath | None) -> str:
    if chosen := cache_dir or os.environ.get("PYOBJSTORE_OP_CACHE"):
        return absolute(os.path.expanduser(chosen))
    base = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(base):
        base = os.path.expanduser("~/.cache")
    if not os.path.isabs(base):
        raise BuildError(f"this user has no home folder for the op cache. {_CHOOSE_ANOTHER}")
    return os.path.join(base, "pyobjstore", "ops")


def open_cache(cache_dir: StrPath | None) -> str:
    """Make the cache if need be, and check that code may be loaded from it."""
    cache = locate(cache_dir)
    try:
        if not os.path.isdir(cache):
            os.makedirs(cache, mode=0o700, exist_ok=True)
        status = os.stat(cache)
        noexec = os.statvfs(cache).f_flag & os.ST_NOEXEC
    except OSError as error:
        raise unusable(cache, error) from error
    if noexec:
        raise BuildError(
            f"the op cache {cache!r} is mounted noexec, so nothing can be loaded from it. {_CHOOSE_ANOTHER}"
        )
    is_default = not (cache_dir or os.environ.get("PYOBJSTORE_OP_CACHE"))
    if is_default and (status.st_uid != os.geteuid() or status.st_mode & 0o022):
        raise BuildError(
            f"the op cache {cache!r} is not private (uid {status.st_uid}, mode {status.st_mode & 0o777:o}), "
            f"so another user could have put code there. {_CHOOSE_ANOTHER}, or remove this one"
        )
    return cache


def unusable(cache: str, error: OSError) -> BuildError:
    return BuildError(f"cannot write to the op cache {cache!r}: {error.strerror or error}. {_CHOOSE_ANOTHER}")


def inline_source(cache: str, text: str, suffix: str) -> str:
    """The path of a file with exactly this text, so that the compiler's line numbers are the user's."""
    path = f"{cache}/{_INLINE}/{value_digest([text, suffix])}{suffix}"
    content = text.encode(errors="surrogateescape")

    def is_there() -> bool:
        return os.path.exists(path) and Path(path).read_bytes() == content

    try:
        if not is_there():
            # Writing it a second time would look like an edit to a build that had started.
            with locked(os.path.dirname(path), keep_waiting=lambda owner: True):
                if not is_there():
                    with whole_file(path) as fd, open(fd, "wb", closefd=False) as file:
                        file.write(content)
    except OSError as error:
        raise unusable(cache, error) from error
    return path


def _children(folder: str, prefix: str = "") -> list[str]:
    try:
        return [f"{folder}/{name}" for name in sorted(os.listdir(folder)) if name.startswith(prefix)]
    except (FileNotFoundError, NotADirectoryError):
        return []


def _is_intact(folder: str, manifest: Fields) -> bool:
    library = f"{folder}/{LIBRARY}"
    try:
        # Earlier releases could leave unique symbols in a build, and such a build can give old results.
        return file_digest(library) == manifest["library"] and not has_unique_symbols(library)
    except OSError:
        return False


def _all_absent(paths: Iterable[str]) -> bool:
    return not any(os.access(path, os.F_OK) for path in paths)


def _usable_build(folder: str) -> Build | None:
    manifest = read_checked(f"{folder}/{_MANIFEST}")
    if (
        manifest
        and _all_absent(manifest["absent"])
        and unchanged(manifest["inputs"], f"{folder}/{_NOTE_PREFIX}")
        and _is_intact(folder, manifest)
    ):
        with contextlib.suppress(OSError):  # a read-only cache still serves
            os.utime(folder)
        return Build(f"{folder}/{LIBRARY}", manifest)
    return None


def find_build(request_folder: str) -> Build | None:
    """A verified build whose inputs are as they were."""
    # Each edit of a header leaves a build behind, and the one last used is nearly always the one wanted.
    folders = sorted(_children(request_folder, _BUILD_PREFIX), key=_last_used, reverse=True)
    return next(filter(None, map(_usable_build, folders)), None)


def intact_build(library: str) -> Build | None:
    """The build that has this file, whatever has become of its inputs."""
    folder = os.path.dirname(library)
    manifest = read_checked(f"{folder}/{_MANIFEST}")
    return Build(library, manifest) if manifest and _is_intact(folder, manifest) else None


def _last_used(folder: str) -> float:
    try:
        return os.stat(folder).st_mtime
    except FileNotFoundError:  # pruned meanwhile
        return 0


@contextlib.contextmanager
def private_folder(request_folder: str) -> Iterator[str]:
    folder = f"{request_folder}/{_PRIVATE_PREFIX}{host()}-{os.getpid()}-{os.urandom(8).hex()}"
    os.makedirs(folder)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def host() -> str:
    """Identifies this machine and PID namespace, since a pid means nothing outside them."""
    return value_digest([os.uname().nodename, os.stat("/proc/self/ns/pid").st_ino])[:8]


def remove_abandoned(request_folder: str) -> None:
    """Remove dead builders' folders. Our lock does not prove them dead: some file systems ignore locks."""
    for folder in _children(request_folder, _PRIVATE_PREFIX):
        with contextlib.suppress(OSError, ValueError):
            _, its_host, pid, _ = os.path.basename(folder).split("-")
            is_old = time.time() - os.stat(folder).st_mtime > _ABANDONED_SECONDS
            if is_old or (its_host == host() and not _is_running(int(pid))):
                shutil.rmtree(folder, ignore_errors=True)


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def publish(folder: str, manifest: Fields) -> Build:
    """Give a private folder its public name, or return the equal build that got there first."""
    for leftover in _children(folder, LIBRARY + "."):
        os.unlink(leftover)
    manifest = {**manifest, "library": file_digest(f"{folder}/{LIBRARY}")}
    write_checked(f"{folder}/{_MANIFEST}", manifest)
    contents = value_digest(
        [[(path, i.digest) for path, i in manifest["inputs"].items()], manifest["absent"]]
    )
    names = (f"{os.path.dirname(folder)}/{_BUILD_PREFIX}{contents}-{n}" for n in itertools.count())
    while not _rename_if_free(folder, target := next(names)):
        if build := _usable_build(target):
            return build
    return Build(f"{target}/{LIBRARY}", manifest)


def _rename_if_free(folder: str, target: str) -> bool:
    if os.path.lexists(target):
        return False
    try:
        os.rename(folder, target)  # never replaces a folder with files in it
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
            return False
        raise
    return True


def _request_folders(cache_dir: StrPath | None) -> list[str]:
    """The cache may be in a folder with other things, so only what looks like ours counts."""
    return [
        path
        for path in _children(locate(cache_dir))
        if re.fullmatch(r"\w*-[0-9a-f]{32}", os.path.basename(path))
        and not os.path.islink(path)
        and (os.path.isfile(f"{path}/lock") or _children(path, _BUILD_PREFIX))
    ]


def _entries(request_folder: str) -> Iterator[CacheEntry]:
    for folder in _children(request_folder, _BUILD_PREFIX):
        manifest = read_checked(f"{folder}/{_MANIFEST}")
        if manifest is None or not _is_intact(folder, manifest):
            state = "damaged"
        else:
            # A relative path means something only in the builder's working folder.
            inputs = {path: entry for path, entry in manifest["inputs"].items() if os.path.isabs(path)}
            absent = filter(os.path.isabs, manifest["absent"])
            state = "ready" if _all_absent(absent) and unchanged(inputs) else "stale"
        try:
            nbytes, last_used = sum(map(os.path.getsize, _children(folder))), os.stat(folder).st_mtime
        except FileNotFoundError:  # pruned meanwhile
            continue
        yield CacheEntry(
            Path(folder, LIBRARY), tuple(manifest["sources"] if manifest else ()), nbytes, last_used, state
        )


def list_cache(cache_dir: StrPath | None = None) -> list[CacheEntry]:
    """The builds in the cache, the most recently used first."""
    entries = [entry for request_folder in _request_folders(cache_dir) for entry in _entries(request_folder)]
    return sorted(entries, key=lambda entry: entry.last_used, reverse=True)


def prune_cache(
    cache_dir: StrPath | None = None, *, older_than: float | None = None, max_size: int | str | None = None
) -> list[CacheEntry]:
    """Remove stale and damaged builds and the remains of failed ones, and return the builds removed.

    `older_than` also removes those unused for that many seconds, so 0 empties the cache. `max_size`
    also removes the least recently used until the rest fit. Builds in progress are left alone,
    and libraries that are already loaded keep working.
    """
    if older_than is not None and not older_than >= 0:
        raise InvalidArgumentError(f"older_than is a number of seconds, 0 or more, not {older_than!r}")
    room = None if max_size is None else pyobjstore.limits.parse_size(max_size)
    doomed: dict[str, list[CacheEntry]] = {
        request_folder: [] for request_folder in _request_folders(cache_dir)
    }
    kept_bytes = 0
    for entry in list_cache(cache_dir):
        expired = older_than is not None and max(time.time() - entry.last_used, 0) >= older_than
        if entry.state == "ready" and not expired:
            kept_bytes += entry.nbytes
            if room is None or kept_bytes <= room:
                continue
        doomed.setdefault(os.path.dirname(os.path.dirname(entry.path)), []).append(entry)
    try:
        removed = [
            entry
            for request_folder, entries in doomed.items()
            if _prune_request_folder(request_folder, entries)
            for entry in entries
        ]
        _prune_inline_sources(locate(cache_dir))
        return removed
    except OSError as error:
        raise unusable(locate(cache_dir), error) from error


def _prune_inline_sources(cache: str) -> None:
    """A request's folder is named after its source, so one with no such folder has no build."""
    for path in _children(f"{cache}/{_INLINE}"):
        name = re.fullmatch(r"([0-9a-f]{32})\.c(pp)?", os.path.basename(path))
        if name and not _children(cache, name[1]):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)


def _prune_request_folder(request_folder: str, entries: list[CacheEntry]) -> bool:
    with locked(request_folder, keep_waiting=lambda owner: False) as held:
        if not held:
            return False
        for entry in entries:  # renamed away first, so that nobody finds half a build
            with private_folder(request_folder) as bin_folder, contextlib.suppress(FileNotFoundError):
                entry.path.parent.rename(f"{bin_folder}/removed")
        remove_abandoned(request_folder)
        if not _children(request_folder, _BUILD_PREFIX) and not _children(request_folder, _PRIVATE_PREFIX):
            # The lock file is removed last: once it is gone, a new builder may start here.
            for path in sorted(_children(request_folder), key=lambda path: path.endswith("/lock")):
                with contextlib.suppress(OSError):
                    os.unlink(path)
            with contextlib.suppress(OSError):
                os.rmdir(request_folder)
        return True
