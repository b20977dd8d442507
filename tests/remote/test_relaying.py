"""Real hosts on slow links. The tests count bytes, and leave times to the simulation and the benchmarks."""

import pytest

from tests.remote.network import Network
from tests.support import eventually

pytestmark = pytest.mark.integration

RATE = 4_000_000
NBYTES = 6_000_000
SERVE = "server = pyobjstore.serve(address)"
KEEP_ORDER = """
    from pyobjstore.remote._swarm import Swarm
    mock.patch.object(Swarm, "_end_lap").start() and None  # so no rate moves a host
"""
GET = "array = get(receive(m)); array.sum()"


@pytest.fixture(scope="module")
def shared_network():
    with Network(RATE) as network:
        for host in network.add_hosts(5):
            host.start(
                f"import psutil; from unittest import mock; from pyobjstore.remote import _relay; {SERVE}"
            )
        for host in network.hosts:
            host.result()
        yield network


@pytest.fixture
def network(shared_network):
    yield shared_network
    for host in shared_network.hosts:
        host(f"mock.patch.stopall(); gc.enable(); array = ref = None; server.close(); {SERVE}")


class Broadcast:
    """A new object, which hosts ask for in a known order."""

    def __init__(self, network, nbytes=NBYTES):
        self.origin, self.nbytes = network.hosts[0], nbytes
        self.message, self.total = self.origin("ref = put(data(n)); send(ref), ref.get().sum()", n=nbytes)
        self._sent_before = {host: host.sent() for host in network.hosts}
        self._asked = 0

    def ask(self, *hosts, code=GET):
        for host in hosts:
            host.start(code, m=self.message)
            self._asked += 1
            eventually(lambda: self._members() >= self._asked, 30)

    def check(self, *hosts):
        assert [host.result() for host in hosts] == [self.total] * len(hosts)

    def copies_sent_by(self, host):
        return (host.sent() - self._sent_before[host]) / self.nbytes

    def _members(self):
        return self.origin("""
            broadcast = server._service._broadcasts.find(ref._key())
            len(broadcast.swarm._members) if broadcast else 0
        """)


def test_hosts_that_serve_pass_the_object_on_and_the_others_listen_on_nothing(network):
    origin, *relays, quiet = network.hosts
    quiet("server.close()")
    quiet("import socket; listen = mock.patch.object(socket.socket, 'listen').start()")
    broadcast = Broadcast(network)
    broadcast.ask(*relays, quiet)
    broadcast.check(*relays, quiet)
    assert broadcast.copies_sent_by(origin) < 2 and broadcast.copies_sent_by(quiet) < 0.1
    assert quiet("listen.called or 'LISTEN' in [c.status for c in psutil.net_connections()]") is False
    for host in relays:
        host("del array; pyobjstore.check()")
        eventually(lambda host=host: host.objects() == 0)


@pytest.mark.parametrize("capacity", ["1GiB", "2MiB"], ids=["in memory", "on disk"])
def test_the_server_passes_on_what_another_process_of_its_job_fetches(network, tmp_path, capacity):
    (relay,) = network.add_hosts(1, PYOBJSTORE_CAPACITY=capacity, PYOBJSTORE_SPILL_DIR=tmp_path)
    try:
        relay(f"{SERVE}; pool = pyobjstore.Executor(1); pool.submit(int).result()")
        network.hosts[0](KEEP_ORDER)
        broadcast, reader = Broadcast(network), network.hosts[1]
        broadcast.ask(relay, code="pool.submit(lambda m: get(receive(m)).sum(), m).result()")
        broadcast.ask(reader)
        broadcast.check(relay, reader)
        assert broadcast.copies_sent_by(relay) > 0.9 and broadcast.copies_sent_by(broadcast.origin) < 1.5
    finally:
        network.remove(relay)


def test_a_finished_relay_passes_on_an_object_that_borrows_and_the_bytes_that_it_borrows(network):
    origin, relay, reader, *_ = network.hosts
    message, total = origin(
        "home = put(data(n)); ref = put([home.get(), data(n, 1)]); send(ref), sum(ref.get()).sum()",
        n=3_000_000,
    )
    assert relay("ref = receive(m); sum(ref.get()).sum()", m=message) == total
    before = relay.sent()
    origin("""
        from pyobjstore.remote._swarm import Swarm
        mock.patch.object(Swarm, "_best_source", lambda swarm, member: swarm._sources(member)[-1]).start(); 0
    """)
    reader("server.close()")
    assert reader("sum(get(receive(m))).sum()", m=message) == total
    assert relay.sent() - before > 6_000_000


SPOILED = """
    def spoiled(*args, real=_relay._blocks):
        count = 0
        for block in real(*args):
            count += len(block) > 0
            if count == 3:
                faults.append(how)
                {}
            yield block
    faults = []
    mock.patch.object(_relay, "_blocks", spoiled).start() and None
"""


