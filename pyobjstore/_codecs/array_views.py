"""Arrays among the variables of code that goes by value. Those that share memory arrive sharing it.

Pickling only numbers each. Once all are known, tensor_layout.py finds those that overlap, and a second pickle
lists them all for the header. Arrays inside a library's objects are left apart: pandas, for one, shares
memory between frames that are not to see each other's writes.
"""

from __future__ import annotations

import functools
import gc
import pickle
import sys
from collections import defaultdict, deque
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyobjstore._codecs import reader
from pyobjstore._codecs.builder import Call, FrameBuilder, Reduction
from pyobjstore._codecs.plain import ATOMS
from pyobjstore._codecs.tensor_layout import View, pack_views
from pyobjstore._system.modules import is_library

ARRAYS = (np.ndarray, np.memmap)
_SEARCHED = (dict, list, tuple, deque, SimpleNamespace, functools.partial)
_NEVER_SEARCHED = {*ATOMS, FunctionType, ModuleType, type}  # the pickler comes to definitions by itself


def is_in_variables(builder: FrameBuilder, array: NDArray[Any]) -> bool:
    """The search is made here, so that a value without arrays is never searched."""
    found, parts, builder.variables = builder.in_variables, builder.variables, []
    while parts:
        kinds = set(filter(_may_hold_arrays, set(map(type, parts)) - _NEVER_SEARCHED))
        new = {id(part): part for part in parts if type(part) in kinds and id(part) not in found}
        found.update(new)
        parts = gc.get_referents(*new.values())
    return id(array) in found


def _may_hold_arrays(cls: type) -> bool:
    return cls in ARRAYS or issubclass(cls, _SEARCHED) or not is_library(sys.modules.get(cls.__module__))


def reduce_later(builder: FrameBuilder, array: NDArray[Any]) -> Reduction:
    builder.later_arrays.append(array)
    return load_array, (len(builder.later_arrays) - 1,)


def pickle_arrays(builder: FrameBuilder, pickler: pickle.Pickler) -> None:
    """`pickler` has written the value. A subclass treats these arrays as it does any other."""
    start = len(builder.stream)
    builder.variables, builder.in_variables = [], {}
    pickler.clear_memo()
    pickler.dump(_with_shared_memory(builder.later_arrays))
    listed = b"".join(builder.stream[start:])
    del builder.stream[start:]
    builder.planners["arrays"] = lambda _builder: listed


def _with_shared_memory(arrays: list[NDArray[Any]]) -> list[Any]:
    if len(arrays) == 1 or all(array.flags.owndata for array in arrays):
        return arrays
    indexes = defaultdict(list)
    for index, array in enumerate(arrays):
        indexes[_bytes_of(array)].append(index)
    listed: list[Any] = arrays.copy()
    for part, members in pack_views(list(indexes)):
        places = [(index, place) for view, place in members.items() for index in indexes[view]]
        if len(places) == 1:
            continue
        memory = np.asarray(SimpleNamespace(__array_interface__=part.interface(0), owner=arrays)).view("B")
        for index, (offset, strides) in places:
            array = arrays[index]
            signed = [-new if old < 0 else new for old, new in zip(array.strides, strides, strict=False)]
            first_item = offset + _reach_back(array.shape, signed)
            listed[index] = Call(np.ndarray, array.shape, array.dtype, memory, first_item, tuple(signed))
    return listed


def _bytes_of(array: NDArray[Any]) -> View:
    """As a view of the whole address space, with an axis for the bytes of an item."""
    lowest = array.__array_interface__["data"][0] - _reach_back(array.shape, array.strides)
    return View.of(lowest, (*array.shape, array.itemsize), (*map(abs, array.strides), 1), 1)


def _reach_back(shape: tuple[int, ...], strides: Any) -> int:
    """How many bytes before its first item an array begins."""
    return sum((1 - length) * step for length, step in zip(shape, strides, strict=True) if step < 0)


def load_array(index: int) -> Any:
    """Stored pickles name this."""
    frame = reader.loading.get()
    if "arrays" not in frame.scratch:
        frame.scratch["arrays"] = pickle.loads(frame.plans["arrays"])
    return frame.scratch["arrays"][index]
