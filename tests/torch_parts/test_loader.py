"""The DataLoader, beside torch's."""

import multiprocessing
import re
import threading
import time
import warnings

import pytest

torch = pytest.importorskip("torch")

import pyobjstore  # noqa: E402
from pyobjstore.torch import CachedDataset, DataLoader  # noqa: E402
from tests import namespaces  # noqa: E402
from tests.support import eventually, run_script  # noqa: E402
from tests.torch_parts import samples  # noqa: E402
from tests.torch_parts.samples import Made, assert_same  # noqa: E402

pytestmark = pytest.mark.integration
LOADERS = (DataLoader, torch.utils.data.DataLoader)


def epochs(kind, dataset, **options):
    """Two epochs, and the next random number after them."""
    torch.manual_seed(0)
    loader = kind(dataset, **{"batch_size": 2, "num_workers": 2, **options})
    return list(loader), list(loader), torch.rand(1)


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Made(samples.nested, 5), {"shuffle": True}),
        (Made(samples.nested, 3), {"persistent_workers": True, "worker_init_fn": samples.seed_again}),
        (Made(samples.nested, 2), {"batch_size": None}),
        (Made(samples.image), {"num_workers": 0, "shuffle": True}),
        (Made(samples.image), {"batch_size": 1, "batch_sampler": [[3, 1, 2], [0]], "prefetch_factor": 1}),
        (Made(samples.image, 5), {"collate_fn": samples.collate_and_change}),
        (Made(str, 1000), {"prefetch_factor": 100}),
        (samples.Stream(), {}),
        (samples.Stream(), {"drop_last": True, "persistent_workers": True}),
    ],
)
def test_batches_order_and_seeds_are_torchs(dataset, options, leftovers):
    assert_same(*(epochs(kind, dataset, **options) for kind in LOADERS))
    assert leftovers() == (0, 0)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_other_start_methods_give_the_same(method, leftovers):
    dataset, options = (
        Made(samples.nested, 3),
        {"shuffle": True, "persistent_workers": True, "num_workers": 1},
    )
    ours = epochs(DataLoader, dataset, multiprocessing_context=method, **options)
    assert_same(ours, epochs(LOADERS[1], dataset, multiprocessing_context="fork", **options))
    del ours
    assert leftovers() == (0, 0)


def test_spawned_workers_share_the_datasets_arrays(leftovers, store):
    context = multiprocessing.get_context("spawn")
    dataset = samples.Holdings(
        context, pyobjstore.SharedArray(4, store=store), CachedDataset([1] * 4, store=store)
    )
    reports = list(DataLoader(dataset, None, num_workers=2, multiprocessing_context=context))
    assert reports == [reports[0]] * 4
    assert "pyobjstore" in reports[0][0] and "pyobjstore" in reports[0][1]
    assert reports[0][2:] == [404, 40]
    assert dataset.count.value == 4 and dataset.flags.all() and dataset.shared_array.array.all()
    assert dataset.cached.nbytes and dataset.array[0] == 0 and not dataset.tensor.is_shared()
    assert leftovers() == (0, 0)


def test_default_collate_stacks_into_the_memory_that_the_loop_gets():
    def collate(batch):
        images, _ = torch.utils.data.default_collate(batch)
        return images, images[1], samples.file_at(images.data_ptr())

    for images, view, place in DataLoader(Made(samples.image, 4), 2, collate_fn=collate, num_workers=1):
        assert "pyobjstore" in place and samples.file_at(images.data_ptr()) == place
        images += 10
        assert torch.equal(view, images[1])


def test_a_buffer_that_the_worker_uses_again_does_not_change_earlier_batches():
    kept = []

    def collate(batch):
        kept.append(kept[0] if kept else torch.utils.data.default_collate(batch)[0])
        return kept[0].fill_(batch[0][1])

    batches = list(DataLoader(Made(samples.image, 4), collate_fn=collate, num_workers=1))
    assert [batch.unique().tolist() for batch in batches] == [[0], [1], [2], [3]]


