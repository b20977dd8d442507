import gc

import pytest

import pyobjstore


@pytest.fixture
def leftovers():
    """A function for what the job's store has gained since the test began: objects, and bytes in use."""

    def figures():
        gc.collect()
        stats = pyobjstore.stats()
        return stats.objects, stats.used_bytes

    before = figures()
    return lambda: tuple(now - then for now, then in zip(figures(), before, strict=True))
