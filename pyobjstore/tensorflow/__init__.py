"""TensorFlow ops that move tensors to and from the job's store, eagerly or inside tf.function.

Plain arrays go through the kernels in store_ops.cc. What only Python's put and get can handle, such as
strings, bfloat16 or a pickled tensor, goes through tf.numpy_function.
"""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import pyobjstore
from pyobjstore import errors, ops

try:
    import tensorflow as tf
except ModuleNotFoundError as missing:
    if missing.name != "tensorflow":
        raise
    raise ModuleNotFoundError(
        "pyobjstore.tensorflow needs TensorFlow: install pyobjstore with its `tensorflow` extra",
        name="tensorflow",
    ) from None

__all__ = ["delete", "from_store", "load", "to_store"]

_ERROR_CODES = {
    errors.ObjectNotFoundError: tf.errors.NOT_FOUND,
    errors.NameTakenError: tf.errors.ALREADY_EXISTS,
    MemoryError: tf.errors.RESOURCE_EXHAUSTED,
    errors.StoreError: tf.errors.FAILED_PRECONDITION,
    Exception: tf.errors.INVALID_ARGUMENT,
}

# The kinds of numpy dtype that a Python number may be read as, at any width. bfloat16 is of kind "V".
_PYTHON_NUMBER_KINDS = {"i": "iufcV", "u": "ufcV", "f": "fcV", "c": "c"}

_loading = threading.Lock()


def load() -> None:
    """Build the ops if need be, and register them. The first use does this too."""
    _kernels()


def _kernels() -> Any:
    with _loading:  # TensorFlow refuses a second registration
        return _load_kernels()


@functools.cache
def _load_kernels() -> Any:
    source = Path(__file__).with_name("store_ops.cc")
    library = ops.build([source], ["-O2", *tf.sysconfig.get_compile_flags()], tf.sysconfig.get_link_flags())
    pyobjstore.c_library()
    with ops.loadable_path(str(library)) as path:
        kernels = tf.load_op_library(path)
    tf.no_gradient("PyobjstoreGet")
    return kernels


def to_store(tensor: Any, name: Any, *, replace: bool = False) -> Any:
    """Store a copy of `tensor` under `name`, a string or a scalar string tensor. `get` gives a numpy array.

    A name that exists raises AlreadyExistsError, unless `replace` is true. Returns the name as a tensor.
    """
    tensor, key = tf.convert_to_tensor(tensor), _key(name)
    dtype = _storable(tensor.dtype)
    if dtype != tf.string and np.dtype(dtype.as_numpy_dtype).type.__module__ == "numpy":
        return _after(_kernels().pyobjstore_put(key, tensor, replace), key)

    def put(name: str, batch: Any, replace: bool) -> None:
        pyobjstore.put(batch[0, ...], name=name, replace=bool(replace))

    batch = tf.expand_dims(tensor, 0)  # TensorFlow fails to make an array of a bfloat16 scalar
    return _after(_in_python(put, [key, batch, tf.convert_to_tensor(replace)], tf.bool), key)


def from_store(name: Any, dtype: Any, shape: Any = None, *, timeout: Any = 0) -> Any:
    """Return the array named `name` as a tensor. A large one is not copied.

    `dtype` must be the array's. `shape`, which may be partial, is checked and becomes the static shape.
    As with `get`, a missing name fails at once (NotFoundError), after `timeout` seconds
    (DeadlineExceededError), or never if `timeout` is None.
    """
    key, dtype = _key(name), _storable(tf.as_dtype(dtype))
    kernels = _kernels()
    seconds = math.inf if timeout is None else timeout
    seconds = tf.cast(seconds, tf.float64) if tf.is_tensor(seconds) else tf.constant(seconds, tf.float64)
    if tf.executing_eagerly():
        seconds = _wait_interruptibly(key, seconds)
    plain, is_plain = kernels.pyobjstore_get(key, seconds, dtype)

    def get(name: str) -> Any:
        return _as_array(name, pyobjstore.get(name), dtype)

    tensor = tf.cond(is_plain, lambda: plain, lambda: _in_python(get, [key], dtype))
    return tensor if shape is None else tf.ensure_shape(tensor, shape)


