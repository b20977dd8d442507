"""Other machines, which talk over loopback."""

import contextlib
import pickle

import pyobjstore
from benchmarks.corners.case import LARGE, MEDIUM, SMALL, case
from tests.remote.machines import Machine

SERVE = "server = pyobjstore.serve('127.0.0.1')"


def fetch_case(name, make, *sizes):
    @case("Other machines", f"fetch {name}", *sizes)
    def fetch(size):
        with Machine() as origin:
            code = f"{SERVE}; kept = {make}; send(kept)"
            message = bytes.fromhex(origin(code, size=size))
            yield lambda: pyobjstore.get(pickle.loads(message))  # the copy is freed, so each call fetches


fetch_case("an array of {} B", "put(data(size))", SMALL, MEDIUM, LARGE)
fetch_case("an object that holds {} Refs", "put([put(index) for index in range(size)])", 301)
fetch_case("a list of {} Refs", "[put(index) for index in range(size)]", 31)


@case("Other machines", "put {} B, which three relays fetch at once", MEDIUM, LARGE)
def relay(size):
    def broadcast():
        message = origin("kept = put(array); send(kept)")
        for host in relays:
            host.start("kept = receive(message); len(kept.get())", message=message)
        assert [host.result() for host in relays] == [size // 8] * len(relays)

    with contextlib.ExitStack() as stack:
        origin, *relays = (stack.enter_context(Machine()) for _ in range(4))
        for host in (origin, *relays):
            host(SERVE)
        origin("array = data(size)", size=size)
        yield broadcast
