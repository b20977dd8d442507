"""Values of other libraries borrow what lies in the store, and come back without a copy."""

import numpy as np
import pytest

import pyobjstore
from tests.support import run_script

pytestmark = pytest.mark.integration
ROWS = 1 << 18


def put_adding(store, value, most):
    before = store.stats().used_bytes
    ref = store.put(value)
    assert store.stats().used_bytes - before <= most + (64 << 10)
    return ref


def test_pandas_frames_borrow_born_and_fetched_columns(store):
    import pandas as pd

    with pyobjstore.allocating(store):
        frame = pd.DataFrame({"x": np.arange(ROWS), "y": np.ones(ROWS), "z": np.zeros(ROWS)})
    fetched = put_adding(store, frame, 0).get()
    fetched.loc[ROWS // 2, "x"] = -1
    assert put_adding(store, fetched, 8 * ROWS).get().equals(fetched) and frame["x"].min() == 0


def test_arrow_and_polars_tables_borrow(store):
    import polars as pl
    import pyarrow as pa

    table = pa.table({"x": np.arange(ROWS), "text": [None if n % 9 else str(n) for n in range(ROWS)]})
    assert put_adding(store, store.put(table).get(), 0).get().equals(table)
    frame = pl.DataFrame({"x": np.arange(ROWS)})
    assert put_adding(store, store.put(frame).get(), 0).get().equals(frame)


def test_a_model_borrows_its_frozen_layers_and_keeps_tied_and_viewed_storages(store):
    import torch

    model = torch.nn.Sequential(*(torch.nn.Linear(512, size, bias=False) for size in (512, 512, 512, 64)))
    model[1].weight = model[0].weight
    model = store.put(model).get()
    model[:3].requires_grad_(False)
    model(torch.ones(512)).sum().backward()
    torch.optim.SGD(model[3].parameters(), lr=1).step()
    ref = put_adding(store, model, 4 * 512 * 64)
    for copy in (ref.get(), ref.get(device="cpu"), pyobjstore.deserialize(ref.frame())):
        assert copy[0].weight is copy[1].weight and torch.equal(copy(torch.ones(512)), model(torch.ones(512)))

    with pyobjstore.allocating(store):
        base = torch.from_numpy(np.arange(4 * ROWS))
    whole, row = put_adding(store, [base, base[5:9]], 0).get()
    base.zero_()
    row += 1
    assert whole[4:10].tolist() == [4, 6, 7, 8, 9, 9]
    first, last = store.put([whole[:ROWS], whole[-ROWS:]]).get()
    assert torch.equal(first, whole[:ROWS]) and torch.equal(last, whole[-ROWS:])


def test_many_small_tensors_come_back_without_a_copy(store):
    import torch

    images = [torch.full((3, 32, 32), n % 256, dtype=torch.uint8).permute(1, 2, 0) for n in range(5000)]
    ref = store.put(images)
    fetched = ref.get()
    assert all(store._locate(image.permute(2, 0, 1).numpy()) for image in fetched[::100])
    assert all(a.stride() == b.stride() and torch.equal(a, b) for a, b in zip(images, fetched, strict=True))
    fetched[7] += 1
    assert fetched[8].max() == 8 and ref.get()[7].max() == 7


JAX = """
import numpy as np
import pyobjstore
import jax
import jax.numpy as jnp
import optax
from flax import linen, nnx
from flax.training.train_state import TrainState

store, ROWS = pyobjstore.Store(), 1 << 18

def is_in_the_store(array):
    return store._locate(np.asarray(array)) is not None

arrays = [jnp.arange(ROWS, dtype=dtype) for dtype in (jnp.float32, jnp.bfloat16, jnp.int32)]
*fetched, weak, key = store.put([*arrays, jnp.asarray(1.0), jax.random.key(3)]).get()
assert all(isinstance(array, jax.Array) and is_in_the_store(array) for array in fetched)
assert all(a.dtype == b.dtype and (a == b).all() for a, b in zip(arrays, fetched, strict=True))
assert weak.weak_type and key == jax.random.key(3)
before, ref = store.stats().used_bytes, store.put(fetched)
assert store.stats().used_bytes - before < ROWS
assert jax.jit(lambda x: x + 1, donate_argnums=0)(fetched[0])[0] == 1 and ref.get()[0][0] == 0

layer = linen.Dense(512)
params = layer.init(key, jnp.ones(512))["params"]
state = store.put(TrainState.create(apply_fn=layer.apply, params=params, tx=optax.adam(0.1))).get()
assert is_in_the_store(state.params["kernel"]) and is_in_the_store(state.opt_state[0].mu["kernel"])
assert state.apply_gradients(grads=params).step == 1
weights = store.put(nnx.state(nnx.Linear(512, 512, rngs=nnx.Rngs(0)))).get()
assert all(map(is_in_the_store, jax.tree.leaves(weights)))
"""


def test_jax_arrays_and_flax_states_come_back_without_a_copy():
    run_script(JAX, timeout=120)  # JAX's threads would make later forks of this process unsafe
