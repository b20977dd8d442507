"""Plain values: small, and made of built-in types alone, so that `pickle.loads` is all that they need."""

from pyobjstore._system.handle import pickle_plain as dumps

__all__ = ["dumps"]
