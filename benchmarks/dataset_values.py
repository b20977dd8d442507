"""The values that test_datasets.py measures: how to make each at a size, and how to read its pages."""

from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple

import numpy as np

from benchmarks.measure import random_array, read_each_page

COLUMNS = 8
TEXT_BYTES = 60


class Kind(NamedTuple):
    package: str
    make: Callable  # (the package, nbytes) -> value
    read: Callable  # value -> a checksum
    contiguous: bool = True


def read_array(array):
    return read_each_page(np.ascontiguousarray(array.T if array.flags.f_contiguous else array))


def read_columns(table):
    return sum(read_array(np.asarray(table[name])) for name in map(str, range(COLUMNS)))


def read_tensors(tensors):
    uint8 = import_module("torch").uint8
    return sum(read_array(tensor.detach().contiguous().view(uint8).numpy()) for tensor in tensors)


def read_text(column):
    """Libraries cut text into buffers differently, so the checksum is its last string."""
    column = import_module("pyarrow").chunked_array(column)
    for chunk in column.chunks:
        for buffer in filter(None, chunk.buffers()):
            read_each_page(np.frombuffer(buffer, np.uint8))
    return column[-1].as_py()


def columns(nbytes):
    return {str(index): random_array(nbytes // COLUMNS, index) for index in range(COLUMNS)}


def text(nbytes, overhead=4):
    pa = import_module("pyarrow")
    rows = nbytes // (TEXT_BYTES + overhead)
    letters = random_array(nbytes).view(np.uint8)[: rows * TEXT_BYTES] & 15 | 64
    offsets = np.arange(rows + 1, dtype=np.int32) * TEXT_BYTES
    return pa.StringArray.from_buffers(rows, pa.py_buffer(offsets), pa.py_buffer(letters))


def masked(np, nbytes):
    data = random_array(nbytes // 9 * 8)
    return np.ma.masked_array(data, data < 0.1)


def sparse_matrix(sparse, nbytes):
    rows = nbytes // (64 * 12)
    indices = np.tile(np.arange(64, dtype=np.int32), rows)
    return sparse.csr_array((random_array(rows * 512), indices, np.arange(rows + 1, dtype=np.int32) * 64))


def tensor(torch, nbytes, dtype="float32"):
    return torch.from_numpy(random_array(nbytes)).view(getattr(torch, dtype))


def module(torch, nbytes):
    width = int((nbytes / 16) ** 0.5)
    return torch.nn.Sequential(*(torch.nn.Linear(width, width, bias=False) for _ in range(4)))


def neighbours(sklearn, nbytes):
    return sklearn.NearestNeighbors(algorithm="brute").fit(random_array(nbytes).reshape(-1, 512))


SHARED = {
    "numpy": {
        "plain array": Kind("numpy", lambda _, n: random_array(n), read_array),
        "array in a dict": Kind("numpy", lambda _, n: {"x": random_array(n)}, lambda d: read_array(d["x"])),
        "datetime64 array": Kind("numpy", lambda _, n: random_array(n).view("M8[ns]"), read_array),
        "record array": Kind(
            "numpy", lambda _, n: random_array(n).view("i4,f4").view(np.recarray), read_array
        ),
        "masked array": Kind("numpy", masked, lambda array: read_array(array.data) + read_array(array.mask)),
        "memoryview": Kind("numpy", lambda _, n: random_array(n).data, lambda v: read_array(np.asarray(v))),
    },
    "strided": {
        "flipped array": Kind("numpy", lambda _, n: random_array(n)[::-1], read_array, False),
        "block of columns": Kind(
            "numpy", lambda _, n: random_array(2 * n).reshape(-1, 256)[:, :128], read_array, False
        ),
        "strided tensor": Kind(
            "torch", lambda t, n: tensor(t, 2 * n)[::2], lambda t: read_tensors([t]), False
        ),
    },
    "tables": {
        "Arrow table": Kind("pyarrow", lambda pa, n: pa.table(columns(n)), read_columns),
        "Arrow slice": Kind("pyarrow", lambda pa, n: pa.table(columns(2 * n))[n // 64 :], read_columns),
        "Arrow strings": Kind("pyarrow", lambda pa, n: pa.chunked_array([text(n)]), read_text),
        "pandas frame": Kind(
            "pandas", lambda pd, n: pd.DataFrame(columns(n)), lambda f: read_array(f.values)
        ),
        "pandas strings": Kind(
            "pandas",
            lambda pd, n: pd.Series(text(n, 8), dtype="string[pyarrow]"),
            lambda s: read_text(s.array.__arrow_array__()),
        ),
    },
    "frames": {
        "polars frame": Kind("polars", lambda pl, n: pl.DataFrame(columns(n)), read_columns),
        "polars strings": Kind("polars", lambda pl, n: pl.Series(text(n, 16)), read_text),
        "scipy CSR matrix": Kind(
            "scipy.sparse", sparse_matrix, lambda m: read_array(m.data) + read_array(m.indices)
        ),
        "scikit-learn neighbours": Kind("sklearn.neighbors", neighbours, lambda m: read_array(m._fit_X)),
    },
    "torch": {
        "float32 tensor": Kind("torch", tensor, lambda t: read_tensors([t])),
        "bfloat16 tensor": Kind("torch", lambda t, n: tensor(t, n, "bfloat16"), lambda t: read_tensors([t])),
        "torch module": Kind("torch", module, lambda m: read_tensors(m.parameters())),
    },
}


def strings(nbytes):
    return [f"{row:0{TEXT_BYTES}}" for row in range(nbytes // (TEXT_BYTES + 4))]


def wide(nbytes=800):
    return {str(index): random_array(nbytes, index) for index in range(1000)}


# Compared with pickle: label -> (package, function of the package).
COPIED = {
    f"{label}, {size >> 20} MiB": ("numpy", lambda _, make=make, size=size: make(size))
    for label, make in {
        "bytes": lambda n: random_array(n).tobytes(),
        "object array": lambda n: np.array(strings(n), object),
        "StringDType array": lambda n: np.array(strings(n), "T"),
    }.items()
    for size in (1 << 20, 256 << 20)
}
MANY_PARTS = {
    "dict of 10,000 arrays": ("numpy", lambda _: {str(key): random_array(800, key) for key in range(10_000)}),
    "list of a million ints": ("numpy", lambda _: list(range(10**6))),
    "100,000 small objects": ("argparse", lambda m: [m.Namespace(x=n, y=str(n)) for n in range(10**5)]),
    "1,000-column pandas frame": ("pandas", lambda pd: pd.DataFrame(wide(8000))),
    "1,000-column pandas frame, a block each": ("pandas", lambda pd: pd.DataFrame(wide(8000), copy=False)),
    "1,000-column polars frame": ("polars", lambda pl: pl.DataFrame(wide(8000))),
    "1,000-column Arrow table": ("pyarrow", lambda pa: pa.table(wide(8000))),
    "dict of 1,000 tensors": ("torch", lambda t: {key: t.from_numpy(each) for key, each in wide().items()}),
}
