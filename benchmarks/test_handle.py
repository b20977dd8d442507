"""The calls that are bound by the cost of a call: small values of mixed kinds, handles, and a first get.

Set BENCH_BASELINE to a checkout of another release, compiled in place, for the rows that compare with it.
"""

import collections
import compileall
import json
import os
import pickle
import subprocess
import sys
import tempfile
import time

import numpy as np

from benchmarks.contender import ROOT
from benchmarks.measure import KIB
from benchmarks.rows import Result
from benchmarks.stores import folder_in_memory, opened

DTYPES = ("float64", "float32", "float16", "int64", "int32", "int16", "uint8", "bool", "complex64")
COUNT = 1000


def mixed_arrays():
    """Arrays of about 1 KiB, with one to three dimensions. Hardly two have the same shape and dtype."""
    generator = np.random.default_rng(0)
    for index in range(COUNT):
        dtype = np.dtype(DTYPES[index % len(DTYPES)])
        inner = generator.integers(2, 7, generator.integers(3)).tolist()
        rows = round(generator.uniform(0.75, 1.25) * KIB / dtype.itemsize / np.prod(inner))
        rows += rows % 256 == 32  # LMDB's client would strip that byte of the header, as a space
        yield generator.integers(0, 100, (rows, *inner)).astype(dtype)


def mixed_bytes():
    generator = np.random.default_rng(0)
    return [generator.bytes(length) for length in generator.integers(1, 300, COUNT)]


def mixed_dicts():
    generator = np.random.default_rng(0)
    keys = ("loss", "accuracy", "rate", "seconds", "norm", "scale")
    return [{key: generator.random() for key in keys[:length]} for length in generator.integers(2, 7, COUNT)]


def in_turns(ours, peer, rounds=31):
    """Each side takes COUNT values a turn, so that both meet the same machine."""
    samples = {"ours": [], "peer": []}
    for _ in range(rounds):
        for side, work in (("ours", ours), ("peer", peer)):
            start = time.perf_counter()
            work()
            samples[side].append((time.perf_counter() - start) / COUNT)
    return samples


def our_round_trips(values):
    from pyobjstore import get, put

    def work():
        for value in values:
            get(put(value))

    assert all(np.array_equal(get(put(value)), value) for value in values)
    return work


def arrays_beside_lmdb():
    import pyobjstore

    def gets(get, keys):
        def work():
            for key in keys:
                get(key)

        assert all(np.array_equal(get(key), array) for key, array in zip(keys, arrays, strict=True))
        return work

    arrays = list(mixed_arrays())
    with opened("LMDB") as lmdb:
        put, get, free = lmdb.put, lmdb.get, lmdb.free

        def round_trips():
            for array in arrays:
                key = put(array)
                get(key)
                free(key)

        trips = in_turns(our_round_trips(arrays), round_trips)
        keys = list(map(put, arrays))
        names = [key.decode() for key in keys]
        for name, array in zip(names, arrays, strict=True):
            pyobjstore.put(array, name)
        return {"trip": trips, "get": in_turns(gets(pyobjstore.get, names), gets(get, keys))}


def plain_values_beside_lmdb():
    """LMDB takes bytes as they are, and a dict as its pickle."""
    strings, dicts = mixed_bytes(), mixed_dicts()
    with opened("LMDB") as lmdb:
        begin, dumps, loads = lmdb.begin, pickle.dumps, pickle.loads

        def round_trips(values, pickled):
            for value in values:
                with begin(write=True) as transaction:
                    transaction.put(b"key", dumps(value, 5) if pickled else value)
                with begin() as transaction:
                    loads(transaction.get(b"key")) if pickled else transaction.get(b"key")
                with begin(write=True) as transaction:
                    transaction.delete(b"key")

        return {
            "bytes": in_turns(our_round_trips(strings), lambda: round_trips(strings, False)),
            "dict": in_turns(our_round_trips(dicts), lambda: round_trips(dicts, True)),
        }


def test_small_values(bench):
    arrays = bench.run("LMDB", arrays_beside_lmdb, needs="lmdb")
    plain = bench.run("LMDB", plain_values_beside_lmdb, needs="lmdb")
    for name, both, target in (
        ("Put, get and free, 1 KiB of mixed shapes and dtypes", arrays["trip"], 8),
        ("Get by name, 1 KiB of mixed shapes and dtypes", arrays["get"], 3),
        ("Put, get and free, up to 300 bytes", plain["bytes"], 1.5),
        ("Put, get and free, a dict of a few floats", plain["dict"], 1.5),
    ):
        bench.row(name, both["ours"], [both["peer"]], target=target)


