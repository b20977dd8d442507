import concurrent.futures

import numpy as np
import pytest

import pyobjstore
from tests.support import run_script

pytestmark = pytest.mark.gpu


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64", "bool", "complex64"])
@pytest.mark.parametrize("rows", [0, 3, 4096])
def test_cuda_tensors_come_back_on_their_device(torch, dtype, rows):
    whole = (torch.rand(rows, 512, device="cuda") * 9 - 1).to(getattr(torch, dtype))
    for original in (whole, whole.T, whole[::2, 5:9]):
        ref = pyobjstore.put(original)
        result = ref.get()
        assert (result.device, result.dtype) == (original.device, original.dtype)
        assert torch.equal(result, original)
        assert ref.nbytes < original.nbytes + 1024


def test_cuda_views_still_share_their_storage(torch):
    base = torch.zeros(100, 100, device="cuda")
    whole, column, on_cpu = pyobjstore.put([base, base[:, 3], base.cpu()]).get()
    column += 1
    assert (whole.sum(), base.sum(), on_cpu.device.type) == (100, 0, "cpu")


def test_a_cuda_module_trains_after_get(torch):
    original = torch.nn.LSTM(64, 64).cuda()
    inputs = torch.rand(5, 2, 64, device="cuda")
    ref = pyobjstore.put(original)
    model = ref.get()
    torch.testing.assert_close(model(inputs), original(inputs))
    model(inputs)[0].sum().backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    assert not torch.equal(model.weight_hh_l0, original.weight_hh_l0)
    assert torch.equal(ref.get().weight_hh_l0, original.weight_hh_l0)


READER = """
    import sys, pyobjstore
    try:
        tensor = pyobjstore.Ref.from_token(sys.argv[1]).get()
        print(tensor.device, tensor.sum().item())
    except pyobjstore.ResourceError as error:
        print(error)
"""


def test_another_process_gets_the_tensor_or_is_told_that_it_has_no_device(torch):
    ref = pyobjstore.put(torch.ones(10**6, device="cuda"))
    assert run_script(READER, ref.token) == "cuda:0 1000000.0\n"
    assert "sees 0 CUDA devices" in run_script(READER, ref.token, env={"CUDA_VISIBLE_DEVICES": ""})


@pytest.mark.parametrize("rows", [0, 3, 300_001])
def test_get_puts_arrays_and_nested_tensors_on_the_device(torch, store, rows):
    array = np.random.default_rng(0).random((rows, 3))
    tensor = torch.from_numpy(array)
    refs = [store.put(array), store.put(array.T), store.put({"whole": tensor, "column": tensor[:, 1]})]
    for _ in range(2):
        plain, transposed, nested = store.get(refs, device="cuda")
        for result in (plain, transposed.T, nested["whole"]):
            assert torch.equal(result, tensor.cuda())
            result += 1
        assert torch.equal(nested["column"], tensor[:, 1].cuda() + 1)
    del refs
    assert store.stats().used_bytes == 0


def test_a_module_moves_between_devices_at_get(torch):
    model = pyobjstore.put(torch.nn.Linear(1024, 1024)).get(device="cuda")
    assert model(torch.ones(1024, device="cuda")).is_cuda
    assert torch.equal(pyobjstore.put(model).get(device="cpu").weight, model.weight.cpu())


def test_locked_objects_leave_room_and_spilled_ones_still_arrive(torch, tmp_path):
    with pyobjstore.Store(capacity="64MiB", spill_dir=tmp_path) as store:
        refs = [store.put(np.full(1_000_003, n)) for n in range(20)]
        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            means = pool.map(lambda ref: ref.get(device="cuda").double().mean().round().item(), refs * 2)
        assert list(means) == [*range(20)] * 2
        assert store.stats().spilled_bytes
        store.check()
