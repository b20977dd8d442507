"""Containers and tools for datasets, built on the store's public API."""

from pyobjstore.datasets.explanation import Explanation, Part, explain
from pyobjstore.datasets.files import load, save
from pyobjstore.datasets.packed_list import PackedList
from pyobjstore.datasets.shared_array import SharedArray

__all__ = ["Explanation", "PackedList", "Part", "SharedArray", "explain", "load", "save"]
