"""Containers and tools for datasets, built on the store's public API."""

from pyobjstore.datasets._explanation import Explanation, Part, explain
from pyobjstore.datasets._files import load, save
from pyobjstore.datasets._packed_list import PackedList
from pyobjstore.datasets._shared_array import SharedArray

__all__ = ["Explanation", "PackedList", "Part", "SharedArray", "explain", "load", "save"]
