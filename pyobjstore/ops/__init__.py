"""Compile C and C++ ops once, however many processes ask, and call them on arrays.

_request         what to build, with which compiler, and the cache key
_builder         look up, or lock, compile and publish
_compiler        runs the compiler and learns which files it read
_inputs          tells whether those files have changed
_unique_symbols  keeps two builds from sharing their statics
_cache           the folders, their manifests, listing and pruning
_recipe          what a Library was made from, so that its pickle can be built again
_library         loads a build; _declarations, _constness and _pointers type its functions
_dependencies    refuses a build that would run a shared library's old code
"""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from pyobjstore.errors import InvalidArgumentError
from pyobjstore.ops._builder import ensure_built
from pyobjstore.ops._cache import CacheEntry, default_cache_dir, list_cache, locate, open_cache, prune_cache
from pyobjstore.ops._library import Library, loadable_path
from pyobjstore.ops._recipe import Recipe
from pyobjstore.ops._request import Request, StrPath, checked_arguments, source_paths

__all__ = [
    "CacheEntry",
    "Library",
    "build",
    "default_cache_dir",
    "list_cache",
    "load",
    "load_inline",
    "loadable_path",
    "prune_cache",
]

_SUFFIXES = {"c": ".c", "c++": ".cpp"}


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
    return _load(tuple(source_paths(sources)), None, declarations, flags, link_flags, cache_dir)


def load_inline(
    source: str,
    declarations: str,
    language: str = "c",
    flags: Iterable[StrPath] = (),
    link_flags: Iterable[StrPath] = (),
    cache_dir: StrPath | None = None,
) -> Library:
    """As `load`, for the text of one source in `language`, which is "c" or "c++"."""
    if not isinstance(source, str):
        raise InvalidArgumentError(f"source is the code as a string, not {source!r}. ops.load takes files")
    if language not in tuple(_SUFFIXES):
        raise InvalidArgumentError(f'language must be "c" or "c++", not {language!r}')
    return _load((), (source, _SUFFIXES[language]), declarations, flags, link_flags, cache_dir)


def _load(
    sources: tuple[str, ...],
    inline: tuple[str, str] | None,
    declarations: str,
    flags: Iterable[StrPath],
    link_flags: Iterable[StrPath],
    cache_dir: StrPath | None,
) -> Library:
    recipe = Recipe(
        sources,
        inline,
        tuple(checked_arguments("flags", flags)),
        tuple(checked_arguments("link_flags", link_flags)),
        locate(cache_dir) if cache_dir else None,
    )
    built = recipe.build()
    try:
        return Library(built, declarations, recipe)
    except FileNotFoundError:  # pruned since it was verified
        return Library(recipe.build(), declarations, recipe)
