"""Parts of a torch training script that use the store, each for a change of one line.

_loader      DataLoader: torch's own, with another way from the workers to the main process
_batches     how a worker collates a batch into the store, and how the main process reads it
_spawning    how workers that are not forked share the dataset's arrays
_cache       CachedDataset
_hook        allreduce_hook
_pickling    pickles that name classes, as those of multiprocessing do
_internals   the private names of torch that these need
"""

from pyobjstore.torch._cache import CachedDataset
from pyobjstore.torch._hook import allreduce_hook
from pyobjstore.torch._loader import DataLoader

__all__ = ["CachedDataset", "DataLoader", "allreduce_hook"]
