"""Files that released versions wrote must load whole, for ever."""

import gzip
import sys

import numpy as np
import pytest

import pyobjstore
from tests.datasets import released_values


@pytest.fixture(params=sorted(released_values.RELEASED.iterdir()), ids=lambda folder: folder.name)
def released(request, tmp_path):
    def load(name):
        (tmp_path / name).write_bytes(gzip.decompress((request.param / f"{name}.pos.gz").read_bytes()))
        return pyobjstore.load(tmp_path / name).get()

    return load


def pairs(loaded, expected):
    assert list(map(type, loaded)) == list(map(type, expected))
    return zip(loaded, expected, strict=True)


def assert_same(loaded, expected):
    for result, original in pairs(loaded, expected):
        if isinstance(original, (np.ndarray, memoryview)):
            assert np.asarray(result).dtype == np.asarray(original).dtype
            assert np.asanyarray(result).tolist() == np.asanyarray(original).tolist()
        else:
            assert result == original


def test_bare_arrays_and_plain_values_load(released):
    assert_same(pyobjstore.get(released("bare")), released_values.bare())


def test_numpy_values_load(released):
    loaded = released("numpy")
    assert_same(loaded, released_values.numpy())
    assert (loaded[8].fill_value, loaded[9].unit) == (-7, "m")


def test_arrow_values_load(released):
    loaded = released("arrow")
    assert all(result.equals(original) for result, original in pairs(loaded, released_values.arrow()))
    assert loaded[0].schema.metadata == {b"source": b"test"}


def test_refs_containers_and_instances_load(released):
    loaded = released("containers")
    child, parent = loaded["refs"]
    assert (child.get().tolist(), parent.get()) == ([0, 1, 2], {"inner": child})
    assert loaded["shared array"].array.tolist() == [5, 0]
    assert_same(list(loaded["packed"]), ["é", b"b", {1: 2}, np.arange(2), [child], np.ones(1 << 17)])
    assert loaded["stream"].to_pydict() == {"n": [0, 1, 2, 3, 4]}
    assert loaded["out of band"] == b"out of band"
    assert loaded["registered"].data.tolist() == [0, 1]
    assert (loaded["instance"].rate, loaded["instance"].weights.tolist()) == (0.5, [0, 1, 2])
    assert loaded["shared function"](2) == 4


if sys.version_info[:2] == (3, 11):

    def test_functions_and_methods_load_in_the_python_that_compiled_them(released):
        model, double, shared = released("code")
        assert (model.size, double(4), shared(2)) == (4, 8, 3)


@pytest.mark.integration
def test_pandas_values_load(released):
    pytest.importorskip("pandas")
    assert all(
        result.equals(original) for result, original in pairs(released("pandas"), released_values.pandas())
    )


@pytest.mark.integration
def test_polars_values_load(released):
    pytest.importorskip("polars")
    *frames, objects = released("polars")
    for result, original in pairs(frames, released_values.polars()[:-1]):
        assert result.schema == original.schema
        assert result.equals(original)
    assert objects.to_list() == [{"a": 1}]


@pytest.mark.integration
def test_torch_values_load(released):
    torch = pytest.importorskip("torch")
    loaded = released("torch")
    for result, original in pairs(loaded, released_values.torch()):
        torch.testing.assert_close(result, original, rtol=0, atol=0)
    assert loaded[1].data_ptr() == loaded[0][3].data_ptr()
