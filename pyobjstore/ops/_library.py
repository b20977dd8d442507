"""A loaded build, with its declared functions as attributes."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyobjstore
from pyobjstore.errors import BuildError
from pyobjstore.ops._cache import Build, host, intact_build
from pyobjstore.ops._declarations import load_declarations
from pyobjstore.ops._dependencies import same_dependencies
from pyobjstore.ops._pointers import PointerParameter
from pyobjstore.ops._recipe import Recipe
from pyobjstore.ops._request import StrPath

# Never unloaded: threads, callbacks and returned pointers may outlive the Library.
_OPEN_FLAGS = os.RTLD_NOW | os.RTLD_LOCAL | os.RTLD_NODELETE


class Library:
    """The functions, constants and variables that were declared to `ops.load` or `ops.load_inline`.

    `ffi` is the cffi object, for making structs and callbacks, and `path` is the library's file.
    A declared function of either name takes its place. It pickles as its code, without its variables' values.
    """

    def __init__(self, build: Build, declarations: str, recipe: Recipe) -> None:
        ffi, const_parameters = load_declarations(
            declarations, os.path.dirname(os.path.dirname(build.library))
        )
        if any(path.endswith("/pyobjstore.h") for path in build.manifest["inputs"]):
            pyobjstore.c_library()
        try:
            with same_dependencies(build.manifest["inputs"]), loadable_path(build.library) as path:
                symbols = ffi.dlopen(path, _OPEN_FLAGS)
        except OSError as error:
            os.stat(build.library)  # FileNotFoundError tells the caller that it was pruned
            raise BuildError(
                f"{error}\nDefine any missing symbol, or add its library to link_flags: "
                "-lNAME, and -LFOLDER with -Wl,-rpath,FOLDER"
            ) from None
        vars(self).update(ffi=ffi, _symbols=symbols, _file=build.library)
        vars(self).update(_build=build, _declarations=declarations, _recipe=recipe)
        for name, const in const_parameters.items():
            try:
                function = getattr(symbols, name)
            except (AttributeError, ffi.error):
                raise BuildError(
                    f"{name} is declared, but {build.manifest['sources']} define no such function. "
                    'Check its name, and that it is not static; in C++ mark it extern "C"'
                ) from None
            vars(self)[name] = _Function(self, ffi, name, function, const)

    def __getattr__(self, name: str) -> Any:
        if name == "path":
            return Path(self._file)
        return getattr(vars(self).get("_symbols"), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._symbols, name, value)

    def __repr__(self) -> str:
        return f"<pyobjstore.ops.Library {self._file!r}>"

    def __reduce__(self) -> Any:
        recipe, build = self._recipe, self._build
        place = host(), build.library, build.manifest["library"]
        return unpickle, (tuple(recipe), self._declarations, recipe.own_files(build), *place)


@functools.lru_cache(maxsize=256)  # every task brings its own pickle
def unpickle(
    fields: tuple[Any, ...], declarations: str, own_files: Any, its_host: str, library: str, digest: str
) -> Library:
    """Stored pickles name this. On another machine even a shared cache's build may be for the wrong CPU."""
    recipe = Recipe(*fields)
    build = intact_build(library) if its_host == host() else None
    if build is not None and build.manifest["library"] == digest:
        with contextlib.suppress(FileNotFoundError):  # pruned since it was verified
            return Library(build, declarations, recipe)
    return Library(recipe.build_again(own_files), declarations, recipe)


@contextlib.contextmanager
def loadable_path(library: StrPath) -> Iterator[str]:
    """A path to a build that dlopen takes literally: it would expand $LIB, and cffi wants valid Unicode."""
    library = os.fspath(library)
    if "$" not in library and library.isprintable():
        yield library
        return
    # dlopen takes equal paths for the same library, so the build's own folders stay in the path.
    cache, *build = library.rsplit("/", 3)
    fd = os.open(cache, os.O_PATH)
    try:
        yield "/".join([f"/proc/self/fd/{fd}", *build])
    finally:
        os.close(fd)


class _Function:
    """A C function whose pointer parameters take arrays."""

    def __init__(self, library: Library, ffi: Any, name: str, function: Any, const: list[bool]) -> None:
        parameters = ffi.typeof(function).args
        self._library, self._function, self._count = library, function, len(parameters)
        self._pointers = [
            (index, PointerParameter(ffi, ctype, const[index], f"argument {index + 1} of {name}").convert)
            for index, ctype in enumerate(parameters)
            if ctype.kind == "pointer"
        ]
        self.__name__ = self.__qualname__ = name
        self.__doc__ = ffi.typeof(function).cname.replace("(*)", " " + name, 1)

    def __call__(self, *arguments: Any) -> Any:
        converted = list(arguments)
        if len(converted) >= self._count:  # with too few, cffi raises the error
            for index, convert in self._pointers:
                converted[index] = convert(converted[index])
        return self._function(*converted)

    def __repr__(self) -> str:
        return f"<op {self.__doc__}>"

    def __reduce__(self) -> Any:
        return getattr, (self._library, self.__name__)
