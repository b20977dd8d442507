"""Large warm puts, ours and one peer's in turns.

They are bound by memory bandwidth, which on a virtual machine can halve or double from one minute to the
next. Contenders that ran one after the other would be compared across such a change.
"""

import os
import statistics
import subprocess
import sys
import time

from benchmarks.measure import random_array, stopwatch
from benchmarks.store_workloads import warm_puts
from benchmarks.stores import STORES, opened

TURNS = 9


def turns(label, nbytes):
    with opened(label) as client:
        array = random_array(nbytes)
        warm_puts(client, array)

        def put():
            seconds, handle = stopwatch(client.put, array)
            client.free(handle)
            del handle
            time.sleep(0.03 if client.frees_later else 0)
            return seconds

        while True:
            yield statistics.median(put() for _ in range(3))


def beside(label, nbytes):
    reading, writing = os.pipe()
    command = [STORES[label].python, "-m", __name__, label, str(nbytes), str(writing)]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[writing], bufsize=0) as peer,
        open(reading) as answers,
    ):
        os.close(writing)
        ours, figures = turns("pyobjstore", nbytes), {"ours": [], "peer": []}
        for _ in range(TURNS):
            peer.stdin.write(b"\n")
            figures["peer"].append(float(answers.readline()))
            figures["ours"].append(next(ours))
    return figures


if __name__ == "__main__":
    label, nbytes, descriptor = sys.argv[1:]
    samples = turns(label, int(nbytes))
    for _ in sys.stdin:
        os.write(int(descriptor), b"%r\n" % next(samples))
    samples.close()
