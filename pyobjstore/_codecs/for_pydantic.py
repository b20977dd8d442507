"""All that is used of pydantic's private names.

`Box[int]` is a class that pydantic makes once and then finds in a table. One that arrives by value has to be
the one in that table. Subscripting again in the reader does not serve: in a cycle of models, it would build
its validator from classes that are not whole yet.
"""

from __future__ import annotations

import importlib
from typing import Any

Subscript = tuple[type, tuple[Any, ...]]  # a generic model, and its arguments

_GENERICS = "pydantic._internal._generics"


def subscript_of(attributes: dict[str, Any]) -> Subscript | None:
    """What made the class that has these attributes of its own, if it is a parametrized model."""
    metadata = attributes.get("__pydantic_generic_metadata__")
    return (metadata["origin"], metadata["args"]) if metadata and metadata["origin"] else None


def class_for(subscript: Subscript) -> type | None:
    cls: type | None = importlib.import_module(_GENERICS).get_cached_generic_type_late(*subscript, *subscript)
    return cls


def set_class_for(subscript: Subscript, cls: type) -> None:
    importlib.import_module(_GENERICS).set_cached_generic_type(*subscript, cls, *subscript)
