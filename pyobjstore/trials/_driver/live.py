"""What the driver keeps about a trial until it has finished."""

from __future__ import annotations

import time
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from pyobjstore.trials._configs import PackedConfig
from pyobjstore.trials._folder.checkpoints import Checkpoint
from pyobjstore.trials._trial import Record, Trial


class Inheritance(NamedTuple):
    """A better member's state. It becomes the heir's own with the heir's next report, if there is one."""

    donor: int
    config: dict[str, Any]
    packed: PackedConfig
    checkpoint: Checkpoint


@dataclass(eq=False)
class LiveTrial:
    trial: Trial
    packed: PackedConfig | None  # None for a trial of an earlier run, until its files are loaded
    checkpoint: Checkpoint | None = None
    inheritance: Inheritance | None = None
    serial: int = 0  # of its latest checkpoint
    step: int = 0
    best_cost: float | None = None  # of its best checkpoint
    free_retries: int = 0
    recorded_seconds: float = 0.0
    continues: bool = False  # its next start is part of the same attempt

    # While it has a worker:
    worker: Hashable | None = None
    first_step: int = 0
    judged_steps: int = 0  # those of its steps that have the metric
    unanswered: int = 0  # the serial of its latest report
    begun: bool = False
    leaving: Literal["done", "pruned", "paused", "stopped"] | None = None
    halted_at: float | None = None  # when it was told to stop without having asked
    silent_since: float | None = None  # None unless it is running its trainable
    overdue_ticks: int = 0

    def checkpoint_record(self) -> Record | None:
        """The report that the checkpoint came with."""
        step = self.checkpoint.file.step if self.checkpoint else None
        return next((record for record in reversed(self.trial.records) if record.step == step), None)

    def start_clock(self) -> None:
        self.silent_since, self.overdue_ticks = time.monotonic(), 0

    def stop_clock(self, seconds: float | None = None) -> None:
        """At the `seconds` that its worker has measured, or else at an estimate."""
        self.trial.seconds = self.seconds() if seconds is None else seconds
        self.silent_since = None

    def seconds(self) -> float:
        silence = 0 if self.silent_since is None else time.monotonic() - self.silent_since
        return self.trial.seconds + silence
