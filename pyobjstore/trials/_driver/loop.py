"""The loop that takes trials from a search to their end. It is the same under every engine."""

from __future__ import annotations

import contextlib
import time
from typing import Any

from pyobjstore import InvalidArgumentError
from pyobjstore.trials._configs import as_config
from pyobjstore.trials._driver.attempts import ON_REQUEST, Attempts, Rules
from pyobjstore.trials._driver.clerk import Clerk
from pyobjstore.trials._driver.crew import Crew
from pyobjstore.trials._driver.generations import Generations
from pyobjstore.trials._driver.roster import Roster
from pyobjstore.trials._driver.signals import Signals
from pyobjstore.trials._engines.interface import Lost
from pyobjstore.trials._folder import requests
from pyobjstore.trials._messages import Ended, Question
from pyobjstore.trials._population import Population
from pyobjstore.trials._searches import Search

_TICK_SECONDS = 0.05
_DISK_POLL_SECONDS = 0.002


class Driver:
    def __init__(
        self,
        rules: Rules,
        search: Search,
        population: Population | None,
        crew: Crew,
        clerk: Clerk,
        signals: Signals,
        deadline: float | None,
    ) -> None:
        self._search = search
        self._crew = crew
        self._clerk = clerk
        self._records = clerk.records
        self._signals = signals
        self._deadline = deadline
        self._roster = Roster(search, clerk)
        goal = clerk.records.goal
        self._generations = (
            Generations(population, goal, self._roster, clerk) if population and goal else None
        )
        self._attempts = Attempts(rules, search, self._generations, self._roster, crew, clerk, signals)
        self._exhausted = False
        self._timed_out = False
        self._search_error: Exception | None = None
        self._tick_at = 0.0

    def run(self) -> None:
        if self._generations:
            with self._signals.interruptible():
                self._generations.resume()
        while self._turn():
            with self._signals.interruptible():
                self._crew.engine.work(self._turn_within_trial)
        self._crew.dismiss_idle()
        if self._timed_out:
            self._roster.interrupt()
            self._clerk.progress.say("The timeout has passed. resume=True continues the experiment.")
        if self._search_error:
            raise self._search_error

    def abandon(self) -> None:
        """Take in what workers have already sent, and leave the unfinished trials resumable."""
        deadline = time.monotonic() + 0.1
        with contextlib.suppress(Exception):  # the error that ended the run is the one to show
            while time.monotonic() < deadline and (events := list(self._crew.events(0))):
                for live, message in events:
                    is_failure = isinstance(message, Lost) or (isinstance(message, Ended) and message.error)
                    if not is_failure and not isinstance(message, Question):
                        self._attempts.handle(live, message)
            for live in self._crew.busy.values():
                self._attempts.record_revision(live, is_leaving=True)
        self._records.hurry = True
        self._roster.interrupt()

    def busy_folders(self) -> list[str]:
        """May be called from any thread."""
        return [live.trial.folder for live in self._crew.busy.copy().values()]

    def _turn(self) -> bool:
        """Says whether there is more to do."""
        clerk = self._clerk
        self._signals.check()
        clerk.settle()
        if time.monotonic() >= self._tick_at:
            self._tick()
            self._tick_at = time.monotonic() + _TICK_SECONDS
        if self._generations and not self._timed_out:
            self._advance(self._generations)
        crowded = clerk.saver.is_crowded(self._crew.largest)
        if not crowded:
            self._attempts.answer_held()
            if not self._timed_out:
                self._dispatch()
        if clerk.observers.due:
            with self._signals.interruptible():
                clerk.observers.call_back()
        if (self._exhausted and not self._roster.live) or (self._timed_out and not self._crew.busy):
            return False
        waits_for_disk = (
            crowded or clerk.settling or (self._generations and self._generations.have_all_arrived())
        )
        for live, message in self._crew.events(_DISK_POLL_SECONDS if waits_for_disk else _TICK_SECONDS):
            self._attempts.handle(live, message)
        return True

    def _turn_within_trial(self) -> None:
        with self._signals.held_back():
            self._turn()
            self._clerk.observers.call_back()

    # Starting trials

    def _dispatch(self) -> None:
        crew, queue = self._crew, self._roster.queue
        while self._generations and self._propose():  # a Population exists all at once
            pass
        while True:
            if queue and crew.idle:
                self._attempts.start(queue.popleft())
            elif len(queue) > len(crew.starting):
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
                proposal = self._search.propose(self._records.next_number)
                packed = proposal and self._clerk.pack(proposal.config)
        except Exception as error:
            if self._roster.live:
                self._clerk.progress.warn(f"No more trials can start ({error!r}). Running ones will finish.")
            self._search_error, proposal, packed = error, None, None
        if proposal is None or packed is None:
            self._exhausted = True
            return False
        self._roster.add(proposal, packed)
        return True

    def _advance(self, generations: Generations) -> None:
        """Let a Population's members meet, or make room for those that have yet to catch up."""
        roster = self._roster
        if generations.have_all_arrived():
            if not (self._exhausted and generations.are_all_saved()):
                return
            with self._signals.interruptible():
                members = generations.meet()
            for live in members:
                if live.worker is None:
                    roster.queue.append(live)
                elif live.leaving is None:  # otherwise it joins the queue when it has left its worker
                    live.leaving = "paused" if live.inheritance else None
                    self._attempts.answer(live)
        elif roster.at_meeting and roster.queue:
            crew = self._crew
            coming = len(crew.idle) + len(crew.starting)
            coming += sum(live.leaving == "paused" for live in crew.busy.values())
            parked = [live for live in roster.at_meeting if live.worker is not None and live.leaving is None]
            for live in parked[: max(0, len(roster.queue) - coming)]:
                live.leaving = "paused"
                self._attempts.answer(live)

    # Time, and requests from outside

    def _tick(self) -> None:
        self._records.flush()
        self._records.check_presence()
        if self._deadline is not None and time.monotonic() >= self._deadline and not self._timed_out:
            self._timed_out = True
            for live in self._crew.busy.values():
                if live.leaving is None:
                    live.leaving = "paused"
                    self._attempts.halt(live)
        requests.serve(self._records.directory, self._obey)
        self._attempts.end_overdue()
        self._clerk.show(self._roster.live.values())

    def _obey(self, request: dict[str, Any]) -> int:
        if "stop" in request:
            return self._stop(request["stop"])
        if self._timed_out:
            raise InvalidArgumentError("The experiment's timeout has passed, so it starts no more trials.")
        proposal = self._search.adopt(self._records.next_number, as_config(request["add"], "the request"))
        live = self._roster.add(proposal, self._clerk.pack(proposal.config), added=True)
        self._records.flush()
        return live.trial.number

    def _stop(self, number: int) -> int:
        live = self._roster.live.get(number)
        if live is None:
            status = next((trial.status for trial in self._records.trials if trial.number == number), None)
            raise InvalidArgumentError(
                f"Trial {number} has finished already ({status})."
                if status
                else f"There is no trial {number}."
            )
        if live.worker is None:
            if live in self._roster.queue:
                self._roster.queue.remove(live)
            self._roster.finish(live, "pruned", ON_REQUEST)
        elif live.leaving in (None, "paused"):
            live.leaving = "stopped"
            self._attempts.halt(live)
        return number
