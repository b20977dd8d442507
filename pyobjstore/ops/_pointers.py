"""Pass arrays, tensors and Refs to pointer parameters. What would need a copy is refused."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

import pyobjstore

_NAMED_DTYPES = {
    "float": "f",
    "double": "d",
    "long double": "g",
    "_Bool": "?",
    "float _Complex": "F",
    "double _Complex": "D",
    "_cffi_float_complex_t": "F",
    "_cffi_double_complex_t": "D",
}


class PointerParameter:
    """Checks and converts the arguments of one pointer parameter."""

    def __init__(self, ffi: Any, ctype: Any, is_const: bool, label: str) -> None:
        self._ffi, self._ctype, self._is_const = ffi, ctype, is_const
        self._label = f"{label} ({'const ' if is_const else ''}{ctype.cname})"
        item = ctype.item
        while item.kind == "array":
            item = item.item
        self._takes_any = item.kind == "void"
        self._dtypes = [np.dtype(code) for code in ("S1", "u1", "i1")] if item.cname == "char" else []
        if not self._dtypes and (dtype := _dtype_of(ffi, item)) is not None:
            self._dtypes = [dtype]

    def convert(self, value: Any) -> Any:
        """Return a C pointer that keeps `value`'s memory alive."""
        if type(value) is not np.ndarray:
            if value is None:
                return self._ffi.NULL
            if isinstance(value, self._ffi.CData):
                return value
            value = self._view(value)
        dtype, flags = value.dtype, value.flags
        if dtype.hasobject:
            raise self._refusal("an array of Python objects", "Convert it to a numeric dtype")
        if not self._takes_any and dtype not in self._dtypes:
            if not self._dtypes:
                raise self._refusal("an array", "Make the pointer with the library's ffi")
            raise self._refusal(f"{dtype} data", f"It needs {self._dtypes[-1]}: convert it with astype()")
        if not flags.c_contiguous:
            raise self._refusal("an array that is not C-contiguous", "Copy it with numpy.ascontiguousarray()")
        if not flags.aligned:
            raise self._refusal("an array that is not aligned", "Copy it with copy()")
        if not (self._is_const or flags.writeable):
            raise self._refusal("read-only data", "Pass a copy, or declare the pointer const")
        return self._ffi.from_buffer(self._ctype, value)

    def _view(self, value: Any) -> NDArray[Any]:
        if isinstance(value, pyobjstore.Ref):
            if not self._is_const:
                raise self._refusal(
                    "a Ref, which is read-only", "Pass ref.get(), or declare the pointer const"
                )
            value = value.get(readonly=True)
        if "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray):
            raise self._refusal("a masked array, whose mask C cannot see", "Pass its filled() or its data")
        if isinstance(value, (np.ndarray, pyobjstore.SharedArray)):
            return np.asarray(value)
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(value, torch.Tensor):
            return self._tensor_view(value, torch)
        try:
            return np.asarray(memoryview(value))
        except (TypeError, ValueError, BufferError):
            raise self._refusal(
                f"a {type(value).__name__}",
                "Pass a numpy array, a CPU tensor, a buffer, a Ref to one, or None",
            ) from None

    def _tensor_view(self, tensor: Any, torch: Any) -> NDArray[Any]:
        tensor = tensor.detach()
        if self._takes_any and tensor.dtype == torch.bfloat16:  # numpy lacks it
            tensor = tensor.view(torch.int16)
        try:
            view: NDArray[Any] = tensor.numpy()
        except (TypeError, RuntimeError) as error:
            raise self._refusal(f"this {tensor.dtype} tensor on {tensor.device}", str(error)) from None
        return view

    def _refusal(self, what: str, remedy: str) -> TypeError:
        return TypeError(f"{self._label} cannot take {what}. {remedy}")


def _dtype_of(ffi: Any, ctype: Any) -> np.dtype[Any] | None:
    """The dtype with the layout of a C type, if there is one."""
    if ctype.cname in _NAMED_DTYPES:
        return np.dtype(_NAMED_DTYPES[ctype.cname])
    if ctype.cname == "char":
        return np.dtype("S1")
    if ctype.kind in ("primitive", "enum"):
        is_signed = int(ffi.cast(ctype, -1)) < 0
        return np.dtype(f"{'i' if is_signed else 'u'}{ffi.sizeof(ctype)}")
    if ctype.kind == "array" and ctype.length and (item := _dtype_of(ffi, ctype.item)) is not None:
        return (
            np.dtype(f"S{ctype.length}") if ctype.item.cname == "char" else np.dtype((item, (ctype.length,)))
        )
    if ctype.kind == "struct" and ctype.fields:
        names, fields = zip(*ctype.fields, strict=True)
        formats: list[Any] = [_dtype_of(ffi, field.type) if field.bitsize < 0 else None for field in fields]
        if all(dtype is not None for dtype in formats):
            offsets = [field.offset for field in fields]
            return np.dtype(
                {"names": names, "formats": formats, "offsets": offsets, "itemsize": ffi.sizeof(ctype)}
            )
    return None
