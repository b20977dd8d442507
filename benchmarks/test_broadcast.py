"""One object to many hosts at once. Hosts are network namespaces, on links of limited rate."""

import os
import tempfile
import time

from benchmarks.contender import ROOT

HOSTS = int(os.environ.get("BENCH_HOSTS", 16))
NODES = 4
RATE = int(float(os.environ.get("BENCH_MBIT", 100)) * 1e6 / 8)
NBYTES = int(3.6 * RATE)  # 45 MB at 100 Mbit/s
NEEDS = ["unshare", "nsenter"]
_GET = """
    time.sleep(max(start - time.time(), 0))
    array = get(receive(message))
    time.time() - start
"""


def broadcast(origin, hosts, seed, meanwhile=lambda: None, spared=None):
    """The seconds until all `spared` hosts have the object, and the copies that the origin sent."""
    message, total = origin("ref = put(data(n, seed)); send(ref), ref.get().sum()", n=NBYTES, seed=seed)
    sent, start = origin.sent(), time.time() + 0.2
    for place, host in enumerate(hosts):
        host.start(_GET, message=message, start=start + place / 1000)
    meanwhile()
    seconds = max(host.result() + hosts.index(host) / 1000 for host in spared or hosts)
    assert all(host("total = array.sum(); del array; total") == total for host in spared or hosts)
    return seconds, (origin.sent() - sent) / NBYTES


def ours_broadcasts():
    from tests.remote.network import Network

    with Network(RATE) as network:
        origin, *hosts = network.add_hosts(1 + HOSTS, PYTHONPATH=ROOT)
        for host in network.hosts:
            host("server = pyobjstore.serve(address)")
        one, one_copy = broadcast(origin, hosts[:1], 0)
        many, sent = zip(*(broadcast(origin, hosts, seed) for seed in (1, 2, 3)), strict=True)

        slow, killed = hosts[HOSTS // 4], hosts[HOSTS // 2]
        network.limit(slow, up=RATE / 10, down=RATE / 10)

        def power_cut():
            time.sleep(0.2 + one / 2)
            network.unplug(killed)
            network.remove(killed)

        rest = [host for host in hosts if host not in (slow, killed)]
        troubled, _ = broadcast(origin, hosts, 4, power_cut, rest)
    return {
        "many": many,
        "many of one": [100 * seconds / one for seconds in many],
        "sent": 100 * max(sent) / one_copy,
        "troubled of one": 100 * troubled / one,
        "one": one,
    }


def ray_broadcasts():
    from tests.remote.network import Network

    with Network(RATE) as network:
        head, *nodes = network.add_hosts(1 + HOSTS, PYTHONPATH=ROOT)
        network.start_ray(head, nodes, object_store_bytes=max(3 * NBYTES, 80 << 20))
        head(
            """
            @ray.remote(num_cpus=1)
            class Reader:
                def total(self, refs):
                    return ray.get(refs[0]).sum()

            def broadcast(readers, array):
                ref, started = ray.put(array), time.monotonic()
                totals = ray.get([reader.total.remote([ref]) for reader in readers])
                seconds = time.monotonic() - started
                assert totals == [array.sum()] * len(readers)
                return seconds

            readers = [Reader.remote() for _ in range(count)]
            broadcast(readers, data(200_000))
            """,
            count=HOSTS,
        )
        one = head("broadcast(readers[:1], data(n, 0))", n=NBYTES)
        return {"one": one, "many": head("broadcast(readers, data(n, 1))", n=NBYTES)}


def ours_experiment_start():
    """What the data adds to an experiment whose trials wait until one runs on each node, of one transfer."""
    from tests.remote.network import Network

    with Network(RATE) as network, tempfile.TemporaryDirectory() as folder:
        head, *nodes = network.add_hosts(1 + NODES, PYTHONPATH=ROOT)
        head("server = pyobjstore.serve(address)")
        nodes[0]("import pyobjstore.remote")
        one, _ = broadcast(head, nodes[:1], 0)
        network.start_ray(head, nodes)
        head(
            """
            from pyobjstore import trials
            server.close()

            def train(config, array, place):
                open(f"{place}/{config['number']}", "w").close()
                while len(os.listdir(place)) < count:
                    time.sleep(0.02)
                return {"sum": array.sum()}

            def experiment(nbytes, place):
                os.mkdir(place)
                params, started = {"array": data(nbytes), "place": place}, time.monotonic()
                configs = [{"number": number} for number in range(count)]
                results = trials.run(train, configs, params=params, engine="ray", directory=f"{place}-run")
                assert [trial.metrics["sum"] for trial in results] == [params["array"].sum()] * count
                return time.monotonic() - started
            """,
            count=NODES,
        )
        _, bare, loaded = (
            head("experiment(n, place)", n=nbytes, place=f"{folder}/{turn}")
            for turn, nbytes in enumerate((8, 8, NBYTES))
        )
    return {"added": 100 * (loaded - bare) / one, "bare": bare}


def test_experiment_start(bench):
    ours = bench.run("pyobjstore", ours_experiment_start, needs=["ray", *NEEDS])
    bench.row(f"An experiment on {NODES} nodes, without data", ours["bare"])
    bench.row("What its data adds, of one host's time", ours["added"], unit="%", limit=150)


def test_broadcast(bench):
    ours = bench.run("pyobjstore", ours_broadcasts, needs=NEEDS)
    ray = bench.run("Ray", ray_broadcasts, needs=["ray", *NEEDS], timeout=600)
    what = f"{NBYTES / 1e6:.0f} MB at {RATE * 8 / 1e6:.0f} Mbit/s"
    bench.row(f"{what} to one host", ours["one"], [ray["one"]])
    bench.row(f"{what} to {HOSTS} hosts", ours["many"], [ray["many"]], target=6)
    bench.row(f"{HOSTS} hosts, of one host's time", ours["many of one"], unit="%", limit=150)
    bench.row(f"{HOSTS} hosts: what the origin sends, of one copy", ours["sent"], unit="%", limit=200)
    bench.row("The same with a relay dead and one slow", ours["troubled of one"], unit="%", limit=250)
