"""Population-based training of a small torch model, starting from learning rates that are all too low."""

import tempfile

import torch
from sklearn.datasets import load_digits

from pyobjstore import trials


class Classifier:
    def setup(self, config, x, y):
        self.x, self.y, self.rate, self.epoch = x, y, config["rate"], 0
        self.model = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10))
        self.optimizer = torch.optim.SGD(self.model.parameters(), self.rate, momentum=0.9)

    def step(self):
        for batch in torch.randperm(1400).split(50):
            self.optimizer.zero_grad()
            torch.nn.functional.cross_entropy(self.model(self.x[batch]), self.y[batch]).backward()
            self.optimizer.step()
        self.epoch += 1
        scores, truth = self.model(self.x[1400:]), self.y[1400:]
        return {
            "loss": torch.nn.functional.cross_entropy(scores, truth),
            "accuracy": (scores.argmax(1) == truth).float().mean(),
            "epoch": self.epoch,
            "rate": self.rate,
        }

    def save(self):
        return {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "epoch": self.epoch,
        }

    def load(self, state):
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.epoch = state["epoch"]
        for group in self.optimizer.param_groups:
            group["lr"] = self.rate  # the state may be another member's, with the rate before the mutation


def mutate(config, rng):
    return {"rate": config["rate"] * float(rng.choice([0.7, 1.5, 3.0]))}


def main():
    images, labels = load_digits(return_X_y=True)
    rates = [1e-5, 3e-5, 1e-4, 2e-4, 3e-4, 5e-4, 1e-3, 2e-3]
    results = trials.run(
        Classifier,
        trials.Population([{"rate": rate} for rate in rates], mutate, interval=3, seed=0),
        params={"x": torch.tensor(images / 16, dtype=torch.float32), "y": torch.tensor(labels)},
        metric="loss",
        mode="min",
        stop={"epoch": 24},
        checkpoint_every=3,
        directory=tempfile.mkdtemp(prefix="population-"),
    )

    best = results.best()
    print(f"Checkpoints changed hands {sum(len(trial.donors) for trial in results)} times")
    print(f"Best trial: {best.number}, accuracy {best.metrics['accuracy']:.3f}")
    print("Its learning rates:", *(f"{report['rate']:.2g}" for report in best.history[::3]))


if __name__ == "__main__":
    main()
