"""GCC marks the statics of inline functions and templates as "unique": the loader keeps one of each
name for the whole process. A rebuilt op would then use the values of its older, loaded self.

The marks are removed from the linked library. The flag -fno-gnu-unique would miss those that come
from object files and static libraries. See elf(5) for the structures read here.
"""

from __future__ import annotations

import mmap
import struct

_FILE_HEADER = struct.Struct("<40xQ10xHH")  # e_shoff, e_shentsize, e_shnum
_SECTION_HEADER = struct.Struct("<4xI16xQQ16xQ")  # sh_type, sh_offset, sh_size, sh_entsize
_SHT_DYNSYM = 11
_ST_INFO_OFFSET = 4  # of the byte whose upper half is a symbol's binding
_STB_GLOBAL, _STB_GNU_UNIQUE = 1, 10


def has_unique_symbols(library: str) -> bool:
    with open(library, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image:
        return bool(_unique_bindings(image))


def make_unique_symbols_ordinary(library: str) -> None:
    with open(library, "r+b") as file, mmap.mmap(file.fileno(), 0) as image:
        for offset in _unique_bindings(image):
            image[offset] = _STB_GLOBAL << 4 | image[offset] & 0xF


def _unique_bindings(image: mmap.mmap) -> list[int]:
    """The offset of each unique symbol's binding."""
    first, step, count = _FILE_HEADER.unpack_from(image)
    sections = (_SECTION_HEADER.unpack_from(image, first + index * step) for index in range(count))
    return [
        offset
        for kind, start, size, symbol_size in sections
        if kind == _SHT_DYNSYM
        for offset in range(start + _ST_INFO_OFFSET, start + size, symbol_size)
        if image[offset] >> 4 == _STB_GNU_UNIQUE
    ]