def outcomes(loader):
    """Each batch or error. The frames of an error's traceback are not the same in the two loaders."""
    iterator, found = iter(loader), []
    for _ in range(len(loader)):
        try:
            found.append(next(iterator))
        except Exception as error:
            lines = str(error).splitlines()
            found.append((type(error), lines[0], lines[-1]))
    if not isinstance(loader, DataLoader):
        iterator._shutdown_workers()  # left to the cycle collector, torch's waits 5 s for each worker
    return found


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (samples.corrupt_at_3, {}),
        (lambda index: torch.ones(200_000 + index), {}),
        (lambda index: torch.ones(200_000, requires_grad=True), {}),
        (lambda index: torch.ones(3).to_sparse(), {}),
        (lambda index: None, {}),
        (samples.image, {"worker_init_fn": lambda worker: 1 / 0}),
        (samples.slow, {"timeout": 0.05}),
    ],
)
def test_errors_are_torchs(make, options, leftovers):
    ours, theirs = (outcomes(kind(Made(make, 4), 2, num_workers=2, **options)) for kind in LOADERS)
    assert isinstance(theirs[-1], tuple)
    assert_same(ours, theirs)
    del ours
    assert leftovers() == (0, 0)


def test_a_batch_that_cannot_be_pickled_raises(leftovers):
    with pytest.raises(pyobjstore.SerializationError, match="lock"):
        next(iter(DataLoader(range(4), num_workers=1, collate_fn=lambda _: threading.Lock())))
    assert leftovers() == (0, 0)


def test_pin_memory_without_an_accelerator_warns_as_torch_does(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    results = []
    for kind in LOADERS:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            batches = epochs(kind, Made(samples.image, 4), pin_memory=True)
        results.append((batches, [str(each.message) for each in caught if "pin_memory" in str(each.message)]))
    assert results[1][1]
    assert_same(*results)


def test_torchs_pinning_thread_gets_every_batch(monkeypatch, leftovers):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda index: None)
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.neg)  # so that it shows
    loader = DataLoader(Made(samples.image), num_workers=2, pin_memory=True)
    assert [float(images.mean()) for images, _ in loader] == [-index for index in range(10)]
    next(iter(loader))
    assert leftovers() == (0, 0)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("late", [0, 2], ids=["batches read ahead", "batches in the queue"])
def test_leaving_a_loop_early_leaves_nothing(late, persistent, leftovers):
    def image(index):
        time.sleep(0.1 if index == late else 0)
        return samples.image(index)

    loader = DataLoader(Made(image, 100), 2, num_workers=2, persistent_workers=persistent)
    five_batches = pyobjstore.stats().used_bytes + 5 * 2 * image(1)[0].nbytes  # the loop's, and four ahead
    for _ in range(2):
        for images, labels in loader:  # noqa: B007
            eventually(lambda: pyobjstore.stats().used_bytes >= five_batches)
            break
        assert labels.tolist() == [0, 1]
    if persistent:
        del loader
    assert leftovers()[0] == 0 and images[1].eq(1).all()
    del images
    assert leftovers() == (0, 0)


def test_a_killed_worker_raises_and_leaves_nothing(leftovers):
    with pytest.raises(RuntimeError, match=r"DataLoader worker \(pid"):
        list(DataLoader(Made(samples.killed_at_5, 100), 2, num_workers=2))
    assert leftovers() == (0, 0)


def test_batches_past_the_stores_capacity_with_little_shared_memory_and_few_descriptors(tmp_path):
    script = """
        import collections, torch
        from pyobjstore.torch import DataLoader

        Sample = collections.namedtuple("Sample", "pixels label")
        large = [Sample(torch.tensor(float(i)).expand(3, 224, 224), i) for i in range(256)]
        batches = list(DataLoader(large, 64, num_workers=2))
        assert all(type(one) is Sample and one.pixels[:, 2, -1, -1].eq(one.label).all() for one in batches)
        small = list(DataLoader([torch.full((10,), i) for i in range(600)], num_workers=2))
        print(len(batches), sum(int(batch[0, 0]) == i for i, batch in enumerate(small)))
    """
    limits = ["mount -t tmpfs -o size=64m tmpfs /dev/shm", "ulimit -n 256"]
    env = {"PYOBJSTORE_CAPACITY": "100MiB", "PYOBJSTORE_SPILL_DIR": tmp_path}
    assert run_script(script, env=env, prefix=namespaces.unshare("--mount", setup=limits)) == "4 600\n"


def test_it_has_torchs_arguments_and_checks():
    loader = DataLoader[int](range(4), num_workers=1)
    assert [int(batch) for batch in loader] == [0, 1, 2, 3] and loader.multiprocessing_context is None
    with pytest.raises(ValueError, match=re.escape("sampler option is mutually exclusive with shuffle")):
        DataLoader(range(4), shuffle=True, sampler=[1])