@pytest.mark.parametrize(
    "how", ["block = bytes(len(block))", "continue", "block = block[:-1]", "return", "time.sleep(5)"]
)
def test_a_relay_that_spoils_skips_cuts_or_stalls_costs_its_reader_only_time(network, how):
    origin, relay, reader, *_ = network.hosts
    origin(KEEP_ORDER)
    relay(SPOILED.format(how), how=how)
    reader("gc.collect(); gc.disable()")
    broadcast = Broadcast(network, 3_000_000)
    broadcast.ask(relay, reader)
    broadcast.check(relay, reader)
    assert relay("len(faults)") >= 1
    reader("del array")
    eventually(lambda: reader("pyobjstore.stats().used_bytes") < 1_000_000)  # no error's cycle keeps the copy


def test_the_readers_of_a_relay_that_loses_power_go_on_from_where_they_were(network):
    (doomed,) = network.add_hosts(1)
    doomed(SERVE)
    origin, first, _, third, fourth, _ = network.hosts
    broadcast = Broadcast(network, 2 * NBYTES)
    broadcast.ask(first, doomed, third, fourth)
    eventually(lambda: broadcast.copies_sent_by(doomed) > 0.2 or broadcast.copies_sent_by(origin) > 0.7, 30)
    network.unplug(doomed)
    network.remove(doomed)
    broadcast.check(first, third, fourth)
    assert sum(map(broadcast.copies_sent_by, network.hosts)) < 4.6  # 3, and what the dead one got


@pytest.mark.parametrize("place", [0, 1], ids=["first", "in the middle"])
def test_a_slow_host_is_bypassed(network, place):
    _, *hosts = network.hosts
    slow = hosts[place]
    network.limit(slow, up=RATE / 10, down=RATE / 10)
    try:
        broadcast, before = Broadcast(network), slow.received()
        broadcast.ask(*hosts)
        broadcast.check(*(host for host in hosts if host is not slow))
        assert slow.received() - before < 0.7 * NBYTES, "the others did not wait for it"
    finally:
        network.limit(slow, up=RATE, down=RATE)
        slow.result()


def test_under_tls_only_relays_with_tls_take_part(network, certify, tmp_path):
    origin, plain, relay, reader, _ = network.hosts
    tls = certify(*(host.address for host in network.hosts))
    for host in network.hosts:
        host("mock.patch.dict(os.environ, PYOBJSTORE_TLS_CA=ca).start(); 0", ca=str(tmp_path / "ca.pem"))
    for host in (origin, relay):
        host("server.close(); server = pyobjstore.serve(address, tls=tls)", tls=tls)
    reader("server.close()")
    origin(KEEP_ORDER)
    broadcast = Broadcast(network)
    broadcast.ask(plain, relay, reader)
    broadcast.check(plain, relay, reader)
    assert broadcast.copies_sent_by(plain) < 0.1 and broadcast.copies_sent_by(relay) > 0.5


def test_a_relay_gives_an_object_only_for_the_permit_that_the_origin_tells_its_holders(network):
    origin, relay, asker, *_ = network.hosts
    broadcast = Broadcast(network, 3_000_000)
    broadcast.ask(relay)
    broadcast.check(relay)
    permit, port = origin("""
        (relay,) = server._service._broadcasts.find(ref._key()).swarm._relays
        relay.permit, relay.port
    """)
    outcomes = asker(
        """
        from pyarrow import flight
        from pyobjstore import origins
        from pyobjstore.remote import _client, _wire
        token = origins.decode(text)
        def read(right):
            request = flight.Ticket(_wire.read_request(right, 0))
            return flight.connect(f"grpc://{where}").do_get(request).read_all()
        assert read(permit).num_rows == token.nbytes
        wrong = [b"", permit[:-1], permit[:16] + bytes(16) + permit[32:], bytes(16) + permit[16:], token]
        news = _wire.CheckIn(b"id", None, 0, None)
        ungranted = token._replace(source=token.source._replace(grant=bytes(16)))
        assert "did not issue" in failure(_client.call, _wire.CHECK_IN, ungranted, news)
        assert "did not issue" in failure(_client.call, _wire.DIGESTS, ungranted, 0)
        for bad in (None, news._replace(received=-1), news._replace(relay=("h", 0, False, b"")), news[:3]):
            assert failure(_client.call, _wire.CHECK_IN, token, bad).startswith("TransferError")
        {failure(read, right).partition(":")[0] for right in wrong}
        """,
        text=origin("ref.token"),
        permit=permit,
        where=f"{relay.address}:{port}",
    )
    assert outcomes == {"FlightUnauthorizedError"}


def test_when_the_origin_stops_the_whole_chain_fails_with_its_name_and_keeps_nothing(network):
    origin, *hosts = network.hosts
    broadcast = Broadcast(network, 4 * NBYTES)
    broadcast.ask(*hosts, code="failure(get, receive(m))")
    origin("server.close()")
    for host in hosts:
        assert host.result().startswith(
            f"TransferError: cannot fetch this Ref's object from {origin.address}:"
        )
        eventually(lambda host=host: host.objects() == 0)
