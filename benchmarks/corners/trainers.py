"""The callbacks for Lightning and transformers, each in an inline trial, beside the Trainer's own saving."""

import tempfile

from benchmarks.corners.case import SMALL, case
from benchmarks.corners.runs import run_trials

EPOCHS = 3


def trainer_case(library, fit):
    @case("Trainers", f"{library}: 3 epochs with checkpoints, {{}} weights", SMALL, 2_300_003, peer=library)
    def with_callback(size):
        def run(is_reporting):
            with tempfile.TemporaryDirectory() as folder:
                if is_reporting:
                    run_trials(folder, 1, 0, lambda config, data: fit(size, folder, True), engine="inline")
                else:
                    fit(size, folder, False)

        yield lambda: run(True), lambda: run(False)


def fit_with_lightning(size, folder, is_reporting):
    import lightning
    import torch

    from pyobjstore.trials.lightning import ReportCallback

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weights = torch.nn.Parameter(torch.ones(size))

        def training_step(self, batch):
            return self.weights.mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    lightning.Trainer(
        default_root_dir=folder,
        max_epochs=EPOCHS,
        callbacks=[ReportCallback()] if is_reporting else [],
        enable_checkpointing=not is_reporting,
        enable_progress_bar=False,
        enable_model_summary=False,
        logger=False,
    ).fit(Model(), [0])


def fit_with_transformers(size, folder, is_reporting):
    import torch
    from transformers import Trainer, TrainingArguments

    from pyobjstore.trials.transformers import ReportCallback

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = torch.nn.Parameter(torch.ones(size))

        def forward(self, labels):
            return {"loss": self.weights.mean()}

    arguments = TrainingArguments(
        folder, num_train_epochs=EPOCHS, save_strategy="epoch", optim="sgd", disable_tqdm=True, use_cpu=True
    )
    callbacks = [ReportCallback()] if is_reporting else []
    Trainer(Model(), arguments, train_dataset=[{"labels": 0}], callbacks=callbacks).train()


trainer_case("Lightning", fit_with_lightning)
trainer_case("transformers", fit_with_transformers)