def delete(name: Any) -> Any:
    """Delete the object named `name`, or raise NotFoundError. Returns the name as a tensor."""
    key = _key(name)
    return _after(_kernels().pyobjstore_delete(key), key)


def _after(effect: Any, tensor: Any) -> Any:
    """`tensor`, once `effect` has happened. Unlike an operation, it can be returned from a tf.function."""
    if tf.executing_eagerly():
        return tensor
    with tf.control_dependencies([effect]):
        return tf.identity(tensor)


def _key(name: Any) -> Any:
    key = tf.convert_to_tensor(name, tf.string)
    return (
        key if isinstance(name, str) else tf.strings.unicode_transcode(key, "UTF-8", "UTF-8", errors="strict")
    )


def _storable(dtype: Any) -> Any:
    if dtype.is_quantized or not dtype.is_numpy_compatible:
        raise tf.errors.InvalidArgumentError(None, None, f"{dtype.name} tensors cannot be kept in the store")
    return dtype


def _wait_interruptibly(key: Any, seconds: Any) -> Any:
    """Wait in Python, where Ctrl-C works, and return the time that is left to the kernel."""
    if key.shape.rank or seconds.shape.rank or not (limit := float(seconds)) > 0:
        return seconds
    name, start = key.numpy().decode(), time.monotonic()
    try:
        with contextlib.suppress(errors.InvalidArgumentError):  # the kernel reports a bad name
            pyobjstore.wait([name], timeout=None if limit == math.inf else limit)
    except errors.WaitTimeoutError:
        raise tf.errors.DeadlineExceededError(
            None, None, f"no object was named {name!r} within {limit:g} s"
        ) from None
    return tf.constant(max(limit - (time.monotonic() - start), 1e-3), tf.float64)


def _in_python(function: Callable[..., Any], inputs: list[Any], dtype: Any) -> Any:
    """Call `function(name, ...)` when the graph runs, and turn its errors into TensorFlow's."""
    nothing = np.zeros(0, dtype.as_numpy_dtype)

    def guarded(key: Any, *arguments: Any) -> tuple[Any, Any, bytes]:
        try:
            value = function(np.asarray(key, object).item().decode(), *arguments)
        except Exception as error:
            code = next(code for kind, code in _ERROR_CODES.items() if isinstance(error, kind))
            return nothing, np.int32(code), str(error).encode(errors="replace")
        return nothing if value is None else value, np.int32(tf.errors.OK), b""

    value, code, message = tf.numpy_function(guarded, inputs, [dtype, tf.int32, tf.string])
    return _after(_kernels().pyobjstore_raise(code, message), value)


def _as_array(name: str, value: Any, dtype: Any) -> Any:
    wanted = np.dtype(dtype.as_numpy_dtype)
    if np.ma.is_masked(value):
        raise TypeError(f"{name!r} has masked values, which a tensor cannot hold: store its filled() form")
    value = value.numpy() if tf.is_tensor(value) else value
    array = np.asarray(value)
    if dtype == tf.string:
        array = np.asarray(value, object)
        if all(isinstance(item, (str, bytes)) for item in array.flat):
            return array
    elif array.dtype.newbyteorder("=") == wanted or array.dtype == wanted:
        return np.asarray(array, wanted, order="C")
    elif not hasattr(value, "dtype") and wanted.kind in _PYTHON_NUMBER_KINDS.get(array.dtype.kind, ""):
        return np.asarray(value, wanted)
    held = f"{value.dtype} data" if hasattr(value, "dtype") else f"a {type(value).__name__}"
    raise TypeError(f"{name!r} holds {held}, not {dtype.name}: give from_store the dtype that was stored")
