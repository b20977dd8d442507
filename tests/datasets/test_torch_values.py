import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pyobjstore
from tests.datasets.helpers import LARGE, copied_share, is_shared, round_trip
from tests.support import run_script

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def storage_address(tensor):
    return tensor.untyped_storage().data_ptr()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_dtype_is_shared_bit_for_bit(torch):
    dtypes = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    noise = torch.randint(0, 2, (LARGE,), dtype=torch.uint8)
    originals = [noise.clone().view(dtype) for dtype in dtypes if not str(dtype).startswith("torch.q")]
    assert torch.bfloat16 in dtypes
    for original in originals:
        result = round_trip(original)
        assert (type(result), result.dtype, result.shape) == (torch.Tensor, original.dtype, original.shape)
        assert is_shared(result)
        assert torch.equal(result.view(torch.uint8), noise)


@st.composite
def view_recipes(draw):
    index = tuple(
        slice(draw(st.integers(0, 5)), draw(st.integers(0, 7)), draw(st.integers(1, 3))) for _ in "ijk"
    )
    return index, draw(st.permutations(range(3))), draw(st.booleans()), draw(st.booleans())


@settings(max_examples=200)
@given(st.lists(view_recipes(), min_size=1, max_size=4))
def test_views_of_one_storage_alias_exactly_as_they_did(torch, recipes):
    base = torch.arange(6 * 6 * 6, dtype=torch.int32).reshape(6, 6, 6)
    originals, writable = [], []
    for index, axes, expand, narrow in recipes:
        view = (base.view(torch.int16) if narrow else base)[index].permute(axes)
        originals.append(view.expand(2, *view.shape) if expand else view)
        writable.append(0 if expand else ...)
    results = round_trip(originals)
    assert len({storage_address(result) for result in results}) == 1
    for number, part in enumerate(writable):
        originals[number][part] += 1000
        results[number][part] += 1000
        assert all(map(torch.equal, results, originals))


def test_a_small_view_does_not_drag_in_its_base(torch):
    base = torch.rand(1000, 1000)
    for views in (
        [base[500]],
        [base[:, 3]],
        [base[:, 3], base[:, 4]],
        [base[0], base[-1]],
        [base[::100, ::100].T],
        [base[:, :1].expand(1000, 1000)],
        [torch.nn.Parameter(base[7])],
    ):
        ref = pyobjstore.put(views)
        assert ref.nbytes < 10_000
        assert all(map(torch.equal, ref.get(), views))


def test_strides_and_flags_survive(torch):
    images = torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)
    conjugate = torch.rand(3, dtype=torch.cfloat).conj()
    tagged = torch.ones(2, requires_grad=True)
    tagged.note = "kept"
    originals = [images, conjugate, conjugate.imag, tagged, torch.tensor(2.5), torch.empty(0, 3)]
    results = round_trip(originals)
    assert all(map(torch.equal, results, originals))
    assert results[0].stride() == images.stride()
    assert (results[3].requires_grad, results[3].is_leaf, results[3].note) == (True, True, "kept")
    assert round_trip(torch.empty(3, device="meta")).is_meta


def test_a_subclass_keeps_its_type_and_attributes(torch):
    class Image(torch.Tensor):
        pass

    original = torch.rand(8, LARGE // 4).as_subclass(Image)[3]
    original.space = "rgb"
    ref = pyobjstore.put(original)
    result = ref.get()
    assert (type(result), result.space) == (Image, "rgb")
    assert torch.equal(result, original)
    assert is_shared(result)
    assert ref.nbytes < 1.1 * LARGE


@pytest.mark.filterwarnings("ignore")
def test_sparse_quantized_and_nested_tensors_are_shared(torch):
    dense = torch.rand(1024, 1024)
    for original in (dense.to_sparse(), dense.to_sparse_csr()):
        assert torch.equal(round_trip(original).to_dense(), dense)
        assert copied_share(original) < 0.01
    quantized = torch.quantize_per_tensor(dense, 0.1, 3, torch.quint8)
    assert torch.equal(round_trip(quantized), quantized)
    assert is_shared(round_trip(quantized))
    nested = torch.nested.nested_tensor([dense[0], dense[1, :5]])
    assert all(map(torch.equal, round_trip(nested).unbind(), nested.unbind()))


def test_a_storage_stays_its_tensors_storage(torch):
    tensor = torch.arange(10)
    storage, result = round_trip((tensor.untyped_storage(), tensor[2:4]))
    assert (storage.data_ptr(), storage.nbytes()) == (storage_address(result), 80)
    assert result.tolist() == [2, 3]


def tied_model(torch):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(512, 512), torch.nn.BatchNorm1d(512), torch.nn.Linear(512, 512)]
    layers[2].weight = layers[0].weight
    return torch.nn.Sequential(*layers)


