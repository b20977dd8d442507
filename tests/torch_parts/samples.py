"""Datasets and collate functions that spawned workers can import, and an exact comparison of batches."""

import collections
import dataclasses
import os
import random
import signal
import time
from collections.abc import Mapping

import numpy as np
import torch
from torch.utils.data import IterableDataset, default_collate, get_worker_info

Pair = collections.namedtuple("Pair", "left right")
LARGE = (2, 256, 256)  # of float32: a single one is collated into a block


class Tagged(torch.Tensor):
    pass


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, torch.Tensor):
        assert (ours.dtype, ours.layout, ours.requires_grad) == (
            theirs.dtype,
            theirs.layout,
            theirs.requires_grad,
        )
        assert ours.is_sparse or ours.stride() == theirs.stride()
        assert torch.equal(ours.to_dense(), theirs.to_dense())
    elif isinstance(ours, np.ndarray):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    elif isinstance(ours, Mapping):
        assert_same(list(ours.items()), list(theirs.items()))
    elif dataclasses.is_dataclass(ours):
        assert_same(vars(ours), vars(theirs))
    elif isinstance(ours, (list, tuple)):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert ours == theirs


class Made:
    """Sample `i` is `make(i)`."""

    def __init__(self, make, length=10):
        self.make, self.length = make, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


def nested(index):
    worker = get_worker_info()
    return {
        "image": torch.rand(LARGE),
        "array": np.random.rand(*LARGE),
        "strided": torch.rand(LARGE).permute(2, 1, 0),
        "mixed": torch.full(LARGE, index, dtype=torch.int32 if index % 2 else torch.int64),
        "half": torch.rand(LARGE).bfloat16(),
        "subclass": torch.rand(LARGE).as_subclass(Tagged),
        "small": Pair(torch.rand(3) > 0.5, [np.float32(index), torch.empty(0, 2), torch.tensor(index)]),
        "plain": collections.OrderedDict(index=index, text=f"n{index}", chance=random.random()),
        "worker": (worker.id, worker.seed, worker.num_workers) if worker else (),
    }


def image(index):
    return torch.full(LARGE, float(index)), index


@dataclasses.dataclass
class Batch:
    images: torch.Tensor
    rest: dict


def collate_and_change(samples):
    images, labels = default_collate(samples)
    images.mul_(2)[0] = -1
    default_collate(samples)  # thrown away
    rest = {
        "view": images[:, 1, ::2],
        "bits": images.view(torch.int32),
        "again": images,
        "own": torch.stack([pixels for pixels, _ in samples]),
        "array": default_collate(samples)[0].numpy(),
        "leaf": default_collate(samples)[0].requires_grad_(),
        "sparse": labels.to_sparse(),
    }
    return Batch(images, rest)


class Stream(IterableDataset):
    """The workers have different numbers of samples."""

    def __iter__(self):
        for index in range(3 + 4 * get_worker_info().id):
            yield torch.rand(LARGE), index


def seed_again(worker_id):
    random.seed(worker_id)


class Corrupt(Exception):
    pass


def corrupt_at_3(index):
    if index == 3:
        raise Corrupt("sample 3")
    return image(index)


def killed_at_5(index):
    if index == 5:
        os.kill(os.getpid(), signal.SIGKILL)
    return image(index)


def slow(index):
    time.sleep(0.5)
    return index


class Holdings:
    """Has what a dataset may bring to a spawned worker, and reports on it from there."""

    def __init__(self, context, shared_array, cached):
        self.array = np.arange(2_000_000)
        self.tensor = torch.arange(2_000_000)
        self.row = self.tensor[5:]
        self.many = [torch.tensor([index]) for index in range(300)]
        self.flags = torch.zeros(4).share_memory_()
        self.count = context.Value("i")
        self.shared_array, self.cached = shared_array, cached

    def __len__(self):
        return 4

    def __getitem__(self, index):
        with self.count.get_lock():
            self.count.value += 1
        self.flags[index] = self.shared_array[index] = self.cached[index]
        self.array[index] = -1
        files = [file_at(address) for address in (self.array.ctypes.data, self.tensor.data_ptr())]
        row_starts_at = self.row.data_ptr() - self.tensor.data_ptr()
        return *files, int(self.array[100] + self.row[0] + self.many[299]), row_starts_at


def file_at(address):
    """The file that is mapped at an address, and the offset in it."""
    with open("/proc/self/maps") as maps:
        for span, _, offset, _, _, *path in map(str.split, maps):
            start, end = (int(edge, 16) for edge in span.split("-"))
            if start <= address < end:
                return f"{' '.join(path)} at {int(offset, 16) + address - start}"
