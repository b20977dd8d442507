"""Describes the store's library: the core, its cffi module and the native handle.

The public header is cffi's only list of declarations.
"""

from pathlib import Path

import numpy
from cffi import FFI

HEADER = Path("pyobjstore/include/pyobjstore.h")
FOLDERS = [Path("csrc"), Path("csrc/handle")]


def files(pattern):
    return sorted(str(path) for folder in FOLDERS for path in folder.glob(pattern))


declarations = (
    HEADER.read_text().partition("/* begin declarations */")[2].partition("/* end declarations */")[0]
)

ffibuilder = FFI()
ffibuilder.cdef(declarations)
ffibuilder.set_source(
    "pyobjstore._native",
    '#include "pyobjstore.h"',
    sources=files("*.c"),
    depends=[str(HEADER), *files("*.h")],
    include_dirs=[str(HEADER.parent), numpy.get_include()],
    define_macros=[("_GNU_SOURCE", "1")],
    extra_compile_args=["-std=c11", "-O2", "-Wall", "-Wextra", "-fvisibility=hidden", "-pthread"],
    extra_link_args=["-pthread", "-Wl,-Bsymbolic-functions"],
    py_limited_api=True,
)
