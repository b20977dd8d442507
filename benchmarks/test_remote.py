"""Transfers and trials between nodes that have their own PID and mount namespaces, on loopback."""

import compileall
import contextlib
import os
import tempfile
import threading

from benchmarks.contender import ROOT
from benchmarks.measure import (
    GIB,
    KIB,
    MIB,
    private_bytes,
    random_array,
    read_each_page,
    stopwatch,
    timed_loop,
    touch_and_free,
)
from benchmarks.test_trials import TRIALS, make_empty, run_trials

ROUNDS = 4  # the first is into memory that the node's store has never used
SMALL_OBJECTS = 200
TOOLS = "from benchmarks.test_remote import *"


class PeakMemory:
    """How far this process's own memory, without the store's pages, rises until `stop`."""

    def __init__(self):
        self._before = self._peak = private_bytes()
        self._stopped = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self):
        while not self._stopped.wait(0.005):
            self._peak = max(self._peak, private_bytes())

    def stop(self):
        self._stopped.set()
        return self._peak - self._before


def time_gets(get, refs):
    """The seconds for one of `refs`, and a check of the last."""
    seconds, arrays = stopwatch(lambda: [get(ref) for ref in refs])
    return seconds / len(refs), read_each_page(arrays[-1])


def measure_transfers(transfer):
    """`transfer(nbytes, count)` moves new objects. Connections are made before anything is timed."""
    transfer(4 * MIB, 1)
    small = [transfer(200 * KIB, SMALL_OBJECTS) for _ in range(3)]
    cold, *warm = (transfer(GIB, 1) for _ in range(ROUNDS))
    return {"cold": cold, "warm": warm, "small": small}