def printed_by(script, *args, folder=ROOT):
    """Runs a script in a bare interpreter, with the pyobjstore that lies in `folder`."""
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    output = subprocess.check_output([sys.executable, "-c", script, *args], cwd=folder, env=environment)
    return json.loads(output)


ANY_RELEASE = """
import json, os, pickle, statistics, timeit
import numpy as np
import pyobjstore
from pyobjstore import get, put
assert pyobjstore.__file__.startswith(os.getcwd())

def median(statement, number, repeat):
    samples = timeit.repeat(statement, number=number, repeat=repeat, globals=globals())
    return statistics.median(samples) / number

ref = put(np.ones(128))
assert pickle.loads(pickle.dumps(ref)) == ref
figures = {"pickle": median("pickle.loads(pickle.dumps(ref))", 1000, 31)}
for mib, number in ((1, 20), (64, 1)):
    array = np.random.default_rng(0).random(mib << 17)
    put(array)
    figures[f"put {mib}"] = median("put(array)", number, 21)
    ref = put(array)
    figures[f"get {mib}"] = median("get(ref)[::512].sum()", number, 21)
print(json.dumps(figures))
"""


def releases_in_turns(folders):
    runs = [[printed_by(ANY_RELEASE, folder=folder) for folder in folders] for _ in range(5)]
    return [{key: [run[key] for run in side] for key in side[0]} for side in zip(*runs, strict=True)]


def test_beside_another_release(bench):
    baseline = os.environ.get("BENCH_BASELINE")
    sides = bench.run("pyobjstore", releases_in_turns, [str(ROOT), *filter(None, [baseline])])
    ours, before = sides[0], sides[1].named("baseline") if baseline else Result("baseline", None)
    bench.row("Pickle and load a Ref", ours["pickle"], [before["pickle"]], target=3)
    for mib in (1, 64):
        bench.row(f"Warm put, {mib} MiB", ours[f"put {mib}"], [before[f"put {mib}"]], target=0.95)
        name = f"Get and read each page, {mib} MiB"
        bench.row(name, ours[f"get {mib}"], [before[f"get {mib}"]], target=0.95)


# The clock starts once torch is imported, and before either library is.
FIRST_READ = """
import sys, time
import torch
start = time.perf_counter()
{load}
total = sum(float(tensor.view(-1)[::1024].sum()) for tensor in state.values())
print([time.perf_counter() - start, total])
"""
OUR_LOAD = "import pyobjstore; state = pyobjstore.Ref.from_token(sys.argv[1]).get()"
PEERS_LOAD = "from safetensors.torch import load_file; state = load_file(sys.argv[1])"


def first_reads_of_a_state_dict():
    import torch
    from safetensors.torch import save_file

    import pyobjstore

    compileall.compile_dir(ROOT / "pyobjstore", quiet=2)  # as pip does, and has done for the peer
    # The shapes of a transformer of 124 million parameters.
    matrices = {"qkv": (768, 2304), "out": (768, 768), "up": (768, 3072), "down": (3072, 768)}
    shapes = {"tokens": (50257, 768), "positions": (1024, 768)}
    for layer in range(12):
        for name, shape in (matrices | {"norm 1": (768,), "norm 2": (768,)}).items():
            shapes |= {f"{layer}.{name}.weight": shape, f"{layer}.{name}.bias": shape[-1:]}
    state = {name: torch.rand(shape) for name, shape in shapes.items()}
    expected = sum(float(tensor.view(-1)[::1024].sum()) for tensor in state.values())
    ref, samples = pyobjstore.put(state), collections.defaultdict(list)
    # A disk's file may be cached in larger pages than /dev/shm has, and then maps sooner.
    with folder_in_memory() as memory, tempfile.TemporaryDirectory(prefix=".bench-", dir=ROOT) as disk:
        sides = {"ours": (OUR_LOAD, ref.token)}
        for side, folder in (("memory", memory), ("disk", disk)):
            save_file(state, path := f"{folder}/state.safetensors")
            sides[side] = PEERS_LOAD, path
        os.sync()
        for side, (load, source) in list(sides.items()) * 7:
            seconds, total = printed_by(FIRST_READ.format(load=load), source)
            assert np.isclose(total, expected)
            samples[side].append(seconds)
    return samples


def test_a_state_dict_in_a_new_process(bench):
    sides = bench.run("pyobjstore", first_reads_of_a_state_dict, needs=["torch", "safetensors"])
    peers = sides["memory"].named("safetensors in /dev/shm"), sides["disk"].named("safetensors, cached file")
    bench.row("New process: import, get and read a 500 MB state dict", sides["ours"], peers, target=1)
