"""Times get(ref, device="cuda") against other ways to a GPU: python -m benchmarks.device_copy"""

import statistics

import torch

import pyobjstore
from benchmarks.measure import GIB, MIB, random_array, timed


def speeds(nbytes):
    tensor = torch.from_numpy(random_array(nbytes))
    pinned, ref = tensor.pin_memory(), pyobjstore.put(tensor)
    unused = [pyobjstore.put(tensor) for _ in range(5)]
    remaining = iter(unused)
    assert torch.equal(ref.get(device="cuda"), pinned.cuda())
    ways = {
        "first get": lambda: next(remaining).get(device="cuda"),
        "later gets": lambda: ref.get(device="cuda"),
        "get().to()": lambda: ref.get().to("cuda"),
        "pinned tensor": lambda: pinned.to("cuda"),
    }
    return {name: round(nbytes / statistics.median(timed(way)) / 1e9, 1) for name, way in ways.items()}


if __name__ == "__main__":
    print(f"GB/s to {torch.cuda.get_device_name()}")
    for size in (2 * MIB, 16 * MIB, 256 * MIB, GIB):
        print(f"{size // MIB} MiB", speeds(size))
