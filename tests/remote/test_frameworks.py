import contextlib
import subprocess
import sys

import pytest

from tests.remote.machines import NEW_MACHINE
from tests.services import LOOPBACK, free_port, redis_server
from tests.support import eventually, fresh_env

pytestmark = pytest.mark.integration
MIB = 1 << 20

# Workers keep unfetched Refs after Dask is done with them. Nothing else keeps their objects.
SET_ASIDE = """
    def set_aside(ref, dask_worker=None):
        vars(dask_worker or distributed.get_worker()).setdefault("aside", []).append(ref)

    def spill_and_read(dask_worker):
        while dask_worker.data.fast:
            dask_worker.data.evict()
        return list(dask_worker.data.values()) and None

    [spilled] = client.scatter([(put("spilled"),)], workers=(one := list(client.nthreads())[:1]))
    client.scatter([0], workers=one)  # a connection keeps its last message
    client.run(spill_and_read)
    client.run(set_aside, put("call"), workers=one)
    client.submit(set_aside, put("task"), workers=one).result()
    client.submit(lambda ref: set_aside(ref) or 1 / 0, put("failed"), workers=one).exception()
    client.publish_dataset(data=[put("dataset"), unused := put("unused")])
    client.submit(lambda: set_aside(distributed.get_client().get_dataset("data")[0]), workers=one).result()
    client.unpublish_dataset("data")

    token, unused = unused.token, None
    while pyobjstore.Ref.from_token(token).exists():  # the others would go no later than this one
        gc.collect(), client.run(gc.collect), client.run_on_scheduler(gc.collect)
    [values] = client.run(lambda dask_worker: get(vars(dask_worker).pop("aside")), workers=one).values()
    assert list(values) == ["call", "task", "failed", "dataset"]
    assert client.submit(get, spilled).result() == ["spilled"]
"""


@contextlib.contextmanager
def dask_machine(*arguments):
    command = [*NEW_MACHINE, sys.executable, "-m", "dask", *arguments, "--host", LOOPBACK, "--no-dashboard"]
    with subprocess.Popen(command, env=fresh_env()) as process:
        try:
            yield
        finally:
            process.kill()


def test_dask_workers_on_another_machine_share_one_copy_and_can_answer_with_refs(origin, cable):
    pytest.importorskip("distributed")
    port = free_port()
    address = f"tcp://{LOOPBACK}:{port}"
    with (
        dask_machine("scheduler", f"--port={port}", f"--dashboard-address={LOOPBACK}:0"),
        dask_machine("worker", address, "--nworkers=2", "--nthreads=1", f"--dashboard-address={LOOPBACK}:0"),
    ):
        assert origin(
            """
            import distributed
            client = distributed.Client(address, timeout=90)
            client.wait_for_workers(2, timeout=90)
            array = data(8 << 20)
            ref = put(array)
            task = pyobjstore.share(lambda values, i: values[i], ref)
            keep = lambda handle, dask_worker: setattr(dask_worker, "kept", handle) or handle.get()[-1]
            last = set(client.run(keep, ref).values())
            last == {array[-1]} and client.gather(client.map(task, range(20))) == list(array[:20])
            """,
            address=address,
        )
        assert 8 * MIB < cable.carried < 9 * MIB
        answer = "lambda r: pyobjstore.serve('127.0.0.1') and put(r.get() * 2)"
        assert origin(f"np.array_equal(client.submit({answer}, ref).result().get(), array * 2)")

        # The scheduler's machine never fetches. The origin keeps the objects for it, with no Ref of its own.
        origin("client.run(lambda dask_worker: delattr(dask_worker, 'kept')); del ref, task")
        origin("first = client.submit(lambda handle: handle.get() and handle, put('first'))")
        origin("never = client.submit(len, [put('never')], workers=['nobody'])")
        for _ in range(2):
            assert origin("client.submit(get, first, pure=False).result()") == "first"
            assert origin("first.result().get()") == "first"
        origin(SET_ASIDE)
        origin("del first, never, spilled")
        eventually(lambda: origin("client.run_on_scheduler(gc.collect); 1") and origin.objects() == 0, 30)


def test_a_redis_registry_is_looked_up_from_other_machines_any_number_of_times(origin, far, machine):
    pytest.importorskip("redis")
    with redis_server() as url:
        register = (
            "weights = data(4 << 20, seed); pyobjstore.Registry(url).register('f', lambda i: weights[i])"
        )
        origin(register, url=url, seed=0)
        look_up = "pyobjstore.Registry(url).lookup('f')(3) == data(32, seed)[3]"
        for asker in (far, far, machine()):
            assert asker(look_up, url=url, seed=0)
        origin(register, seed=1)
        assert far(look_up, seed=1)
        eventually(lambda: far.objects() == 0)
        origin.kill()
        # The server outlives its machine's first process by a moment, and a fetch may begin in it.
        eventually(lambda: "out of reach" in far("str(failure(pyobjstore.Registry(url).lookup, 'f'))"))
