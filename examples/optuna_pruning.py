"""Optuna proposes the configs of a small torch model, and prunes the trials that fall behind."""

import tempfile

import optuna
import torch
from sklearn.datasets import load_digits

from pyobjstore import trials

EPOCHS = 15


def space(trial):
    trial.suggest_float("rate", 1e-4, 1.0, log=True)
    trial.suggest_int("width", 8, 128, log=True)


def train(config, x, y):
    torch.manual_seed(0)
    width = config["width"]
    model = torch.nn.Sequential(torch.nn.Linear(64, width), torch.nn.ReLU(), torch.nn.Linear(width, 10))
    optimizer = torch.optim.SGD(model.parameters(), config["rate"], momentum=0.9)
    for epoch in range(EPOCHS):
        for batch in torch.randperm(1400).split(50):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
            optimizer.step()
        loss = torch.nn.functional.cross_entropy(model(x[1400:]), y[1400:])
        trials.report({"loss": loss, "epoch": epoch}, checkpoint=model)  # a pruned trial ends here


def main():
    images, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    study = optuna.create_study(
        direction="minimize",
        sampler=optuna.samplers.TPESampler(seed=0),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=4, n_warmup_steps=2),
    )
    results = trials.run(
        train,
        trials.OptunaSearch(study, space, n=24),
        params={"x": x, "y": y},
        metric="loss",
        mode="min",
        directory=tempfile.mkdtemp(prefix="optuna-"),
    )

    epochs = sum(len(trial.history) for trial in results)
    print(f"Pruned {results.counts.get('pruned', 0)} of {len(results)} trials", end=", ")
    print(f"which left {epochs} epochs of {EPOCHS * len(results)}")
    best = results.best()
    accuracy = (best.checkpoint(x[1400:]).argmax(1) == y[1400:]).float().mean()
    print(f"Best trial: {best.number}, accuracy {accuracy:.3f}, with {best.config}")


if __name__ == "__main__":
    main()
