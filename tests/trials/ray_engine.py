"""A real Ray cluster for the `engine` fixture. No node shares memory with the driver or another node."""

import os
from unittest import mock

import pytest

from tests.remote.machines import RayCluster
from tests.services import offline

__all__ = ["ray_cluster", "ray_engine"]


@pytest.fixture(scope="package")
def ray_cluster():
    with offline():
        ray = pytest.importorskip("ray")
        with RayCluster() as cluster, mock.patch.dict(os.environ, RAY_ADDRESS=cluster.address):
            cluster.add_nodes("--num-cpus=1", "--num-cpus=1")
            ray.init(log_to_driver=False)
            try:
                yield cluster
            finally:
                ray.shutdown()


@pytest.fixture
def ray_engine(ray_cluster):
    return ray_cluster
