"""What annotations are made of. pickle only names these, which fails for those that a script defines."""

from __future__ import annotations

import typing
from typing import Any

from pyobjstore._codecs.builder import FrameBuilder, Reducer
from pyobjstore._codecs.by_name import goes_by_name
from pyobjstore._codecs.singletons import reduce_unique

_STARS = {"TypeVarTuple": "*", "ParamSpec": "**"}


def find_reducer(cls: type) -> Reducer | None:
    if cls is typing.ForwardRef:
        return _reduce_forward_reference
    if cls.__name__ in ("ParamSpecArgs", "ParamSpecKwargs"):
        return lambda _builder, part: (cls, (part.__origin__,))
    is_definition = cls.__name__ in ("NewType", "ParamSpec", "TypeVarTuple", "TypeAliasType")
    return _reduce_definition if is_definition else None


def _reduce_forward_reference(_builder: FrameBuilder, reference: Any) -> Any:
    # Since Python 3.14 it holds all the globals of its module.
    return make_forward_reference, (reference.__forward_arg__, reference.__forward_module__)


def _reduce_definition(_builder: FrameBuilder, definition: Any) -> Any:
    if goes_by_name(definition):
        return NotImplemented
    cls, name = type(definition), definition.__name__
    if cls is getattr(typing, "TypeAliasType", None):
        parameters = definition.__type_params__
        declared = [_STARS.get(type(each).__name__, "") + each.__name__ for each in parameters]
        make, arguments = reduce_unique(definition, make_alias, name, declared, definition.__module__)
        return make, arguments, (definition.__value__, parameters), None, None, fill_alias
    needed = [
        getattr(definition, field) for field in ("__supertype__", "__value__") if hasattr(definition, field)
    ]
    return reduce_unique(definition, make_definition, cls, definition.__module__, name, *needed)


# Stored pickles name the functions below.


def make_forward_reference(text: str, module: str | None) -> Any:
    return typing.ForwardRef(text, module=module)


def make_definition(cls: Any, module: str, *arguments: Any) -> Any:
    # These take their module from the caller's globals.
    return eval("cls(*arguments)", {"__name__": module, "cls": cls, "arguments": arguments})


_unfilled: dict[int, dict[str, Any]] = {}  # by an alias's id, the globals in which it looks for its value


def make_alias(name: str, parameters: list[str], module: str) -> Any:
    """Only the `type` statement makes an alias whose value can come later, as a recursive one's must."""
    namespace: dict[str, Any] = {"__name__": module}
    identifiers = [name, *(each.lstrip("*") for each in parameters)]
    if not all(map(str.isidentifier, identifiers)):
        raise ValueError(f"a type alias cannot be declared with the names {identifiers}")
    exec(f"type {name}{'[' + ', '.join(parameters) + ']' if parameters else ''} = __value", namespace)
    _unfilled[id(namespace[name])] = namespace
    return namespace[name]


def fill_alias(alias: Any, state: tuple[Any, tuple[Any, ...]]) -> None:
    if (namespace := _unfilled.pop(id(alias), None)) is None:
        return
    value, parameters = state
    own = dict(zip(parameters, alias.__type_params__, strict=True))
    if used := getattr(value, "__parameters__", ()) if own else ():
        value = value[tuple(own.get(each, each) for each in used)]
    namespace["__value"] = own.get(value, value) if isinstance(value, typing.TypeVar) else value
