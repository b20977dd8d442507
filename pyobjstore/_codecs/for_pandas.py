"""pandas pickles as numpy and Arrow arrays. These are the few of its types that would copy them."""

from __future__ import annotations

import copyreg
from typing import Any

import pandas as pd

from pyobjstore._codecs.builder import FrameBuilder, Reducer, Reduction, pickles_like, set_attributes


def find_reducer(cls: type) -> Reducer | None:
    arrow_backed = pd.arrays.ArrowExtensionArray
    if issubclass(cls, arrow_backed) and pickles_like(cls, arrow_backed):
        return _reduce_arrow_backed
    if cls is pd.IntervalIndex:
        return _reduce_interval_index
    return None


def _reduce_arrow_backed(_builder: FrameBuilder, array: Any) -> Reduction:
    # Its own __getstate__ concatenates the chunks.
    state: dict[str, Any] = {name: {} if name == "_cache" else value for name, value in vars(array).items()}
    return copyreg.__newobj__, (type(array),), state, None, None, set_attributes  # type: ignore[attr-defined]


def _reduce_interval_index(_builder: FrameBuilder, index: Any) -> Reduction:
    # Its own reduction compares every left end with its right one again.
    return load_interval_index, (index.array, index.name)


def load_interval_index(array: Any, name: Any) -> Any:
    return pd.IntervalIndex(array, name=name, copy=False, verify_integrity=False)
