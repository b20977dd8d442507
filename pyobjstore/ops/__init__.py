"""Compile C and C++ ops once, however many processes ask, and call them on arrays.

_request         what to build, with which compiler, and the cache key
_builder         look up, or lock, compile and publish
_compiler        runs the compiler and learns which files it read
_inputs          tells whether those files have changed
_unique_symbols  keeps two builds from sharing their statics
_cache           the folders, their manifests, listing and pruning
_library         loads a build; _declarations, _constness and _pointers type its functions
_dependencies    refuses a build that would run a shared library's old code
"""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from pyobjstore.ops._builder import ensure_built
from pyobjstore.ops._cache import CacheEntry, default_cache_dir, list_cache, open_cache, prune_cache
from pyobjstore.ops._library import Library, loadable_path
from pyobjstore.ops._request import Request, StrPath

__all__ = [
    "CacheEntry",
    "Library",
    "build",
    "default_cache_dir",
    "list_cache",
    "load",
    "loadable_path",
    "prune_cache",
]


def build(
    sources: StrPath | Iterable[StrPath],
    flags: Iterable[StrPath] = (),
    link_flags: Iterable[StrPath] = (),
    cache_dir: StrPath | None = None,
) -> Path:
    """Return the path of a finished shared library, compiling `sources` only if the cache has none.

    Each flag is one argument of the compiler: no shell is involved. Raises BuildError.
    """
    return Path(ensure_built(Request(sources, flags, link_flags), open_cache(cache_dir)).library)


def load(
    sources: StrPath | Iterable[StrPath],
    declarations: str,
    flags: Iterable[StrPath] = (),
    link_flags: Iterable[StrPath] = (),
    cache_dir: StrPath | None = None,
) -> Library:
    """Build `sources` as `build` does, and return the functions that `declarations` lists in C syntax.

    Pointer parameters take numpy arrays, CPU tensors and, if const, Refs. Calls release the GIL.
    """
    request = Request(sources, flags, link_flags)
    built = ensure_built(request, open_cache(cache_dir))
    try:
        return Library(built, declarations)
    except FileNotFoundError:  # pruned since it was verified
        return Library(ensure_built(request, open_cache(cache_dir)), declarations)
