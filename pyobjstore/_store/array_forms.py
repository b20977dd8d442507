"""What put needs to know of a bare array, worked out once for each dtype and shape."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pyobjstore._codecs import frames

if TYPE_CHECKING:
    from numpy.typing import NDArray

# dtype, head, head size, data size, frame size, layout
Form = tuple[object, bytes, int, int, int, Any]
known_forms: dict[tuple[object, object], Form] = {}  # by dtype and shape


def form_of(array: NDArray[Any]) -> tuple[Form, NDArray[Any]]:
    """How a contiguous array of a plain dtype is stored, and its items in a form that C can read."""
    dtype, fortran = array.dtype, array.flags.fnc
    head, layout = frames.plain_array_head(dtype, array.shape, fortran)
    form = dtype, head, len(head), array.nbytes, len(head) + array.nbytes, layout
    # numpy will not export dates, or Fortran order, as plain bytes.
    if fortran or dtype.kind in "Mm":
        return form, array.ravel("K").view("u1")
    frames.remember(known_forms, (dtype, array.shape), form)
    return form, array
