"""Makes a class again without its body, which may refer to the class and so has to follow later."""

from __future__ import annotations

import abc
import contextlib
import enum
import os
import threading
from collections.abc import Iterator
from typing import Any

from pyobjstore._codecs.by_name import goes_by_name

# By name: the arguments that make the member as its mixed-in type, and its value.
Members = dict[str, tuple[tuple[Any, ...], Any]]

_muting = threading.RLock()


def members_of(cls: enum.EnumMeta) -> Members:
    kind: Any = cls._member_type_  # type: ignore[attr-defined]

    def arguments(member: Any) -> tuple[Any, ...]:
        if kind.__new__ is object.__new__:
            return ()
        if issubclass(kind, tuple):  # a named tuple's own __new__ takes the items one by one
            return (tuple(member),) if kind.__new__ is tuple.__new__ else tuple(member)
        return tuple(
            kind.__getnewargs__(member) if hasattr(kind, "__getnewargs__") else kind.__reduce__(member)[1]
        )

    members: Any = cls.__members__
    return {name: (arguments(member), member._value_) for name, member in members.items()}


def make(
    meta: type, name: str, bases: tuple[type, ...], body: dict[str, Any], members: Members | None
) -> type:
    """The script's metaclasses and __init_subclass__ hooks do not run again: what they did comes along.

    A library's do, since they may have to register the class in this process.
    """
    imported = next(each for each in meta.__mro__ if goes_by_name(each) or each.__module__ == "_ctypes")
    ancestors = {each for base in bases for each in base.__mro__ if "__init_subclass__" in vars(each)} - {
        object
    }
    try:
        with _without_hooks([each for each in ancestors if not goes_by_name(each)]):
            return _make(imported, meta, name, bases, body, members)
    except Exception:  # one needs the class's keywords or its body
        bare = next(each for each in (enum.EnumMeta, abc.ABCMeta, type) if issubclass(meta, each))
        with _without_hooks(list(ancestors)):
            return _make(bare, meta, name, bases, body, members)


def _make(
    maker: Any, meta: type, name: str, bases: tuple[type, ...], body: dict[str, Any], members: Members | None
) -> type:
    namespace = maker.__prepare__(name, bases)
    for key, value in (body if members is None else body | _enum_body(members)).items():
        namespace[key] = value
    cls: type = maker.__new__(meta, name, bases, namespace)
    maker.__init__(cls, name, bases, namespace)
    return cls


def _enum_body(members: Members) -> dict[str, Any]:
    def __new__(cls: Any, arguments: tuple[Any, ...], value: Any = None) -> Any:
        if cls._member_type_ is tuple:  # enum wraps the arguments of such a type once more
            arguments, value = arguments
        member = cls._member_type_.__new__(cls, *arguments)
        member._value_ = value
        return member

    return {"__new__": __new__, "__init__": lambda *_: None, **members} if members else {}


@contextlib.contextmanager
def _without_hooks(owners: list[type]) -> Iterator[None]:
    """Python has no way to make a class without calling its bases' hooks. Other threads still get them."""
    thread = threading.get_ident()

    def muted(owner: Any, hook: Any) -> Any:
        def __init_subclass__(cls: Any, /, **keywords: Any) -> None:
            is_ours = threading.get_ident() == thread
            (super(owner, cls).__init_subclass__ if is_ours else hook.__get__(None, cls))(**keywords)

        return classmethod(__init_subclass__)

    with _muting, contextlib.ExitStack() as stack:
        for owner in owners:
            hook = vars(owner)["__init_subclass__"]
            stack.callback(type.__setattr__, owner, "__init_subclass__", hook)
            type.__setattr__(owner, "__init_subclass__", muted(owner, hook))
        yield


def _after_fork_in_child() -> None:
    global _muting
    _muting = threading.RLock()


os.register_at_fork(after_in_child=_after_fork_in_child)
