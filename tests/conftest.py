import os
import uuid

import pytest
from hypothesis import HealthCheck, settings

# pytest-xdist's workers would be one job, and see each other's objects and names.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["PYOBJSTORE_JOB"] = uuid.uuid4().hex

import pyobjstore

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def store(tmp_path_factory):
    """A private store, whose invariants must hold when the test ends."""
    with pyobjstore.Store(spill_dir=tmp_path_factory.mktemp("spill")) as private:
        yield private
        private.check()
