"""The meetings of a Population's members, at which some inherit from others."""

from __future__ import annotations

from pyobjstore.trials._configs import as_config, unpack
from pyobjstore.trials._driver.keeper import Keeper
from pyobjstore.trials._driver.live import Inheritance, LiveTrial
from pyobjstore.trials._population import Population
from pyobjstore.trials._searches import Goal
from pyobjstore.trials._values import cost


class Generations:
    def __init__(self, population: Population, goal: Goal, keeper: Keeper) -> None:
        self.waiting: list[LiveTrial] = []
        self._population = population
        self._goal = goal
        self._keeper = keeper
        self._has_warned = False

    def must_wait(self, live: LiveTrial, has_checkpoint: bool) -> bool:
        """A member meets the others at its first checkpoint at or after each multiple of the interval."""
        overdue = self._generation(live.step) - self._generation(live.first_step)
        if overdue and live.checkpoint is None and not self._has_warned:
            self._has_warned = True
            self._keeper.progress.warn(
                f"Trial {live.trial.number} has no checkpoint after {live.step} reports. A Population can "
                "rank and replace its members only at reports that have one."
            )
        return bool(overdue) and has_checkpoint

    def meet(self) -> list[LiveTrial]:
        """Rank the members, give the worst their inheritance, and return all that may go on."""
        # After a resume some members may be ahead. They wait for the next meeting.
        generation = min(self._generation(live.step) for live in self.waiting)
        members = [live for live in self.waiting if self._generation(live.step) == generation]
        members.sort(key=lambda live: live.trial.number)
        rng = self._population.generator(generation)
        costs = [cost(live.trial.metrics, *self._goal) for live in members]
        for heir, index in self._population.choose_heirs(costs, rng).items():
            donor = members[index]
            assert donor.packed is not None and donor.checkpoint is not None
            config = unpack(donor.packed.data, donor.packed.refs)
            config = as_config(self._population.mutate(config, rng), "mutate")
            inheritance = Inheritance(donor.trial.number, config, self._keeper.pack(config), donor.checkpoint)
            members[heir].inheritance = inheritance
        self.waiting = [live for live in self.waiting if self._generation(live.step) != generation]
        for live in members:
            live.first_step = live.step
        return members

    def _generation(self, step: int) -> int:
        return step // self._population.interval
