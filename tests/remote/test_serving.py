import pickle
import socket
from pathlib import Path

import msgpack
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

import pyobjstore
from pyobjstore import origins
from tests.loopback import isolated
from tests.support import run_script

ROOT = Path(__file__).parents[2]


def test_nothing_listens_and_no_network_code_is_loaded_until_asked():
    run_script("""
        import pickle, sys, psutil, pyobjstore
        def listening():
            return [c.laddr.port for c in psutil.Process().net_connections() if c.status == "LISTEN"]
        assert pickle.loads(pickle.dumps(pyobjstore.put(1))).get() == 1
        assert not listening() and "pyarrow.flight" not in sys.modules
        with pyobjstore.serve("127.0.0.1") as server:
            assert listening() == [server.port]
        assert not listening() and pyobjstore.stats().objects == 0
    """)


def test_the_longest_pickles_keep_to_their_limits(machine, far):
    origin = machine()
    longest = "max(len(pickle.dumps(ref, protocol)) for protocol in range(6))"
    assert origin(f"ref = pyobjstore.Store('n' * 64).put(1); {longest}") <= 200
    serve = "pyobjstore.serve('127.0.0.1', advertise='h' * 80)"
    assert 200 < origin(f"server = {serve}; {longest}") <= 400
    message = origin("server.close(); pyobjstore.serve('127.0.0.1'); send(ref)")
    assert far(f"ref = receive(m); ref.get(); {serve}; {longest}", m=message) <= 400


def test_one_server_covers_the_whole_job_for_as_long_as_its_process_lives(machine, far):
    origin = machine()
    origin("pool = pyobjstore.Executor(1); before = pool.submit(lambda: send(put('unserved'))).result()")
    origin("server = pyobjstore.serve('127.0.0.1')")
    message = origin("pool.submit(lambda: send(put('from a worker'))).result()")
    assert far("get(receive(m))", m=message) == "from a worker"
    origin("pool.submit(lambda: pyobjstore.serve('127.0.0.1').port).result(); server.close()")
    assert far("get(receive(m))", m=origin("send(put('second server'))")) == "second server"
    origin("pool.submit(os._exit, 1).exception(); None")
    assert "does not serve" in far("failure(get, receive(m))", m=origin("send(put(1))"))


def test_a_forked_child_neither_closes_nor_replaces_its_parents_server(origin, far):
    status = origin("""
        if not (child := os.fork()):
            server.close()
            os._exit("spawn" not in failure(pyobjstore.serve, "127.0.0.1"))
        os.waitpid(child, 0)[1]
    """)
    assert status == 0
    assert far("get(receive(m))", m=origin("send(put('still here'))")) == "still here"


def test_a_handle_grants_its_own_object_alone_and_nothing_is_unpickled(origin, far, cable, tmp_path):
    granted, other = origin("granted, other = put('public'), put('private'); granted.token, other.token")
    outcomes = far(
        """
        from pyarrow import flight
        from pyobjstore import origins
        granted, other = origins.decode(granted), origins.decode(other)
        class Creates:
            def __reduce__(self):
                return os.mkdir, (marker,)
        forged = [other._replace(source=granted.source), other._replace(source=None)]
        requests = [*(origins.encode(token).encode() for token in forged), b"", pickle.dumps(Creates())]
        client = flight.connect(f"grpc://{address}")
        calls = [lambda r: client.do_get(flight.Ticket(b'0\\n' + r)).read_all()] + [
            lambda r, verb=verb: list(client.do_action((verb, r)))
            for verb in ("probe", "describe", "redeem", "ticket")
        ]
        assert not any(failure(call, origins.encode(granted).encode()) for call in calls)
        assert "did not issue" in failure(calls[2], origins.encode(granted).encode() + b"\\n" + requests[0])
        (
            {failure(call, request).partition(":")[0] for call in calls for request in requests},
            failure(lambda: list(client.list_flights())).partition(":")[0],
        )
        """,
        granted=granted,
        other=other,
        address=cable.address,
        marker=str(tmp_path / "unpickled"),
    )
    assert outcomes == ({"FlightUnauthorizedError"}, "ArrowNotImplementedError")
    assert not (tmp_path / "unpickled").exists()


