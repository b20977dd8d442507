"""Functions that go by value: their bytecode, closures, and the globals that they mention.

cloudpickle's own form does not serve. It gives two closures separate copies of one variable, copies the
globals of modules that the reader could import, and cannot say where a script's globals go (script.py).
"""

from __future__ import annotations

import functools
import gc
import importlib
import linecache
import marshal
import operator
import re
import sys
import typing
from collections.abc import Iterable, Iterator
from importlib.util import MAGIC_NUMBER
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from pyobjstore._codecs import reader, script
from pyobjstore._codecs.builder import Call, FrameBuilder, Reduction
from pyobjstore._codecs.by_name import goes_by_name, is_importable, name_in_script
from pyobjstore._codecs.mentions import Mentions, mentions_in
from pyobjstore._codecs.plain import ATOMS
from pyobjstore._codecs.script import Namespace
from pyobjstore._system.modules import SCRIPT_NAMES, globals_of, is_library
from pyobjstore.errors import StoreError

# Unpickling an instance needs these. A class's other attributes may hold instances, so these are set first.
FOR_UNPICKLING = ("__new__", "__setstate__", "__setattr__", "__hash__", "__eq__", "__dataclass_fields__")
_MODULE_BASICS = ("__name__", "__package__", "__path__", "__file__")
_FIELDS = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")
_fields_of = operator.attrgetter(*_FIELDS)
_BY_COMPUTED_NAME = frozenset({"globals", "eval"})
DEFINITIONS = (FunctionType, type, ModuleType)
_SIMPLE = (*DEFINITIONS, str, int, float)
_SURE = (*ATOMS, ModuleType, BuiltinFunctionType, np.ndarray)
_CONTAINERS = (tuple, list, dict, set, frozenset, CellType)
_IDENTIFIER = re.compile(r"(?<![\w.])[^\W\d]\w*")


def reduce_function(builder: FrameBuilder, function: Any, attributes: dict[str, Any]) -> Reduction:
    """`attributes` stands for its `__dict__`."""
    code = function.__code__
    fields = dict(zip(_FIELDS, _fields_of(function), strict=True))
    if annotations := annotations_of(function):
        fields["__annotations__"] = annotations
    if parameters := getattr(function, "__type_params__", ()):
        fields["__type_params__"] = parameters
    closure, contents = _cells_of(builder, function) if function.__closure__ else ((), {})
    if module := importable_globals(function):
        namespace, values = Call(module_globals, module), {}
    else:
        namespace = namespace_for(builder, function.__globals__)
        values = mentioned_globals(function) | named_by_annotations(annotations, function.__globals__)
    submodules = _submodules(code, [*values.values(), *contents.values()]) if values or contents else ()
    builder.variables += *values.values(), *contents.values(), function.__defaults__, function.__kwdefaults__
    builder.variables += attributes.values()
    if values:
        values = _to_send_now(builder, function, namespace, values)
    arguments = MAGIC_NUMBER, _marshalled(code, id(code)), namespace, closure, name_in_script(function)
    state = fields, attributes, contents, values, submodules, _source_of(code)
    return make_function, arguments, state, None, None, fill_function


def _cells_of(builder: FrameBuilder, function: Any) -> tuple[tuple[Call, ...], dict[int, Any]]:
    """The pickle's memo keeps a cell shared. It is filled later, since it may lead back to the function."""
    cells = function.__closure__
    contents = {index: cell.cell_contents for index, cell in enumerate(cells) if is_filled(cell)}
    return tuple([_once(builder, cell, make_cell) for cell in cells]), contents


def _to_send_now(builder: FrameBuilder, function: Any, namespace: Call, values: Namespace) -> Namespace:
    for name, value in builder.workers_globals.get(id(function.__globals__), {}).items():
        if values.get(name, builder) is value:
            del values[name]
    if builder.unfilled_classes and function.__name__ not in FOR_UNPICKLING:
        # A method's data may hold instances of its class, which cannot be rebuilt until that is whole.
        data = [name for name, value in values.items() if not isinstance(value, _SIMPLE)]
        builder.postponed_globals += [(namespace, {name: values.pop(name)}) for name in data]
    return values


def reduce_method(_builder: FrameBuilder, method: MethodType) -> Reduction:
    function, owner = method.__func__, method.__self__
    name = getattr(function, "__name__", "")
    is_imported = not isinstance(function, FunctionType) or importable_globals(function)
    if is_imported and getattr(owner, name, None) == method:
        return getattr, (owner, name)
    return MethodType, (function, owner)


def reduce_code(_builder: FrameBuilder, code: CodeType) -> Reduction:
    return make_code, (MAGIC_NUMBER, _marshalled(code, id(code)))


def importable_globals(function: FunctionType) -> str | None:
    """The module whose own globals it is to have in the reader, as a function that goes by name does.

    Only a closure or lambda of the user's takes copies along, to see the values that were set at run time.
    """
    name = function.__globals__.get("__name__")
    if type(name) is not str or not is_importable(name):
        return None
    if globals_of(module := sys.modules[name]) is not function.__globals__:
        return None
    is_closure = "<" in function.__qualname__ and not hasattr(function, "__wrapped__")
    return name if not is_closure or is_library(module) else None


def mentioned_globals(function: FunctionType) -> Namespace:
    namespace, mentions = function.__globals__, mentions_in(function.__code__)
    if not mentions.names:
        return {}
    values = {name: namespace[name] for name in mentions.globals if name in namespace}
    # pandas looks up what a query marks with @ in its caller's globals.
    values |= {name: namespace[name] for name in mentions.marked if name in namespace}
    if _computes_names(mentions):  # as in globals()[config["model"]]
        for name, value in list(namespace.items()):
            is_wanted = name in mentions.names or (isinstance(value, _SIMPLE) and not name.startswith("_"))
            if is_wanted and _surely_pickles(value):
                values[name] = value
    values.pop("__builtins__", None)
    return values


