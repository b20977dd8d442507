"""JAX arrays. JAX pickles the items inside the stream, which copies them on the way in and on the way out."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from pyobjstore._codecs.builder import FrameBuilder, Reducer


def find_reducer(cls: type) -> Reducer | None:
    return _reduce_array if issubclass(cls, jax.Array) else None


def _reduce_array(_builder: FrameBuilder, array: Any) -> Any:
    # device_put cannot make a weak type, which mostly scalars have, and a donated array has no items.
    if array.weak_type or array.is_deleted():
        return NotImplemented
    return load_array, (np.asarray(array),)


def load_array(items: Any) -> Any:
    """On the default device, as under pickle. On the CPU, JAX uses aligned items where they lie."""
    return jax.device_put(items)
