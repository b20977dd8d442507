"""bench: a few seconds of puts and gets in a private store, beside pickling the same array."""

from __future__ import annotations

import pickle
import timeit
from argparse import Namespace
from collections.abc import Callable

import numpy as np

from pyobjstore import InvalidArgumentError, Store, StoreError
from pyobjstore.cli._output import Answer, table
from pyobjstore.limits import cpu_count, format_size, memory_limit, parse_size

_SMALL = 1024
_PAGE = 4096
_COPIES = 6  # the array, two objects, a pickle and its load, and room for the rest of the machine


def run(options: Namespace) -> Answer:
    nbytes, most = parse_size(options.size), memory_limit() // _COPIES
    if not _SMALL <= nbytes <= most:
        raise InvalidArgumentError(
            f"--size must be between {format_size(_SMALL)} and {format_size(most)} here"
        )
    large = np.random.default_rng(0).random(nbytes // 8).view(np.uint8)
    small = large[:_SMALL]
    with Store(capacity=4 * nbytes + 2**24) as store:
        store.put(small)
        kept = []
        np.ones(2 * nbytes, np.uint8)  # or a virtual machine's host, which has the idle pages, sets the pace
        cold = timeit.timeit(lambda: kept.append(store.put(large)), number=1)
        (ref,) = kept
        if not np.array_equal(ref.get(), large):
            raise StoreError("an array came back changed. Please report this, with the output of `doctor`")
        warm = _best(lambda: store.put(large))
        read = _best(lambda: ref.get()[::_PAGE].sum())
        round_trip = _best(lambda: store.put(small).get(), number=2000)
    pickled = pickle.dumps(large, protocol=5)
    dump = _best(lambda: pickle.dumps(large, protocol=5))
    size = format_size(nbytes)
    cases = {
        f"First put, {size}": (cold, dump),
        f"Later put, {size}": (warm, dump),
        f"Get and read each page, {size}": (read, _best(lambda: pickle.loads(pickled)[::_PAGE].sum())),
        "Put, get and free, 1 KiB": (round_trip, _best(lambda: pickle.loads(pickle.dumps(small, 5)), 2000)),
    }
    rows = [
        (case, _duration(ours), _duration(theirs), f"{theirs / ours:.1f}x")
        for case, (ours, theirs) in cases.items()
    ]
    header = ["CASE", "PYOBJSTORE", "PICKLE", "RATIO"]
    footer = (
        f"Puts ran at {nbytes / cold / 1e9:.1f} and {nbytes / warm / 1e9:.1f} GB/s on {cpu_count()} CPUs."
    )
    data = [
        {"case": case, "seconds": ours, "pickle_seconds": theirs} for case, (ours, theirs) in cases.items()
    ]
    note = "Pickle's times are within one process: they leave out sending the bytes anywhere."
    return Answer(data, [*table(header, rows, numeric=header[1:]), "", footer, note])


def _best(function: Callable[[], object], number: int = 1) -> float:
    return min(timeit.repeat(function, repeat=4, number=number)) / number


def _duration(seconds: float) -> str:
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"
