"""allreduce_hook beside DDP's default, and all three parts under Lightning. Ranks are forked, for speed."""

import pytest

from tests.services import LOOPBACK, free_port, offline_env
from tests.support import run_script

pytestmark = pytest.mark.integration

# The letters of the first argument say which machine each rank is on. A job stands for a machine.
RANKS = """
import copy, datetime, multiprocessing, os, signal, sys, uuid
import torch, torch.distributed as dist, torch._dynamo
from torch.nn.parallel import DistributedDataParallel as DDP

def start(rank, machines, body):
    os.environ["PYOBJSTORE_JOB"] = RUN + machines[rank]
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"file://{sys.argv[1]}/{machines}", datetime.timedelta(seconds=30), len(machines), rank
    )
    body(rank, machines)

def run(machines, body):
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=start, args=(rank, machines, body)) for rank in range(len(machines))]
    [rank.start() for rank in ranks], [rank.join() for rank in ranks]
    print(*(rank.exitcode for rank in ranks), flush=True)

RUN = uuid.uuid4().hex
"""

SAME_GRADIENTS = """
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.sparse = torch.nn.Embedding(10, 300, sparse=True)
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(300, 300) for _ in range(3)))
        self.doubles = torch.nn.Parameter(torch.ones(300, dtype=torch.float64))

    def forward(self, words):
        return (self.layers(self.sparse(words)) * self.doubles).square().mean()

def compare(group, steps, **options):
    from pyobjstore.torch import allreduce_hook

    model, options = Model(), {"bucket_cap_mb": 0.3, **options}
    ours, theirs = (DDP(copy.deepcopy(model), process_group=group, **options) for _ in range(2))
    ours.register_comm_hook(group, allreduce_hook)
    inputs, gradients = torch.randint(10, (steps, 4)), []
    for each in ours, theirs:
        with each.join():  # a rank that has run out of steps takes part with zeros
            for words in inputs:
                each(words).backward()
        gradients.append([parameter.grad.to_dense() for parameter in each.parameters()])
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-6)

def body(rank, machines):
    import pyobjstore

    torch.manual_seed(rank)
    sent, all_reduce, gloo, joined = [], dist.all_reduce, dist.ProcessGroupGloo, []
    dist.all_reduce = lambda data, **options: (
        sent.append(data.numel() > 100 and not data.is_sparse), all_reduce(data, **options)
    )[1]
    dist.ProcessGroupGloo = lambda *arguments: (joined.append(arguments[2]), gloo(*arguments))[1]
    compare(None, 3)
    is_leader = machines.index(machines[rank]) == rank
    assert any(sent) == (machines == "ab") and joined == [3] * (is_leader and machines == "abaac")
    compare(None, 2 + rank % 2)
    if len(machines) > 3:
        group = dist.new_group([1, 2, 3])
        if rank in (1, 2, 3):
            compare(group, 2, gradient_as_bucket_view=True)
        del group
    dist.barrier()
    assert (pyobjstore.stats().objects > 0) == (len(set(machines)) < len(machines))

for machines in "aa", "ab", "abaac":
    run(machines, body)
"""

A_RANK_DIES = """
def body(rank, machines):
    from pyobjstore.torch import allreduce_hook

    model = DDP(torch.nn.Linear(4, 4))
    model.register_comm_hook(None, allreduce_hook)
    for step in range(4):
        loss = model(torch.ones(4)).sum()
        if step == 3 and rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            loss.backward()
        except RuntimeError as error:
            assert step == 3 and (machines[rank] != "a" or "rank 1 died" in str(error)), error
            sys.exit(7)

for machines in "aa", "aabb":
    run(machines, body)
"""

LIGHTNING = """
import sys, lightning, torch
import pyobjstore
from lightning.pytorch.strategies import DDPStrategy
from pyobjstore.torch import CachedDataset, DataLoader, allreduce_hook

class Model(lightning.LightningModule):
    def __init__(self, is_ours):
        super().__init__()
        self.is_ours, self.layer = is_ours, torch.nn.Linear(8, 1)

    def train_dataloader(self):
        rows = torch.rand(24, 8, generator=torch.Generator().manual_seed(0))
        kind = DataLoader if self.is_ours else torch.utils.data.DataLoader
        return kind(CachedDataset(rows, "rows") if self.is_ours else rows, 4, shuffle=True, num_workers=1)

    def on_train_start(self):
        if self.is_ours:
            self.trainer.strategy.model.register_comm_hook(None, allreduce_hook)

    def training_step(self, rows):
        loader = self.trainer.train_dataloader
        assert isinstance(loader.sampler, torch.utils.data.DistributedSampler)
        assert isinstance(loader, DataLoader) == self.is_ours
        return (self.layer(rows) - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

torch.set_num_threads(1)
weights = []
for is_ours in True, False:
    lightning.seed_everything(0, workers=True)
    model = Model(is_ours)
    first = model.layer.weight.detach().clone()
    strategy = DDPStrategy(start_method="fork")
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=2, barebones=True)
    trainer.fit(model)
    weights.append(model.layer.weight)
torch.testing.assert_close(*weights)
print(not torch.equal(first, weights[0]), len(pyobjstore.names(".pyobjstore/cache/sample/")))
"""


@pytest.fixture
def run(tmp_path):
    pytest.importorskip("torch")
    env = {
        **offline_env(tmp_path),
        "GLOO_SOCKET_IFNAME": "lo",
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": free_port(),
    }
    return lambda script: run_script(script, tmp_path, env=env, cwd=tmp_path, timeout=120)


def test_gradients_are_ddps_and_only_leaders_use_the_network(run):
    assert run(RANKS + SAME_GRADIENTS).splitlines() == ["0 0", "0 0", "0 0 0 0 0"]


def test_a_ranks_death_raises_in_every_other_ranks_backward(run):
    assert run(RANKS + A_RANK_DIES).splitlines() == ["7 -9", "7 -9 7 7"]


def test_lightning_trains_the_same_model_with_all_three_parts(run):
    pytest.importorskip("lightning")
    assert run(LIGHTNING).splitlines()[-1] == "True 24"
