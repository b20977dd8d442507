"""Two ranks train a small network on JPEG files for three epochs."""

import time
from pathlib import Path

import numpy as np

RANKS, EPOCHS, CLASSES, SIDE = 2, 3, 10, 96


def write_images(folder, count):
    """500 by 375 pixels, ImageNet's commonest size: smooth shapes with some grain."""
    from PIL import Image

    random = np.random.default_rng(0)
    grain = random.integers(32, size=(375, 500, 3), dtype="uint8")
    for number in range(count):
        shapes = random.integers(128, size=(12, 16, 3), dtype="uint8") + 10 * (number % CLASSES)
        pixels = np.asarray(Image.fromarray(shapes).resize((500, 375), Image.BILINEAR)) + grain
        Image.fromarray(pixels).save(Path(folder, f"{number:06}.jpg"), quality=90)


class Decoded:
    def __init__(self, folder):
        self.paths = sorted(Path(folder).glob("*.jpg"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        from PIL import Image

        return np.array(Image.open(self.paths[index]).resize((SIDE, SIDE), Image.BILINEAR)), index % CLASSES


class Augmented:
    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return augment(self.samples[index])


def augment(sample):
    import torch

    pixels, label = sample
    image = torch.from_numpy(pixels).permute(2, 0, 1)
    return (image.flip(2) if torch.rand(()) < 0.5 else image) / 255, label


def decoded_to_a_file(images, path, rank):
    """What a careful user does without a cache: the ranks fill one mapped array before they train."""
    import torch

    if rank == 0:
        np.lib.format.open_memmap(path, "w+", "uint8", (len(images), SIDE, SIDE, 3))
    torch.distributed.barrier()
    pixels = np.asarray(np.load(path, mmap_mode="r+"))
    for index in range(rank, len(images), RANKS):
        pixels[index] = images[index][0]
    torch.distributed.barrier()
    return [(image, index % CLASSES) for index, image in enumerate(pixels)]


def train(rank, way, folder, scratch, answers):
    import torch
    from torch import nn

    torch.set_num_threads(1)
    torch.manual_seed(0)
    torch.distributed.init_process_group("gloo", f"file://{scratch}/ranks", rank=rank, world_size=RANKS)
    layers = [nn.Conv2d(3, 16, 4, 4), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU(), nn.Flatten()]
    layers += [nn.Linear(32 * 11 * 11, 256), nn.ReLU(), nn.Linear(256, CLASSES)]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    start, loader_class = time.perf_counter(), torch.utils.data.DataLoader
    if way == "pyobjstore":
        from pyobjstore.torch import CachedDataset, DataLoader, allreduce_hook

        dataset, loader_class = CachedDataset(Decoded(folder), name="images", transform=augment), DataLoader
        model.register_comm_hook(None, allreduce_hook)
    elif way == "torch, decoded first":
        dataset = Augmented(decoded_to_a_file(Decoded(folder), f"{scratch}/pixels.npy", rank))
    else:
        dataset = Augmented(Decoded(folder))
    sampler = torch.utils.data.DistributedSampler(dataset)
    loader = loader_class(dataset, batch_size=64, sampler=sampler, num_workers=1, persistent_workers=True)
    losses = []
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        for images, labels in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
        losses.append(loss.item())
    if rank == 0:
        answers.put({"seconds": time.perf_counter() - start, "losses": losses})
    torch.distributed.destroy_process_group()


def run(way, folder, scratch):
    import multiprocessing

    import torch

    answers = multiprocessing.get_context("fork").SimpleQueue()
    torch.multiprocessing.start_processes(train, (way, folder, scratch, answers), RANKS, start_method="fork")
    return answers.get()
