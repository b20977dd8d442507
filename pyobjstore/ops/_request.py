"""What to build and with which tools: everything known before the compiler runs."""

from __future__ import annotations

import os
import re
import shlex
import shutil
from collections.abc import Iterable
from dataclasses import dataclass

import pyobjstore
from pyobjstore.errors import BuildError, InvalidArgumentError
from pyobjstore.ops._checked_json import value_digest
from pyobjstore.ops._inputs import file_digest

StrPath = str | os.PathLike[str]

_CXX_SUFFIXES = (".cc", ".cpp", ".cxx", ".c++", ".C")
# Variables that steer GCC, Clang or the linker without showing on the command line.
_TOOL_VARIABLES = (
    "CPATH",
    "C_INCLUDE_PATH",
    "CPLUS_INCLUDE_PATH",
    "LIBRARY_PATH",
    "COMPILER_PATH",
    "GCC_EXEC_PREFIX",
    "LD_RUN_PATH",
)
_CPU_FIELDS = (
    "vendor_id",
    "cpu family",
    "model",
    "flags",
    "Features",
    "CPU implementer",
    "CPU part",
    "cpu",
    "isa",
)


@dataclass(frozen=True)
class Compiler:
    """One language's compiler, as the environment names it."""

    command: list[str]
    programs: list[str]  # the files behind `command`: both of "ccache gcc"
    flags: list[str]
    is_cxx: bool


class Request:
    """The checked arguments of one build."""

    def __init__(
        self, sources: StrPath | Iterable[StrPath], flags: Iterable[StrPath], link_flags: Iterable[StrPath]
    ) -> None:
        self.sources = source_paths(sources)
        self.flags = [*checked_arguments("flags", flags), "-I" + pyobjstore.get_include()]
        self.link_flags = _variable("LDFLAGS") + checked_arguments("link_flags", link_flags)
        # C before C++: the last one links.
        self.compilers = [_find_compiler(cxx) for cxx in sorted({is_cxx(path) for path in self.sources})]

    @property
    def name(self) -> str:
        """The first source's name, for people who look into the cache."""
        stem = os.path.splitext(os.path.basename(self.sources[0]))[0]
        return "".join(c if c.isascii() and c.isalnum() else "_" for c in stem[:40])

    @property
    def arguments(self) -> list[str]:
        """Every word that the user has put on a command line."""
        return [word for c in self.compilers for word in c.command + c.flags] + self.flags + self.link_flags

    def key(self) -> str:
        """Digest the request and its sources. Headers and tools are compared later, by the manifest."""
        system = os.uname()
        native = any(
            word.endswith("native") or "=native+" in word or word == "-xHost" for word in self.arguments
        )
        return value_digest(
            [
                [(path, _source_digest(path)) for path in self.sources],
                [(c.command, c.programs, c.flags) for c in self.compilers],
                self.flags,
                self.link_flags,
                [os.environ.get(name) for name in _TOOL_VARIABLES],
                (system.sysname, system.machine, _libc_version()),
                _cpu_features() if native else None,
            ]
        )


def is_cxx(source: str) -> bool:
    return source.endswith(_CXX_SUFFIXES)


def source_paths(sources: StrPath | Iterable[StrPath]) -> list[str]:
    listed = [sources] if isinstance(sources, (str, bytes, os.PathLike)) else sources
    paths = list(dict.fromkeys(map(absolute, listed)))
    if not paths:
        raise InvalidArgumentError("there is nothing to build: give at least one C or C++ source file")
    for path in paths:
        if not path.endswith((".c", *_CXX_SUFFIXES)):
            raise InvalidArgumentError(
                f"{path!r} is not named as a C or C++ source (.c, {', '.join(_CXX_SUFFIXES)}). Sources are "
                "paths; headers are found by the compiler, and objects and libraries go in link_flags"
            )
    return paths


def absolute(path: StrPath) -> str:
    """Unlike abspath, this keeps the meaning of '..' after a symbolic link."""
    text = os.fsdecode(path)
    if "\0" in text:
        raise InvalidArgumentError(f"the path {text!r} holds a NUL character")
    if ".." in text.split("/"):
        folder, name = os.path.split(text)
        text = os.path.join(os.path.realpath(folder), name)
    return os.path.abspath(text)


def _source_digest(path: str) -> str:
    try:
        return file_digest(path)
    except OSError as error:
        raise BuildError(f"cannot read the source file {path!r}: {error.strerror}") from error


def checked_arguments(parameter: str, words: Iterable[StrPath]) -> list[str]:
    if isinstance(words, (str, bytes)):
        raise InvalidArgumentError(
            f"{parameter} must be a list with one argument an item, not the string {words!r}"
        )
    arguments = [os.fsdecode(word) for word in words or ()]
    if any("\0" in word for word in arguments):
        raise InvalidArgumentError(f"{parameter} holds a NUL character: {arguments!r}")
    return arguments


def _variable(name: str) -> list[str]:
    value = os.environ.get(name, "")
    try:
        return shlex.split(value) if value else []
    except ValueError as error:
        raise BuildError(f"cannot split {name}={value!r} into arguments: {error}") from None


def _find_compiler(cxx: bool) -> Compiler:
    variable, defaults = ("CXX", ("c++", "g++", "clang++")) if cxx else ("CC", ("cc", "gcc", "clang"))
    value = os.environ.get(variable, "").strip()
    if value:
        # An unquoted path with spaces is one word, if it names a file.
        command = [value] if os.path.isfile(value) else _variable(variable)
        program = shutil.which(command[0])
        missing = f"{variable}={value!r} names no program that can be run. Correct or unset {variable}"
    else:
        program = next(filter(None, map(shutil.which, defaults)), None)
        command = [program or ""]
        missing = (
            f"none of {', '.join(defaults)} is on PATH. Install one (apt install build-essential, "
            f"or dnf install gcc-c++), or set {variable} to its path"
        )
    if program is None:
        raise BuildError(f"found no {'C++' if cxx else 'C'} compiler: {missing}")
    wrapped = [
        word if re.search(r"\.(py|sh)$", word) else shutil.which(word)
        for word in command[1:]
        if not word.startswith("-")
    ]
    programs = [os.path.realpath(path) for path in (program, *wrapped) if path and os.path.isfile(path)]
    return Compiler(
        command, programs, _variable("CPPFLAGS") + _variable("CXXFLAGS" if cxx else "CFLAGS"), cxx
    )


def _libc_version() -> str | None:
    try:
        return os.confstr("CS_GNU_LIBC_VERSION")
    except (OSError, ValueError):  # musl
        return None


def _cpu_features() -> list[str]:
    """The first processor's identity and features, without what varies, such as its clock."""
    features = []
    with open("/proc/cpuinfo") as lines:
        for line in lines:
            if not line.strip():
                break
            if line.partition(":")[0].strip() in _CPU_FIELDS:
                features.append(line)
    return features
