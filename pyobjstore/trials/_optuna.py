"""Optuna's samplers and pruners, driven by ask and tell. Optuna is imported only when one is used."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from pyobjstore import InvalidArgumentError
from pyobjstore.trials import _arguments
from pyobjstore.trials._configs import as_config
from pyobjstore.trials._searches import Goal, Proposal, Search
from pyobjstore.trials._trial import FINISHED, Trial
from pyobjstore.trials._values import cost, number_at, plain

_LINK = "pyobjstore_trial"  # a user attribute of Optuna's trial: "experiment id/trial number"
_EXTREME = 1e300  # infinity would turn a pruner's percentiles into NaN


@dataclass(frozen=True)
class OptunaSearch:
    """`n` trials proposed by an Optuna study, which also prunes them and is told their results.

    `space` is a dict whose values are distributions or constants. Or it is a function of an Optuna trial,
    which returns the config, or None for the suggested parameters as they are.
    """

    study: Any
    space: Mapping[str, Any] | Callable[[Any], Mapping[str, Any] | None]
    n: int

    def __post_init__(self) -> None:
        if not hasattr(self.study, "ask"):
            raise InvalidArgumentError(f"study must come from optuna.create_study(), not be {self.study!r}.")
        if not (isinstance(self.space, Mapping) or callable(self.space)):
            raise InvalidArgumentError("space must be a dict of distributions, or a function of a trial.")
        _arguments.count(self.n, "n", 0)


class _StudyDriver(Search):
    """Keeps a study in step with the trials."""

    def __init__(self, configs: Iterable[Mapping[str, Any]], study: Any, goal: Goal) -> None:
        import optuna

        super().__init__(configs)
        self._optuna = optuna
        self._study = study
        self._goal = goal
        self._experiment = ""
        self._asked: dict[int, Any] = {}
        self._reported: dict[int, int] = {}  # the last step
        self._earlier: dict[str, Any] = {}  # by link: what the study knew of this experiment before this run
        self._is_over = False
        self.judges = not isinstance(study.pruner, optuna.pruners.NopPruner)

    def resume(self, experiment_id: str, recorded: list[Trial]) -> None:
        super().resume(experiment_id, recorded)
        self._experiment = experiment_id
        known = self._linked_trials()
        for trial in recorded:
            if self._link(trial.number) not in known:  # the study was in memory
                self._study.add_trial(self._rebuild(trial))
        self._earlier = self._linked_trials()
        for trial in recorded:
            frozen = self._earlier[self._link(trial.number)]
            if not frozen.state.is_finished():
                self._asked[trial.number] = self._optuna.Trial(self._study, frozen._trial_id)
                self._reported[trial.number] = -1 if frozen.last_step is None else frozen.last_step
                if trial.status in FINISHED:
                    self.finished(trial)
        if recorded:
            self._study.sampler.reseed_rng()  # a seeded sampler would repeat its first proposals

    def should_prune(self, trial: Trial, step: int, metrics: dict[str, Any]) -> bool:
        asked, index = self._asked.get(trial.number), step - 1
        if asked is None:  # the study heard of its end, but the run was cut off before recording that
            return bool(self._earlier[self._link(trial.number)].state.name == "PRUNED")
        if index <= self._reported.get(trial.number, -1):  # a retry repeats steps
            return False
        self._reported[trial.number] = index
        asked.report(self._value(metrics), index)
        return bool(asked.should_prune())

    def finished(self, trial: Trial) -> None:
        asked = self._asked.pop(trial.number, None)
        if asked is None:
            return
        if (
            self.judges
            and trial.records
            and trial.records[-1].step - 1 > self._reported.get(trial.number, -1)
        ):
            asked.report(self._value(trial.metrics), trial.records[-1].step - 1)
        self._reported.pop(trial.number, None)
        states = self._optuna.trial.TrialState
        usable = trial.status == "done" and cost(trial.metrics, *self._goal) is not None
        state = states.COMPLETE if usable else states.PRUNED if trial.status == "pruned" else states.FAIL
        try:
            value = number_at(trial.metrics, self._goal.metric) if usable else None
            self._study.tell(asked, value, state=state, skip_if_finished=True)
        except RuntimeError as error:
            if "Study.stop" not in str(error):  # how an exhausted sampler ends a study under ask and tell
                raise
            self._is_over = True

    def _ask(self, number: int) -> Any:
        unrecorded = self._earlier.get(self._link(number))
        if unrecorded is not None and not unrecorded.state.is_finished():  # a run ended as it sampled this
            asked = self._optuna.Trial(self._study, unrecorded._trial_id)
        else:
            asked = self._study.ask()
            asked.set_user_attr(_LINK, self._link(number))
        self._asked[number] = asked
        return asked

    def _link(self, number: int) -> str:
        return f"{self._experiment}/{number}"

    def _linked_trials(self) -> dict[str, Any]:
        return {frozen.user_attrs.get(_LINK): frozen for frozen in self._study.get_trials(deepcopy=False)}

    def _value(self, metrics: dict[str, Any]) -> float:
        """For a pruner, which takes NaN for the worst itself."""
        value = number_at(metrics, self._goal.metric)
        if value is None:
            return _EXTREME if self._goal.mode == "min" else -_EXTREME
        return _EXTREME if value > _EXTREME else -_EXTREME if value < -_EXTREME else value

    def _rebuild(self, trial: Trial) -> Any:
        state = trial._config_events[0].get("search", {})
        distributions = {
            name: self._optuna.distributions.json_to_distribution(text)
            for name, text in state.get("distributions", {}).items()
        }
        steps = (
            {record.step - 1: self._value(record.metrics) for record in trial.records} if self.judges else {}
        )
        return self._optuna.trial.create_trial(
            state=self._optuna.trial.TrialState.RUNNING,
            params={name: one.to_external_repr(state["params"][name]) for name, one in distributions.items()},
            distributions=distributions,
            user_attrs={_LINK: self._link(trial.number)},
            system_attrs=state.get("system_attrs"),
            intermediate_values=steps,
        )


class PrunedSearch(_StudyDriver):
    """Plain configs, with a private study that serves only the pruner."""

    def __init__(self, configs: Iterable[Mapping[str, Any]], pruner: Any, goal: Goal) -> None:
        _check_pruner(pruner)
        import optuna

        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        try:
            sampler = optuna.samplers.RandomSampler()
            study = optuna.create_study(direction=f"{goal.mode}imize", sampler=sampler, pruner=pruner)
        finally:
            optuna.logging.set_verbosity(verbosity)
        super().__init__(configs, study, goal)

    def propose(self, number: int) -> Proposal | None:
        proposal = super().propose(number)
        if proposal is not None:
            self._ask(number)
        return proposal


class StudySearch(_StudyDriver):
    def __init__(self, search: OptunaSearch, pruner: Any, goal: Goal) -> None:
        study = search.study
        if len(study.directions) != 1:
            raise InvalidArgumentError("The study has several objectives, but trials optimise one metric.")
        if study.direction.name.lower() != f"{goal.mode}imize":
            raise InvalidArgumentError(
                f"mode is {goal.mode!r}, but the study's direction is {study.direction.name.lower()!r}. "
                "Make them agree."
            )
        self._search = search
        self._own_pruner = study.pruner
        if pruner is not None:
            _check_pruner(pruner)
            study.pruner = pruner
        super().__init__((), study, goal)

    def propose(self, number: int) -> Proposal | None:
        if number >= self._search.n or self._is_over:
            return None
        asked = self._ask(number)
        try:
            config = self._sample(asked)
        except Exception:
            self._study.tell(self._asked.pop(number), state=self._optuna.trial.TrialState.FAIL)
            raise
        return Proposal(config, self._state_of(asked))

    def _sample(self, asked: Any) -> dict[str, Any]:
        space = self._search.space
        if isinstance(space, Mapping):
            # What study.ask(distributions) does, but by now a resumed run could find this trial.
            kind = self._optuna.distributions.BaseDistribution
            return {
                name: asked._suggest(name, value) if isinstance(value, kind) else value
                for name, value in space.items()
            }
        config = space(asked)
        return as_config(asked.params if config is None else config, "the space function")

    def close(self) -> None:
        self._study.pruner = self._own_pruner

    def _state_of(self, asked: Any) -> dict[str, Any]:
        """What a study that was in memory needs to have this trial again."""
        distributions, params = {}, {}
        for name, value in asked.params.items():
            distribution = asked.distributions[name]
            with contextlib.suppress(TypeError):  # choices that are not JSON data
                distributions[name] = self._optuna.distributions.distribution_to_json(distribution)
                params[name] = distribution.to_internal_repr(value)
        # Samplers keep their own notes there, such as which point of a grid this is.
        notes = self._study._storage.get_trial_system_attrs(asked._trial_id)
        return {"distributions": distributions, "params": plain(params), "system_attrs": plain(notes)}


def _check_pruner(pruner: Any) -> None:
    if isinstance(pruner, type) or not hasattr(pruner, "prune"):
        raise InvalidArgumentError(
            f"pruner must be an Optuna pruner such as optuna.pruners.MedianPruner(), not {pruner!r}."
        )
