"""Optuna's samplers and pruners, driven by ask and tell. Optuna is imported only when one is used.

All use of Optuna's private names is here.
"""

from __future__ import annotations

import base64
import contextlib
import copy
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyobjstore
from pyobjstore import InvalidArgumentError, SerializationError
from pyobjstore._codecs import script
from pyobjstore._system import checks
from pyobjstore.errors import ExperimentError
from pyobjstore.trials._configs import as_config
from pyobjstore.trials._folder import layout
from pyobjstore.trials._messages import Answer, Question
from pyobjstore.trials._searches import Proposal, Search, count_proposed
from pyobjstore.trials._trial import FINISHED, Trial, with_metric
from pyobjstore.trials._values import ATOMS, Goal, check_choices, cost, number_at, plain

_LINK = "pyobjstore_trial"  # a user attribute of Optuna's trial: "experiment id/trial number"
_HOPELESS_TRIALS = 20  # a search with no end gives up if its first so many all fail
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
        check_study(self.study)
        if not (isinstance(self.space, Mapping) or callable(self.space)):
            raise InvalidArgumentError("space must be a dict of distributions, or a function of a trial.")
        checks.whole_number(self.n, "n", 0)


class _StudyDriver(Search):
    """Keeps a study in step with the trials."""

    def __init__(
        self, configs: Iterable[Mapping[str, Any]], study: Any, pruner: Any, goal: Goal | None
    ) -> None:
        import optuna

        super().__init__(configs)
        self._own_pruner = study.pruner
        if pruner is not None:
            _check_pruner(pruner)
            study.pruner = pruner
        self._optuna = optuna
        self._study = study
        self._goal = goal
        self._experiment = ""
        self._asked: dict[int, Any] = {}
        self._reported: dict[int, int] = {}  # the last step
        self._earlier: dict[str, Any] = {}  # by link: what the study knew of this experiment before this run
        self._is_over = False
        self._proposed = 0
        self.judges = not isinstance(study.pruner, optuna.pruners.NopPruner)

    def resume(self, experiment_id: str, recorded: list[Trial]) -> None:
        super().resume(experiment_id, recorded)
        self._experiment = experiment_id
        self._proposed = count_proposed(recorded)
        known = self._linked_trials()
        for trial in recorded:
            if self._link(trial.number) not in known:  # the study was in memory
                try:
                    self._study.add_trial(self._rebuild(trial))
                except (AttributeError, LookupError, TypeError, ValueError) as error:
                    raise ExperimentError(
                        f"The 'search' of trial {trial.number} is damaged ({error!r}). Repair it in "
                        f"{trial.directory.parents[1] / layout.EVENTS}."
                    ) from None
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

    def should_prune(self, trial: Trial, index: int, metrics: dict[str, Any]) -> bool:
        asked = self._asked.get(trial.number)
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
        reported = self._reported.pop(trial.number, -1)
        values = self._intermediate_values(trial) if self.judges else {}
        if (last := len(values) - 1) > reported:  # its last report waited for no verdict
            asked.report(values[last], last)
        state, result = self._outcome(trial)
        try:
            self._study.tell(asked, result, state=state, skip_if_finished=True)
        except RuntimeError as error:
            if "Study.stop" not in str(error):  # how an exhausted sampler ends a study under ask and tell
                raise
            self._is_over = True

    def close(self) -> None:
        self._study.pruner = self._own_pruner

    def _outcome(self, trial: Trial) -> tuple[Any, Any]:
        """The state and the value to tell."""
        assert self._goal is not None
        states = self._optuna.trial.TrialState
        if trial.status == "done" and cost(trial.metrics, *self._goal) is not None:
            return states.COMPLETE, number_at(trial.metrics, self._goal.metric)
        return states.PRUNED if trial.status == "pruned" else states.FAIL, None

    def _enqueue(self, config: dict[str, Any]) -> None:
        """Makes the next trial that is asked for have these parameters."""
        if self._study.get_trials(deepcopy=False, states=[self._optuna.trial.TrialState.WAITING]):
            raise InvalidArgumentError(
                "The study still has enqueued trials. Add this one once they have started."
            )
        self._study.enqueue_trial(config)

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
        assert self._goal is not None
        value = number_at(metrics, self._goal.metric)
        assert value is not None
        return _EXTREME if value > _EXTREME else -_EXTREME if value < -_EXTREME else value

    def _intermediate_values(self, trial: Trial) -> dict[int, float]:
        """What the pruner is told of the trial's reports, by step."""
        records = with_metric(trial.records, self._goal.metric) if self.judges and self._goal else []
        return {step: self._value(record.metrics) for step, record in enumerate(records)}

    def _rebuild(self, trial: Trial) -> Any:
        state: Any = next(
            (event["search"] for event in trial._config_events[::-1] if event.get("search")), {}
        )
        distributions = {
            name: self._optuna.distributions.json_to_distribution(text)
            for name, text in state.get("distributions", {}).items()
        }
        for name, text in state.get("pickled_distributions", {}).items():
            with script.reading_records():
                distributions[name] = pyobjstore.deserialize(bytearray(base64.b64decode(text)))
        return self._optuna.trial.create_trial(
            state=self._optuna.trial.TrialState.RUNNING,
            params={name: one.to_external_repr(state["params"][name]) for name, one in distributions.items()},
            distributions=distributions,
            user_attrs={**state.get("user_attrs", {}), _LINK: self._link(trial.number)},
            system_attrs=state.get("system_attrs"),
            intermediate_values=self._intermediate_values(trial),
        )

    def _state_of(self, asked: Any) -> dict[str, Any]:
        """What a study that was in memory needs to have this trial again."""
        values, params, as_json, pickled = asked.params, {}, {}, {}
        for name, distribution in asked.distributions.items():
            if all(type(choice) in ATOMS for choice in getattr(distribution, "choices", ())):
                as_json[name] = self._optuna.distributions.distribution_to_json(distribution)
            else:  # JSON would turn a tuple into a list, which Optuna takes for another choice
                check_choices(name, distribution.choices)
                with contextlib.suppress(SerializationError):
                    pickled[name] = base64.b64encode(pyobjstore.serialize(distribution).tobytes()).decode()
            params[name] = distribution.to_internal_repr(values[name])
        # Samplers keep their own notes there, such as which point of a grid this is.
        notes = self._study._storage.get_trial_system_attrs(asked._trial_id)
        state = {"distributions": as_json, "params": plain(params), "system_attrs": plain(notes)}
        return state | {"pickled_distributions": pickled} if pickled else state


