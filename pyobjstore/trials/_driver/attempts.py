"""A trial on a worker: its start, its messages, and what comes of its end."""

from __future__ import annotations

import time
from collections import deque
from dataclasses import dataclass
from typing import Any

from pyobjstore import Ref
from pyobjstore.trials._driver.clerk import Clerk
from pyobjstore.trials._driver.crew import Crew
from pyobjstore.trials._driver.generations import Generations
from pyobjstore.trials._driver.live import LiveTrial
from pyobjstore.trials._driver.roster import Roster
from pyobjstore.trials._driver.signals import Signals
from pyobjstore.trials._engines.interface import Lost
from pyobjstore.trials._messages import Begun, Ended, Loaded, Output, Question, Report, Start, Verdict
from pyobjstore.trials._searches import Search
from pyobjstore.trials._session import TIME_LIMIT
from pyobjstore.trials._trial import with_metric
from pyobjstore.trials._values import bound_reached, number_at

ON_REQUEST = "stopped on request"
_HALT_SECONDS = 2.0  # for a trial that was told to stop to come to a report, and end
_OVERDUE_TICKS = 5  # after the driver was busy or suspended, a trial's messages may still be on their way
_FREE_RETRIES = 10  # for a trial whose workers are lost through no fault of its own
_SIGNAL_LAG_SECONDS = 0.1


@dataclass(frozen=True)
class Rules:
    recipe: Ref[Any]
    param_refs: dict[str, Ref[Any]]
    ranks: int
    stop: dict[str, float]
    max_failures: int
    time_limit: float | None


