import time

import pytest

from tests.support import eventually

MIB = 1 << 20


@pytest.mark.parametrize(
    ("how", "size", "cause"),
    [
        ("flip", 8 * MIB, "corrupted"),
        ("flip", 80_000, "corrupted"),
        ("cut", 8 * MIB, ""),
        ("stall", 8 * MIB, "nothing for 2 s"),
    ],
)
def test_a_spoiled_transfer_yields_no_object_and_the_next_attempt_succeeds(
    origin, far, cable, how, size, cause
):
    far("ref = receive(m)", m=origin("send(put(data(size)))", size=size))
    far("os.environ['PYOBJSTORE_TIMEOUT'] = limit", limit="2" if how == "stall" else "")
    cable.fail(how, after=size * 5 // 9)
    error = far("failure(ref.get)")
    assert error.startswith(f"TransferError: cannot fetch this Ref's object from {cable.address}")
    assert cause in error
    assert far.objects() == 0
    far("os.environ['PYOBJSTORE_TIMEOUT'] = ''")
    assert far("np.array_equal(ref.get(), data(size))", size=size)
    far("pyobjstore.check()")


def test_an_origin_killed_mid_transfer_leaves_no_partial_object(origin, far, cable):
    far("ref = receive(m)", m=origin("send(put(data(128 << 20)))"))
    cable.fail("stall", after=4 * MIB)
    far.start("failure(ref.get)")
    assert cable.reached.wait(30)
    origin.kill()
    cable.resume()
    assert far.result().startswith("TransferError")
    assert far.objects() == 0


def test_a_fetcher_killed_mid_transfer_leaves_the_object_to_the_next(origin, far, cable, machine):
    message = origin("send(put(data(128 << 20)))")
    cable.fail("stall", after=4 * MIB)
    far.start("get(receive(m))", m=message)
    assert cable.reached.wait(30)
    far.kill()
    cable.resume()
    assert machine()("get(receive(m))[-1] == data(128 << 20)[-1]", m=message)
    eventually(lambda: origin.objects() == 0)


def test_ctrl_c_ends_a_stalled_transfer_and_close_does_not_wait_for_it(origin, far, cable):
    far("ref = receive(m)", m=origin("send(put(data(64 << 20)))"))
    cable.fail("stall", after=4 * MIB)
    far("import pyobjstore.remote, signal; signal.signal(signal.SIGALRM, signal.default_int_handler); 0")
    far.start("os.environ['PYOBJSTORE_TIMEOUT'] = '600'; signal.alarm(2); ref.get()")
    with pytest.raises(AssertionError, match="KeyboardInterrupt"):
        far.result()
    assert far.objects() == 0
    origin("server.close()")
    origin.process.stdin.close()
    assert origin.process.wait(15) == 0  # gRPC alone would wait 20 s


@pytest.mark.parametrize("stalled_at", [0, MIB], ids=["in a request", "in a transfer"])
def test_a_thread_that_keeps_the_gil_past_the_timeout_fails_no_fetch(origin, far, cable, stalled_at):
    far("ref = receive(m); ref.exists()", m=origin("send(put(data(8 << 20)))"))
    far("import ctypes, threading; os.environ['PYOBJSTORE_TIMEOUT'] = '1'")
    cable.fail("stall", after=stalled_at)
    far("fetch = threading.Thread(target=ref.get); fetch.start()")
    assert cable.reached.wait(30)
    far("ctypes.PyDLL(None).usleep(1_200_000); time.sleep(0.11)")
    cable.resume()
    assert far("fetch.join(); not ref.is_remote")


def test_an_origin_that_does_not_answer_fails_within_the_stated_time(origin, far, cable):
    far("import pyobjstore.remote; os.environ['PYOBJSTORE_TIMEOUT'] = '0.5'")
    message = origin("send(put(1))")
    cable.fail("stall", after=0)
    started = time.monotonic()
    assert "no answer within 0.5 s" in far("failure(get, receive(m))", m=message)
    assert time.monotonic() - started < 9  # the default is 10
    far("os.environ['PYOBJSTORE_TIMEOUT'] = 'soon'")
    assert "must be a number of seconds" in far("failure(get, receive(m))")


def test_each_way_to_be_out_of_reach_has_its_own_message(machine, far):
    origin = machine()
    early = origin("kept = put(1); send(kept)")
    assert "does not serve. Call pyobjstore.serve(host)" in far("failure(get, receive(m))", m=early)
    served, deleted = origin("server = pyobjstore.serve('127.0.0.1'); lost = put(2); send(kept), send(lost)")
    origin("pyobjstore.delete(lost)")
    assert far("failure(get, receive(m))", m=deleted).startswith(
        "ObjectNotFoundError: this Ref's object is gone"
    )
    late = origin("server.close(); server.close(); send(kept)")
    assert "still running and serving" in far("failure(get, receive(m))", m=served)
    assert "still running and serving" in far("failure(put, [receive(m)])")
    assert not far("receive(m).exists()")
    assert "does not serve" in far("failure(get, receive(m))", m=late)
    origin("pyobjstore.serve('127.0.0.1', server.port); None")
    assert "did not issue it" in far("failure(get, receive(m))", m=served)
