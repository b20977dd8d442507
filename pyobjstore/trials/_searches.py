"""Where configs come from."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from pyobjstore import InvalidArgumentError
from pyobjstore.trials._configs import as_config
from pyobjstore.trials._trial import Trial


class Goal(NamedTuple):
    metric: str
    mode: str


class Proposal(NamedTuple):
    config: dict[str, Any]
    state: Any = None  # JSON data, recorded with the trial and given back on resume


class Search:
    """One run's source of configs. This base class runs what it is given, and learns nothing."""

    judges = False  # whether should_prune() has to see every report before the trial goes on

    def __init__(self, configs: Iterable[Mapping[str, Any]]) -> None:
        self._configs = iterate(configs)

    def resume(self, experiment_id: str, recorded: list[Trial]) -> None:
        """Called first, with the trials of earlier runs. They take the place of the first configs."""
        self._configs = itertools.islice(self._configs, len(recorded), None)

    def propose(self, number: int) -> Proposal | None:
        for config in self._configs:
            return Proposal(as_config(config, "configs"))
        return None

    def should_prune(self, trial: Trial, step: int, metrics: dict[str, Any]) -> bool:
        return False

    def finished(self, trial: Trial) -> None:
        pass

    def close(self) -> None:
        pass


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
