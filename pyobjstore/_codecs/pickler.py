"""The pickler: finds a reducer for each type that pickle would copy needlessly, or get wrong."""

from __future__ import annotations

import copyreg
import io
import pickle
import weakref
from collections import OrderedDict
from collections.abc import Callable
from types import CodeType, FunctionType, MethodType
from typing import Any, TypeVar

import cloudpickle

from pyobjstore._codecs import classes, culprit, for_cloudpickle, functions, instances, reader, singletons
from pyobjstore._codecs.builder import FrameBuilder, Reducer, Reduction
from pyobjstore._codecs.by_name import goes_by_name
from pyobjstore._codecs.for_functools import reduce_wrapper
from pyobjstore._codecs.frames import Handle
from pyobjstore._system import lazy
from pyobjstore.errors import InvalidArgumentError

T = TypeVar("T")

# By the top-level package that defines a type or one of its bases. Each has find_reducer(cls).
_CODECS = {
    "annotationlib": "for_typing",
    "functools": "for_functools",
    "jaxlib": "for_jax",
    "multiprocessing": "for_multiprocessing",
    "numpy": "for_numpy",
    "pandas": "for_pandas",
    "polars": "for_polars",
    "pyarrow": "for_arrow",
    "torch": "for_torch",
    "transformers": "for_transformers",
    "typing": "for_typing",
    "typing_extensions": "for_typing",
}
# The C pickler writes these itself and never asks for a reducer.
_PICKLE_NATIVE = (type(None), bool, int, float, str, bytes, bytearray, tuple, list, dict, set, frozenset)
_HEAP_TYPE = 1 << 9

_registered: dict[type, tuple[Reducer, bool]] = {}
_reducers: dict[int, Reducer | None] = {}  # by id, so as not to keep a class and all that it captures


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """What `serialize` pickles with. A subclass may override `reducer_override` and defer to this one."""

    # cloudpickle's own table is a ChainMap, slow to miss in. _find_reducer covers its entries.
    dispatch_table = copyreg.dispatch_table
    builder: FrameBuilder
    latest: object = None  # if pickling fails, this is the object that it failed on

    def reducer_override(self, obj: Any) -> Any:
        self.latest = obj
        try:
            reducer = _reducers[id(type(obj))]
        except KeyError:
            weakref.finalize(type(obj), _reducers.pop, id(type(obj)), None).atexit = False
            reducer = _reducers[id(type(obj))] = _find_reducer(type(obj))
        if reducer is _reduce_class and obj in for_cloudpickle.BUILTIN_TYPES:
            return super().reducer_override(obj)
        return NotImplemented if reducer is None else reducer(self.builder, obj)

    def explain(self, obj: Any, error: Exception) -> str:
        """The message for an error in pickling `obj`."""
        path = culprit.path_to(self.latest, {"": obj})
        return (
            f"cannot store this {type(obj).__name__}: {f'at {path}: ' if path else ''}"
            f"{type(error).__name__}: {error}. Leave out the part that cannot be pickled, or describe its "
            "type with pyobjstore.register_type"
        )


def register_type(
    cls: type[T], encode: Callable[[T], Any], decode: Callable[[Any], T], *, subclasses: bool = False
) -> None:
    """Store instances of `cls` as `encode(obj)`, and rebuild them with `decode(encoded)`.

    `encode` returns any storable value, whose arrays and buffers are then shared. `decode` travels
    with the object, so only the process that puts needs to register. `pickle` itself is unaffected.
    """
    if not isinstance(cls, type):
        raise InvalidArgumentError(f"register_type needs a class, not {cls!r}")
    if cls in _PICKLE_NATIVE or cls is object or _is_stored_directly(cls):
        raise InvalidArgumentError(f"how {cls.__name__} is stored is fixed; register a class that wraps it")
    if not (callable(encode) and callable(decode)):
        raise InvalidArgumentError("register_type needs two functions: encode(obj) and decode(encoded)")
    _registered[cls] = (lambda _builder, obj: (decode, (encode(obj),)), subclasses)
    _reducers.clear()


def _is_stored_directly(cls: type) -> bool:
    return issubclass(cls, Handle) or (cls.__module__, cls.__name__) == ("numpy", "ndarray")


def _find_reducer(cls: type) -> Reducer | None:
    if issubclass(cls, Handle):
        return _reduce_handle
    for base in cls.__mro__:
        if base in _registered and (base is cls or _registered[base][1]):
            return _registered[base][0]
    if issubclass(cls, type):
        return _reduce_class
    if cls in _REDUCERS:
        return _REDUCERS[cls]
    if cls is memoryview:
        return _codec_reducer("numpy", cls)
    if singletons.may_be_process_wide(cls):
        return singletons.reduce_process_wide
    if cls in copyreg.dispatch_table:
        return None
    if reduce := cloudpickle.Pickler.dispatch_table.get(cls):
        return lambda _builder, obj: reduce(obj)
    for base in cls.__mro__:
        package = str(base.__module__).partition(".")[0]
        if package in _CODECS and (reducer := _codec_reducer(package, cls)):
            return reducer
    if cls.__module__ == "dataclasses" and cls.__name__.isupper():  # such as the type of MISSING
        return singletons.reduce_sentinel
    return instances.find_reducer(cls)


def _codec_reducer(package: str, cls: type) -> Reducer | None:
    codec = lazy.module(f"{__package__}.{_CODECS[package]}")
    reducer: Reducer | None = codec.find_reducer(cls)
    return reducer


def _reduce_handle(builder: FrameBuilder, ref: Handle) -> Reduction:
    return reader.ref_at, (builder.refs.setdefault(ref, len(builder.refs)),)


def _reduce_class(builder: FrameBuilder, cls: type) -> Any:
    is_compiled = not cls.__flags__ & _HEAP_TYPE
    return NotImplemented if is_compiled or goes_by_name(cls) else classes.reduce_class(builder, cls)


def _reduce_function(builder: FrameBuilder, function: FunctionType) -> Any:
    return NotImplemented if goes_by_name(function) else reduce_wrapper(builder, function)


def _reduce_text_file(_builder: FrameBuilder, file: Any) -> Any:
    reduction = cloudpickle.Pickler.dispatch_table[io.TextIOWrapper](file)
    if reduction[0] is not getattr and file.writable():  # getattr stands for the standard streams
        raise pickle.PicklingError("a file that is open for writing would arrive as a copy of its text")
    return reduction


def _reduce_ordered_dict(_builder: FrameBuilder, mapping: OrderedDict[Any, Any]) -> Reduction:
    # Its own reduction searches the class for slots every time, and a torch module has a dozen of them.
    return OrderedDict, (), vars(mapping) or None, None, iter(mapping.items())


_REDUCERS: dict[type, Reducer] = {
    FunctionType: _reduce_function,
    MethodType: functions.reduce_method,
    CodeType: functions.reduce_code,
    OrderedDict: _reduce_ordered_dict,
    io.TextIOWrapper: _reduce_text_file,
    object: singletons.reduce_sentinel,
}


def with_filename(code: CodeType, filename: str) -> CodeType:
    """Named by the functions that releases up to e7ebbb6 stored."""
    return code.replace(co_filename=filename)
