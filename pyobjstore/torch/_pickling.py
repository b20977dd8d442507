"""Samples and batches go between processes that run the same program, so its classes go by name."""

from __future__ import annotations

from types import FunctionType
from typing import Any

import pyobjstore


class ByNamePickler(pyobjstore.Pickler):
    """The store would send a script's class whole, with every value, and the reader could get a twin."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, (type, FunctionType)) and "<" not in obj.__qualname__:  # <locals>, <lambda>
            return NotImplemented
        return super().reducer_override(obj)
