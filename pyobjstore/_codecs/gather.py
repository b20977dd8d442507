"""Copies a strided array straight into its place in a frame."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyobjstore._codecs.builder import FrameBuilder


def add_array(builder: FrameBuilder, array: NDArray[Any], *, in_order: bool = False) -> int:
    """Place the items of an array in the data area in C order, and return their offset."""
    if array.flags.c_contiguous:
        return (builder.append if in_order else builder.add_buffer)(array, array.nbytes)
    return builder.add_fill(partial(gather, array), array.nbytes)


def gather(source: NDArray[Any], destination: NDArray[np.uint8]) -> None:
    """Write the items of `source` into `destination` in C order."""
    if source.dtype.kind == "V":
        # As opaque items, records are copied whole, padding included, and not field by field.
        source = source.view(np.dtype((np.void, source.itemsize)))
    np.copyto(np.ndarray(source.shape, source.dtype, destination), source)
