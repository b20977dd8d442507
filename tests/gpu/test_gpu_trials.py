"""Trials on a real GPU, with torch. They need its memory to themselves."""

import os

import pytest

from pyobjstore import ResourceError, trials
from pyobjstore.trials._engines.gpus import usable_devices
from tests.trials.helpers import column, meet, numbered, process_identity, statuses

pytestmark = pytest.mark.gpu
GIB = 1 << 30


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_detection_agrees_with_cuda(torch, tmp_path):
    count = torch.cuda.device_count()
    assert len(usable_devices()) == count > 0
    with pytest.raises(ResourceError, match=f"gpu={count + 1}.* has .*gpu={count}"):
        trials.run(lambda config: None, [{}], resources={"gpu": count + 1}, directory=tmp_path)


def test_a_trial_that_asks_for_no_gpu_sees_none_and_is_told(torch, tmp_path):
    results = trials.run(lambda config: {"cuda": torch.cuda.is_available()}, [{}], directory=tmp_path)
    assert column(results, "cuda") == [False]
    assert "ask for none" in results.warnings[0]


def test_three_trials_of_a_third_train_on_one_gpu_at_once(torch, tmp_path):
    def train(config, x):
        x = x.cuda()
        model = torch.nn.Linear(8, 1).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        meet(tmp_path, 3)
        for _ in range(100):
            optimizer.zero_grad()
            loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
            loss.backward()
            optimizer.step()
        seen = {"count": torch.cuda.device_count(), "device": os.environ["CUDA_VISIBLE_DEVICES"]}
        trials.report({"loss": loss, "process": process_identity(), **seen}, checkpoint=model.state_dict())

    torch.zeros(1).cuda()  # CUDA in the driver must not harm its workers
    results = trials.run(
        train,
        numbered(6),
        params={"x": torch.randn(100_000, 8)},
        resources={"gpu": 0.33},
        total={"gpu": 1, "cpu": 6},
        metric="loss",
        mode="min",
        directory=tmp_path / "experiment",
        raise_on_failure=True,
    )
    assert column(results, "count") == [1] * 6 and len(set(column(results, "device"))) == 1
    assert len(set(column(results, "process"))) == 6
    assert torch.allclose(results.best().checkpoint["weight"].cpu(), torch.ones(1, 8), atol=0.01)


@pytest.mark.parametrize("ending", ["done", "failed"])
def test_a_trials_gpu_memory_is_free_before_the_next_starts(torch, tmp_path, ending):
    def train(config):
        free, capacity = torch.cuda.mem_get_info()
        torch.leaked = torch.empty(int(0.6 * capacity), dtype=torch.uint8, device="cuda")
        trials.report({"free": free})
        if ending == "failed":
            raise ValueError

    before = torch.cuda.mem_get_info()[0]
    results = trials.run(train, numbered(3), resources={"gpu": 1}, total={"gpu": 1}, directory=tmp_path)
    assert statuses(results) == [ending] * 3
    assert min(column(results, "free")) > before - 2 * GIB
    assert torch.cuda.mem_get_info()[0] > before - GIB