class Attempts:
    def __init__(
        self,
        rules: Rules,
        search: Search,
        generations: Generations | None,
        roster: Roster,
        crew: Crew,
        clerk: Clerk,
        signals: Signals,
    ) -> None:
        self._rules = rules
        self._search = search
        self._generations = generations
        self._roster = roster
        self._crew = crew
        self._clerk = clerk
        self._records = clerk.records
        self._signals = signals
        goal = clerk.records.goal
        self._judged_metric = goal.metric if goal and search.judges else None
        self._held: deque[LiveTrial] = deque()  # their verdicts wait for the disk
        self._loss_at = float("-inf")

    def start(self, live: LiveTrial) -> None:
        trial = live.trial
        if live.packed is None:
            with self._signals.interruptible():
                if not self._roster.reload(live):
                    return
        record = live.checkpoint_record()
        if record is not None and record.last:  # it was cut off between its last report and its end
            return self._roster.finish(live, "done", bound_reached(record.metrics, self._rules.stop) or "")
        source = live.inheritance or live
        assert source.packed is not None
        live.step = live.first_step = source.checkpoint.file.step if source.checkpoint else 0
        if self._judged_metric is not None:
            live.judged_steps = sum(
                r.step <= live.step for r in with_metric(trial.records, self._judged_metric)
            )
        trial.status = "running"
        trial.attempts += not live.continues
        live.begun, live.continues = False, True
        live.leaving, live.halted_at, live.overdue_ticks = None, None, 0
        self._crew.assign(live)
        self._records.started(trial)
        self._records.flush()
        start = Start(
            recipe=self._rules.recipe,
            param_refs=self._rules.param_refs,
            number=trial.number,
            attempt=trial.attempts,
            config=source.packed.data,
            config_refs=source.packed.refs,
            checkpoint=source.checkpoint and source.checkpoint.ref,
            step=live.step,
            seconds=trial.seconds,
            directory=trial.folder if self._crew.engine.shares_files else None,
            ranks=self._rules.ranks,
        )
        self._crew.engine.send(live.worker, start)

    def handle(self, live: LiveTrial, message: Any) -> None:
        if isinstance(message, Report):
            self._on_report(live, message)
        elif isinstance(message, Begun):
            live.begun = True
            if self._rules.time_limit is None:
                live.start_clock()
        elif isinstance(message, Loaded):
            live.start_clock()
        elif isinstance(message, Output):
            self._records.output(live.trial, message.data)
        elif isinstance(message, Question):
            with self._signals.interruptible():
                answer = self._search.answer(live.trial, message)
            self._crew.engine.send(live.worker, answer)
        elif isinstance(message, Ended):
            self._on_ended(live, message)
        elif isinstance(message, Lost):
            self._on_lost(live, message)

    def answer(self, live: LiveTrial) -> None:
        live.start_clock()
        self._crew.engine.send(live.worker, Verdict(live.leaving is not None, live.unanswered))

    def answer_held(self) -> None:
        while self._held:
            self.answer(self._held.popleft())

    def halt(self, live: LiveTrial) -> None:
        """Tell a trial, whose `leaving` is set, to stop at its next report, or be killed soon."""
        live.halted_at = live.halted_at or time.monotonic()
        self._crew.engine.send(live.worker, Verdict(stop=True))

    def end_overdue(self) -> None:
        """A trial ends itself at a report. This is for those that make none."""
        limit = self._rules.time_limit
        for live in list(self._crew.busy.values()):
            is_halted = live.halted_at is not None and time.monotonic() > live.halted_at + _HALT_SECONDS
            is_late = (
                limit and live.silent_since is not None and live.seconds() > limit + max(1.0, limit / 10)
            )
            live.overdue_ticks += bool(is_halted or is_late)
            if live.overdue_ticks <= _OVERDUE_TICKS:
                continue
            self._crew.engine.dismiss(self._crew.detach(live), kill=True)
            if is_halted or live.trial.records:
                self._on_leave(live, "" if is_halted else TIME_LIMIT, None)
            else:
                self._on_leave(
                    live, TIME_LIMIT, f"TimeoutError: no report within the time limit of {limit:g} s.\n"
                )

    def record_revision(self, live: LiveTrial, *, is_leaving: bool) -> None:
        if proposal := self._search.revise(live.trial, is_leaving=is_leaving):
            packed = self._clerk.pack(proposal.config)
            self._records.set_config(live.trial, proposal.config, packed, search=proposal.state)

    def _on_report(self, live: LiveTrial, report: Report) -> None:
        trial, metrics = live.trial, report.metrics
        self._stop_waiting(live)
        live.unanswered = report.serial
        live.stop_clock(report.seconds)
        if trial.seconds > 1.05 * live.recorded_seconds + 1:  # so that a kill loses little of its time
            live.recorded_seconds = trial.seconds
            self._records.clock(trial)
        if live.inheritance is not None:
            if metrics is None:
                return self.answer(live)  # it took no step, so it keeps its own config and checkpoint
            self._take_inheritance(live, copies_checkpoint=report.checkpoint is None)
        self.record_revision(live, is_leaving=False)
        if metrics is not None:
            live.step += 1
            self._clerk.reported(live, metrics, report.last)
        has_arrived = False
        if report.last:
            live.leaving = live.leaving or "done"
        elif self._is_pruned(live, metrics or {}):
            live.leaving = live.leaving if live.leaving == "stopped" else "pruned"
        elif self._generations:
            has_arrived = self._generations.arrive_if_due(live, report.checkpoint is not None)
        if report.checkpoint is not None:
            is_of_last_step = bool(trial.records) and trial.records[-1].step == live.step
            self._clerk.add_checkpoint(
                live, report.checkpoint, trial.records[-1].metrics if is_of_last_step else {}
            )
        if has_arrived:
            return
        if report.checkpoint is not None and self._clerk.saver.is_crowded(self._crew.largest):
            self._held.append(live)
        elif report.waits:
            self.answer(live)
        else:
            live.start_clock()

    def _is_pruned(self, live: LiveTrial, metrics: dict[str, Any]) -> bool:
        if self._judged_metric is None or number_at(metrics, self._judged_metric) is None:
            return False
        live.judged_steps += 1
        return self._search.should_prune(live.trial, live.judged_steps - 1, metrics)

    def _take_inheritance(self, live: LiveTrial, *, copies_checkpoint: bool) -> None:
        inheritance, live.inheritance = live.inheritance, None
        assert inheritance is not None
        live.packed = inheritance.packed
        lineage = {"donor": inheritance.donor, "step": live.step, "checkpoint": live.serial + 1}
        self._records.inherit(live.trial, inheritance.config, live.packed, **lineage)
        if copies_checkpoint:
            self._clerk.add_checkpoint(live, inheritance.checkpoint.ref, {})

    def _stop_waiting(self, live: LiveTrial) -> None:
        """A signal handler that raises can make a trial go on without its verdict."""
        if live in self._held:
            self._held.remove(live)
        if live.leaving is None:
            self._roster.leave_meeting(live)

    def _on_ended(self, live: LiveTrial, ended: Ended) -> None:
        self._stop_waiting(live)
        if ended.result is not None:
            self._on_report(live, Report(ended.result, None, waits=False, last=True, seconds=ended.seconds))
        if ended.warning:
            self._clerk.progress.warn(ended.warning)
        if live.halted_at is not None and not ended.obeyed and live.leaving in ("paused", "stopped"):
            # It came to its own end before it heard the order. If that was a failure, the order stands.
            live.leaving = None if ended.error is None else live.leaving
        if ended.pruned:
            live.leaving = "pruned"
        live.stop_clock(ended.seconds)
        self._crew.release(live, clean=ended.error is None and not ended.unwound)
        self._on_leave(live, ended.reason, ended.error)

    def _on_lost(self, live: LiveTrial, lost: Lost) -> None:
        # A job scheduler signals every process, and the workers may go first. That is no trial's failure.
        if time.monotonic() > self._loss_at + 10 * _SIGNAL_LAG_SECONDS:
            self._loss_at = time.monotonic()
            time.sleep(_SIGNAL_LAG_SECONDS)
        self._signals.check()
        self._crew.detach(live)
        if live.leaving is None and live in self._roster.at_meeting:
            live.leaving = "paused"
        if live.leaving in ("paused", "stopped"):
            self._on_leave(live, "", None)
        elif (lost.blameless or not live.begun) and live.free_retries < _FREE_RETRIES:
            live.free_retries += 1
            live.continues = not live.begun
            if live.begun:
                self._clerk.progress.retrying(live.trial, lost.reason)
            live.leaving = "paused"
            self._on_leave(live, "", None)
        else:
            self._on_leave(live, "", f"pyobjstore.WorkerDiedError: {lost.reason}\n")

    def _on_leave(self, live: LiveTrial, reason: str, error: str | None) -> None:
        """The trial has left its worker. An error is retried, unless it has a `reason`: the time limit."""
        self._stop_waiting(live)
        live.stop_clock()
        self.record_revision(live, is_leaving=True)
        self._clerk.observers.left(live.trial)
        if error is not None:
            self._records.error(live.trial, error)
        if live.leaving == "paused":
            self._roster.requeue(live)
        elif live.leaving in ("pruned", "stopped"):
            self._roster.finish(live, "pruned", ON_REQUEST if live.leaving == "stopped" else reason)
        elif error is None or reason:
            self._roster.finish(live, "failed" if error else "done", reason)
        else:
            live.trial.failures += 1
            live.continues = False
            if live.trial.failures > self._rules.max_failures:
                self._roster.finish(live, "failed")
            else:
                self._clerk.progress.retrying(live.trial, error)
                self._roster.requeue(live)
