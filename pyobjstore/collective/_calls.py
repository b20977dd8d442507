"""Check the arguments of a collective, and describe them to C."""

from __future__ import annotations

import functools
import hashlib
import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from pyobjstore.collective._native import ffi, lib
from pyobjstore.errors import InvalidArgumentError

_OPS = {"sum": lib.GROUP_SUM, "mean": lib.GROUP_MEAN, "min": lib.GROUP_MIN, "max": lib.GROUP_MAX}
_INTEGERS = {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_FLOATS = {"float16", "bfloat16", "float32", "float64"}
_COMPLEX_PARTS = {"complex64": "float32", "complex128": "float64"}

BYTES = ffi.typeof("char[]")
_POINTER = ffi.typeof("void *")
SEGMENTS = ffi.typeof("group_segment[]")


class Layout(NamedTuple):
    """What must be the same on every rank, whether its data is an array or a tensor."""

    dtype: str
    shape: tuple[int, ...]
    nbytes: int


class Plan(NamedTuple):
    """A collective without its data."""

    terms: tuple[str, ...]  # the call, then each array, in words, for the message if ranks differ
    # C is called once for each dtype, with those arrays end to end: its plan, their indexes and their ends.
    passes: list[tuple[Any, list[int], list[int]]]


def bare_plan(call: str) -> Plan:
    """A collective that moves nothing: the ranks only wait and compare `call`."""
    return Plan((call,), [(_c_plan((call,), 0, lib.GROUP_BROADCAST, 0, 0), [], [])])


def _c_plan(terms: tuple[str, ...], nbytes: int, op: int, dtype: int, root: int) -> Any:
    signature = int.from_bytes(hashlib.blake2b(repr(terms).encode(), digest_size=8).digest(), "little")
    return ffi.new("group_plan *", (signature, nbytes, op, dtype, root))


@functools.lru_cache(maxsize=1024)
def make_plan(op: str | None, root: int, layouts: tuple[Layout, ...]) -> Plan:
    """Plan an all-reduce, or a broadcast from `root` if `op` is None."""
    call = f"broadcast(root={root})" if op is None else f"allreduce(op={op!r})"
    if not layouts:
        return bare_plan(call)
    terms = (call, *(f"{layout.dtype} of shape {layout.shape}" for layout in layouts))
    streams: dict[int, tuple[list[int], list[int]]] = {}
    for index, layout in enumerate(layouts):
        indexes, ends = streams.setdefault(0 if op is None else _c_dtype(layout.dtype, op), ([], []))
        indexes.append(index)
        ends.append((ends[-1] if ends else 0) + layout.nbytes)
    c_op = lib.GROUP_BROADCAST if op is None else _OPS[op]
    return Plan(terms, [(_c_plan(terms, s[1][-1], c_op, dtype, root), *s) for dtype, s in streams.items()])


def check_op(op: object) -> None:
    if not isinstance(op, str) or op not in _OPS:
        raise InvalidArgumentError(f"op must be 'sum', 'mean', 'min' or 'max', not {op!r}")


def _c_dtype(name: str, op: str) -> int:
    is_ordering = op in ("min", "max")
    if name in _COMPLEX_PARTS and not is_ordering:
        name = _COMPLEX_PARTS[name]
    elif name == "bool" and is_ordering:
        name = "uint8"
    if name in _FLOATS or (name in _INTEGERS and op != "mean"):
        return int(getattr(lib, f"GROUP_{name.upper()}"))
    if name in _INTEGERS:
        remedy = "the result would not be whole. Convert it to floats, or use 'sum'"
    elif name == "bool":
        remedy = "use 'min' for all and 'max' for any, or convert it to integers"
    else:
        remedy = "convert it to integers or floats of at most 64 bits, in this machine's byte order"
    raise TypeError(f"allreduce cannot take the {op} of {name} data: {remedy}")


class Operands:
    """The memory of a call's arrays.

    An array that is not contiguous, or that overlaps another, is worked on in a copy and written back.
    """

    def __init__(self, data: object, written: bool) -> None:
        self.layouts: list[Layout] = []
        self.addresses: list[int] = []
        self._written = written
        self._torch: Any = sys.modules.get("torch")
        self._tensor_type = self._torch.Tensor if self._torch else ()
        self.single: Any = data if type(data) is np.ndarray or isinstance(data, self._tensor_type) else None
        """The data, if it is one plain array or one tensor."""
        self._arrays = self._listed(data)
        self._copies: dict[int, Any] = {}
        for index, array in enumerate(self._arrays):
            is_tensor = isinstance(array, self._tensor_type)
            layout, address = self._inspect_tensor(array) if is_tensor else self._inspect_array(array)
            self.layouts.append(layout)
            self.addresses.append(self._copy(index) if address is None else address)
        if written and len(self._arrays) > 1:
            self._separate_overlaps()

    def _listed(self, data: object) -> list[Any]:
        if isinstance(data, (np.ndarray, self._tensor_type)):
            return [data]
        if isinstance(data, Iterable) and not isinstance(data, (str, bytes, Mapping)):
            return list(data)
        return [data]

    def _inspect_array(self, array: Any) -> tuple[Layout, int | None]:
        if not isinstance(array, np.ndarray):
            raise TypeError(
                f"a collective works in place on a numpy array, a CPU tensor or a list of them, "
                f"not on {type(array).__name__}"
            )
        if array.dtype.hasobject or hasattr(array, "mask"):
            raise TypeError("a collective cannot share Python objects or a mask: pass a plain numeric array")
        if self._written and not array.flags.writeable:
            raise TypeError(
                "a collective writes its result in place, and this array is read-only: pass a copy"
            )
        layout = Layout(_dtype_name(array.dtype), array.shape, array.nbytes)
        return layout, _address_of(array) if array.flags.c_contiguous else None

    def _inspect_tensor(self, tensor: Any) -> tuple[Layout, int | None]:
        if not tensor.is_cpu or tensor.layout is not self._torch.strided or tensor.is_quantized:
            raise TypeError(
                f"a collective takes dense CPU tensors, not a {tensor.layout} tensor of {tensor.dtype} "
                f"on {tensor.device}: convert it with cpu(), to_dense() or dequantize()"
            )
        if tensor.is_nested:
            raise TypeError("a collective cannot take a nested tensor: pass its unbind()")
        layout = Layout(_dtype_name(tensor.dtype), tuple(tensor.shape), tensor.nbytes)
        if not _is_plain_memory(tensor):
            if self._written and any(
                n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
            ):
                raise TypeError("a collective writes in place, and this tensor is expanded: pass its clone()")
            return layout, None
        address = tensor.data_ptr()
        if not address and layout.nbytes:
            raise TypeError(f"this {type(tensor).__name__} has no memory of its own: pass a plain tensor")
        return layout, address

    def _copy(self, index: int) -> int:
        array = self._arrays[index]
        if isinstance(array, np.ndarray):
            self._copies[index] = np.array(array, order="C")
            return _address_of(self._copies[index])
        self._copies[index] = self._torch.empty(array.shape, dtype=array.dtype, device="cpu").copy_(
            array.detach()
        )
        return int(self._copies[index].data_ptr())

    def _separate_overlaps(self) -> None:
        """Tied weights appear twice in a list, and must not be reduced twice."""
        reached = 0
        for index in sorted(range(len(self.addresses)), key=self.addresses.__getitem__):
            if self.addresses[index] < reached:
                self.addresses[index] = self._copy(index)
            else:
                reached = self.addresses[index] + self.layouts[index].nbytes

    def write_back(self) -> None:
        for index, copy in self._copies.items() if self._written else ():
            array = self._arrays[index]
            if isinstance(array, np.ndarray):
                array[...] = copy
            else:
                array.detach().copy_(copy)


def tensor_memory(tensor: Any) -> Any:
    """A pointer to a plain CPU tensor's data. Raises ValueError for any other tensor."""
    if tensor.is_cpu and _is_plain_memory(tensor) and (address := tensor.data_ptr()):
        return ffi.cast(_POINTER, address)
    raise ValueError("not a plain tensor")


def _is_plain_memory(tensor: Any) -> bool:
    """Whether its bytes are its values, in order. torch conjugates and negates by setting a flag."""
    return bool(tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg())


def _address_of(array: Any) -> int:
    return int(ffi.cast("uintptr_t", ffi.from_buffer(BYTES, array)))


@functools.lru_cache(maxsize=256)
def _dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
