"""The cffi build of pyobjstore.collective._native. Paths are relative to the project's root."""

import re
from pathlib import Path

from cffi import FFI

HERE = Path(__file__).parent
FOLDER = "csrc/collective"

ffibuilder = FFI()
ffibuilder.cdef(re.sub(r"(?m)^#.*$", "", (HERE / "group.h").read_text()))
ffibuilder.set_source(
    "pyobjstore.collective._native",
    '#include "group.h"',
    sources=[f"{FOLDER}/{path.name}" for path in sorted(HERE.glob("*.c"))],
    depends=[f"{FOLDER}/{path.name}" for path in sorted(HERE.glob("*.h"))],
    include_dirs=[FOLDER],
    extra_compile_args=["-std=gnu11", "-O3", "-g0", "-fvisibility=hidden", "-Wall", "-Wextra"],
    py_limited_api=True,
)
