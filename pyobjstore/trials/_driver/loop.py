"""The loop that takes trials from a search to their end. It is the same under every engine.

search --> queue --> worker --> finished
             ^         |
             +---------+  after a failure, or a pause that lets the rest of a Population catch up
"""

from __future__ import annotations

import contextlib
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

from pyobjstore import Error, Ref, StoreFullError
from pyobjstore.trials._driver.crew import Crew
from pyobjstore.trials._driver.generations import Generations
from pyobjstore.trials._driver.keeper import Keeper
from pyobjstore.trials._driver.live import LiveTrial
from pyobjstore.trials._driver.signals import Signals
from pyobjstore.trials._engines.interface import Lost
from pyobjstore.trials._messages import Begun, Ended, Loaded, Output, Report, Start, Verdict
from pyobjstore.trials._searches import Search
from pyobjstore.trials._session import TIME_LIMIT
from pyobjstore.trials._trial import FINISHED

_TICK_SECONDS = 0.05
_OVERDUE_TICKS = 5  # after the driver was busy or suspended, a trial's messages may still be on their way
_DISK_POLL_SECONDS = 0.002
_FREE_RETRIES = 10  # for a trial whose workers are lost through no fault of its own
_SIGNAL_LAG_SECONDS = 0.1


@dataclass(frozen=True)
class Rules:
    recipe: Ref[Any]
    param_refs: dict[str, Ref[Any]]
    max_failures: int
    time_limit: float | None


