"""A real Ray cluster for the `engine` fixture. No node shares memory with the driver or another node."""

import contextlib

import pytest

from tests.remote.machines import RayCluster
from tests.services import offline

__all__ = ["ray_cluster", "ray_engine"]


@contextlib.contextmanager
def two_nodes():
    with offline():
        pytest.importorskip("ray")
        with RayCluster() as cluster:
            cluster.add_nodes({"num_cpus": 1}, {"num_cpus": 1})
            yield cluster


@pytest.fixture(scope="package")
def ray_cluster():
    with two_nodes() as cluster:
        yield cluster


@pytest.fixture
def ray_engine(ray_cluster):
    return ray_cluster
