"""The values in released/, one for each function that a stored pickle can name.

`python -m tests.datasets.released_values` writes the files for the installed version. A new format gets
a new folder; the old ones stay as they are.
"""

import datetime
import decimal
import functools
import gzip
import pickle
from pathlib import Path

import numpy as np
import pyarrow as pa

import pyobjstore

RELEASED = Path(__file__).with_name("released")


class WithUnit(np.ndarray):
    pass


class Blob:
    def __reduce_ex__(self, protocol):
        return bytes, (pickle.PickleBuffer(b"out of band"),)


class Wrapper:
    def __init__(self, data):
        self.data = data


def bare():
    grid = np.arange(12.0).reshape(3, 4)
    arrays = [grid, grid.T, grid[::-1, ::2], grid.astype("M8[s]"), np.ones(2, "i4,f4"), np.array(["é"])]
    return [*arrays, None, 7, 1.5, "é", b"\0", {"a": (1, [2, {3}])}, "long" * 20_000, list(range(2000))]


def numpy():
    grid = np.arange(24).reshape(2, 3, 4)
    with_unit = grid.view(WithUnit)
    with_unit.unit = "m"
    return [
        *bare()[:6],
        grid.transpose(1, 2, 0),
        np.zeros((0, 2), ">f4"),
        np.ma.masked_array([1, 2, 3], [0, 1, 0], fill_value=-7),
        with_unit,
        memoryview(b"abc"),
        memoryview(np.arange(3, dtype=">i4")),
    ]


def arrow():
    numbers, text = pa.array([1, None, 3, 4]), pa.array(["a", None, "longer than a view can hold", ""])
    codes = pa.array([0, 1, 0, 1], "int8")
    table = pa.table(
        {
            "numbers": numbers,
            "null": pa.nulls(4),
            "flag": [True, None, False, True],
            "text": text,
            "view": text.cast(pa.string_view()),
            "list": [[1], None, [2, 3], []],
            "list view": pa.array([[1], None, [2, 3], []], pa.list_view(pa.int8())),
            "fixed": pa.FixedSizeListArray.from_arrays(numbers, 1),
            "struct": pa.StructArray.from_arrays([numbers, text], ["n", "t"]),
            "map": pa.array([[(1, 2)]] * 4, pa.map_(pa.int8(), pa.int8(), keys_sorted=True)),
            "dictionary": text.dictionary_encode(),
            "sparse": pa.UnionArray.from_sparse(codes, [numbers, text]),
            "dense": pa.UnionArray.from_dense(codes, pa.array([0, 0, 1, 2], "int32"), [numbers, text]),
            "runs": pa.RunEndEncodedArray.from_arrays([1, 4], [7, 8]),
            "decimal": [decimal.Decimal("1.5")] * 4,
            "tensors": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((4, 2, 2), np.int8)),
        },
        metadata={"source": "test"},
    )
    tensor = pa.Tensor.from_numpy(np.eye(3, 2), ["a", "b"])
    return [
        *(table, table[1:], table.to_batches()[0], table.select([]), table["text"], numbers[:0]),
        *(tensor, pa.SparseCOOTensor.from_tensor(tensor), pa.py_buffer(b"abc")),
        pa.scalar(datetime.time(1, 2), pa.time64("ns")),
    ]


def containers():
    pyobjstore.register_type(Wrapper, lambda wrapper: wrapper.data, Wrapper)
    child, out = pyobjstore.put(np.arange(3)), pyobjstore.SharedArray(2)
    out[0] = 5
    in_script = type("Settings", (), {"__module__": "__main__", "rate": 0.5})()
    in_script.weights = np.arange(3)
    return {
        "refs": [child, pyobjstore.put({"inner": child})],
        "shared array": out,
        "packed": pyobjstore.PackedList(["é", b"b", {1: 2}, np.arange(2), [child], np.ones(1 << 17)]),
        "stream": pa.table({"n": range(5)}).to_reader(max_chunksize=2),
        "out of band": Blob(),
        "registered": Wrapper(np.arange(2)),
        "instance": in_script,
        "shared function": pyobjstore.share(max, pyobjstore.put(4), 3),
    }


def code():
    """Bytecode, which only Python 3.11 can run."""
    weights = np.arange(4)

    class Model:
        @functools.cached_property
        def size(self):
            return len(weights)

    return Model(), functools.cache(lambda x: 2 * x), pyobjstore.share(lambda x: weights[x] + 1)


def pandas():
    import pandas as pd

    frame = pd.DataFrame(
        {
            "float": [0.5, 1.5],
            "zoned": pd.date_range("2020", periods=2, tz="UTC"),
            "nullable": pd.array([1, None]),
            "category": pd.Categorical(["b", "a"]),
            "text": pd.array(["a", None], "string[pyarrow]"),
        }
    )
    return [frame, frame["float"], frame.set_axis(pd.interval_range(0, 2))]


def polars():
    import polars as pl

    rows = 40_000  # smaller columns are left to polars' own pickle
    frame = pl.DataFrame(
        {
            "sorted": pl.Series(np.zeros(rows)).sort(),
            "enum": pl.Series(["b"] * rows, dtype=pl.Enum(["a", "b"])),
            "category": pl.Series(["b"] * rows, dtype=pl.Categorical),
            "wide": pl.Series([1] * rows, dtype=pl.Int128),
            "list": [["a"]] * rows,
        }
    )
    return [frame, frame[:2, :2], pl.Series("objects", [{"a": 1}], dtype=pl.Object)]


def torch():
    import torch

    base = torch.arange(2400.0).reshape(40, 60)
    tensors = [base, base[3], base.clone()[::2, 1], base[:2].bfloat16(), torch.tensor([1j]).conj()]
    others = [torch.nn.Parameter(torch.ones(2)), torch.eye(2).to_sparse(), torch.empty(0)]
    return [*tensors, *others, torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8)]


if __name__ == "__main__":
    from tests.datasets import released_values as named  # so that the classes above go by name

    folder = RELEASED / pyobjstore.__version__
    folder.mkdir(parents=True)
    for name in ("bare", "numpy", "arrow", "containers", "code", "pandas", "polars", "torch"):
        value = getattr(named, name)()
        ref = pyobjstore.put(list(map(pyobjstore.put, value)) if name == "bare" else value)
        with gzip.open(folder / f"{name}.pos.gz", "wb") as stream:
            pyobjstore.save(ref, stream)
