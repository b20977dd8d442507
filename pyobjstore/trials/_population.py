"""Population-based training: the worst members continue from the checkpoints of the best."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pyobjstore import InvalidArgumentError
from pyobjstore._system import checks
from pyobjstore.trials._configs import ConfigPacker, as_config, snapshot
from pyobjstore.trials._searches import iterate

_MAX_MEMBERS = 10_000


def _copy(packer: ConfigPacker, config: Any) -> dict[str, Any]:
    return packer.pack(as_config(config, "configs")).unpacked()


class Population:
    """One member for each config. Every `interval` reports they wait for each other and are ranked.

    Each of the worst `fraction` then continues from the checkpoint of one of the best `fraction`, with
    `mutate(its config, rng)`. `rng` is a numpy Generator, made from `seed`.
    """

    def __init__(
        self,
        configs: Iterable[Mapping[str, Any]],
        mutate: Callable[[dict[str, Any], np.random.Generator], Mapping[str, Any]],
        interval: int,
        *,
        fraction: float = 0.25,
        seed: int | None = None,
    ) -> None:
        self.mutate = mutate
        self.interval = checks.whole_number(interval, "interval", 1)
        self.fraction = fraction
        self.seed = None if seed is None else checks.whole_number(seed, "seed", 0)
        if not callable(mutate):
            raise InvalidArgumentError("mutate must be a function of a config and a random generator.")
        if not isinstance(fraction, int | float) or not 0 < fraction <= 0.5:
            raise InvalidArgumentError(f"fraction must be above 0 and at most 0.5, not {fraction!r}.")
        # A generator may change the very objects that it has yielded.
        keep = functools.partial(_copy, ConfigPacker()) if isinstance(configs, Iterator) else snapshot
        self.configs = [keep(config) for config in itertools.islice(iterate(configs), _MAX_MEMBERS + 1)]
        if len(self.configs) > _MAX_MEMBERS:
            raise InvalidArgumentError(
                f"A Population has at most {_MAX_MEMBERS} members. Give fewer configs."
            )

    def generator(self, generation: int) -> np.random.Generator:
        """One for each generation, so that a resumed run does not repeat the first draws."""
        return np.random.default_rng(None if self.seed is None else [self.seed, generation])

    def choose_heirs(self, costs: Sequence[float | None], rng: np.random.Generator) -> dict[int, int]:
        """For each member that is replaced, the index of its donor. A cost of None is the worst."""
        values = [math.inf if cost is None else cost for cost in costs]
        order = sorted(range(len(costs)), key=values.__getitem__)
        count = min(math.ceil(len(costs) * self.fraction), len(costs) // 2)
        heirs = {}
        for heir in order[len(order) - count :]:
            if donors := [donor for donor in order[:count] if values[donor] < values[heir]]:
                heirs[heir] = donors[rng.integers(len(donors))]
        return heirs
