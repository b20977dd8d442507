"""The TensorFlow ops."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import pyobjstore
from pyobjstore import ops
from tests.ops.conftest import CountingCompiler
from tests.support import fresh_env

pytestmark = pytest.mark.integration

DTYPES = ["float16", "float32", "float64", "bfloat16", "complex64", "complex128", "bool"]
DTYPES += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


@pytest.fixture(scope="module")
def tf():
    return pytest.importorskip("tensorflow")


@pytest.fixture(scope="module")
def loaded(tf, tmp_path_factory):
    from pyobjstore import tensorflow

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYOBJSTORE_OP_CACHE", str(tmp_path_factory.mktemp("cache")))
        tensorflow.load()
    return tensorflow


@pytest.fixture
def op(loaded):
    yield loaded
    for name in pyobjstore.names("tf/"):
        pyobjstore.delete(name)
    pyobjstore.check()


@pytest.fixture(params=["eager", "function"])
def run(request, tf):
    """Calls a function eagerly, or as a graph."""
    return lambda function: (
        tf.function(function, autograph=False) if request.param == "function" else function
    )()


@pytest.mark.parametrize("dtype", DTYPES)
def test_dtype_and_shape_survive_in_both_directions(tf, op, run, dtype):
    for shape in [(), (0, 3), (2, 3, 4)]:
        array = np.arange(np.prod(shape)).reshape(shape).astype(tf.as_dtype(dtype).as_numpy_dtype)
        pyobjstore.put(array, name="tf/in", replace=True)

        def copy():
            tensor = op.from_store("tf/in", dtype)
            op.to_store(tensor, "tf/out", replace=True)
            return tensor

        for result in (run(copy).numpy(), pyobjstore.get("tf/out")):
            assert (result.dtype, result.shape, result.tobytes()) == (array.dtype, shape, array.tobytes())


def test_strings_survive(tf, op, run):
    for value in (b"one\0", [[b"a\0", b""], ["é".encode(), b"\xff"]]):
        run(lambda value=value: op.to_store(tf.constant(value), "tf/text", replace=True))
        assert pyobjstore.get("tf/text").tolist() == value
        assert np.asarray(run(lambda: op.from_store("tf/text", tf.string)).numpy(), object).tolist() == value


def test_whatever_put_stored_as_numbers_can_be_read(tf, op, run):
    grid = np.arange(6, dtype="f4").reshape(2, 3)
    swapped = grid.astype(grid.dtype.newbyteorder())
    for value in (grid.T, grid[:, ::2], swapped, np.float32(2), tf.constant(grid), 1.5, [1, 2]):
        pyobjstore.put(value, name="tf/any", replace=True)
        assert run(lambda: op.from_store("tf/any", tf.float32)).numpy().tolist() == np.asarray(value).tolist()


def test_a_tensor_is_private_and_outlives_its_object(tf, op):
    before = pyobjstore.stats().used_bytes
    op.to_store(tf.ones(1 << 20), "tf/big")
    assert tf.function(lambda: op.from_store("tf/big", tf.float32) + 1)().numpy().min() == 2
    tensor = op.from_store("tf/big", tf.float32)
    op.delete("tf/big")
    assert float(tf.reduce_sum(tensor)) == 1 << 20
    del tensor
    assert pyobjstore.stats().used_bytes <= before


def test_a_graph_takes_names_as_tensors_and_knows_the_shape(tf, op):
    @tf.function(autograph=False)
    def round_trip(index):
        name = tf.strings.format("tf/{}", index)
        op.to_store(tf.fill([2, 3], index), name)
        tensor = op.from_store(name, tf.int32, [None, 3])
        assert tensor.shape.as_list() == [None, 3]
        return tensor

    assert [int(round_trip(tf.constant(index))[1, 2]) for index in range(3)] == [0, 1, 2]
    assert round_trip.experimental_get_tracing_count() == 1
    dataset = tf.data.Dataset.from_tensor_slices(["tf/2", "tf/0"]).map(
        lambda name: op.from_store(name, tf.int32)
    )
    assert [int(tensor[0, 0]) for tensor in dataset] == [2, 0]


@pytest.mark.parametrize("timeout", [60, None])
def test_from_store_waits_for_a_name(tf, op, run, timeout):
    threading.Timer(0.3, pyobjstore.put, [np.ones(2)], {"name": "tf/late"}).start()
    assert run(lambda: op.from_store("tf/late", tf.float64, timeout=timeout)).numpy().tolist() == [1, 1]


def test_more_graphs_can_wait_than_tensorflow_has_threads(tf, op):
    wait = tf.function(lambda: op.from_store("tf/go", tf.int32, timeout=60) + 1, autograph=False)
    wait = wait.get_concrete_function()
    count = os.cpu_count() + 2
    with ThreadPoolExecutor(count) as pool:
        results = [pool.submit(wait) for _ in range(count)]
        tf.function(lambda: op.to_store(1, "tf/go"), autograph=False)()
        assert [int(result.result()) for result in results] == [2] * count


def test_stored_tensors_are_constants_to_a_gradient_tape(tf, op, run):
    weight = tf.Variable(2.0)

    def gradient():
        with tf.GradientTape() as tape:
            loss = weight * op.from_store(op.to_store(weight * 3, "tf/factor"), tf.float32)
        return tape.gradient(loss, weight)

    assert float(run(gradient)) == 6


def test_errors_are_tensorflows(tf, op, run):
    pyobjstore.put(np.ones(2), name="tf/doubles")
    pyobjstore.put({}, name="tf/dict")
    errors = tf.errors
    for error, message, call in [
        (errors.NotFoundError, "tf/none", lambda: op.from_store("tf/none", tf.float32)),
        (errors.NotFoundError, "tf/none", lambda: op.delete("tf/none")),
        (
            errors.DeadlineExceededError,
            "tf/none.*0.1 s",
            lambda: op.from_store("tf/none", tf.float32, timeout=0.1),
        ),
        (errors.AlreadyExistsError, "tf/doubles", lambda: op.to_store(1.0, "tf/doubles")),
        (errors.AlreadyExistsError, "tf/doubles", lambda: op.to_store("text", "tf/doubles")),
        (
            errors.InvalidArgumentError,
            "float64 data, not float32",
            lambda: op.from_store("tf/doubles", tf.float32),
        ),
        (errors.InvalidArgumentError, "holds a dict", lambda: op.from_store("tf/dict", tf.float32)),
        (errors.InvalidArgumentError, "(?i)shape", lambda: op.from_store("tf/doubles", tf.float64, [3])),
        (errors.InvalidArgumentError, "timeout", lambda: op.from_store("tf/none", tf.float32, timeout=-1)),
        (errors.InvalidArgumentError, "255 bytes", lambda: op.to_store(1.0, "tf/" + "x" * 300)),
        (errors.InvalidArgumentError, "255 bytes", lambda: op.from_store("tf/\0", tf.float32, timeout=1)),
        (errors.InvalidArgumentError, "scalar", lambda: op.to_store(1.0, ["tf/a", "tf/b"])),
        (errors.InvalidArgumentError, "Invalid", lambda: op.to_store(1.0, b"tf/\xff")),
    ]:
        with pytest.raises(error, match=message):
            run(call)


def test_eight_workers_compile_the_op_once_and_match_one_process(tf, tmp_path):
    compiler = CountingCompiler(tmp_path, "c++")
    done = subprocess.run(
        [sys.executable, Path(__file__).parents[2] / "examples/tensorflow_sgd.py", "--workers", "8"],
        env=fresh_env(PYOBJSTORE_OP_CACHE=tmp_path / "cache", CXX=compiler.path),
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert done.returncode == 0, done.stderr
    assert "8 workers agree, and match one process" in done.stdout
    assert float(done.stdout.split()[-1]) < 0.1  # they have learned, too
    assert compiler.runs == 1
    assert [entry.state for entry in ops.list_cache(tmp_path / "cache")] == ["ready"]
