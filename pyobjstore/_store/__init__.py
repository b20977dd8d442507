"""The store's calls, and the handles that they give."""

# Stored pickles of a Store name these two here.
from pyobjstore._store.store import Store, _reopen

__all__ = ["Store", "_reopen"]
