"""What a named put costs while other processes wait for other names."""

import os
import time

from benchmarks.measure import timed_loop

WAITERS = 200


def named_puts(awaited_names):
    import pyobjstore

    children = []
    for name in awaited_names:
        if not (pid := os.fork()):
            pyobjstore.get(name, timeout=60)
            os._exit(0)
        children.append(pid)
    time.sleep(0.5)
    # Each round spans several of the waiters' naps.
    samples = timed_loop(lambda: pyobjstore.put(1, "other", replace=True), seconds=0.2)
    for name in set(awaited_names):
        pyobjstore.put(1, name)
    assert not any(os.waitpid(pid, 0)[1] for pid in children)
    return samples


def test_named_put_beside_waiters(bench):
    alone = bench.run("pyobjstore, alone", named_puts, [])
    cases = {"one name": ["go"] * WAITERS, "a name each": [f"go {index}" for index in range(WAITERS)]}
    for label, names in cases.items():
        crowded = bench.run("pyobjstore", named_puts, names)
        bench.row(f"Named put while {WAITERS} processes wait for {label}", crowded, [alone], target=0.5)
