"""Describes the store's cffi extension. The public header is its only list of declarations."""

from pathlib import Path

from cffi import FFI

HEADER = Path("pyobjstore/include/pyobjstore.h")

declarations = (
    HEADER.read_text().partition("/* begin declarations */")[2].partition("/* end declarations */")[0]
)

ffibuilder = FFI()
ffibuilder.cdef(declarations)
ffibuilder.set_source(
    "pyobjstore._native",
    '#include "pyobjstore.h"',
    sources=sorted(map(str, Path("csrc").glob("*.c"))),
    depends=[str(HEADER), *sorted(map(str, Path("csrc").glob("*.h")))],
    include_dirs=[str(HEADER.parent)],
    define_macros=[("_GNU_SOURCE", "1")],
    extra_compile_args=["-std=c11", "-O2", "-Wall", "-Wextra", "-fvisibility=hidden", "-pthread"],
    extra_link_args=["-pthread", "-Wl,-Bsymbolic-functions"],
    py_limited_api=True,
)