class PrunedSearch(_StudyDriver):
    """Plain configs, with a private study that serves only the pruner."""

    def __init__(
        self, configs: Iterable[Mapping[str, Any]], pruner: Any, goal: Goal, *, has_fixed_size: bool
    ) -> None:
        import optuna

        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        try:
            sampler = optuna.samplers.RandomSampler()
            study = optuna.create_study(direction=f"{goal.mode}imize", sampler=sampler)
        finally:
            optuna.logging.set_verbosity(verbosity)
        super().__init__(configs, study, pruner, goal)
        self._has_fixed_size = has_fixed_size

    def propose(self, number: int) -> Proposal | None:
        proposal = super().propose(number)
        if proposal is not None:
            self._ask(number)
        return proposal

    def adopt(self, number: int, config: dict[str, Any]) -> Proposal:
        self._ask(number)
        return Proposal(config)


class StudySearch(_StudyDriver):
    def __init__(self, search: OptunaSearch, pruner: Any, goal: Goal) -> None:
        study = search.study
        if len(study.directions) != 1:
            raise InvalidArgumentError(
                "The study has several objectives, but OptunaSearch has one. Use trials.optimize."
            )
        if study.direction.name.lower() != f"{goal.mode}imize":
            raise InvalidArgumentError(
                f"mode is {goal.mode!r}, but the study's direction is {study.direction.name.lower()!r}. "
                "Make them agree."
            )
        self._search = search
        super().__init__((), study, pruner, goal)

    def propose(self, number: int) -> Proposal | None:
        if self._proposed >= self._search.n or self._is_over:
            return None
        self._proposed += 1
        return self._propose(number)

    def adopt(self, number: int, config: dict[str, Any]) -> Proposal:
        self._enqueue(config)
        proposal = self._propose(number)
        return proposal._replace(config=proposal.config | config)

    def _propose(self, number: int) -> Proposal:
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


@dataclass(frozen=True)
class Objectives:
    """What optimize() gives run() in place of configs."""

    study: Any
    names: list[str]  # of the objective's values, as metrics
    n: int | None
    deadline: float | None  # after which no trial starts, on the monotonic clock
    callbacks: Sequence[Callable[[Any, Any], object]]


