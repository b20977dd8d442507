import contextlib

import pytest

from tests.remote.machines import Cable, Machine


@pytest.fixture
def machine():
    """Starts machines. Keywords add to the environment."""
    with contextlib.ExitStack() as machines:
        yield lambda **env: machines.enter_context(Machine(**env))


@pytest.fixture
def cable():
    with contextlib.closing(Cable()) as relay:
        yield relay


@pytest.fixture
def far(machine):
    return machine()


@pytest.fixture
def origin(machine, far, cable):
    """A machine that serves through `cable`. It starts beside `far`, which saves time."""
    started = machine()
    cable.server_port = started(
        "server = pyobjstore.serve('127.0.0.1', advertise=via); server.port", via=cable.address
    )
    return started
