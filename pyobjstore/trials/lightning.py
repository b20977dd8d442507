"""Connects a Lightning Trainer to its trial. All use of Lightning's private names is here."""

from __future__ import annotations

import importlib
import importlib.util
import os
from typing import Any

from pyobjstore.trials._files import Files, temporary_folder, temporary_scope
from pyobjstore.trials._session import StopTrial, active, current, folder_to_resume_from, report_and_ask

__all__ = ["ReportCallback"]

_CHECKPOINT_NAME = "checkpoint.ckpt"

# Lightning is published under two names, and a Trainer of one refuses the callbacks of the other.
_NAMES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
_MODULES = [importlib.import_module(name) for top, name in _NAMES.items() if importlib.util.find_spec(top)]
if not _MODULES:
    raise ImportError("pyobjstore.trials.lightning needs Lightning: pip install lightning")
_Callback: Any = type("_Callback", tuple(module.Callback for module in _MODULES), {"__module__": __name__})
_Checkpoint: Any = type(
    "_Checkpoint", tuple(module.callbacks.Checkpoint for module in _MODULES), {"__module__": __name__}
)


def _claim_versions(logger_class: Any) -> None:
    """A logger takes the number after the last folder's, and makes its own folder later. So trials that start
    together would log into one. No callback is called before that, so this changes the class."""
    next_unused = logger_class._get_next_version

    def claim(logger: Any) -> int:
        version: int = next_unused(logger)
        if (session := active()) is None or session.rank or "://" in logger.root_dir:
            return version
        while True:
            try:
                os.makedirs(os.path.expanduser(os.path.join(logger.root_dir, f"version_{version}")))
                return version
            except FileExistsError:
                version += 1

    logger_class._get_next_version = claim


for _module in _MODULES:
    _claim_versions(_module.loggers.TensorBoardLogger)
    _claim_versions(_module.loggers.CSVLogger)


class ReportCallback(_Callback):  # type: ignore[misc]
    """Reports what was logged, with `epoch` and `step`, after each epoch or each validation within one.

    With `checkpoint`, each report has Files that hold "checkpoint.ckpt", and `fit` resumes from the trial's
    last. When the trial is to stop, `fit` returns. A ModelCheckpoint that has no `dirpath` gets a subfolder
    for the trial. Outside a trial this does nothing.
    """

    def __init__(self, *, checkpoint: bool = True) -> None:
        self.checkpoint = checkpoint

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit" or (trial := current()) is None:
            return
        # Trials that run at once can choose the same folder and file, and then load each other's weights.
        for saver in trainer.checkpoint_callbacks:
            if getattr(saver, "dirpath", "") is None:
                saver.setup(trainer, pl_module, stage)  # which chooses its folder
                saver.dirpath = os.path.join(saver.dirpath, f"trial-{trial.number}")
        # It joins only now, because Trainer(enable_checkpointing=False) would refuse it.
        trainer.callbacks = [other for other in trainer.callbacks if not isinstance(other, _Reporter)]
        trainer.callbacks.append(_Reporter(self.checkpoint))
        if self.checkpoint and (folder := folder_to_resume_from(_CHECKPOINT_NAME)):
            _resume(trainer, str(folder / _CHECKPOINT_NAME))


def _resume(trainer: Any, path: str) -> None:
    """fit() has chosen its ckpt_path before it calls any callback, and is about to load that."""
    connector = trainer._checkpoint_connector
    restore = connector._restore_modules_and_callbacks

    def restore_ours(*_: Any, **__: Any) -> None:
        del connector._restore_modules_and_callbacks
        restore(path, weights_only=False)

    connector._restore_modules_and_callbacks = restore_ours


class _Reporter(_Checkpoint):  # type: ignore[misc]
    """Lightning calls a Checkpoint last, once the module has logged its own metrics for the epoch."""

    def __init__(self, saves: bool) -> None:
        self._saves = saves
        self._reported: dict[str, Any] = {}
        self._has_stopped = False

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        ends_epoch = trainer.is_last_batch or trainer.should_stop
        if trainer.state.fn == "fit" and not trainer.sanity_checking and not ends_epoch:
            self._report(trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if not self._has_stopped:
            self._report(trainer)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._has_stopped:  # min_epochs or min_steps has overruled should_stop
            raise StopTrial

    def _report(self, trainer: Any) -> None:
        # Lightning keeps a metric's last tensor, also through epochs that have no validation.
        logged = dict(trainer.callback_metrics)
        metrics = {name: value for name, value in logged.items() if self._reported.get(name) is not value}
        metrics = {"epoch": trainer.current_epoch + 1, "step": trainer.global_step} | metrics
        self._reported = logged
        with temporary_scope():
            files = None
            if self._saves:
                folder = trainer.strategy.broadcast(
                    str(temporary_folder()) if trainer.is_global_zero else None
                )
                trainer.save_checkpoint(f"{folder}/{_CHECKPOINT_NAME}", weights_only=False)
                files = Files(folder) if trainer.is_global_zero else None
            must_stop = trainer.is_global_zero and report_and_ask(metrics, files)
        if trainer.strategy.broadcast(must_stop):
            trainer.should_stop = self._has_stopped = True
