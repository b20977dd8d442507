"""Run the compiler, and learn from that same run which files the result depends on."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import re
import shlex
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from pyobjstore.errors import BuildError
from pyobjstore.ops._request import Compiler, Request, is_cxx
from pyobjstore.ops._unique_symbols import make_unique_symbols_ordinary

if TYPE_CHECKING:
    from subprocess import CompletedProcess

logger = logging.getLogger("pyobjstore.ops")

_TARGET = "pyobjstore-inputs"
# -MD lists the headers as make rules. In a file each source's would replace the last, so they are printed.
_COMPILE_FLAGS = ("-O3", "-fPIC", "-MD", "-MF", "-", "-MT", _TARGET)
# -Bsymbolic: an op's own function wins over one of libc with its name. --trace lists the linker's inputs.
_LINK_FLAGS = ("-shared", "-Wl,-Bsymbolic", "-Wl,--trace")
# Options that name a file which neither -MD nor --trace lists.
_FILE_OPTION = r"(?s)(?:^@|,@|-specs=|-fplugin=|-fprofile-use=|--version-script[=,]|--dynamic-list[=,])(.+)"
# #include "x", which is first sought beside the including file, and __has_include, which may find nothing.
_SOUGHT_HEADER = rb'#[ \t]*include[ \t]*"([^"\n\0]+)"|__has_include[ \t]*\([ \t]*["<]([^">\n\0]+)'
_INCLUDED_HEADER = rb'#[ \t]*include[ \t]*["<]([^">\n\0]+)'


@dataclass
class Outcome:
    error: str | None = None
    headers: list[str] = field(default_factory=list)  # with the sources
    linked: list[str] = field(default_factory=list)


@dataclass
class Toolchain:
    """What the compilers say of themselves. Their names say little: c++ may be a hard link, or ccache."""

    files: list[str]  # the programs that do the work, and files that flags name
    gcc_commands: list[list[str]]


def ask_compilers(request: Request, folder: str) -> Toolchain:
    programs, gcc_commands = ["as", "ld"], []
    for compiler in request.compilers:
        # -### prints, each after a space, the commands that a build would run. GCC also names its driver.
        question = ["-###", "-shared", "-x", "c++" if compiler.is_cxx else "c", os.devnull]
        done = _run([*compiler.command, *compiler.flags, *_flags_for(request, compiler), *question], folder)
        answer = os.fsdecode(done.stderr)
        drivers = re.findall(r"(?m)^COLLECT_GCC=(.+)", answer)
        if drivers:
            gcc_commands.append(compiler.command)
        programs += [*compiler.programs, *drivers]
        for quoted, bare in re.findall(r'(?m)^ (?:"((?:\\.|[^"\\])+)"|(\S+))', answer):
            programs.append(bare or re.sub(r"\\(.)", r"\1", quoted))
    files = [shutil.which(program) or "" for program in programs]
    files += [match[1] for word in request.arguments if (match := re.search(_FILE_OPTION, word))]
    return Toolchain(
        [path for path in files if os.path.isfile(path) and os.access(path, os.R_OK)], gcc_commands
    )


def _run(command: list[str], folder: str) -> CompletedProcess[bytes]:
    import subprocess  # a load from the cache has no use for it

    # ccache would answer with an old object when a new header hides the one that it remembers.
    environment = {**os.environ, "CCACHE_DISABLE": "1"}
    if "%" not in folder:  # Clang takes % for a wildcard
        environment["TMPDIR"] = (
            folder  # so temporary files go with the folder, even if the compiler is killed
        )
    logger.debug("running %s", shlex.join(command))
    try:
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=environment)
    except OSError as error:
        raise BuildError(
            f"cannot run the compiler {command[0]!r}: {error.strerror}. Set CC or CXX to one that works"
        ) from error


def compile_library(request: Request, toolchain: Toolchain, library: str) -> Outcome:
    """Build `library`, writing nothing outside its folder."""
    folder = os.path.dirname(library)
    outcome = Outcome()
    for command in _commands(request, toolchain, library):
        done = _run(command, folder)
        chatter = _read_file_lists(os.fsdecode(done.stdout), request, outcome)
        message = done.stderr.decode(errors="replace").strip()
        if done.returncode:
            ending = f"exit status {done.returncode}" if done.returncode > 0 else f"signal {-done.returncode}"
            outcome.error = (
                f"the compiler ended with {ending}:\n{message or chatter}\ncommand: {shlex.join(command)}"
            )
            return outcome
        if message:
            logger.warning("the compiler says of %r:\n%s", request.sources[0], message)
    outcome.linked = [path for path in outcome.linked if os.path.dirname(path) != folder]
    outcome.error = _fault_of_result(request, library, outcome)
    if outcome.error is None:
        make_unique_symbols_ordinary(library)
    return outcome


def _fault_of_result(request: Request, library: str, outcome: Outcome) -> str | None:
    try:
        with open(library, "rb") as file:
            header = file.read(18)
    except FileNotFoundError:
        header = b""
    if header[:6] != b"\x7fELF\2\1" or header[16:] != b"\3\0":  # 64-bit, little-endian, ET_DYN
        return (
            "the compiler made no shared library for a 64-bit machine. "
            "Check CC and CXX, and remove flags such as -c, -E, -o and -m32"
        )
    if not set(request.sources) <= set(outcome.headers):
        return (
            "the compiler did not list the headers that it read, so a change to one would go unseen. "
            "Use GCC or Clang, pass its output on from any wrapper, and remove flags that start with -M"
        )
    return None


def _commands(request: Request, toolchain: Toolchain, library: str) -> Iterator[list[str]]:
    """One command, unless C and C++ are mixed: then the C sources are compiled first."""
    linker = request.compilers[-1]
    inputs = []
    for index, source in enumerate(request.sources):
        if is_cxx(source) == linker.is_cxx:
            inputs.append(source)
        else:
            inputs.append(f"{library}.{index}.o")
            yield [
                *_compile_command(request, toolchain, request.compilers[0]),
                "-c",
                source,
                "-o",
                inputs[-1],
            ]
    yield [
        *_compile_command(request, toolchain, linker),
        *_LINK_FLAGS,
        *inputs,
        "-o",
        library,
        *request.link_flags,
        "-lm",
    ]


def _flags_for(request: Request, compiler: Compiler) -> list[str]:
    """When C and C++ are mixed, each gets only its own -std."""
    if len(request.compilers) == 1:
        return request.flags
    return [
        f for f in request.flags if not f.startswith(("-std=", "--std=")) or ("++" in f) == compiler.is_cxx
    ]


def _compile_command(request: Request, toolchain: Toolchain, compiler: Compiler) -> list[str]:
    flags = _flags_for(request, compiler)
    if compiler.command in toolchain.gcc_commands:
        # Without this GCC lists a system header by a symbolic link's target, and the link may change.
        flags = ["-fno-canonical-system-headers", *flags]
    # -MMD, common in CFLAGS, would leave the system's headers out.
    return [word for word in (*compiler.command, *_COMPILE_FLAGS, *compiler.flags, *flags) if word != "-MMD"]


def _read_file_lists(output: str, request: Request, outcome: Outcome) -> str:
    """Add the make rules and the linker's trace in `output` to `outcome`, and return what is left.

    Neither escapes a newline in a path, so a line goes on until it ends in a file that exists.
    """
    for folder in sorted(_header_folders(request), key=len, reverse=True):
        if "\\" in folder:  # Clang turns a backslash into a slash
            output = output.replace(_escaped(folder.replace("\\", "/")) + "/", _escaped(folder) + "/")
    for source in request.sources:
        if "\\" in os.path.basename(source):
            folder, name = os.path.split(source)
            output = output.replace(_escaped(folder + "/" + name.replace("\\", "/")), _escaped(source))
    lines = output.replace(" \\\n ", " ").split("\n")
    rest = []
    while lines:
        line = lines.pop(0)
        if line.startswith(_TARGET + ":"):
            while not os.path.isfile((paths := _prerequisites(line))[-1]) and lines:
                line += "\n" + lines.pop(0)
            outcome.headers += paths
            continue
        # Some linkers write "archive(member)", and some "-lname (path)".
        spellings = [
            line,
            *line.rstrip(")").rsplit("(", 1),
            *("\n".join([line, *lines[:n]]) for n in (1, 2, 3)),
        ]
        if path := next(filter(os.path.isfile, spellings), None):
            outcome.linked.append(path)
        else:
            rest.append(line)
    return "\n".join(rest).strip()


def _escaped(path: str) -> str:
    return re.sub(r"(\\*) ", r"\1\1\\ ", path).replace("#", "\\#").replace("$", "$$")


def _prerequisites(rule: str) -> list[str]:
    """The paths of a make rule, unescaped."""

    def unescape(match: re.Match[str]) -> str:
        slashes, blank = match.groups()
        if blank == " " and len(slashes) % 2 == 0:
            return slashes + "\0"
        return slashes[: len(slashes) // 2] + blank

    text = re.sub(r"(\\*)([ \t])", unescape, rule.removeprefix(_TARGET + ":"))
    return [path for path in text.replace("\\#", "#").replace("$$", "$").split("\0") if path] or [""]


def _option_values(arguments: list[str], *options: str) -> list[str]:
    return [
        word.removeprefix(option) or following
        for word, following in itertools.pairwise([*arguments, ""])
        for option in options
        if word.startswith(option)
    ]


def _header_folders(request: Request) -> set[str]:
    folders = [os.path.dirname(source) for source in request.sources]
    folders += _option_values(request.arguments, "-I", "-iquote", "-isystem")
    for variable in ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH"):
        folders += os.environ.get(variable, "").split(":")
    return {folder.rstrip("/") for folder in folders if folder}


def precompiled_headers(request: Request) -> list[str]:
    """GCC reads x.h.gch in place of an x.h that a source includes, and then lists neither."""
    names = _option_values(request.arguments, "-include")
    for source in request.sources:
        with contextlib.suppress(OSError), open(source, "rb") as file:
            names += map(os.fsdecode, re.findall(_INCLUDED_HEADER, file.read()))
    paths = {os.path.join(at, f"{name}.gch") for at in (*_header_folders(request), "") for name in names}
    return sorted(filter(os.path.isfile, paths))


def shadowing_paths(request: Request, outcome: Outcome) -> list[str]:
    """Paths where nothing is now, but where a new file could be found instead of one that was read."""
    folders = _header_folders(request)
    names = set()
    for header in set(outcome.headers) - set(request.sources):
        names |= {header[len(folder) + 1 :] for folder in folders if header.startswith(folder + "/")}
        if "/include/" in header:
            names.add(header.rpartition("/include/")[2])
        elif not header.startswith("/"):  # found through -I.
            names.add(header)
    absent = {_first_missing(folder, name) for folder in folders for name in names}
    for header in set(outcome.headers):
        absent.update(_sought_in_vain(header, folders))
    libraries = [
        f"lib{name}{end}" for name in _option_values(request.link_flags, "-l") for end in (".so", ".a")
    ]
    absent |= {
        _first_missing(at, name) for at in _option_values(request.link_flags, "-L") for name in libraries
    }
    return sorted(filter(None, absent))


def _sought_in_vain(header: str, folders: set[str]) -> Iterator[str | None]:
    """Where `header` makes the compiler look without success, which the compiler does not list."""
    with contextlib.suppress(OSError), open(header, "rb") as file:
        for included, optional in re.findall(_SOUGHT_HEADER, file.read()):
            name = os.fsdecode(included or optional)
            places = {os.path.dirname(header) or ".", *(folders if optional else ())}
            for place in [""] if name.startswith("/") else places:
                yield _first_missing(place, name)


def _first_missing(path: str, name: str) -> str | None:
    """The first part of `name` under `path` that is missing. A folder covers all the headers in it."""
    for part in name.split("/"):
        path = f"{path}/{part}"
        if not os.path.exists(path):
            return path
    return None
