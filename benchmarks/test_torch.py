"""pyobjstore.torch: the DataLoader against torch's, the cache against LMDB, the hook against gloo."""

import datetime
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import time

import numpy as np
import pytest

from benchmarks.measure import GIB, read_each_page, stopwatch, touch_and_free

# What a sample is, the batch size, the batches of an epoch, and the target.
BATCHES = {
    "38 MB batches": ("image", 64, 60, 6),
    "dicts of ten 32 KB tensors": ("dict", 8, 600, 6),
    "tiny batches of numbers": ("number", 4, 2000, 1),
    "tiny batches of text": ("text", 4, 4000, 1),
}
# An image's dtype and side, and how many are cached.
SAMPLES = {"150 KB": ("uint8", 224, 1000), "600 KB": ("float32", 224, 1000), "3 MB": ("float32", 512, 200)}
LINK = "200mbit"


def batch_rates(is_ours, kind, batch_size, count):
    import torch

    from pyobjstore.torch import DataLoader

    torch.set_num_threads(1)
    make = {
        "image": lambda index: (torch.full((3, 224, 224), float(index)), index),
        "dict": lambda index: {f"field{n}": torch.full((1024,), float(index)) for n in range(10)},
        "number": lambda index: (index,),
        "text": lambda index: (str(index),),
    }[kind]
    samples = [make(index) for index in range(batch_size)] * count
    loader = (DataLoader if is_ours else torch.utils.data.DataLoader)(
        samples, batch_size, num_workers=2, persistent_workers=True, multiprocessing_context="fork"
    )

    def epoch():
        for batch in loader:
            for part in batch.values() if kind == "dict" else batch:
                if kind != "text":
                    read_each_page(part.numpy())
        assert float(part[-1] if kind == "text" else part[-1].max()) == batch_size - 1

    return [count / stopwatch(epoch)[0] for _ in range(4)][1:]


@pytest.mark.parametrize("label", BATCHES)
def test_loader(bench, label):
    *workload, target = BATCHES[label]
    ours = bench.run("pyobjstore", batch_rates, True, *workload, needs=["torch"])
    theirs = bench.run("torch", batch_rates, False, *workload, needs=["torch"])
    bench.row(f"DataLoader, 2 workers, {label}", ours, [theirs], unit="/s", target=target)


class LmdbCache:
    """As such caches are written: pickles, copied out of the transaction, and never synced."""

    def __init__(self, dataset, folder):
        import lmdb

        self.dataset = dataset
        self.database = lmdb.open(folder, map_size=4 * GIB, sync=False, metasync=False, writemap=True)

    def __getitem__(self, index):
        key = b"%d" % index
        with self.database.begin(buffers=True) as reading:
            if (pickled := reading.get(key)) is not None:
                return pickle.loads(pickled)
        sample = self.dataset[index]
        with self.database.begin(write=True) as writing:
            writing.put(key, pickle.dumps(sample, 5))
        return sample


def cache_times(is_ours, dtype, side, count):
    from pyobjstore.torch import CachedDataset

    pixels = np.random.default_rng(0).integers(255, size=(3, side, side)).astype(dtype)
    dataset, expected = [(pixels, index) for index in range(count)], read_each_page(pixels)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        cached = CachedDataset(dataset) if is_ours else LmdbCache(dataset, folder)

        def epoch(seed):
            for index in np.random.default_rng(seed).permutation(count).tolist():
                image, label = cached[index]
                assert label == index and read_each_page(image) == expected

        touch_and_free(GIB)
        miss, *hits = (stopwatch(epoch, seed)[0] / count for seed in range(6))
    return {"miss": miss, "hit": hits}