class Source:
    def __init__(self):
        self.array = random_array(GIB)

    def make(self, put, nbytes, count):
        part = self.array[: nbytes // 8]
        refs = [put(part) for _ in range(count)]
        if nbytes == GIB:
            touch_and_free(2 * GIB)
        return refs, read_each_page(part)


def ours_transfers():
    from tests.remote.machines import Machine

    with Machine() as origin, Machine() as far:
        origin(f"{TOOLS}; source = Source(); server = pyobjstore.serve('127.0.0.1')")
        far(TOOLS)

        def offer(nbytes, count):
            return origin(
                "refs, check = source.make(put, *shape); (send(refs), check, refs.clear())[:2]",
                shape=(nbytes, count),
            )

        def transfer(nbytes, count):
            message, expected = offer(nbytes, count)
            seconds, check = far("time_gets(get, receive(message))", message=message)
            assert check == expected
            return seconds

        transfer(KIB, 1)
        figures = measure_transfers(transfer)
    with Machine() as origin, Machine() as far:  # new heaps, which have kept no buffers from earlier rounds
        origin(f"{TOOLS}; source = Source(); server = pyobjstore.serve('127.0.0.1')")
        far(f"{TOOLS}; import pyobjstore.remote")
        message = offer(GIB, 1)[0]
        origin("peak = PeakMemory()")
        far("peak = PeakMemory(); array = get(receive(message))", message=message)
        extra = far("peak.stop() + pyobjstore.stats().used_bytes - GIB")
        return {**figures, "sender": 100 * origin("peak.stop()") / GIB, "receiver": 100 * extra / GIB}


@contextlib.contextmanager
def two_nodes():
    import ray

    from tests.remote.machines import RayCluster

    with RayCluster(object_store_bytes=5 * GIB // 2) as cluster:
        cluster.add_nodes(*({"num_cpus": 1, "resources": {name: 1}} for name in "ab"))
        yield ray


def ray_transfers():
    with two_nodes() as ray:

        @ray.remote(resources={"a": 1})
        class Origin(Source):
            def offer(self, nbytes, count):
                return self.make(ray.put, nbytes, count)

        @ray.remote(resources={"b": 1})
        class Far:
            def take(self, refs):
                return time_gets(ray.get, refs)

        origin, far = Origin.remote(), Far.remote()

        def transfer(nbytes, count):
            refs, expected = ray.get(origin.offer.remote(nbytes, count))
            seconds, check = ray.get(far.take.remote(refs))
            assert check == expected
            return seconds

        return measure_transfers(transfer)


def test_transfer(bench):
    ours = bench.run("pyobjstore", ours_transfers, needs=["unshare"])
    ray = bench.run("Ray", ray_transfers, needs=["ray", "unshare"])
    bench.row("1 GiB between nodes, into new memory", ours["cold"], [ray["cold"]], target=1.3, nbytes=GIB)
    bench.row("1 GiB between nodes, into reused memory", ours["warm"], [ray["warm"]], target=1.3, nbytes=GIB)
    bench.row("200 KiB between nodes", ours["small"], [ray["small"]])
    bench.row("1 GiB between nodes, sender's extra memory", ours["sender"], unit="%", limit=10)
    bench.row("1 GiB between nodes, receiver's extra memory", ours["receiver"], unit="%", limit=10)


def ours_eight_askers():
    from tests.remote.machines import Cable, Machine

    with Machine() as origin, Machine() as far, contextlib.closing(Cable()) as cable:
        cable.server_port = origin("pyobjstore.serve('127.0.0.1', advertise=via).port", via=cable.address)
        messages, expected = origin(
            "ref = put(data(256 << 20)); [send(ref) for _ in range(8)], ref.get().sum()"
        )
        assert far("sums_in_processes(messages)", messages=messages) == [expected] * 8
        return 100 * cable.carried / (256 * MIB)


def test_eight_processes(bench):
    ours = bench.run("pyobjstore", ours_eight_askers, needs=["unshare"])
    bench.row("8 processes get 256 MiB: bytes that cross, of its size", ours, unit="%", limit=101)


def ours_inner_refs(count=3010):
    from tests.remote.machines import Machine

    with Machine() as origin, Machine() as far:
        origin("server = pyobjstore.serve('127.0.0.1')")
        far(f"{TOOLS}; get(receive(message))", message=origin("send(put(0))"))
        message = origin("send(put([put(index) for index in range(count)]))", count=count)
        seconds = far("seconds, refs = stopwatch(receive(message).get); seconds", message=message)
        assert far("get(refs)") == list(range(count))
        return seconds / count


def test_inner_refs(bench):
    ours = bench.run("pyobjstore", ours_inner_refs, needs=["unshare"])
    bench.row("An object that holds 3,010 small Refs, for each Ref", ours)


def ours_pickles():
    import pickle

    import pyobjstore

    ref = pyobjstore.put(1)
    quiet = timed_loop(lambda: pickle.loads(pickle.dumps(ref)))
    with pyobjstore.serve("127.0.0.1"):
        return {"quiet": quiet, "serving": timed_loop(lambda: pickle.loads(pickle.dumps(ref)))}


def test_pickle(bench):
    ours = bench.run("pyobjstore", ours_pickles)
    bench.row("Pickle and load a Ref", ours["quiet"])
    bench.row("Pickle and load a Ref while the job serves", ours["serving"])


def trials_on_one_cluster():
    """Ray's start-up counts for neither. Each pays for its put, its workers and 64 MiB to each node."""
    array = random_array(64 * MIB)
    empty = make_empty()
    expected = array[:TRIALS].tolist()
    with two_nodes(), tempfile.TemporaryDirectory(prefix=".bench-", dir=".") as folder:
        from ray import tune

        def ours():
            configs = ({"i": i} for i in range(TRIALS))
            touch_and_free()
            seconds, results = run_trials(empty, configs, params={"data": array}, engine="ray")
            assert [trial.metrics["value"] for trial in results] == expected
            return seconds

        def theirs():
            tuner = tune.Tuner(
                tune.with_parameters(empty, data=array),
                param_space={"i": tune.grid_search(list(range(TRIALS)))},
                tune_config=tune.TuneConfig(reuse_actors=True),
                run_config=tune.RunConfig(
                    storage_path=tempfile.mkdtemp(dir=os.path.abspath(folder)), verbose=0
                ),
            )
            touch_and_free()
            seconds, results = stopwatch(tuner.fit)
            assert sorted(result.metrics["value"] for result in results) == sorted(expected)
            return seconds

        rounds = [(ours(), theirs()) for _ in range(3)]  # in turns, since both vary with the machine's state
        return {"ours": [pair[0] for pair in rounds], "tune": [pair[1] for pair in rounds]}


def test_trials(bench):
    compileall.compile_dir(ROOT / "pyobjstore", quiet=1)  # as pip did for Ray
    both = bench.run("pyobjstore", trials_on_one_cluster, needs=["ray", "unshare"])
    bench.row("200 empty trials on two nodes", both["ours"], [both["tune"].named("Ray Tune")], target=5)


def ours_small_checkpoints():
    def train(config):
        from pyobjstore import trials

        def report():
            for step in range(500):
                trials.report({"step": step}, checkpoint={"step": step})

        return {"seconds": stopwatch(report)[0] / 500}

    with two_nodes():
        results = run_trials(train, [{}] * 3, max_concurrent=1, engine="ray")[1]
    return [trial.metrics["seconds"] for trial in results]


def test_small_checkpoints(bench):
    ours = bench.run("pyobjstore", ours_small_checkpoints, needs=["ray", "unshare"])
    bench.row("A report with a small checkpoint, from another node", ours)
