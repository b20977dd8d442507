"""Connects a Trainer of Hugging Face's transformers to the trial that it runs in."""

from __future__ import annotations

import functools
import inspect
import os
import shutil
from typing import Any

import torch.distributed
from transformers import Trainer, TrainerCallback
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from pyobjstore import InvalidArgumentError
from pyobjstore.trials._files import Files
from pyobjstore.trials._session import current, folder_to_resume_from, report_and_ask

__all__ = ["ReportCallback"]


class ReportCallback(TrainerCallback):  # type: ignore[misc]
    """Reports what the Trainer logs at each step, with `step`. Give it in Trainer(callbacks=[...]).

    With `checkpoint`, each evaluation and each save is reported with the Trainer's checkpoint folder as
    Files, and `train` resumes from the trial's last. When the trial is to stop, `train` returns. `output_dir`
    gains a subfolder for the trial. Outside a trial this does nothing.
    """

    def __init__(self, *, checkpoint: bool = True) -> None:
        self.checkpoint = checkpoint
        self._is_training = False
        self._has_wrapped_train = False
        self._pending: dict[str, Any] | None = None  # the latest line, which a checkpoint may yet join
        # The latest steps at which it evaluated, at which this asked it to save, and at which it chose to.
        self._evaluated_at = self._asked_at = self._chosen_at = -1

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if (trial := current()) is None:
            return
        # Trials that run at once would otherwise write, and report, each other's checkpoints.
        if os.path.basename(args.output_dir) != (name := f"trial-{trial.number}"):
            args.output_dir = os.path.join(args.output_dir, name)
        if self.checkpoint and (trainer := _trainer_being_made()) is not None:
            trainer.train = functools.partial(_train, trainer.train)
            self._has_wrapped_train = True

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if current() is not None and self.checkpoint and not self._has_wrapped_train:
            raise InvalidArgumentError(
                "ReportCallback cannot resume a Trainer to which it was added. Give it in callbacks=[...]."
            )
        self._is_training = True

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        line = {"step": state.global_step, **logs}
        if self._pending and self._pending["step"] == state.global_step:
            line = self._pending | line
        else:
            self._flush(control)
        self._pending = line
        if not self._is_training:
            self._flush(control)

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._evaluated_at = state.global_step
        if self._is_training and self.checkpoint and current() is not None and not control.should_save:
            control.should_save, self._asked_at = True, state.global_step

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self.checkpoint or current() is None:
            return
        step = state.global_step
        if self._asked_at != step or args.save_strategy == "best":  # which overrules what is asked
            self._chosen_at = step
        self._asked_at = -1
        if self._evaluated_at != step and _evaluates_next(args, state, control):
            return  # a trial that resumed from here would skip that evaluation, which brings its own save
        if torch.distributed.is_initialized():
            torch.distributed.barrier()  # each rank saves its random state
        folder = os.path.join(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{step}")
        self._pending = self._pending or {"step": step}
        self._flush(control, Files(folder) if state.is_world_process_zero else None)
        # Under save_total_limit, this folder has taken the place of one that the Trainer chose to save.
        is_wanted = self._chosen_at == step or args.load_best_model_at_end or args.save_total_limit
        if state.is_world_process_zero and not is_wanted:
            shutil.rmtree(folder, ignore_errors=True)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._flush(control)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._flush(control)
        self._is_training = False

    def _flush(self, control: Any, files: Files | None = None) -> None:
        metrics, self._pending = self._pending, None
        if metrics is None or current() is None:
            return
        must_stop = [report_and_ask(metrics, files)]
        if torch.distributed.is_initialized():
            torch.distributed.broadcast_object_list(must_stop)
        control.should_training_stop |= must_stop[0]


def _evaluates_next(args: Any, state: Any, control: Any) -> bool:
    """At the last step of an epoch, a save for the step comes before the evaluation for the epoch."""
    ends_epoch = state.epoch % 1 == 0 or control.should_training_stop
    return bool(ends_epoch and args.eval_strategy == "epoch" and args.eval_delay <= state.epoch)


def _trainer_being_made() -> Any:
    """Callbacks are not given their Trainer, but its constructor is what calls on_init_end."""
    frame = inspect.currentframe()
    while frame is not None and not isinstance(frame.f_locals.get("self"), Trainer):
        frame = frame.f_back
    return frame and frame.f_locals["self"]


def _train(train: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
    folder = folder_to_resume_from(TRAINER_STATE_NAME)
    return train(str(folder) if folder else resume_from_checkpoint, *args, **kwargs)
