"""Feeds a torch DataLoader from the store: the workers read one copy of the data, however many they are.

python examples/dataloader.py [--samples N] [--workers N]
"""

import argparse
import pickle
import time

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

import pyobjstore
from pyobjstore.limits import format_size

CLASSES = 10
IMAGE_SHAPE = (3, 32, 32)


class StoredImages(Dataset):
    """Holds only handles, so it reaches each worker in a few hundred bytes with any start method."""

    def __init__(self, images, annotations):
        self.images = images
        self.annotations = annotations
        self.visits = pyobjstore.SharedArray(len(annotations), "int32")
        self._pixels = None

    def __getstate__(self):
        return {**vars(self), "_pixels": None}

    def __len__(self):
        return len(self.annotations)

    def __getitem__(self, index):
        if self._pixels is None:
            self._pixels = torch.from_numpy(self.images.get())  # a mapping, not a copy
        self.visits.array[index] += 1
        return self._pixels[index] / 255, self.annotations[index]["label"]


def make_dataset(samples):
    """Noise, with a bright row whose position is the label."""
    generator = np.random.default_rng(0)
    labels = generator.integers(CLASSES, size=samples).tolist()
    with pyobjstore.create((samples, *IMAGE_SHAPE), "uint8") as draft:
        for image, label in zip(draft.array, labels, strict=True):
            image[:] = generator.integers(128, size=IMAGE_SHAPE, dtype=np.uint8)
            image[:, label] = 255
    annotations = ({"path": f"images/{index:08}.png", "label": label} for index, label in enumerate(labels))
    return StoredImages(draft.ref, pyobjstore.PackedList(annotations))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=50_000)
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()

    dataset = make_dataset(options.samples)
    pickled = pickle.dumps(dataset)
    dataset = pickle.loads(pickled)
    print(f"{format_size(dataset.images.nbytes)} of images; the dataset pickles to {len(pickled)} bytes")

    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(np.prod(IMAGE_SHAPE), CLASSES))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    start = time.perf_counter()
    for images, labels in DataLoader(dataset, batch_size=100, shuffle=True, num_workers=options.workers):
        assert torch.equal(images[:, 0, :, 0].argmax(dim=1), labels)
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
    print(f"one epoch took {time.perf_counter() - start:.1f} s, and ended with a loss of {loss.item():.3f}")

    assert (dataset.visits.array == 1).all()
    print("every sample was checked, and was read exactly once")


if __name__ == "__main__":
    main()
