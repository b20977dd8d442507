"""explain: which parts of a value a get shares, and which it copies.

Nothing is predicted from types. The value is put and fetched, and each buffer of the result counts as
shared if its address lies in a mapping of the store.
"""

from __future__ import annotations

import contextlib
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

import pyobjstore
from pyobjstore._codecs.functions import is_filled
from pyobjstore.errors import SerializationError
from pyobjstore.limits import format_size

# A part gets a row of its own from this share of the whole, or from this size.
_MIN_SHARE = 0.01
_ALWAYS_BYTES = 1 << 20
_MAX_CHILDREN = 1000
_MAX_DEPTH = 8
# The attributes of these libraries' objects mean nothing to their users.
_OPAQUE_PACKAGES = ("numpy", "pandas", "polars", "pyarrow")


@dataclass(frozen=True)
class Part:
    """A part of a value. Sizes are of the serialized form: Python objects take more once loaded."""

    path: str
    type: str
    shared_bytes: int
    copied_bytes: int


@dataclass(frozen=True, repr=False)
class Explanation:
    """What one get costs. Print it for a table. Parts that refer to the same data each count it."""

    shared_bytes: int
    copied_bytes: int
    parts: tuple[Part, ...]

    def __repr__(self) -> str:
        rows = [("part", "type", "shared", "copied")]
        for part in (*self.parts, Part("total", "", self.shared_bytes, self.copied_bytes)):
            sizes = [format_size(size) if size else "-" for size in (part.shared_bytes, part.copied_bytes)]
            rows.append((part.path, part.type, sizes[0], sizes[1]))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("{:<{}}  {:<{}}  {:>{}}  {:>{}}".format(*_paired(row, widths)) for row in rows)


def _paired(row: Sequence[str], widths: Sequence[int]) -> list[Any]:
    return [each for pair in zip(row, widths, strict=True) for each in pair]


def explain(obj: Any, *, store: pyobjstore.Store | None = None) -> Explanation:
    """Put `obj`, get it, and report what came back shared and what was copied. The store is left as it was.

    For a Ref, this explains the object that it refers to.
    """
    store = pyobjstore.job_store() if store is None else store
    value = (obj if isinstance(obj, pyobjstore.Ref) else store.put(obj)).get()
    meter = _Meter()
    whole = meter.measure("value", value)
    threshold = min(_ALWAYS_BYTES, _MIN_SHARE * (whole.shared_bytes + whole.copied_bytes))
    parts = _split(whole, value, meter, threshold, {id(value): value}, _MAX_DEPTH)
    return Explanation(whole.shared_bytes, whole.copied_bytes, tuple(parts))


def _split(
    whole: Part, value: Any, meter: _Meter, threshold: float, seen: dict[int, Any], depth: int
) -> Iterator[Part]:
    """The large parts inside `value`, then whatever is left of it."""
    large = []
    for suffix, child in _children(value) if depth else ():
        if id(child) not in seen:
            seen[id(child)] = child
            # What its owner leaves out when pickled, such as a lock, is no part of the value.
            with contextlib.suppress(SerializationError):
                part = meter.measure(whole.path + suffix, child)
                if part.shared_bytes + part.copied_bytes >= max(threshold, 1024):
                    large.append((part, child))
    if not large:
        yield whole
        return
    for part, child in large:
        yield from _split(part, child, meter, threshold, seen, depth - 1)
    shared = max(0, whole.shared_bytes - sum(part.shared_bytes for part, _ in large))
    copied = max(0, whole.copied_bytes - sum(part.copied_bytes for part, _ in large))
    if shared + copied >= threshold:
        yield Part(f"{whole.path} (the rest)", whole.type, shared, copied)


def _children(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, (dict, list, tuple)) and len(value) > _MAX_CHILDREN:
        return []
    if isinstance(value, dict):
        return _by_key(value)
    if isinstance(value, (list, tuple)):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    if isinstance(value, FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        return [(f".{name}", cell.cell_contents) for name, cell in cells if is_filled(cell)]
    if _is_a(value, "pandas", "DataFrame") and value.shape[1] <= _MAX_CHILDREN:
        return [(f"[{name!r}]", column.array) for name, column in value.items()] + [(".index", value.index)]
    if _is_a(value, "polars", "DataFrame") and value.width <= _MAX_CHILDREN:
        return _by_key(value.to_dict())
    if _is_a(value, "torch.nn", "Module"):
        members = [*value.named_parameters(recurse=False), *value.named_buffers(recurse=False)]
        return [(f".{name}", member) for name, member in (*members, *value.named_children())]
    if isinstance(value, (type, ModuleType)) or type(value).__module__.partition(".")[0] in _OPAQUE_PACKAGES:
        return []
    names = [*getattr(value, "__dict__", ()), *getattr(value, "__dataclass_fields__", ())]
    return [(f".{name}", getattr(value, name, None)) for name in dict.fromkeys(names) if name.isidentifier()]


def _by_key(mapping: Mapping[Any, Any]) -> list[tuple[str, Any]]:
    return [(f"[{key!r}]", item) for key, item in mapping.items()]


def _is_a(value: Any, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


class _Meter:
    """Poses as a draft, to be shown each buffer of a value without anything being copied."""

    def __init__(self) -> None:
        # Starts and ends in turn, so an address is inside a file's mapping if it sorts to an odd place.
        self._edges: list[int] = []
        with open("/proc/self/maps", "rb") as maps:
            for line in maps:
                addresses, _, _, _, inode = line.split()[:5]
                if inode != b"0":
                    self._edges += (int(address, 16) for address in addresses.split(b"-"))
        self._shared = 0

    def measure(self, path: str, value: Any) -> Part:
        serialized = pyobjstore.serialize(value)
        self._shared = 0
        serialized.write_to(self)
        return Part(path, type(value).__name__, self._shared, serialized.nbytes - self._shared)

    def write(self, offset: int, buffer: Any) -> None:
        if not isinstance(buffer, bytes):
            array = np.frombuffer(buffer, np.uint8)
            if bisect_right(self._edges, array.ctypes.data) % 2:
                self._shared += array.nbytes

    def write_many(self, offsets: Sequence[int], buffers: Sequence[Any]) -> None:
        for offset, buffer in zip(offsets, buffers, strict=True):
            self.write(offset, buffer)

    def fill(self, function: Callable[[memoryview], object]) -> None:
        """What has to be filled in is no buffer of the value, so it counts as copied."""
