import multiprocessing
import os
import pickle
import signal
import time

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import pyobjstore  # noqa: E402
from pyobjstore.torch import CachedDataset, DataLoader  # noqa: E402
from tests.support import run_script  # noqa: E402
from tests.torch_parts import samples  # noqa: E402
from tests.torch_parts.samples import Made, assert_same  # noqa: E402

pytestmark = pytest.mark.integration
FORK = multiprocessing.get_context("fork")


def counted(length, seconds=0):
    """A dataset of 80 KB samples, and how often each has been loaded."""
    loads = FORK.Array("i", length)

    def load(index):
        with loads.get_lock():
            loads[index] += 1
        time.sleep(seconds)
        return np.full(10_000, index), index

    return Made(load, length), loads


def in_processes(*functions):
    def run(function):
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        function()

    processes = [FORK.Process(target=run, args=(function,)) for function in functions]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def test_two_ranks_with_two_workers_each_load_a_sample_once_and_keep_one_copy(store):
    dataset, loads = counted(40, seconds=0.005)

    def rank():
        loader = DataLoader(CachedDataset(dataset, "train", store=store), 4, num_workers=2)
        for _ in range(2):
            assert [int(row[-1]) for rows, _ in loader for row in rows.numpy()] == list(range(40))

    assert in_processes(rank, rank) == [0, 0]
    assert loads[:] == [1] * 40
    cached = CachedDataset(dataset, "train", store=store)
    assert 40 * 80_000 < cached.nbytes < store.stats().used_bytes < 44 * 80_000
    cached.clear()
    assert cached.nbytes == 0 and store.stats().objects == 1
    assert cached[3][1] == 3 and loads[3] == 2


def test_it_fills_up_to_max_bytes_among_workers_and_evicts_nothing(store):
    dataset, loads = counted(40)
    cached = CachedDataset(dataset, max_bytes="810KB", store=store)
    for _ in range(3):
        labels = [label for _, label in DataLoader(cached, None, shuffle=True, num_workers=2)]
        assert sorted(labels) == list(range(40))
    assert sorted(loads) == [1] * 10 + [3] * 30 and 800_000 < cached.nbytes <= 810_000
    assert CachedDataset(dataset, store=store).max_bytes == store.stats().capacity // 2


def test_a_hit_is_the_sample_and_the_transform_runs_after_it(store):
    cached = CachedDataset(Made(samples.nested), store=store)
    assert_same(cached[1], cached[1])
    zeros = Made(lambda _: torch.zeros(100_000))
    noisy = CachedDataset(zeros, transform=lambda pixels: pixels.add_(torch.rand(1)), store=store)
    seen = [float(noisy[0][0]) for _ in range(20)]
    assert len(set(seen)) == 20 and max(seen) < 1


def test_indexes_of_every_kind(store):
    asked = []
    cached = CachedDataset(Made(lambda index: asked.append(index) or repr(index)), store=store)
    keys = [1, "1", "a/\0" * 200, (1, "a"), ("1", "a"), -1]
    assert [cached[key] for key in keys * 2] == list(map(repr, keys * 2)) and asked == keys
    assert cached[np.int64(1)] == cached[torch.tensor(1)] == "1"
    assert [cached[key] for key in ([1], slice(1), torch.tensor([1]))][:2] == ["[1]", "slice(None, 1, None)"]
    assert len(asked) == len(keys) + 3
    assert list(CachedDataset([None, 5], store=store)) == [None, 5]


def test_errors_pass_through_and_are_not_kept(store):
    cached = CachedDataset(Made(samples.corrupt_at_3), store=store)
    for _ in range(2):
        with pytest.raises(samples.Corrupt) as raised:
            cached[3]
        assert raised.value.__context__ is None and cached.nbytes == 0


def test_an_unnamed_cache_goes_with_its_last_copy(store):
    cached = CachedDataset(Made(samples.image), store=store)
    assert len(list(DataLoader(cached, num_workers=2))) == 10
    twin, nbytes = pickle.loads(pickle.dumps(cached)), cached.nbytes
    del cached
    assert twin.nbytes == nbytes > 0 and store.stats().objects == 12
    del twin
    assert store.stats().used_bytes == 0


def test_one_that_is_kept_until_the_exit_goes_quietly(store):
    script = """
        import os, sys, torch, pyobjstore
        from pyobjstore.torch import CachedDataset

        os.dup2(1, 2)
        torch.kept = CachedDataset([1, 2], store=pyobjstore.Ref.from_token(sys.argv[1]).store)
        print(torch.kept[1])
    """
    ref = store.put(0)
    assert run_script(script, ref.token) == "2\n"
    assert store.stats().objects == 1


def test_that_of_a_killed_process_goes_when_the_next_is_made(store):
    def die_while_loading():
        list(CachedDataset(Made(samples.killed_at_5), store=store))

    assert in_processes(die_while_loading) == [-signal.SIGKILL] and store.stats().objects == 6
    CachedDataset([], store=store)
    assert store.stats().objects == 0


def test_a_sample_whose_loader_is_killed_is_loaded_by_the_next(store):
    parent = os.getpid()
    dataset = Made(lambda index: index if os.getpid() == parent else samples.killed_at_5(5))
    cached = CachedDataset(dataset, store=store)
    assert in_processes(lambda: cached[7]) == [-signal.SIGKILL]
    assert cached[7] == 7 and cached.nbytes


def test_bad_arguments_are_named(store):
    CachedDataset(range(3), "taken", store=store)
    for words, dataset, options in [
        ("3 samples, and this one has 4", range(4), {"name": "taken"}),
        ("can be indexed", samples.Stream(), {}),
        ("name must be", range(4), {"name": 3}),
        ("not a size", range(4), {"max_bytes": -1}),
        ("transform must be", range(4), {"transform": [abs]}),
    ]:
        with pytest.raises(pyobjstore.InvalidArgumentError, match=words):
            CachedDataset(dataset, store=store, **options)
