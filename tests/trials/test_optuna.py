import math
import os
import signal

import pytest

import pyobjstore
from pyobjstore import trials
from tests.trials.helpers import Counter, echo, statuses, steps

pytestmark = pytest.mark.integration
MINIMISE = {"metric": "loss", "mode": "min"}


@pytest.fixture
def optuna():
    return pytest.importorskip("optuna")


def states(study):
    return [trial.state.name for trial in study.trials]


def test_a_study_is_asked_and_told_exactly_as_by_its_own_loop(run_here, optuna):
    def new_study():
        return optuna.create_study(sampler=optuna.samplers.TPESampler(seed=1, n_startup_trials=3))

    study, reference = new_study(), new_study()
    space = {"x": optuna.distributions.FloatDistribution(-5, 5), "centre": 2}
    search = trials.OptunaSearch(study, space, 10)
    results = run_here(lambda c: {"loss": (c["x"] - c["centre"]) ** 2}, search, max_concurrent=1, **MINIMISE)
    reference.optimize(lambda trial: (trial.suggest_float("x", -5, 5) - 2) ** 2, n_trials=10)
    assert [trial.config["x"] for trial in results] == [trial.params["x"] for trial in reference.trials]
    assert study.best_value == reference.best_value == results.best().metrics["loss"]


@pytest.mark.filterwarnings("ignore:BruteForceSampler is experimental")
def test_a_space_function_may_branch_and_bad_trials_are_told_as_failures(run_here, optuna):
    def space(trial):
        if trial.suggest_categorical("kind", ["fine", "nan", "raises", "silent"]) == "fine":
            trial.suggest_int("depth", 1, 1)

    def train(config):
        return {"fine": {"loss": config.get("depth")}, "nan": {"loss": math.nan}, "silent": {}}[
            config["kind"]
        ]

    study = optuna.create_study(sampler=optuna.samplers.BruteForceSampler(seed=0))
    results = run_here(train, trials.OptunaSearch(study, space, 50), max_concurrent=1, **MINIMISE)
    assert len(results) == 4, "an exhausted sampler ends the search"
    told = {trial.params["kind"]: trial.state.name for trial in study.trials}
    assert told == {"fine": "COMPLETE", "nan": "FAIL", "raises": "FAIL", "silent": "FAIL"}


def flat(config):
    for step in steps(5):
        trials.report({} if config["level"] == "missing" else {"loss": config["level"]}, {"step": step})


def test_the_studys_pruner_stops_bad_trials(run, optuna):
    study = optuna.create_study(pruner=optuna.pruners.MedianPruner(n_startup_trials=1, n_warmup_steps=2))
    for level in (2, 9, 1):
        study.enqueue_trial({"level": level})
    search = trials.OptunaSearch(study, {"level": optuna.distributions.IntDistribution(0, 9)}, 3)
    results = run(flat, search, max_concurrent=1, **MINIMISE)
    assert statuses(results) == ["done", "pruned", "done"]
    assert states(study) == ["COMPLETE", "PRUNED", "COMPLETE"]
    assert study.trials[1].intermediate_values == {0: 9, 1: 9, 2: 9}
    assert results[1].checkpoint == {"step": 2}


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
@pytest.mark.parametrize("kind", ["MedianPruner", "SuccessiveHalvingPruner"])
def test_plain_configs_are_pruned_and_nan_counts_as_the_worst(run_here, optuna, kind, mode, sign):
    settings = {"n_startup_trials": 1} if kind == "MedianPruner" else {"min_resource": 1}
    configs = [{"level": level} for level in (2 * sign, math.nan, "missing", 9 * sign, sign)]
    pruner = getattr(optuna.pruners, kind)(**settings)
    results = run_here(flat, configs, pruner=pruner, metric="loss", mode=mode, max_concurrent=1)
    assert statuses(results) == ["done", "pruned", "done", "pruned", "done"]


def test_an_infinite_metric_does_not_blind_the_pruner(run_here, optuna):
    pruner = optuna.pruners.PercentilePruner(50, n_startup_trials=3)
    configs = [{"level": level} for level in (1, math.inf, 2, 9)]
    results = run_here(flat, configs, pruner=pruner, max_concurrent=1, **MINIMISE)
    assert statuses(results) == ["done", "done", "done", "pruned"]


def test_a_pruned_class_is_saved_at_its_end_and_a_retry_repeats_no_step(run, optuna, recwarn):
    options = {"metric": "count", "mode": "min", "checkpoint_every": 0, "max_failures": 1}
    (trial,) = run(Counter, [{"fail_at": 3}], pruner=optuna.pruners.ThresholdPruner(upper=3.5), **options)
    assert (trial.status, trial.attempts, trial.checkpoint) == ("pruned", 2, {"count": 4})
    assert not [warning for warning in recwarn if "already reported" in str(warning.message)]


