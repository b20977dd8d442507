"""Classes that go by value: an outline, and then the attributes. script.py has the rules for loading."""

from __future__ import annotations

import abc
import copyreg
import enum
import sys
from collections.abc import Callable
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any

from pyobjstore._codecs import for_cloudpickle, for_pydantic, outlines, reader, script
from pyobjstore._codecs.builder import Call, FrameBuilder, Reduction
from pyobjstore._codecs.by_name import name_in_script
from pyobjstore._codecs.functions import FOR_UNPICKLING, annotations_of, named_by_annotations
from pyobjstore._codecs.plain import ATOMS
from pyobjstore._system.modules import SCRIPT_NAMES

_IN_OUTLINE = (
    "__module__",
    "__slots__",
    "__orig_bases__",
    "_fields_",
    "_pack_",
)  # the last two are for ctypes
# Caches, and what Python makes for each class by itself.
_LEFT_OUT = frozenset(
    {"__slotnames__", "_abc_impl", "__annotate_func__", "__annotations_cache__", "__annotate__"}
    | {"_member_map_", "_value2member_map_", "_new_member_", *_IN_OUTLINE}
)


def reduce_class(builder: FrameBuilder, cls: Any) -> Reduction:
    own = dict(vars(cls))
    is_enum = isinstance(cls, enum.EnumMeta)
    members: Any = cls.__members__ if is_enum else {}
    body, attributes = {"__qualname__": cls.__qualname__}, {}
    for name, value in own.items():
        if name in _IN_OUTLINE:
            body[name] = value
        elif name not in _LEFT_OUT and name not in members and not _is_slot(cls, value):
            attributes[name] = value
            # A library's hook may register the class under one of its constants.
            if name[0] != "_" and type(value) in ATOMS and not is_enum:
                body[name] = value
    if annotations := annotations_of(cls):
        attributes["__annotations__"] = annotations
    extras: dict[str, Any] = {}
    if members:
        extras["members"] = {name: dict(vars(member)) for name, member in members.items()}
    if isinstance(cls, abc.ABCMeta):  # nothing public lists what was registered
        extras["registered"] = [each() for each in abc._get_dump(cls)[0] if each()]  # type: ignore[attr-defined]
    if annotations and cls.__module__ in SCRIPT_NAMES:
        extras["types"] = named_by_annotations(annotations, vars(sys.modules["__main__"]))
    first = {name: attributes.pop(name) for name in FOR_UNPICKLING if name in attributes}
    if reducer := copyreg.dispatch_table.get(cls):
        extras["reducer"] = reducer
    # A metaclass that is written in C may have no name to import.
    meta = Call(type, cls.__base__) if type(cls) is type(cls.__base__) is not type else type(cls)
    outline = meta, cls.__name__, cls.__bases__, body, outlines.members_of(cls) if members else None
    builder.variables += attributes.values()
    builder.unfilled_classes += 1
    state = (
        first and Call(begin_class, cls, first),
        Call(fill_class, cls, first, attributes, extras),
        _Ending(builder),
    )
    arguments = for_cloudpickle.key_of(cls), name_in_script(cls), outline, for_pydantic.subscript_of(own)
    return outline_class, arguments, state, None, None, end_class


class _Ending:
    """Pickles as the globals that were postponed, once no class is left without its attributes."""

    def __init__(self, builder: FrameBuilder) -> None:
        self._builder = builder

    def __reduce__(self) -> Reduction:
        builder, postponed = self._builder, []
        builder.unfilled_classes -= 1
        if not builder.unfilled_classes:
            postponed, builder.postponed_globals = builder.postponed_globals, []
        return list, (postponed,)


def _is_slot(cls: type, value: Any) -> bool:
    kind = type(value)
    if kind is GetSetDescriptorType or kind is MemberDescriptorType:
        # Since Python 3.15, all classes share the descriptors for __dict__ and __weakref__.
        return value.__objclass__ in (cls, object)
    return kind.__name__ == "CField"


# Stored pickles name the public functions below.


def outline_class(
    key: str, name: str | None, outline: tuple[Any, ...], subscript: for_pydantic.Subscript | None = None
) -> type:
    if subscript and (own := for_pydantic.class_for(subscript)):
        for_cloudpickle.give_key(own, key)
    constants = [each for each in outline[3] if each[0] != "_"]
    cls = _find_or_make(key, name, lambda: outlines.make(*outline), constants)
    if subscript:
        for_pydantic.set_class_for(subscript, cls)
    return cls


def begin_class(cls: type, first: dict[str, Any]) -> None:
    if cls in reader.loading.get().scratch:
        _set_attributes(cls, first)


def fill_class(cls: Any, first: dict[str, Any], attributes: dict[str, Any], extras: dict[str, Any]) -> None:
    if extras.get("types"):
        script.add_to_main(extras["types"])
    born_with = reader.loading.get().scratch.pop(cls, None)
    if born_with is None:
        return
    for name in vars(cls).keys() - born_with - first.keys() - attributes.keys() - _LEFT_OUT:
        type.__delattr__(cls, name)
    _set_attributes(cls, attributes)
    for name, member_attributes in extras.get("members", {}).items():
        vars(cls[name]).update(member_attributes)
    for subclass in extras.get("registered", ()):
        cls.register(subclass)
    if "reducer" in extras:
        copyreg.pickle(cls, extras["reducer"])
    script.note_filled(cls)


def end_class(_cls: type, state: tuple[Any, ...]) -> None:
    for namespace, values in state[-1]:
        script.set_globals(namespace, values)


def _find_or_make(key: str, name: str | None, make: Callable[[], type], constants: list[str]) -> type:
    known = for_cloudpickle.class_with(key)
    cls: type | None = script.stand_in(name, type) or known or script.inherited(name, type)
    if cls is None:
        made = make()
        script.note_copy(made, frozenset(vars(made)).difference(constants))
        cls = for_cloudpickle.track(made, key)  # another thread's, if it was quicker
    elif cls is not known:
        for_cloudpickle.give_key(cls, key)
    script.note_arrival(name, cls)
    if (born_with := script.needs_filling(cls)) is not None:
        reader.loading.get().scratch[cls] = born_with
    return cls


def _set_attributes(cls: type, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        try:
            type.__setattr__(cls, name, value)  # a metaclass's own may refuse, or do its work twice
        except TypeError:  # but one that is written in C cannot be passed by
            setattr(cls, name, value)


# These two read cloudpickle's form of a class, which releases up to e7ebbb6 stored.


def make_class(make: Callable[..., type], arguments: tuple[Any, ...]) -> type:
    key = arguments[-2]
    module = arguments[4] if len(arguments) == 7 else arguments[3].get("__module__")  # an enum has seven
    is_unknown_namesake = module in SCRIPT_NAMES and for_cloudpickle.class_with(key) is None
    return _find_or_make(key, arguments[1] if is_unknown_namesake else None, lambda: make(*arguments), [])


def set_class_state(cls: type, snapshot: tuple[Any, ...]) -> None:
    set_state, state, *version = snapshot
    # 0.1.0 has no version, and lets cloudpickle make the class. An empty one is new.
    is_new = not version and vars(cls).keys().isdisjoint(name for name in state[0] if name[0] != "_")
    if reader.loading.get().scratch.pop(cls, None) is not None or is_new:
        set_state(cls, state)
        script.note_filled(cls)
