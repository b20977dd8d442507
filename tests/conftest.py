import pytest
from hypothesis import HealthCheck, settings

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
