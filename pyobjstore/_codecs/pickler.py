"""The pickler: cloudpickle, plus a reducer for each type whose buffers pickle would copy."""

from __future__ import annotations

import contextlib
import copyreg
import sys
from collections import OrderedDict
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, TypeVar

import cloudpickle

from pyobjstore._codecs import reader
from pyobjstore._codecs.builder import Call, FrameBuilder, Reducer, Reduction
from pyobjstore._codecs.classes import spare_original
from pyobjstore._codecs.for_functools import spare_dispatch_cache
from pyobjstore._codecs.frames import Handle
from pyobjstore._system import lazy
from pyobjstore.errors import InvalidArgumentError

T = TypeVar("T")

# By the top-level package that defines a type or one of its bases. Each has find_reducer(cls).
_CODECS = {
    "functools": "for_functools",
    "numpy": "for_numpy",
    "pandas": "for_pandas",
    "polars": "for_polars",
    "pyarrow": "for_arrow",
    "torch": "for_torch",
}
# The C pickler writes these itself and never asks for a reducer.
_PICKLE_NATIVE = (type(None), bool, int, float, str, bytes, bytearray, tuple, list, dict, set, frozenset)
# The cache keeps classes alive, and a long-lived worker meets ever new ones.
_MAX_CACHED_TYPES = 2048

_registered: dict[type, tuple[Reducer, bool]] = {}
_reducers: dict[type, Reducer | None] = {}


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """What `serialize` pickles with. A subclass may override `reducer_override` and defer to this one."""

    # cloudpickle's own table is a ChainMap, slow to miss in. _find_reducer covers its entries.
    dispatch_table = copyreg.dispatch_table
    builder: FrameBuilder

    def reducer_override(self, obj: Any) -> Any:
        try:
            reducer = _reducers[type(obj)]
        except KeyError:
            if len(_reducers) >= _MAX_CACHED_TYPES:
                _reducers.clear()
            reducer = _reducers[type(obj)] = _find_reducer(type(obj))
        if reducer is None:
            return NotImplemented
        if reducer is _reduce_code:
            if _goes_by_name(obj):
                return NotImplemented
            reduction = super().reducer_override(obj)
            return (spare_dispatch_cache if type(obj) is FunctionType else spare_original)(obj, reduction)
        return reducer(self.builder, obj)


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


def _goes_by_name(definition: Any) -> bool:
    """A quick answer for the usual function or class. False leaves the question to cloudpickle."""
    name = getattr(definition, "__module__", None)
    if type(name) is not str or name == "__main__" or cloudpickle.list_registry_pickle_by_value():
        return False
    if name not in sys.modules and name.partition(".")[0] in _CODECS:
        # numpy imports numpy.rec only on demand. Until then cloudpickle would send a copy of recarray.
        with contextlib.suppress(ImportError):
            lazy.module(name)
    return getattr(sys.modules.get(name), definition.__qualname__, None) is definition


def _is_stored_directly(cls: type) -> bool:
    return issubclass(cls, Handle) or (cls.__module__, cls.__name__) == ("numpy", "ndarray")


def _find_reducer(cls: type) -> Reducer | None:
    if issubclass(cls, Handle):
        return _reduce_handle
    for base in cls.__mro__:
        if base in _registered and (base is cls or _registered[base][1]):
            return _registered[base][0]
    if cls is FunctionType or issubclass(cls, type):
        return _reduce_code
    if cls is CodeType:
        return _reduce_bytecode
    if cls is memoryview:
        return _codec_reducer("numpy", cls)
    if cls in copyreg.dispatch_table:
        return None
    if cls is OrderedDict:
        return _reduce_ordered_dict
    if reduce := cloudpickle.Pickler.dispatch_table.get(cls):
        return lambda _builder, obj: reduce(obj)
    for base in cls.__mro__:
        package = str(base.__module__).partition(".")[0]
        if package in _CODECS:
            return _codec_reducer(package, cls)
    return None


def _codec_reducer(package: str, cls: type) -> Reducer | None:
    codec = lazy.module(f"{__package__}.{_CODECS[package]}")
    reducer: Reducer | None = codec.find_reducer(cls)
    return reducer


def _reduce_handle(builder: FrameBuilder, ref: Handle) -> Reduction:
    return reader.ref_at, (builder.refs.setdefault(ref, len(builder.refs)),)


def _reduce_code(_builder: FrameBuilder, _obj: Any) -> Any:
    """Marks functions and classes, which are cloudpickle's business."""
    return NotImplemented


def _reduce_ordered_dict(_builder: FrameBuilder, mapping: OrderedDict[Any, Any]) -> Reduction:
    # Its own reduction searches the class for slots every time, and a torch module has a dozen of them.
    return OrderedDict, (), vars(mapping) or None, None, iter(mapping.items())


def _reduce_bytecode(_builder: FrameBuilder, code: CodeType) -> Reduction:
    # cloudpickle drops the file's name, without which a traceback shows no source.
    make, arguments = cloudpickle.Pickler.dispatch_table[CodeType](code)
    return with_filename, (Call(make, *arguments), code.co_filename)


def with_filename(code: CodeType, filename: str) -> CodeType:
    return code.replace(co_filename=filename)
