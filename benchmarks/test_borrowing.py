"""Puts that copy nothing: arrays born in the store, and values that mostly came from it."""

import os
import statistics
from pathlib import Path

import numpy as np

from benchmarks.measure import (
    GIB,
    MIB,
    local_ray,
    peak_growth,
    random_array,
    stopwatch,
    timed,
    touch_and_free,
)
from benchmarks.test_trials import scratch

TENSORS = 200
BACKBONE_BYTES = 400_000_000
TRIALS = 20


def load_and_put(load, put, get):
    with scratch() as folder:
        np.save(path := f"{folder}/array.npy", original := random_array(GIB))
        expected = original[::4096].copy()
        del original
        put(np.ones(1000)), put([np.ones(1000)])  # the imports
        touch_and_free()

        def both():
            load_seconds, array = stopwatch(load, path)
            return load_seconds, *stopwatch(put, array), array

        peak, (load_seconds, put_seconds, ref, _) = peak_growth(both)
    assert np.array_equal(get(ref)[::4096], expected)
    return {"put": put_seconds, "both": load_seconds + put_seconds, "peak": peak / GIB}


def born_in_the_store():
    import pyobjstore

    def load(path):
        with pyobjstore.allocating():
            return np.load(path)

    return load_and_put(load, pyobjstore.put, pyobjstore.get)


def with_ray():
    with local_ray() as ray:
        return load_and_put(np.load, ray.put, ray.get)


def test_load_and_put(bench):
    us, ray = bench.run("pyobjstore", born_in_the_store), bench.run("Ray", with_ray, needs=["ray"])
    bench.row("Put of 1 GiB that was born in the store", us["put"], [ray["put"]], target=300)
    bench.row("np.load and put of 1 GiB", us["both"], [ray["both"]], target=3)
    bench.row(
        "np.load and put: peak memory over the array's size", us["peak"], [ray["peak"]], unit="", limit=1.1
    )


def changed_state_dict():
    import torch

    import pyobjstore

    original = {
        f"layer{n}": torch.from_numpy(random_array(GIB // TENSORS // 8 * 8, n)) for n in range(TENSORS)
    }
    full = timed(lambda: pyobjstore.put(original))
    state = (first := pyobjstore.put(original)).get()
    for tensor in list(state.values())[::100]:
        tensor += 1
    again, before = timed(lambda: pyobjstore.put(state)), pyobjstore.stats().used_bytes
    second = pyobjstore.put(state)
    assert all(map(torch.equal, second.get().values(), state.values()))
    return {
        "full": full,
        "again": again,
        "added": 100 * (pyobjstore.stats().used_bytes - before) / first.nbytes,
    }


def test_state_dict(bench):
    us = bench.run("pyobjstore", changed_state_dict, needs=["torch"])
    name = "Put of a 1 GiB state dict with 1% changed"
    bench.row(name, us["again"], [us["full"].named("a full put")], target=20)
    bench.row(f"{name}: added to the store", us["added"], unit="%", limit=3)


def fine_tuning(copies, count):
    from pyobjstore import trials

    def train(config, backbone):
        import time

        model = {"backbone": [layer.copy() for layer in backbone] if copies else backbone}
        waits = []
        for step in range(3):
            model["head"] = np.full(100_000, config["i"] + step)
            started = time.perf_counter()
            trials.report({"wait": min(waits, default=0)}, checkpoint=model)
            waits.append(time.perf_counter() - started)

    backbone = [random_array(BACKBONE_BYTES // 100, n) for n in range(100)]
    with scratch() as folder:
        configs = [{"i": i} for i in range(count)]
        results = trials.run(train, configs, params={"backbone": backbone}, directory=f"{folder}/run")
        assert all(np.array_equal(trial.checkpoint["backbone"][-1], backbone[-1]) for trial in results[:2])
        on_disk = sum(os.path.getsize(path) for path in Path(folder).rglob("*.pos"))
        wait = statistics.median(trial.metrics["wait"] for trial in results)
    return {"wait": wait, "backbones": on_disk / BACKBONE_BYTES}


def test_checkpoints(bench):
    us, whole = bench.run("pyobjstore", fine_tuning, False, TRIALS), bench.run("copied", fine_tuning, True, 2)
    bench.row("Report with a 400 MB frozen backbone", us["wait"], [whole["wait"]], target=10)
    bench.row(f"{TRIALS} such trials: backbones on disk", us["backbones"], unit="", limit=1.5)


def slices_to_tasks(is_stored):
    import pyobjstore

    array = random_array(GIB)
    parts = np.array_split(pyobjstore.put(array).get() if is_stored else array, 32)
    with pyobjstore.Executor(2) as executor:
        assert list(executor.map(len, parts)) == list(map(len, parts))
        return timed(lambda: list(executor.map(len, parts)))


def test_slices(bench):
    us, copied = bench.run("pyobjstore", slices_to_tasks, True), bench.run("copied", slices_to_tasks, False)
    bench.row("32 slices of a stored 1 GiB array, to tasks", us, [copied])


def small_tensors():
    import torch

    import pyobjstore

    images = [torch.from_numpy(image) for image in random_array(60 * MIB).view("u1").reshape(-1, 3, 32, 32)]
    ref = pyobjstore.put(images[:20_000])
    assert torch.equal(ref.get()[-1], images[19_999])
    return timed(ref.get)


def test_small_tensors(bench):
    bench.row("Get of 20,000 CIFAR-sized tensors", bench.run("pyobjstore", small_tensors, needs=["torch"]))