def train(torch, model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.eye(8, 512)).square().mean().backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize("readonly", [False, True])
def test_a_fetched_module_trains_as_the_original_and_changes_nothing_for_others(torch, readonly):
    ref = pyobjstore.put(tied_model(torch))
    model = ref.get(readonly=readonly)
    assert type(model[0].weight) is torch.nn.Parameter
    assert model[0].weight is model[2].weight
    assert is_shared(model[0].weight)
    torch.testing.assert_close(train(torch, model), train(torch, tied_model(torch)))
    torch.testing.assert_close(ref.get().state_dict(), tied_model(torch).state_dict(), rtol=0, atol=0)


def test_a_state_dict_keeps_tied_weights_and_its_metadata(torch):
    original = tied_model(torch).state_dict()
    ref = pyobjstore.put(original)
    result = ref.get()
    assert storage_address(result["0.weight"]) == storage_address(result["2.weight"])
    assert result._metadata == original._metadata
    assert ref.nbytes < 1.1 * original["0.weight"].nbytes


def test_put_leaves_the_original_resizable_and_small_results_are_too(torch):
    original = torch.ones(3)
    assert round_trip(original).resize_(100)[:3].tolist() == [1, 1, 1]
    assert original.resize_(100).shape == (100,)


def test_a_tensor_whose_storage_was_freed_is_refused(torch):
    tensor = torch.ones(100)
    tensor.untyped_storage().resize_(0)
    with pytest.raises(pyobjstore.SerializationError, match="storage has been freed"):
        pyobjstore.put([tensor])


def test_rows_of_a_tensor_pack_without_their_base(torch):
    base = torch.rand(200, 500)
    rows = pyobjstore.PackedList(base)
    assert rows.nbytes < 1.5 * base.nbytes
    np.testing.assert_array_equal(rows[77], base[77])


def test_get_on_the_cpu_device_gives_private_tensors(torch):
    ref = pyobjstore.put(np.arange(LARGE).reshape(4, -1).T)
    tensor = pyobjstore.get(ref, device="cpu")
    assert torch.equal(tensor, torch.arange(LARGE).reshape(4, -1).T)
    tensor += 1
    assert ref.get()[0, 0] == 0
    value = round_trip({"small": torch.ones(2), "large": torch.ones(LARGE), "n": np.ones(1)}, device="cpu")
    assert (value["small"].tolist(), type(value["n"])) == ([1, 1], np.ndarray)
    assert is_shared(value["large"])


def test_get_refuses_a_device_or_dtype_that_cannot_be(torch):
    with pytest.raises(pyobjstore.ResourceError, match="CUDA devices"):
        round_trip(np.ones(1), device="cuda:99")
    with pytest.raises(pyobjstore.InvalidArgumentError, match="not a torch device"):
        round_trip(np.ones(1), device="gpu")
    with pytest.raises(pyobjstore.InvalidArgumentError, match="cannot become a tensor"):
        round_trip(np.array(["a"]), device="cpu")


def test_the_dataloader_example_runs(torch, request):
    example = request.config.rootpath / "examples" / "dataloader.py"
    assert "every sample was checked" in run_script(example.read_text(), "--samples", 600, timeout=200)
