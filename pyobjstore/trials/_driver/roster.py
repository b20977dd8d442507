"""The unfinished trials of a run.

search --> queue --> worker --> finished
             ^         |
             +---------+  after a failure, or a pause that lets the rest of a Population catch up
"""

from __future__ import annotations

from collections import deque

from pyobjstore import Error, StoreFullError
from pyobjstore.trials._configs import PackedConfig
from pyobjstore.trials._driver.clerk import Clerk
from pyobjstore.trials._driver.live import LiveTrial
from pyobjstore.trials._searches import Proposal, Search
from pyobjstore.trials._trial import FINISHED


class Roster:
    def __init__(self, search: Search, clerk: Clerk) -> None:
        self._search = search
        self._clerk = clerk
        unfinished = [trial for trial in clerk.records.trials if trial.status not in FINISHED]
        self.live = {trial.number: LiveTrial(trial, None) for trial in unfinished}
        self.queue = deque(self.live.values())
        self.at_meeting: list[LiveTrial] = []  # members of a Population, with or without a worker

    def add(self, proposal: Proposal, packed: PackedConfig, *, added: bool = False) -> LiveTrial:
        """`added` is for a config that did not come from the search."""
        trial = self._clerk.records.add_trial(
            proposal.config, packed, search=proposal.state, added=added or None
        )
        live = self.live[trial.number] = LiveTrial(trial, packed)
        self.queue.append(live)
        return live

    def reload(self, live: LiveTrial) -> bool:
        """Bring an earlier run's trial back into the store. If that is impossible, it has failed."""
        try:
            self._clerk.reload(live)
        except StoreFullError:
            raise
        except (OSError, Error) as error:
            self._clerk.records.error(live.trial, f"The recorded config cannot be loaded: {error}")
            self.finish(live, "failed")
        return live.packed is not None

    def requeue(self, live: LiveTrial) -> None:
        live.trial.status = "waiting"
        self._clerk.records.stopped(live.trial)
        if live not in self.at_meeting:
            self.queue.append(live)

    def leave_meeting(self, live: LiveTrial) -> None:
        if live in self.at_meeting:
            self.at_meeting.remove(live)

    def finish(self, live: LiveTrial, status: str, reason: str = "") -> None:
        live.trial.status, live.trial.reason = status, reason
        del self.live[live.trial.number]
        self.leave_meeting(live)
        self._clerk.finished(live)
        self._search.finished(live.trial)

    def interrupt(self) -> None:
        """Leave them all to a run that resumes."""
        for live in self.live.values():
            live.stop_clock()
            if live.trial.status == "running":
                self._clerk.records.stopped(live.trial)
            live.trial.status = "interrupted"
        self._clerk.records.flush()