@pytest.mark.parametrize("label", SAMPLES)
def test_cache(bench, label):
    ours = bench.run("pyobjstore", cache_times, True, *SAMPLES[label], needs=["torch"])
    lmdb = bench.run("LMDB", cache_times, False, *SAMPLES[label], needs=["torch", "lmdb"])
    bench.row(f"CachedDataset, hit, {label}", ours["hit"], [lmdb["hit"]], target=2)
    bench.row(f"CachedDataset, miss, {label}", ours["miss"], [lmdb["miss"]], target=1)


def train(rank, size, folder, width, steps, host):
    """Seconds a step with the hook and without, in turns. A host is a network namespace and a job."""
    import torch
    import torch.distributed as dist

    if host is not None:
        _enter_network_of(host)
        os.environ.update(GLOO_SOCKET_IFNAME="link0", PYOBJSTORE_JOB=f"{folder}-{host}")
    from pyobjstore.torch import allreduce_hook

    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/ranks", datetime.timedelta(seconds=60), size, rank)
    models, samples = {}, {"pyobjstore": [], "gloo": []}
    for label in samples:
        torch.manual_seed(0)
        layers = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(6)))
        models[label] = torch.nn.parallel.DistributedDataParallel(layers)
    models["pyobjstore"].register_comm_hook(None, allreduce_hook)
    inputs = torch.full((8, width), rank + 1.0)
    for _ in range(5):
        for label, model in models.items():
            dist.barrier()
            start = time.perf_counter()
            for _ in range(steps):
                model.zero_grad()
                model(inputs).square().mean().backward()
            samples[label].append((time.perf_counter() - start) / steps)
    torch.testing.assert_close(*([each.grad for each in model.parameters()] for model in models.values()))
    return {label: seconds[2:] for label, seconds in samples.items()}  # DDP rearranges its buckets at first


def _enter_network_of(pid):
    import ctypes

    with open(f"/proc/{pid}/ns/net") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0


def step_times(width, steps, hosts=(None, None)):
    import torch._dynamo  # noqa: F401 - DDP imports it, which takes seconds in each rank

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("fork").Pool(len(hosts)) as pool,
    ):
        ranks = [(rank, len(hosts), folder, width, steps, host) for rank, host in enumerate(hosts)]
        return pool.starmap(train, ranks, chunksize=1)[0]


def step_times_on_two_hosts():
    """Two network namespaces, joined by one limited link and to nothing else. It needs root."""
    command = ["unshare", "--net", sys.executable, "-c", "print(flush=True); input()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes) as first, subprocess.Popen(command, **pipes) as second:

        def on(host, line):
            subprocess.run(["nsenter", f"--net=/proc/{host.pid}/ns/net", *line.split()], check=True)

        assert first.stdout.readline() and second.stdout.readline()
        on(first, f"ip link add link0 type veth peer name link0 netns {second.pid}")
        for number, host in enumerate((first, second), 1):
            on(host, f"ip address add 10.0.0.{number}/24 dev link0")
            on(host, "ip link set lo up")
            on(host, "ip link set link0 up")
            on(host, f"tc qdisc add dev link0 root tbf rate {LINK} burst 256kb latency 50ms")
        try:
            return step_times(1024, 1, [first.pid] * 4 + [second.pid] * 4)
        finally:
            first.kill(), second.kill()


@pytest.mark.parametrize(
    ("label", "width", "steps", "target"), [("25 MB", 1024, 10, 1.5), ("6 KB", 16, 100, 1)]
)
def test_hook(bench, label, width, steps, target):
    times = bench.run("pyobjstore", step_times, width, steps, needs=["torch"])
    name = f"DDP step, 2 ranks, {label} of gradients"
    bench.row(name, times["pyobjstore"], [times["gloo"].named("gloo")], target=target)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, for network namespaces")
def test_hook_across_hosts(bench):
    times = bench.run("pyobjstore", step_times_on_two_hosts, needs=["torch", "ip", "tc"])
    name = "DDP step, 2 hosts of 4 ranks, 200 Mbit/s, 25 MB of gradients"
    bench.row(name, times["pyobjstore"], [times["gloo"].named("gloo")], target=1.3)
