"""The picklers of what passes between a program and the code that it runs elsewhere."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from types import FunctionType
from typing import TYPE_CHECKING, Any

from pyobjstore import Pickler, Ref, Serialized, put, serialize
from pyobjstore._codecs import culprit, for_cloudpickle, singletons
from pyobjstore._codecs.by_name import name_in_script

if TYPE_CHECKING:
    from pyobjstore._tasks.for_multiprocessing import Lender

JOB_STORE: Any = put.__self__  # type: ignore[attr-defined]
"""For `serialize`, so that stored buffers are not copied. Unlike job_store(), it connects at first use."""

kept_by_caller: set[Hashable] = set()
"""In a worker, the keys of the script's definitions that its caller has. A reply only names these."""

sent: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
"""In the caller, those definitions."""


class CodePickler(Pickler):
    """Unlike stored data, this keeps the identity of every sentinel, and may hold what a Lender serves."""

    lender: Lender | None = None
    subjects: dict[str, Any]  # the parts of the value, each under the words that an error calls it by

    def reducer_override(self, obj: Any) -> Any:
        kind: Any = type(obj)
        if kind is FunctionType or issubclass(kind, type):
            return super().reducer_override(obj)
        if self.lender is not None and self.lender.serves(kind):
            self.latest = obj
            return self.lender.reduce(obj)
        reduction = super().reducer_override(obj)
        is_sentinel = reduction is NotImplemented and singletons.is_sentinel(self.builder, obj)
        return singletons.reduce_sentinel(self.builder, obj) if is_sentinel else reduction

    def explain(self, obj: Any, error: Exception) -> str:
        path = culprit.path_to(self.latest, self.subjects) or " or ".join(self.subjects)
        return (
            f"cannot send {path}: {type(error).__name__}: {error}. Make that object inside the function, or "
            "describe its type with pyobjstore.register_type"
        )


def subjects_of(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    name = str(getattr(function, "__name__", None) or f"the {type(function).__name__}")
    arguments = culprit.named_arguments(args, kwargs)
    return {name: function} | {f"{words} of {name}": value for words, value in arguments.items()}


def value_of(argument: Any) -> Any:
    """A Ref that is itself an argument arrives as its value."""
    return argument.get() if isinstance(argument, Ref) else argument


def key_of(definition: Any) -> Hashable:
    """The same for a definition at the top of the script and for its copies."""
    if isinstance(definition, type):
        return for_cloudpickle.known_key(definition)
    code = definition.__code__
    return name_in_script(definition), code.co_filename, code.co_firstlineno, code.co_code


def definition_with(key: Hashable) -> Any:
    return sent[key]


class _ReplyPickler(CodePickler):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, (type, FunctionType)) and (key := key_of(obj)) in kept_by_caller:
            return definition_with, (key,)
        return super().reducer_override(obj)


def serialize_reply(value: Any, subject: Any, lender: Lender | None = None) -> Serialized:
    """`subject` is the result within `value`."""

    def make_pickler(*args: Any) -> Pickler:
        pickler = _ReplyPickler(*args)
        pickler.lender, pickler.subjects = lender, {"the result": subject}
        return pickler

    serialized = serialize(value, pickler=make_pickler, store=JOB_STORE)
    for loan in lender.loans if lender else ():
        loan.last_until_borrowed(lender and lender.kept)
    return serialized
