"""A joblib backend whose large arrays pass through the store.

_backend    what joblib's Parallel calls
_pool       the workers, which are kept between calls
_batches    packs a batch of tasks, and runs it in a worker
_internals  all that is used of joblib's private names
"""

import joblib

from pyobjstore.joblib._backend import PyobjstoreBackend

__all__ = ["register"]


def register() -> None:
    """Make "pyobjstore" a backend that `joblib.parallel_config` and `joblib.Parallel` accept."""
    joblib.register_parallel_backend("pyobjstore", PyobjstoreBackend)