class Driver:
    def __init__(
        self,
        rules: Rules,
        search: Search,
        generations: Generations | None,
        crew: Crew,
        keeper: Keeper,
        signals: Signals,
    ) -> None:
        self._rules = rules
        self._search = search
        self._generations = generations
        self._crew = crew
        self._keeper = keeper
        self._records = keeper.records
        self._signals = signals
        unfinished = [trial for trial in self._records.trials if trial.status not in FINISHED]
        self._live = {trial.number: LiveTrial(trial, None) for trial in unfinished}
        self._queue = deque(self._live.values())
        self._held: deque[LiveTrial] = deque()  # their verdicts wait for the disk
        self._exhausted = False
        self._search_error: Exception | None = None
        self._loss_at = float("-inf")

    def run(self) -> None:
        tick_at = 0.0
        while True:
            self._signals.check()
            self._keeper.settle()
            if self._generations:
                self._advance(self._generations)
            crowded = self._keeper.saver.is_crowded(self._crew.largest)
            if not crowded:
                while self._held:
                    self._answer(self._held.popleft())
                self._dispatch()
            if self._exhausted and not self._live:
                break
            if time.monotonic() >= tick_at:
                self._tick()
                tick_at = time.monotonic() + _TICK_SECONDS
            timeout = _DISK_POLL_SECONDS if crowded or self._keeper.settling else _TICK_SECONDS
            for live, message in self._crew.events(timeout):
                self._handle(live, message)
        self._crew.dismiss_idle()
        if self._search_error:
            raise self._search_error

    def abandon(self) -> None:
        """Take in what workers have already sent, and leave the unfinished trials resumable."""
        deadline = time.monotonic() + 0.1
        with contextlib.suppress(Exception):  # the error that ended the run is the one to show
            while time.monotonic() < deadline and (events := list(self._crew.events(0))):
                for live, message in events:
                    if not isinstance(message, Lost) and not (isinstance(message, Ended) and message.error):
                        self._handle(live, message)
        self._records.hurry = True
        for live in self._live.values():
            live.stop_clock()
            if live.trial.status == "running":
                self._records.stopped(live.trial)
            live.trial.status = "interrupted"
        self._records.flush()

    def busy_folders(self) -> list[str]:
        """May be called from any thread."""
        return [live.trial.folder for live in self._crew.busy.copy().values()]

    # Starting trials

    def _dispatch(self) -> None:
        crew = self._crew
        while self._generations and self._propose():  # a Population exists all at once
            pass
        while True:
            if self._queue and crew.idle:
                self._start(self._queue.popleft())
            elif len(self._queue) > len(crew.starting):
                if not crew.can_grow():
                    break
                crew.grow()
            elif not ((crew.idle or crew.can_grow()) and self._propose()):
                break
        if self._exhausted and not self._generations:
            crew.dismiss_idle()

    def _propose(self) -> bool:
        if self._exhausted:
            return False
        try:
            with self._signals.interruptible():
                proposal = self._search.propose(len(self._records.trials))
                packed = proposal and self._keeper.pack(proposal.config)
        except Exception as error:
            if self._live:
                self._keeper.progress.warn(f"No more trials can start ({error!r}). Running ones will finish.")
            self._search_error, proposal, packed = error, None, None
        if proposal is None or packed is None:
            self._exhausted = True
            return False
        trial = self._records.add_trial(proposal.config, packed, proposal.state)
        self._live[trial.number] = LiveTrial(trial, packed)
        self._queue.append(self._live[trial.number])
        return True

    def _start(self, live: LiveTrial) -> None:
        trial = live.trial
        if live.packed is None and not self._reload(live):
            return
        record = live.checkpoint_record()
        if record is not None and record.last:  # it was cut off between its last report and its end
            return self._finish(live, "done")
        source = live.inheritance or live
        assert source.packed is not None
        live.step = live.first_step = source.checkpoint.file.step if source.checkpoint else 0
        trial.status = "running"
        trial.attempts += not live.continues
        live.begun, live.leaving, live.continues = False, None, True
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
        )
        self._crew.engine.send(live.worker, start)

    def _reload(self, live: LiveTrial) -> bool:
        try:
            with self._signals.interruptible():
                self._keeper.reload(live)
        except StoreFullError:
            raise
        except (OSError, Error) as error:
            self._records.error(live.trial, f"The recorded config cannot be loaded: {error}")
            self._finish(live, "failed")
        return live.packed is not None

    # Messages from workers

    def _handle(self, live: LiveTrial, message: Any) -> None:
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
        elif isinstance(message, Ended):
            if message.result is not None:
                self._on_report(
                    live, Report(message.result, None, waits=False, last=True, seconds=message.seconds)
                )
            live.stop_clock(message.seconds)
            self._crew.release(live, clean=message.error is None)
            self._on_leave(live, message.reason, message.error)
        elif isinstance(message, Lost):
            self._on_lost(live, message)

    def _on_report(self, live: LiveTrial, report: Report) -> None:
        trial, inheritance = live.trial, live.inheritance
        live.stop_clock(report.seconds)
        if trial.seconds > 1.05 * live.recorded_seconds + 1:  # for a run that resumes after a kill
            live.recorded_seconds = trial.seconds
            self._records.clock(trial)
        if inheritance is not None and report.metrics is None:
            return self._answer(live)  # it took no step, so it keeps its own config and checkpoint
        if inheritance is not None:
            live.inheritance, live.packed = None, inheritance.packed
            lineage = {"donor": inheritance.donor, "step": live.step, "checkpoint": live.serial + 1}
            self._records.inherit(trial, inheritance.config, live.packed, **lineage)
            if report.checkpoint is None:
                self._keeper.add_checkpoint(live, inheritance.checkpoint.ref, live.step)
        if report.metrics is not None:
            live.step += 1
            self._records.report(trial, live.step, report.metrics, report.last)
            self._keeper.progress.reported(report.metrics)
        if report.checkpoint is not None:
            self._keeper.add_checkpoint(live, report.checkpoint, live.step)
        if report.last:
            live.leaving = live.leaving or "done"
        elif self._search.judges and self._search.should_prune(trial, live.step, trial.metrics):
            live.leaving = "pruned"
        elif self._generations and self._generations.must_wait(live, report.checkpoint is not None):
            return self._generations.waiting.append(live)
        if report.checkpoint is not None and self._keeper.saver.is_crowded(self._crew.largest):
            self._held.append(live)
        elif report.waits:
            self._answer(live)
        else:
            live.start_clock()

    def _answer(self, live: LiveTrial) -> None:
        live.start_clock()
        self._crew.engine.send(live.worker, Verdict(stop=live.leaving is not None))

    def _on_lost(self, live: LiveTrial, lost: Lost) -> None:
        # A job scheduler signals every process, and the workers may go first. That is no trial's failure.
        if time.monotonic() > self._loss_at + 10 * _SIGNAL_LAG_SECONDS:
            self._loss_at = time.monotonic()
            time.sleep(_SIGNAL_LAG_SECONDS)
        self._signals.check()
        self._crew.detach(live)
        if live in self._held:
            self._held.remove(live)
        if self._generations and live in self._generations.waiting:
            live.leaving = "paused"
        if live.leaving == "paused":
            self._on_leave(live, "", None)
        elif (lost.blameless or not live.begun) and live.free_retries < _FREE_RETRIES:
            live.free_retries += 1
            live.continues = not live.begun
            if live.begun:
                self._keeper.progress.retrying(live.trial, lost.reason)
            live.stop_clock()
            self._requeue(live)
        else:
            self._on_leave(live, "", f"pyobjstore.WorkerDiedError: {lost.reason}\n")

    def _on_leave(self, live: LiveTrial, reason: str, error: str | None) -> None:
        live.stop_clock()
        if error is not None:
            self._records.error(live.trial, error)
        if live.leaving == "paused":
            self._requeue(live)
        elif error is None or live.leaving == "pruned":
            self._finish(live, "pruned" if live.leaving == "pruned" else "done", reason)
        else:
            live.trial.failures += 1
            live.continues = False
            if live.trial.failures > self._rules.max_failures:
                self._finish(live, "failed")
            else:
                self._keeper.progress.retrying(live.trial, error)
                self._requeue(live)

    def _requeue(self, live: LiveTrial) -> None:
        live.trial.status = "waiting"
        self._records.stopped(live.trial)
        if not (self._generations and live in self._generations.waiting):
            self._queue.append(live)

    def _finish(self, live: LiveTrial, status: str, reason: str = "") -> None:
        live.trial.status, live.trial.reason = status, reason
        del self._live[live.trial.number]
        self._keeper.finished(live)
        self._search.finished(live.trial)

    # The passing of time

    def _tick(self) -> None:
        self._records.flush()
        if limit := self._rules.time_limit:
            # A trial ends itself at its first report past the limit. This is for those that make none.
            for live in list(self._crew.busy.values()):
                if live.silent_since is not None and live.seconds() > limit + max(1.0, limit / 10):
                    live.overdue_ticks += 1
                    if live.overdue_ticks > _OVERDUE_TICKS:
                        self._end_overdue(live, limit)
        self._keeper.show(self._live.values())

    def _end_overdue(self, live: LiveTrial, limit: float) -> None:
        self._crew.engine.dismiss(self._crew.detach(live), kill=True)
        if live.trial.records:
            return self._on_leave(live, TIME_LIMIT, None)
        live.stop_clock()
        self._records.error(live.trial, f"TimeoutError: no report within the time limit of {limit:g} s.\n")
        self._finish(live, "failed", TIME_LIMIT)

    def _advance(self, generations: Generations) -> None:
        """Let a Population's members meet, or make room for those that have yet to catch up."""
        waiting = generations.waiting
        if waiting and len(waiting) == len(self._live):
            with self._signals.interruptible():
                members = generations.meet()
            for live in members:
                if live.worker is None:
                    self._queue.append(live)
                elif live.leaving is None:  # otherwise it joins the queue when it has left its worker
                    live.leaving = "paused" if live.inheritance else None
                    self._answer(live)
        elif waiting and self._queue:
            leaving = sum(live.leaving == "paused" for live in self._crew.busy.values())
            parked = [live for live in waiting if live.worker is not None and live.leaving is None]
            for live in parked[: max(0, len(self._queue) - len(self._crew.idle) - leaving)]:
                live.leaving = "paused"
                self._answer(live)