def test_an_older_reader_can_read_the_version_that_it_must_refuse(origin, far, cable):
    message = far(
        """
        from pyarrow import flight
        (reply,) = flight.connect(f"grpc://{address}").do_action(("describe", token.encode()))
        reply.body.to_pybytes()
        """,
        address=cable.address,
        token=origin("ref = put(1); ref.token"),
    )
    assert message[:8] == xxhash.xxh3_64_digest(message[8:])
    version, _ = msgpack.unpackb(message[8:])
    assert version > 2
    assert origin("b'pyobjstore._ref' in pickle.dumps(ref)"), "and it can load the pickle that leads there"


def test_tls_needs_an_authority_that_the_fetching_machine_trusts(machine, far, certify, tmp_path):
    origin = machine()
    tls = certify("127.0.0.1")
    message = origin("pyobjstore.serve('127.0.0.1', tls=tls); send(put(data(3 << 20)))", tls=tls)
    assert "PYOBJSTORE_TLS_CA" in far("failure(get, receive(m))", m=message)
    far("os.environ['PYOBJSTORE_TLS_CA'] = path", path=str(tmp_path / "ca.pem"))
    assert far("np.array_equal(get(receive(m)), data(3 << 20))")
    assert "matching PEM" in origin("failure(lambda: pyobjstore.serve('127.0.0.1', tls=tls[::-1]))")


@pytest.mark.integration  # for a network namespace, whose loopback has IPv6 even if the machine's has not
@pytest.mark.parametrize(
    "arguments",
    [
        "'::1'",
        "'[::1]'",
        "'0:0:0:0:0:0:0:1'",
        "'::', advertise='::1'",
        "'::', advertise='127.0.0.1'",
        "'::1', 7001, advertise='[::1]:7001'",
        "'::1', tls=tls",
    ],
)
def test_objects_arrive_over_ipv6(certify, tmp_path, arguments):
    script = f"""
        import sys
        from tests.remote.machines import Machine
        with Machine() as origin, Machine(PYOBJSTORE_TLS_CA=sys.argv[1]) as far:
            origin("server = pyobjstore.serve({arguments})", tls=tuple(sys.argv[2:]))
            message = origin("refs = [put('small'), put([put(data(3 << 20))])]; send(refs)")
            far("small, outer = get(receive(m))", m=message)
            assert far("small == 'small' and np.array_equal(outer[0].get(), data(3 << 20))")
            message = origin("send(put(1))")
            print(origin("server.close(); repr(server)"), far("failure(get, receive(m))", m=message))
    """
    output = run_script(
        script, tmp_path / "ca.pem", *certify("::1"), prefix=isolated([]), env={"PYTHONPATH": ROOT}
    )
    address = "127.0.0.1" if "127" in arguments else "[::1]"
    assert f"<Server {address}:" in output and f"from {address}:" in output


def test_bad_arguments_and_a_taken_port_get_clear_errors(far):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cases = {
            "'grpc://127.0.0.1:1'": "is not a host",
            "''": "is not a host",
            "'h' * 81": "at most 80",
            "'127.0.0.1', 70000": "a port is a number",
            "'127.0.0.1', advertise='a b'": "is not a host",
            "'127.0.0.1', tls='cert.pem'": "two paths",
            "'127.0.0.1', tls=('missing.pem', 'missing.key')": "cannot read the TLS",
            f"'127.0.0.1', {taken.getsockname()[1]}": "cannot listen",
        }
        for arguments, message in cases.items():
            assert message in far(f"failure(lambda: pyobjstore.serve({arguments}))")
    assert far("pyobjstore.stats().objects") == 0


def test_a_ref_whose_job_on_this_machine_has_ended_says_so():
    message = run_script("import pickle, pyobjstore; print(pickle.dumps(pyobjstore.put(1)).hex())")
    with pytest.raises(
        pyobjstore.ObjectNotFoundError, match="every process of the job that made it has ended"
    ):
        pickle.loads(bytes.fromhex(message)).get()


@given(st.text(), st.integers(0, 200))
def test_any_text_is_a_token_or_is_refused_clearly(text, kept):
    token = origins.Endpoint("::1", 1, True, b"secret").sign(origins.decode(pyobjstore.put(1).token))
    whole = origins.encode(token._replace(original=token))
    assert origins.decode(whole) == token._replace(original=token)
    try:
        origins.decode(whole[:kept] + text)
    except pyobjstore.InvalidArgumentError as error:
        assert "token" in str(error) or "version" in str(error)
