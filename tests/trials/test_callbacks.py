"""The callbacks, inside the real Trainers. test_examples.py interrupts them and loads their models."""

import pytest

from pyobjstore import trials

pytestmark = pytest.mark.integration


def fit(config):
    import importlib

    import torch

    from pyobjstore.trials.lightning import ReportCallback

    package = config.pop("package", "lightning.pytorch")
    lightning = importlib.import_module(package)
    # Otherwise Lightning starts MPI, if that is installed, to look for a cluster.
    config["plugins"] = importlib.import_module(f"{package}.plugins.environments").LightningEnvironment()

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch, index):
            if (self.global_step, trials.current().attempt) == (fails_at, 1):
                raise RuntimeError("stumbled")
            return self.layer(batch).sum()

        def validation_step(self, batch, index):
            self.log("validated", float(self.global_step))

        def on_train_epoch_end(self):
            self.log("late", float(self.global_step))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    fails_at = config.pop("fails_at", None)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(accelerator="cpu", callbacks=[ReportCallback()], **quiet | config)
    batches = torch.utils.data.DataLoader(torch.ones(4, 1))
    trainer.fit(Module(), batches, batches)
    (trials.current().directory / "fit returned").touch()


def column(trial, key):
    return [report.get(key) for report in trial.history]


def test_lightning_reports_fresh_metrics_stops_and_resumes(run_here, tmp_path):
    pytest.importorskip("lightning")
    configs = [
        {"max_epochs": 3, "check_val_every_n_epoch": 2, "package": "pytorch_lightning"},
        {
            "max_epochs": 2,
            "val_check_interval": 2,
            "enable_checkpointing": True,
            "default_root_dir": tmp_path,
        },
        {"max_epochs": 3, "fails_at": 9},
        {"max_epochs": 9},
        {"max_epochs": 9, "min_epochs": 9},
    ]
    results = run_here(fit, configs, stop={"epoch": 4}, max_failures=1, max_concurrent=1)
    rare, frequent, retried, stopped, overruled = results
    assert results.counts == {"done": 5} and [trial.attempts for trial in results] == [1, 1, 2, 1, 1]
    assert (column(rare, "validated"), column(rare, "late")) == ([None, 8, None], [4, 8, 12])
    assert column(frequent, "validated") == [2, 4, 6, 8]
    assert column(retried, "step") == [4, 8, 12]
    assert column(stopped, "epoch") == column(overruled, "epoch") == [1, 2, 3, 4]
    assert (stopped.directory / "fit returned").exists()
    assert [path.parent.name for path in tmp_path.glob("checkpoints/**/*.ckpt")] == ["trial-1"]


def test_lightnings_loggers_never_give_two_trials_one_folder(run_here, tmp_path):
    pytest.importorskip("lightning")

    def choose_folders(config):
        """As trials that start together do: each chooses before the other has written."""
        import lightning.pytorch.loggers
        import pytorch_lightning.loggers

        import pyobjstore.trials.lightning  # noqa: F401

        loggers = [
            kind(tmp_path, name="logs")
            for module in (lightning.pytorch.loggers, pytorch_lightning.loggers)
            for kind in (module.TensorBoardLogger, module.CSVLogger)
        ]
        named = lightning.pytorch.loggers.CSVLogger(tmp_path, name="named", version=7)
        return {"versions": [logger.version for logger in (*loggers, named)]}

    results = run_here(choose_folders, [{}, {}], max_concurrent=1, raise_on_failure=True)
    assert [trial.metrics["versions"] for trial in results] == [[0, 1, 2, 3, 7], [4, 5, 6, 7, 7]]


def test_transformers_reports_stops_and_resumes_and_leaves_only_the_folders_that_were_asked_for(
    run_here, tmp_path, monkeypatch
):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    pytest.importorskip("accelerate")

    def train(config):
        import torch
        from transformers import Trainer, TrainingArguments

        from pyobjstore.trials.transformers import ReportCallback

        class Model(torch.nn.Linear):
            def forward(self, x, labels):
                if (trainer.state.global_step, trials.current().attempt) == (config.get("fails_at"), 1):
                    raise RuntimeError("stumbled")
                return {"loss": super().forward(x).square().mean()}

        settings = {"max_steps": 99, "logging_steps": 2, "eval_strategy": "steps", "eval_steps": 4}
        quiet = {"report_to": "none", "use_cpu": True, "disable_tqdm": True}
        arguments = TrainingArguments(str(tmp_path / "out"), **quiet, **config.get("settings", settings))
        data = [{"x": torch.ones(1), "labels": 0}] * 32
        callbacks = [] if config.get("added") else [ReportCallback()]
        trainer = Trainer(Model(1, 1), arguments, train_dataset=data, eval_dataset=data, callbacks=callbacks)
        if config.get("added"):
            trainer.add_callback(ReportCallback())
        trainer.train()
        (trials.current().directory / f"returned at {trainer.state.global_step}").touch()

    by_epoch = {"max_steps": 4, "eval_strategy": "epoch"}
    best_only = by_epoch | {"save_strategy": "best", "metric_for_best_model": "loss"}
    configs = [
        {},
        {"fails_at": 5},
        {"added": True},
        {"fails_at": 4, "settings": by_epoch},
        {"settings": best_only},
    ]
    results = run_here(train, configs, stop={"step": 8}, max_failures=1, max_concurrent=1)
    plain, retried, added, cut_off_in_evaluation, _ = results
    for trial in plain, retried:
        assert column(trial, "step") == [2, 4, 6, 8] and (trial.directory / "returned at 8").exists()
        assert ["eval_loss" in report for report in trial.history] == [False, True, False, True]
        assert (trial.checkpoint / "model.safetensors").exists()
    assert retried.attempts == 2 and "callbacks=[...]" in added.error
    assert cut_off_in_evaluation.attempts == 2 and "eval_loss" in cut_off_in_evaluation.history[0]
    kept = sorted(path.parts[-2:] for path in tmp_path.glob("out/*/checkpoint-*"))
    assert kept == [("trial-3", "checkpoint-4"), ("trial-4", "checkpoint-4")]
