"""Data-parallel SGD in torch, with gradients averaged by a Group.

    torchrun --nproc-per-node 4 --master-addr 127.0.0.1 examples/torch_sgd.py

The ranks share one copy of the data, and end with the weights that one process gets by training on all of it.
"""

import copy
import os

import torch

import pyobjstore

FEATURES = 16
ROWS_PER_RANK = 64
STEPS = 50


def make_data(rows):
    x = torch.randn(rows, FEATURES)
    return x, torch.sin(x[:, :1]) + x[:, 1:2]


def train(model, x, y, group=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(STEPS):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), y).backward()
        if group:
            group.allreduce([parameter.grad for parameter in model.parameters()], op="mean")
        optimizer.step()
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def main():
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    torch.manual_seed(rank)
    x, y = pyobjstore.get_or_put("data", lambda: make_data(ROWS_PER_RANK * size)).get()
    model = torch.nn.Sequential(torch.nn.Linear(FEATURES, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))

    with pyobjstore.Group("sgd", rank, size) as group:
        group.broadcast(model.parameters(), root=0)
        untrained = copy.deepcopy(model)
        weights = train(model, x[rank::size], y[rank::size], group)
        reference = weights.clone()
        group.broadcast(reference, root=0)
        assert torch.equal(weights, reference), "the ranks have drifted apart"

    if rank == 0:
        alone = train(untrained, x, y)
        torch.testing.assert_close(weights, alone, atol=1e-5, rtol=0)
        print(f"{size} ranks agree, and match one process to {(weights - alone).abs().max():.1e}")
        print(f"loss: {torch.nn.functional.mse_loss(model(x), y):.4f}")


if __name__ == "__main__":
    main()
