"""Tunes a Lightning module, with each trial on two ranks. Interrupt it, and run it again to resume.

python examples/lightning_ranks.py runs/lightning
"""

import argparse

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset

from pyobjstore import trials
from pyobjstore.trials.lightning import ReportCallback


class Classifier(lightning.LightningModule):
    def __init__(self, rate):
        super().__init__()
        self.save_hyperparameters()
        self.layers = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))

    def accuracy(self, x, y):
        return (self.layers(x).argmax(1) == y).float().mean()

    def training_step(self, batch, index):
        x, y = batch
        return torch.nn.functional.cross_entropy(self.layers(x), y)

    def validation_step(self, batch, index):
        self.log("accuracy", self.accuracy(*batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.rate)


def train(config, training, validation):
    lightning.seed_everything(0)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        max_epochs=6,
        callbacks=[ReportCallback()],
        enable_checkpointing=False,  # the callback saves one with each report
        enable_progress_bar=False,
        logger=False,
    )
    trainer.fit(
        Classifier(config["rate"]), DataLoader(training, 32, shuffle=True), DataLoader(validation, 256)
    )


def make_data(rows, seed):
    x = torch.randn(rows, 8, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, (x[:, 0] * x[:, 1] > 0).long())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-4, 1e-3, 1e-2])
    options = parser.parse_args()

    validation = make_data(512, seed=1)
    results = trials.run(
        train,
        [{"rate": rate} for rate in options.rates],
        params={"training": make_data(4096, seed=0), "validation": validation},
        ranks=2,
        metric="accuracy",
        mode="max",
        directory=options.directory,
        resume=True,
        raise_on_failure=True,
    )
    best = results.best(scope="all")
    model = Classifier.load_from_checkpoint(best.best_checkpoint / "checkpoint.ckpt")
    print(f"Best trial: {best.number}, accuracy {model.accuracy(*validation.tensors):.4f} when loaded here")


if __name__ == "__main__":
    main()
