"""pyobjstore.torch. It is imported inside the cases, so that the others run without torch."""

import functools
import itertools
import multiprocessing
import os
import tempfile

from benchmarks.corners.case import MEDIUM, SMALL, case, named_objects
from benchmarks.measure import GIB, random_array, read_each_page
from benchmarks.stores import folder_in_memory
from benchmarks.test_torch import LmdbCache

BATCH_SIZE = 7


def epochs_of(samples, **options):
    import torch

    from pyobjstore.torch import DataLoader

    def epoch(loader):
        for images, _ in loader:
            read_each_page(images.numpy())

    torch.set_num_threads(1)
    kinds = DataLoader, torch.utils.data.DataLoader
    loaders = (kind(samples, BATCH_SIZE, num_workers=2, **options) for kind in kinds)
    return tuple(functools.partial(epoch, loader) for loader in loaders)


@case("torch", "DataLoader: 31 batches of 7 samples of {} B", SMALL, MEDIUM, peer="torch")
def large_samples(size):
    yield epochs_of([(random_array(size), 0)] * 31 * BATCH_SIZE, persistent_workers=True)


@case("torch", "DataLoader: new workers, and {} small batches", 3, 131, peer="torch")
def many_batches(size):
    yield epochs_of([(random_array(SMALL), 0)] * size * BATCH_SIZE)


@case("torch", "CachedDataset: a hit among 301 samples of {} B", SMALL, MEDIUM, peer="LMDB")
def cache_hit(size):
    from pyobjstore.torch import CachedDataset

    samples, indexes = [(random_array(size), 0)] * 301, itertools.cycle(range(301))
    with folder_in_memory() as folder:
        caches = CachedDataset(samples), LmdbCache(samples, folder)
        for cache, index in itertools.product(caches, range(len(samples))):
            cache[index]
        yield tuple(lambda cache=cache: cache[next(indexes)][0].max() for cache in caches)


@case("torch", "CachedDataset: fill it with {} small samples, and clear it", 3_001)
def cache_fill(size):
    from pyobjstore.torch import CachedDataset

    cache = CachedDataset([(random_array(SMALL), 0)] * size, max_bytes=GIB)
    yield lambda: (sum(cache[index][1] for index in range(size)), cache.clear())


@case("torch", "CachedDataset: make one, among {} names", 3_001)
def cache_start(size):
    from pyobjstore.torch import CachedDataset

    with named_objects(size):
        yield lambda: CachedDataset([0])


def ddp_steps(rank, folder, size):
    """A training step with the hook, and one without."""
    import torch

    from pyobjstore.torch import allreduce_hook

    def step(model):
        model.zero_grad()
        model(torch.ones(size)).backward()

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{folder}/ranks", rank=rank, world_size=2)
    models = [torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(size, 1)) for _ in range(2)]
    models[0].register_comm_hook(None, allreduce_hook)
    return [functools.partial(step, model) for model in models]


def second_rank(folder, size, orders):
    steps = ddp_steps(1, folder, size)
    for index in iter(orders.get, None):
        steps[index]()


@case("torch", "DDP step of 2 ranks, {} parameters", 3_001, 2_300_003, peer="gloo")
def ddp_step(size):
    import torch

    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        partner = spawn.Process(target=second_rank, args=(folder, size, orders := spawn.SimpleQueue()))
        partner.start()
        steps = ddp_steps(0, folder, size)
        yield tuple(lambda index=index: (orders.put(index), steps[index]()) for index in range(2))
        orders.put(None)
        partner.join()
        torch.distributed.destroy_process_group()
