"""The meetings of a Population's members, at which some inherit from others.

A run that is killed at any instant, and resumed, holds the same meetings, because:

1. A member's arrival is recorded before its checkpoint is saved, so a resumed member knows to wait.
2. A meeting is held only once every member's checkpoint is on disk, and is recorded before anyone goes on.
3. A donor's checkpoint stays on disk until the next meeting, by when its heir has one of its own.
"""

from __future__ import annotations

from typing import Any

from pyobjstore import Error, StoreFullError
from pyobjstore.trials._configs import as_config, recorded_config
from pyobjstore.trials._driver.clerk import Clerk
from pyobjstore.trials._driver.live import Inheritance, LiveTrial
from pyobjstore.trials._driver.roster import Roster
from pyobjstore.trials._folder import layout
from pyobjstore.trials._folder.checkpoints import Checkpoint, load_checkpoint
from pyobjstore.trials._population import Population
from pyobjstore.trials._values import Goal, cost


class Generations:
    def __init__(self, population: Population, goal: Goal, roster: Roster, clerk: Clerk) -> None:
        self._population = population
        self._goal = goal
        self._roster = roster
        self._clerk = clerk
        self._has_warned = False

    def resume(self) -> None:
        """Put the members of an earlier run back where they were: at a meeting, or about to inherit."""
        roster, earlier = self._roster, self._clerk.records.earlier
        self._pin(list(earlier.heirs.values()))
        donors = {entry["donor"] for entry in earlier.heirs.values()}
        for trial in earlier.trials:
            if trial.number in donors:
                self._clerk.keep_best_on_disk(trial)
        members = list(roster.queue)
        roster.queue.clear()
        for live in filter(roster.reload, members):
            number = live.trial.number
            if live.checkpoint and earlier.arrivals.get(number) == live.checkpoint.file.step:
                live.step = live.checkpoint.file.step
                roster.at_meeting.append(live)
                continue
            entry = earlier.heirs.get(number)
            if entry and (live.checkpoint.file.serial if live.checkpoint else 0) <= entry["own_checkpoint"]:
                self._restore_inheritance(live, entry)
            roster.queue.append(live)

    def arrive_if_due(self, live: LiveTrial, has_checkpoint: bool) -> bool:
        """A member meets the others at its first checkpoint at or after each multiple of the interval."""
        if self._generation(live.step) == self._generation(live.first_step):
            return False
        if has_checkpoint:
            self._clerk.records.arrived(live.trial, live.step)
            self._roster.leave_meeting(live)
            self._roster.at_meeting.append(live)
        elif live.checkpoint is None and not self._has_warned:
            self._has_warned = True
            self._clerk.progress.warn(
                f"Trial {live.trial.number} has no checkpoint after {live.step} reports. A Population can "
                "rank and replace its members only at reports that have one."
            )
        return has_checkpoint

    def have_all_arrived(self) -> bool:
        return 0 < len(self._roster.at_meeting) == len(self._roster.live)

    def are_all_saved(self) -> bool:
        return self._clerk.saver.wait(0) and not self._clerk.settling

    def meet(self) -> list[LiveTrial]:
        """Rank the members, give the worst their inheritance, and return all that may go on."""
        waiting = self._roster.at_meeting
        # A member whose checkpoints are rare may be a generation ahead. It waits for the next meeting.
        generation = min(self._generation(live.step) for live in waiting)
        members = [live for live in waiting if self._generation(live.step) == generation]
        members.sort(key=lambda live: live.trial.number)
        rng = self._population.generator(generation)
        costs = [cost(live.trial.metrics, *self._goal) for live in members]
        entries = []
        for heir, donor in self._population.choose_heirs(costs, rng).items():
            entries.append(self._bequeath(members[donor], members[heir], rng))
        self._clerk.records.meeting([live.trial.number for live in members], entries)
        self._pin(entries)
        waiting[:] = [live for live in waiting if self._generation(live.step) != generation]
        for live in members:
            live.first_step = live.step
        return members

    def _bequeath(self, donor: LiveTrial, heir: LiveTrial, rng: Any) -> dict[str, Any]:
        """Gives the entry for the meeting's record."""
        assert donor.packed is not None and donor.checkpoint is not None
        config = as_config(self._population.mutate(donor.packed.unpacked(), rng), "mutate")
        packed = self._clerk.pack(config)
        heir.inheritance = Inheritance(donor.trial.number, config, packed, donor.checkpoint)
        return {
            "trial": heir.trial.number,
            "own_checkpoint": heir.serial,
            "donor": donor.trial.number,
            "donor_checkpoint": donor.checkpoint.file.serial,
            "step": donor.checkpoint.file.step,
            **self._clerk.records.describe(config, packed),
        }

    def _restore_inheritance(self, live: LiveTrial, entry: dict[str, Any]) -> None:
        folder, file = self._donors_file(entry)
        try:
            checkpoint = Checkpoint(file, load_checkpoint(folder, file), 0)
            config = self._clerk.load_config(recorded_config(entry, layout.objects_folder(folder))).unpacked()
            live.inheritance = Inheritance(entry["donor"], config, self._clerk.pack(config), checkpoint)
            live.serial = max(live.serial, entry["own_checkpoint"])
        except StoreFullError:
            raise
        except (OSError, Error) as error:
            self._clerk.progress.warn(f"{error} Trial {live.trial.number} goes on without its inheritance.")

    def _pin(self, entries: list[dict[str, Any]]) -> None:
        self._clerk.saver.pin(f"{folder}/{file.name}" for folder, file in map(self._donors_file, entries))

    def _donors_file(self, entry: dict[str, Any]) -> tuple[str, layout.CheckpointFile]:
        folder = layout.trial_folder(self._clerk.records.directory, entry["donor"])
        return folder, layout.CheckpointFile(entry["donor_checkpoint"], entry["step"])

    def _generation(self, step: int) -> int:
        return step // self._population.interval
