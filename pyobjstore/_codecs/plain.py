"""Plain values: small, and made of built-in types alone, so that `pickle.loads` is all that they need."""

from pyobjstore._system.handle import pickle_plain as dumps

__all__ = ["ATOMS", "dumps"]

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
"""The built-in types whose values never change, and hold no other object."""
