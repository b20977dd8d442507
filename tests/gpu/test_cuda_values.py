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
