import contextlib
import uuid

import pytest

import pyobjstore


@pytest.fixture
def store_name():
    """A name for a named store, which is destroyed afterwards."""
    name = f"test-{uuid.uuid4().hex}"
    yield name
    with contextlib.suppress(pyobjstore.Error):
        pyobjstore.Store(name).destroy()


@pytest.fixture
def small_store(tmp_path):
    """A store of 8 MiB that spills into tmp_path."""
    with pyobjstore.Store(capacity="8MiB", spill_dir=tmp_path) as store:
        yield store
        store.check()