class ObjectiveSearch(_StudyDriver):
    """A trial starts with no config. Its objective asks for values as it goes (_worker/objective.py)."""

    def __init__(self, objectives: Objectives, pruner: Any) -> None:
        super().__init__((), objectives.study, pruner, None)
        self.judges = False
        self._objectives = objectives
        self._callbacks: Sequence[Callable[[Any, Any], object]] = ()
        self._changed: set[int] = set()
        self._failures: int | None = 0  # None once a trial has not failed
        # As study.optimize does, so that samplers, callbacks and objectives may call study.stop().
        self._study._stop_flag = False
        self._study._thread_local.in_optimize_loop = True

    def resume(self, experiment_id: str, recorded: list[Trial]) -> None:
        super().resume(experiment_id, recorded)
        self._callbacks, self._failures = self._objectives.callbacks, 0  # only now, as those trials are old

    def propose(self, number: int) -> Proposal | None:
        limit, deadline = self._objectives.n, self._objectives.deadline
        is_over = (self._failures or 0) >= _HOPELESS_TRIALS if limit is None else self._proposed >= limit
        if is_over or self._study._stop_flag or (deadline is not None and time.monotonic() >= deadline):
            return None
        self._proposed += 1
        return Proposal({}, self._state_of(self._ask(number)))

    def adopt(self, number: int, config: dict[str, Any]) -> Proposal:
        self._enqueue(config)
        return Proposal({}, self._state_of(self._ask(number)))

    def answer(self, trial: Trial, question: Question) -> Answer:
        try:
            with script.reading_records():  # so that a function among the choices is the same in each trial
                arguments = pyobjstore.deserialize(bytearray(question.frame), question.refs)
            reply = pyobjstore.serialize(self._reply(trial.number, *arguments))
        except Exception as error:
            reply = pyobjstore.serialize(("error", error))
        return Answer(reply.tobytes(), reply.refs)

    def _reply(self, number: int, is_study: bool, name: str, arguments: Any) -> tuple[str, Any]:
        asked = self._optunas_trial(number)
        if name == "should_prune" and number not in self._asked:
            return "value", asked.state.name == "PRUNED"
        found = getattr(self._study if is_study else asked, name)
        if arguments is None:
            if name == "user_attrs":
                found = {key: value for key, value in found.items() if key != _LINK}
            return ("method", None) if callable(found) else ("value", found)
        if name not in ("report", "should_prune"):
            self._changed.add(number)
        return "value", found(*arguments[0], **arguments[1])

    def revise(self, trial: Trial, *, is_leaving: bool) -> Proposal | None:
        if not (is_leaving or trial.number in self._changed):
            return None
        self._changed.discard(trial.number)
        asked = self._optunas_trial(trial.number)
        return Proposal(asked.params, self._state_of(asked) | {"user_attrs": plain(asked.user_attrs)})

    def _optunas_trial(self, number: int) -> Any:
        """A frozen one if the study heard of its end, but the run was cut off before recording that."""
        return self._asked.get(number) or self._earlier[self._link(number)]

    def _intermediate_values(self, trial: Trial) -> dict[int, float]:
        """Optuna keeps the first value of a step that is reported twice."""
        reports = [
            report for report in reversed(trial.history) if report.keys() == {"step", "intermediate_value"}
        ]
        return dict(sorted({report["step"]: report["intermediate_value"] for report in reports}.items()))

    def finished(self, trial: Trial) -> None:
        asked = self._asked.get(trial.number)
        super().finished(trial)
        self._failures = (
            self._failures + 1 if trial.status == "failed" and self._failures is not None else None
        )
        if asked is not None:
            for callback in self._callbacks:
                callback(self._study, copy.deepcopy(self._study._storage.get_trial(asked._trial_id)))

    def close(self) -> None:
        super().close()
        self._study._thread_local.in_optimize_loop = False

    def _outcome(self, trial: Trial) -> tuple[Any, Any]:
        states = self._optuna.trial.TrialState
        result = trial._last_report()
        if trial.status == "done" and all(name in result for name in self._objectives.names):
            return states.COMPLETE, [result[name] for name in self._objectives.names]
        return states.FAIL if trial.status == "failed" else states.PRUNED, None


def check_study(study: Any) -> None:
    if not hasattr(study, "ask"):
        raise InvalidArgumentError(f"study must come from optuna.create_study(), not be {study!r}.")


def _check_pruner(pruner: Any) -> None:
    if isinstance(pruner, type) or not hasattr(pruner, "prune"):
        raise InvalidArgumentError(
            f"pruner must be an Optuna pruner such as optuna.pruners.MedianPruner(), not {pruner!r}."
        )
