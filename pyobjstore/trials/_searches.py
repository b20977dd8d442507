"""Where configs come from."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from pyobjstore import InvalidArgumentError
from pyobjstore.trials._configs import as_config
from pyobjstore.trials._matching import Matcher
from pyobjstore.trials._messages import Answer, Question
from pyobjstore.trials._trial import Trial


class Proposal(NamedTuple):
    config: dict[str, Any]
    state: Any = None  # JSON data, recorded with the trial and given back on resume


class Search:
    """One run's source of configs. This base class runs what it is given, and learns nothing."""

    judges = False  # whether should_prune() has to see each value of the metric before the trial goes on

    def __init__(self, configs: Iterable[Mapping[str, Any]], *, has_fixed_size: bool = False) -> None:
        self._configs = iterate(configs)
        self._is_matched_by_value = isinstance(configs, list | tuple)
        self._has_fixed_size = has_fixed_size

    def resume(self, experiment_id: str, recorded: list[Trial]) -> None:
        """Called first, with the trials of earlier runs, whose configs are not proposed again."""
        if not self._is_matched_by_value:  # a sampler may give other values each time
            self._configs = itertools.islice(self._configs, count_proposed(recorded), None)
        elif recorded:
            matcher = Matcher(recorded)
            self._configs = (
                given for given in self._configs if not matcher.take(as_config(given, "configs"))
            )
            if self._has_fixed_size:
                # Each member whose config is no longer given keeps its place, at a new config's cost.
                new = list(self._configs)
                self._configs = iter(new[max(0, matcher.unmatched - _count_added(recorded)) :])

    def propose(self, number: int) -> Proposal | None:
        for config in self._configs:
            return Proposal(as_config(config, "configs"))
        return None

    def adopt(self, number: int, config: dict[str, Any]) -> Proposal:
        """For a config that a user adds to the running experiment."""
        return Proposal(config)

    def should_prune(self, trial: Trial, index: int, metrics: dict[str, Any]) -> bool:
        """`index` counts the trial's earlier reports that have the metric."""
        return False

    def answer(self, trial: Trial, question: Question) -> Answer:
        raise NotImplementedError("only the trials of optimize() ask questions")

    def revise(self, trial: Trial, *, is_leaving: bool) -> Proposal | None:
        """What to record in place of its proposal, if its questions have changed that."""
        return None

    def finished(self, trial: Trial) -> None:
        pass

    def close(self) -> None:
        pass


def count_proposed(recorded: list[Trial]) -> int:
    """How many configs earlier runs took from their search, counting those whose records are lost."""
    return recorded[-1].number + 1 - _count_added(recorded) if recorded else 0


def _count_added(recorded: list[Trial]) -> int:
    return sum(bool(trial._config_events[0].get("added")) for trial in recorded)


def iterate(configs: Iterable[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
    if isinstance(configs, Mapping):
        raise InvalidArgumentError(
            "configs is one dict, but must be an iterable of them. Pass [config] for a single trial, or "
            "sklearn.model_selection.ParameterGrid(grid) for every combination."
        )
    try:
        if not isinstance(configs, str | bytes):
            return iter(configs)
    except TypeError:
        pass
    raise InvalidArgumentError(f"configs must be an iterable of dicts, not a {type(configs).__name__}.")