def test_a_study_that_disagrees_with_the_run_is_refused(run_here, optuna):
    for settings, message in [
        ({"direction": "maximize"}, "direction"),
        ({"directions": ["minimize"] * 2}, "several"),
    ]:
        with pytest.raises(pyobjstore.InvalidArgumentError, match=message):
            run_here(echo, trials.OptunaSearch(optuna.create_study(**settings), {}, 1), **MINIMISE)
    with pytest.raises(pyobjstore.InvalidArgumentError, match="needs metric"):
        run_here(echo, trials.OptunaSearch(optuna.create_study(), {}, 1))


@pytest.mark.parametrize("kept", ["in memory", "in a database"])
@pytest.mark.parametrize("sampler", ["random", "grid"])
def test_a_resumed_study_knows_each_trial_once(run_here, optuna, tmp_path, kept, sampler):
    def train(config, driver):
        if trials.current()[:2] == (2, 1):
            trials.report({"loss": 0})
            os.kill(driver, signal.SIGTERM)
            signal.pause()
        return {"loss": config["x"]}

    def attempt():
        grid = optuna.samplers.GridSampler({"x": [0.1, 0.2, 0.3, 0.4, 0.5]}, seed=0)
        study = optuna.create_study(
            storage=None if kept == "in memory" else f"sqlite:///{tmp_path}/study.db",
            sampler=grid if sampler == "grid" else optuna.samplers.RandomSampler(seed=0),
            study_name="study",
            load_if_exists=True,
        )
        search = trials.OptunaSearch(study, {"x": optuna.distributions.FloatDistribution(0, 1)}, 5)
        options = {"params": {"driver": os.getpid()}, "max_concurrent": 1, "resume": True}
        return study, run_here(train, search, **options, **MINIMISE)

    with pytest.raises(SystemExit):
        attempt()
    study, results = attempt()
    sampled = [trial.config["x"] for trial in results]
    assert states(study) == ["COMPLETE"] * 5 and len(set(sampled)) == 5
    assert [(trial.params["x"], trial.value) for trial in study.trials] == [(x, x) for x in sampled]


@pytest.mark.parametrize("form", ["dict", "function"])
def test_a_trial_that_was_being_sampled_at_a_signal_is_the_next_one_after_resume(run_here, optuna, form):
    class Interrupting(optuna.samplers.RandomSampler):
        def sample_independent(self, study, trial, *rest):
            if trial.number == 1 and not signals:
                signals.append(signal.SIGTERM)
                signal.raise_signal(signal.SIGTERM)
            return super().sample_independent(study, trial, *rest)

    def suggest(trial):
        return {name: trial.suggest_float(name, 0, 9) for name in ("loss", "free")}

    signals, study = [], optuna.create_study(sampler=Interrupting())
    for loss in range(3):
        study.enqueue_trial({"loss": loss})
    distributions = dict.fromkeys(["loss", "free"], optuna.distributions.FloatDistribution(0, 9))
    search = trials.OptunaSearch(study, distributions if form == "dict" else suggest, 3)
    with pytest.raises(SystemExit):
        run_here(echo, search, **MINIMISE)
    results = run_here(echo, search, resume=True, **MINIMISE)
    assert [trial.config["loss"] for trial in results] == [trial.value for trial in study.trials] == [0, 1, 2]


def test_a_trial_that_the_study_has_pruned_stays_pruned_if_its_end_was_not_recorded(
    run_here, optuna, directory
):
    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=1))
    search = trials.OptunaSearch(study, {"level": 2}, 1)
    run_here(flat, search, **MINIMISE)
    events = directory / "events.jsonl"
    events.write_bytes(events.read_bytes()[:-20])
    assert statuses(run_here(flat, search, resume=True, **MINIMISE)) == ["pruned"]
    assert states(study) == ["PRUNED"]


def test_reports_without_the_metric_are_no_steps_for_the_pruner(run_here, optuna):
    def train(config):
        for epoch in range(1, 5):
            for _ in range(config["x"] % 3):
                trials.report({"training": 1})
            trials.report({"loss": config["x"] / epoch})
        trials.report({"closing": 1})

    study = optuna.create_study(pruner=optuna.pruners.MedianPruner(n_startup_trials=1))
    values = iter([2, 4, 1])
    search = trials.OptunaSearch(study, lambda _: {"x": next(values)}, n=3)
    results = run_here(train, search, metric="loss", mode="min", max_concurrent=1)
    assert [trial.status for trial in results] == ["done", "pruned", "done"] and results.best().number == 2
    assert study.trials[0].intermediate_values == {0: 2, 1: 1, 2: 2 / 3, 3: 0.5}
    assert study.best_value == 0.25