def _computes_names(mentions: Mentions) -> bool:
    return (
        not _BY_COMPUTED_NAME.isdisjoint(mentions.globals)
        or "__main__" in mentions.imports
        or "__subclasses__" in mentions.names
        or ("modules" in mentions.names and {"sys", "__name__"}.issubset(mentions.globals))
    )


def _surely_pickles(value: object) -> bool:
    """What a function only might look up must not get it refused, as one that uses the Executor would."""
    waiting: list[Any] = [value]
    seen = set()
    while waiting:
        kind = type(each := waiting.pop())
        if id(each) in seen or issubclass(kind, _SURE) or goes_by_name(each):
            continue
        seen.add(id(each))
        if kind is FunctionType:
            names = () if importable_globals(each) else mentions_in(each.__code__).globals
            waiting += [*map(each.__globals__.get, names), each.__defaults__, each.__closure__]
        elif issubclass(kind, type):  # of its other attributes, nearly all are Python's own
            waiting += [part for part in vars(each).values() if type(part) is FunctionType]
        elif kind in _CONTAINERS or kind.__module__ in (*SCRIPT_NAMES, "argparse", "pathlib"):
            waiting += gc.get_referents(each)
        else:
            return False
    return True


def annotations_of(owner: Any) -> Any:
    """Its own. Python 3.14 evaluates them late, so they may name what does not exist."""
    if sys.version_info < (3, 14):
        return (
            vars(owner).get("__annotations__") if isinstance(owner, type) else owner.__annotations__
        ) or {}
    annotationlib = importlib.import_module("annotationlib")

    try:
        return annotationlib.get_annotations(owner)
    except Exception:
        return annotationlib.get_annotations(owner, format=annotationlib.Format.STRING)


def named_by_annotations(annotations: dict[str, Any], namespace: Namespace) -> Namespace:
    """The types that typing.get_type_hints needs to find, for annotations that are text."""
    if not annotations:
        return {}
    names = _IDENTIFIER.findall(" ".join(_texts_in(annotations.values())))
    return {name: namespace[name] for name in names if name in namespace and _is_type(namespace[name])}


def _texts_in(annotations: Iterable[Any]) -> Iterator[str]:
    for each in annotations:
        if isinstance(each, (str, typing.ForwardRef)):
            yield each if isinstance(each, str) else each.__forward_arg__
        elif each is not None and type(each) is not type:
            yield from _texts_in(typing.get_args(each))


def _is_type(value: object) -> bool:
    return isinstance(value, DEFINITIONS) or type(value).__module__ in (
        "typing",
        "types",
        "typing_extensions",
    )


def namespace_for(builder: FrameBuilder, namespace: Namespace) -> Call:
    if id(namespace) not in builder.stand_ins:
        basics = {name: namespace[name] for name in _MODULE_BASICS if name in namespace}
        _once(builder, namespace, script.new_namespace, basics)
    return builder.stand_ins[id(namespace)][1]


def is_filled(cell: CellType) -> bool:
    return cell != CellType()  # against an empty cell, contents are not compared


def _once(builder: FrameBuilder, original: object, *call: Any) -> Call:
    return builder.stand_ins.setdefault(id(original), (original, Call(*call)))[1]


@functools.lru_cache(maxsize=1024)
def _marshalled(code: CodeType, _identity: int) -> bytes:
    """Kept, since marshal's output depends on reference counts, and equal values should have equal frames."""
    return marshal.dumps(code)


def _submodules(code: CodeType, values: Iterable[Any]) -> list[str]:
    """After `import scipy.stats` the global is scipy, which in the reader would lack `stats`."""
    found = [value.__name__ for value in values if type(value) is ModuleType and "__path__" in vars(value)]
    packages = len(found)
    for package in found:
        names = (f"{package}.{name}" for name in mentions_in(code).names)
        found += sorted(name for name in names if name in sys.modules)
    return found[packages:]


def _source_of(code: CodeType) -> Any:
    """A notebook's cell is in no file, so its lines go along for tracebacks."""
    entry = linecache.cache.get(code.co_filename, ())
    return entry if len(entry) == 4 and entry[1] is None else None


# Stored pickles name the functions below.


def make_function(
    magic: bytes, code: bytes, namespace: Namespace, closure: tuple[CellType, ...], name: str | None
) -> Any:
    if own := script.stand_in(name, FunctionType):
        return own
    if magic != MAGIC_NUMBER:  # the data around it is still of use
        return lambda *_args, **_kwargs: make_code(magic, code)
    function = FunctionType(marshal.loads(code), namespace, None, None, closure)
    reader.loading.get().scratch[function] = "unfilled"
    script.note_arrival(name, function)
    return function


def fill_function(function: Any, state: tuple[Any, ...]) -> None:
    if not reader.loading.get().scratch.pop(function, None):
        return
    fields, attributes, contents, values, submodules, source = state
    for field, value in fields.items():
        setattr(function, field, value)
    vars(function).update(attributes)
    for index, value in contents.items():
        function.__closure__[index].cell_contents = value
    script.set_globals(function.__globals__, values)
    for name in submodules:
        importlib.import_module(name)
    if source is not None:
        linecache.cache.setdefault(function.__code__.co_filename, source)


def make_code(magic: bytes, code: bytes) -> Any:
    if magic != MAGIC_NUMBER:
        raise StoreError("this function was stored by another version of Python, which alone can run it")
    return marshal.loads(code)


def make_cell() -> CellType:
    return CellType()


def module_globals(name: str) -> Namespace:
    return vars(importlib.import_module(name))
