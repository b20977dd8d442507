import contextlib

import pytest
import trustme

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


@pytest.fixture
def certify(tmp_path):
    """Writes cert.pem and key.pem for these hosts, and their authority's ca.pem. Gives serve's `tls`."""

    def write(*hosts):
        authority = trustme.CA()
        certificate = authority.issue_cert(*hosts)
        certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
        certificate.private_key_pem.write_to_path(tmp_path / "key.pem")
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        return str(tmp_path / "cert.pem"), str(tmp_path / "key.pem")

    return write
