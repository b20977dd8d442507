"""numpy arrays of every dtype, layout and subclass, and memoryviews."""

from __future__ import annotations

import copyreg
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyobjstore._codecs import array_views, reader
from pyobjstore._codecs.builder import Call, FrameBuilder, Reducer, Reduction, pickles_like, set_attributes
from pyobjstore._codecs.gather import add_array

# One object, so the pickle's memo makes every array of a value a view of one base.
_DATA_AREA = Call(reader.data_area)
# numpy's own dtypes whose items are just their bytes. "V" covers records and most add-on dtypes.
_FLAT_KINDS = "biufcSUMmV"
# By id, as equal dtypes can differ in their metadata. A name is far quicker to pickle than a dtype.
_DTYPE_NAMES = {id(dtype): dtype.str for dtype in map(np.dtype, "?bBhHiIlLefdFD")}
# A fetched memmap is not backed by its file, and must not claim to be.
_NO_FILE = dict.fromkeys(["_mmap", "filename", "offset", "mode"])


def find_reducer(cls: type) -> Reducer | None:
    if cls is np.ndarray:
        return _reduce_array
    if cls is memoryview:
        return _reduce_memoryview
    if cls in (np.longlong, np.ulonglong):  # numpy's own pickle makes these int64, which is another type
        return lambda _builder, number: (cls, (int(number),))
    if not issubclass(cls, np.ndarray):
        return None
    if pickles_like(cls, np.ndarray):
        return _reduce_subclass
    if "numpy.ma" in sys.modules and issubclass(cls, np.ma.MaskedArray):
        return _reduce_masked if pickles_like(cls, np.ma.MaskedArray) else None
    # Only its own pickling knows what such a class needs.
    return None


def _reduce_array(builder: FrameBuilder, array: NDArray[Any]) -> Any:
    dtype: Any = _DTYPE_NAMES.get(id(array.dtype))
    if dtype is None:
        dtype = array.dtype
        if dtype.hasobject or dtype.kind not in _FLAT_KINDS or not dtype.itemsize:
            return NotImplemented
    if (builder.variables or builder.in_variables) and array_views.is_in_variables(builder, array):
        return array_views.reduce_later(builder, array)
    if array.flags.c_contiguous:
        offset = builder.add_buffer(array, array.nbytes)
        if offset < 0:
            return np.ndarray, (array.shape, dtype, Call(reader.array_base, offset, array.nbytes))
        return np.ndarray, (array.shape, dtype, _DATA_AREA, offset)

    # Keeping the order of the axes in memory spares a transposition, and keeps Fortran order.
    axes = list(range(array.ndim))
    if all(array.strides):
        axes.sort(key=lambda axis: -abs(array.strides[axis]))
    offset = add_array(builder, array.transpose(axes))
    strides, step = [0] * array.ndim, array.itemsize
    for axis in reversed(axes):
        strides[axis] = step
        step *= array.shape[axis]
    base = Call(reader.array_base, offset, array.nbytes) if offset < 0 else _DATA_AREA
    return np.ndarray, (array.shape, dtype, base, max(offset, 0), tuple(strides))


def _reduce_subclass(_builder: FrameBuilder, array: NDArray[Any]) -> Reduction:
    plain = np.ndarray.view(array, np.ndarray)
    attributes = dict(getattr(array, "__dict__", ()))
    for slot in copyreg._slotnames(type(array)):  # type: ignore[attr-defined]
        if hasattr(array, slot):
            attributes[slot] = getattr(array, slot)
    if isinstance(array, np.memmap):
        attributes.update(_NO_FILE)
    return load_subclass, (type(array), plain), attributes, None, None, set_attributes


def load_subclass(cls: type[NDArray[Any]], plain: NDArray[Any]) -> Any:
    # Not a view: as under pickle, __array_finalize__ must get None and not a parent of another class.
    if plain.nbytes and not plain.dtype.hasobject:
        return np.ndarray.__new__(cls, plain.shape, plain.dtype, plain.ravel("K"), 0, plain.strides)
    array = np.ndarray.__new__(cls, plain.shape, plain.dtype)
    np.ndarray.view(array, np.ndarray)[...] = plain
    return array


def _reduce_masked(_builder: FrameBuilder, array: Any) -> Reduction:
    data = np.ndarray.view(array, np.ndarray)
    attributes = {**vars(array), "_sharedmask": False}
    # The fill value is a 0-d array, which must stay writable for the setter.
    fill_value = attributes.pop("_fill_value", None)
    if fill_value is not None:
        attributes["_fill_value"] = Call(np.array, fill_value)
    if issubclass(array._baseclass, np.memmap):
        # A masked array copies the attributes of its data, the open file among them.
        attributes.update(_NO_FILE, _optinfo=_NO_FILE.copy(), _basedict=_NO_FILE.copy())
    return np.ndarray.view, (data, type(array)), attributes, None, None, set_attributes


def _reduce_memoryview(builder: FrameBuilder, view: memoryview) -> Reduction:
    code = view.format.removeprefix("@")
    if len(code) == 1 and code in "cbB?hHiIlLqQnNfdP" and (view.nbytes or view.ndim == 1):
        offset = (
            builder.add_buffer(view, view.nbytes)
            if view.c_contiguous
            else add_array(builder, np.asarray(view))
        )
        return load_memoryview, (offset, view.nbytes, view.format, view.shape, view.readonly)
    # memoryview.cast knows native scalar formats only. numpy reads and writes the rest.
    return array_memoryview, (np.asarray(view), view.readonly)


def load_memoryview(offset: int, nbytes: int, code: Any, shape: tuple[int, ...], readonly: bool) -> Any:
    # An empty view cannot be cast.
    view = (
        reader.data_slice(offset, nbytes).cast(code, shape)
        if nbytes
        else memoryview(bytearray(8)).cast(code)[:0]
    )
    return view.toreadonly() if readonly or reader.loading.get().readonly else view


def array_memoryview(array: NDArray[Any], readonly: bool) -> memoryview:
    return array.data.toreadonly() if readonly else array.data
