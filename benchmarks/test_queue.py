"""A stream of arrays between processes, with the reader summing every byte."""

import multiprocessing
import time

import numpy as np
import pytest

from benchmarks import channels

ROUNDS = 7
SIDES = 4
# Bytes, the queue's depth, and messages in a round.
CASES = {"1 KiB": (1024, 128, 40_000), "600 KB": (600_000, 8, 3000), "24 MB": (24_000_000, 3, 40)}
_FORK = multiprocessing.get_context("fork")


def _payload(nbytes):
    array = np.random.default_rng(0).integers(1 << 32, size=nbytes // 8, dtype=np.uint64)
    return array, array.sum()


def _send(send, array, count):
    for _ in range(count):
        send(array)


def _read(receive, total, count):
    for _ in range(count):
        if receive().sum() != total:
            raise AssertionError("a message has a wrong byte")


def _start(function):
    process = _FORK.Process(target=function, daemon=True)
    process.start()
    return process


def between_two(kind, nbytes, depth, count):
    """Messages a second in a stream, and seconds for half a round trip."""
    there, back = (getattr(channels, kind)(depth, nbytes) for _ in range(2))
    (array, total), trips, ready = _payload(nbytes), max(count // 20, 10), _FORK.Barrier(2, timeout=60)

    def other_side():
        receive = there.receiver()
        ready.wait()
        send = back.sender()
        _read(receive, total, 1)
        send(array)
        for _ in range(ROUNDS + 1):
            ready.wait()
            _send(send, array, count)
            for _ in range(trips):
                _read(receive, total, 1)
                send(array)
        ready.wait()

    other = _start(other_side)
    receive = back.receiver()
    ready.wait()
    send, rates, latencies = there.sender(), [], []
    # iceoryx2 connects at the first receive, and until then drops what does not fit.
    send(array)
    _read(receive, total, 1)
    for _ in range(ROUNDS + 1):
        ready.wait()
        began = time.perf_counter()
        _read(receive, total, count)
        streamed = time.perf_counter()
        for _ in range(trips):
            send(array)
            _read(receive, total, 1)
        rates.append(count / (streamed - began))
        latencies.append((time.perf_counter() - streamed) / trips / 2)
    ready.wait()
    other.join()
    return {"rate": rates[1:], "latency": latencies[1:]}


def among_many(kind, nbytes, depth, count):
    channel, (array, total) = getattr(channels, kind)(depth, nbytes), _payload(nbytes)
    share, ready = count // SIDES, _FORK.Barrier(2 * SIDES + 1, timeout=60)

    def take_part(work):
        for _ in range(ROUNDS + 1):
            ready.wait()
            work()
        ready.wait()

    works = [lambda: _send(channel.sender(), array, share), lambda: _read(channel.receiver(), total, share)]
    workers = [_start(lambda work=work: take_part(work)) for work in works * SIDES]
    times = []
    for _ in range(ROUNDS + 2):
        ready.wait()
        times.append(time.perf_counter())
    for worker in workers:
        worker.join()
    return list(share * SIDES / np.diff(times)[1:])


@pytest.mark.parametrize("case", CASES)
def test_between_two_processes(bench, case):
    nbytes, depth, count = CASES[case]
    ours = bench.run("pyobjstore", between_two, "StoreQueue", nbytes, depth, count)
    iceoryx = bench.run("iceoryx2", between_two, "Iceoryx", nbytes, depth, count, needs="iceoryx2")
    slower_count = count if case == "1 KiB" else count // 4
    zmq = bench.run("pyzmq", between_two, "Zmq", nbytes, depth, slower_count, needs="zmq")
    standard = bench.run("multiprocessing", between_two, "MultiprocessingQueue", nbytes, depth, count // 10)
    name = f"Stream, {case}"
    if case == "1 KiB":
        bench.row(f"{name}, beside iceoryx2", ours["rate"], [iceoryx["rate"]], unit="/s", target=2)
        bench.row(
            f"{name}, beside pyzmq", ours["rate"], [zmq["rate"], standard["rate"]], unit="/s", target=1.5
        )
    else:
        bench.row(
            name, ours["rate"], [peer["rate"] for peer in (iceoryx, zmq, standard)], unit="/s", target=1
        )
    latencies = [peer["latency"] for peer in (iceoryx, zmq, standard)]
    bench.row(f"Half a round trip, {case}", ours["latency"], latencies, target=1 if case == "1 KiB" else None)


@pytest.mark.parametrize("case", CASES)
def test_among_many_processes(bench, case):
    nbytes, depth, count = CASES[case]
    ours = bench.run("pyobjstore", among_many, "StoreQueue", nbytes, depth, count)
    standard = bench.run("multiprocessing", among_many, "MultiprocessingQueue", nbytes, depth, count // 10)
    bench.row(f"{SIDES} producers and {SIDES} consumers, {case}", ours, [standard], unit="/s")
