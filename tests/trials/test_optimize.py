"""Optuna's objectives, unchanged."""

import os
import signal

import numpy as np
import pytest

import pyobjstore
from pyobjstore import trials
from tests.support import run_script, start_script
from tests.trials.helpers import echo, statuses

pytestmark = pytest.mark.integration
optuna = pytest.importorskip("optuna")


def make_objective():
    data = np.arange(1 << 20)

    def objective(trial):
        import optuna

        assert isinstance(trial, optuna.Trial)
        x = trial.suggest_float("x", -5, 5)
        if trial.suggest_categorical("kind", ["plain", "deep"]) == "deep":
            x += trial.suggest_int("depth", 1, 3)
        trial.set_user_attr("seen", [trial.number, sorted(trial.params), int(data[-1])])
        for step in range(3):
            trial.report(x**2 + 3 - step, step)
            if trial.should_prune():
                raise optuna.TrialPruned
        return x**2

    return objective


def seeded(**options):
    sampler = optuna.samplers.TPESampler(seed=0, n_startup_trials=4)
    return optuna.create_study(sampler=sampler, pruner=optuna.pruners.MedianPruner(2), **options)


def contents(study):
    return [
        (trial.state, trial.params, trial.values, trial.intermediate_values, trial.user_attrs.get("seen"))
        for trial in study.trials
    ]


@pytest.mark.parametrize(
    ("run_anywhere", "is_sql"),
    [
        *((engine, is_sql) for engine in ("local", "inline") for is_sql in (False, True)),
        pytest.param("ray", False, marks=pytest.mark.ray),
    ],
    indirect=["run_anywhere"],
)
def test_an_objective_gives_the_same_study_as_under_optuna(run_anywhere, tmp_path, directory, is_sql):
    theirs, ours = seeded(), seeded(storage=f"sqlite:///{tmp_path}/study.db" if is_sql else None)
    theirs.optimize(make_objective(), 8)
    results = trials.optimize(ours, make_objective(), 8, max_concurrent=1, **run_anywhere.keywords)
    assert contents(ours) == contents(theirs) and set(statuses(results)) == {"done", "pruned"}
    for found in results, trials.load(directory):
        assert [trial.config for trial in found] == [trial.params for trial in theirs.trials]
        assert (found.best().config, found.best().metrics) == (
            theirs.best_params,
            {"value": theirs.best_value},
        )
    assert not results.warnings


def test_several_objectives_params_and_failures(directory):
    def objective(trial, offset):
        x = trial.suggest_int("x", 0, 4)
        if x == 1:
            trial.suggest_float("y", 1, 0)
        return (x + offset, -x) if x > 2 else None if x else (0, float("nan"))

    sampler = optuna.samplers.GridSampler({"x": range(5)})
    study = optuna.create_study(directions=["minimize", "maximize"], sampler=sampler)
    results = trials.optimize(study, objective, params={"offset": 10}, directory=directory, max_concurrent=1)
    assert {trial.params["x"]: trial.values for trial in study.trials} == {
        **dict.fromkeys(range(3)),
        3: [13, -3],
        4: [14, -4],
    }
    errors = {trial.config["x"]: trial.error_summary for trial in results.failed}
    assert errors[1].startswith("ValueError") and "needs 2 numbers" in errors[0] and "None" in errors[2]
    assert results.best(metric="value_1", mode="max").config == {"x": 3}


def test_a_search_with_no_count_ends_by_stop_its_timeout_or_failing_every_time(tmp_path):
    def count(name, objective, **options):
        study = optuna.create_study()
        trials.optimize(study, objective, directory=tmp_path / name, max_concurrent=1, **options)
        assert all(trial.state.is_finished() for trial in study.trials)
        return len(study.trials)

    assert count("objective", lambda trial: (trial.number == 2 and trial.study.stop()) or 0) == 3
    assert (
        count("callback", lambda trial: 0, callbacks=[lambda study, t: t.number == 1 and study.stop()]) == 2
    )
    assert count("timeout", lambda trial: 0, timeout=1) > 0
    assert count("failing", lambda trial: 1 / 0) == 20
    with pytest.raises(pyobjstore.InvalidArgumentError, match="max_concurrent"):
        count("bad", lambda trial: 0, n_jobs=2)


@pytest.mark.parametrize("is_sql", [False, True])
@pytest.mark.filterwarnings("ignore:The reported value is ignored")
def test_an_interrupted_search_resumes_with_the_values_that_it_had(directory, tmp_path, is_sql):
    def objective(trial, driver):
        x = trial.suggest_float("x", 0, 1)
        trial.set_user_attr("first", trials.last_checkpoint() or x)
        trial.report(x, 0)
        trials.report({}, checkpoint=x)
        if trials.current()[:2] == (2, 1):
            os.kill(driver, signal.SIGTERM)
            signal.pause()
        return x

    def search():
        storage = f"sqlite:///{tmp_path}/study.db" if is_sql else None
        study = optuna.create_study(study_name="kept", storage=storage, load_if_exists=True)
        options = {"params": {"driver": os.getpid()}, "resume": True, "max_concurrent": 1}
        return study, trials.optimize(study, objective, 4, directory=directory, **options)

    with pytest.raises(SystemExit):
        search()
    study, results = search()
    assert [trial.attempts for trial in results] == [1, 1, 2, 1]
    for told, trial in zip(study.trials, results, strict=True):
        assert told.value == told.user_attrs["first"] == told.intermediate_values[0] == trial.config["x"]


def test_all_ranks_get_the_same_suggestions(directory):
    def objective(trial):
        values = np.array([trial.suggest_float("x", 1, 2)])
        with pyobjstore.Group("ranks", int(os.environ["RANK"]), 2) as group:
            group.allreduce(values)
        return values[0]

    study = optuna.create_study()
    trials.optimize(study, objective, 1, ranks=2, directory=directory, raise_on_failure=True)
    assert study.best_value == 2 * study.best_params["x"]


def test_choices_that_are_no_json_survive_a_kill_and_so_do_intermediate_values(directory):
    script = """
        import os, signal, sys, optuna
        from pyobjstore import trials

        def relu(): ...
        def gelu(): ...

        def objective(trial, driver):
            layers = trial.suggest_categorical("layers", [(n, n) for n in range(99)])
            activation = trial.suggest_categorical("activation", [relu, gelu])
            assert activation in (relu, gelu) and trials.last_checkpoint() in (None, layers)
            trial.report(layers[0], step := trials.current().attempt)
            trials.report({}, checkpoint=layers)
            if (trial.number, step) == (2, 1):
                while not trials.load(sys.argv[1])[2].checkpoint:
                    pass
                os.kill(driver, signal.SIGKILL)
                signal.pause()
            return layers[0]

        study = optuna.create_study(sampler=optuna.samplers.RandomSampler())
        results = trials.optimize(study, objective, 4, directory=sys.argv[1], resume=True, max_concurrent=1,
                                  params={"driver": os.getpid()}, raise_on_failure=True)
        assert [trial.params for trial in study.trials] == [trial.config for trial in results]
        print([list(trial.intermediate_values) for trial in study.trials])
    """
    with start_script(script, directory) as process:
        assert process.wait(60) == -signal.SIGKILL
    assert run_script(script, directory) == "[[1], [1], [1, 2], [1]]\n"


@pytest.mark.filterwarnings("ignore:Choices for a categorical")
def test_a_choice_that_equals_no_copy_of_itself_is_refused_by_name(tmp_path):
    def search(name, choices):
        def objective(trial):
            trial.suggest_categorical("scaler", choices=choices)
            return 0

        return trials.optimize(optuna.create_study(), objective, 2, directory=tmp_path / name)

    cause = "among the choices of 'scaler' is not equal to a copy of itself"
    assert [cause in trial.error for trial in search("object", [None, (1, object())])] == [True, True]
    assert statuses(search("fine", [np.float64("nan"), np.float32, len])) == ["done", "done"]

    space = {"scaler": optuna.distributions.CategoricalDistribution([object()])}
    configs = trials.OptunaSearch(optuna.create_study(), space, 1)
    with pytest.raises(pyobjstore.InvalidArgumentError, match=cause):
        trials.run(echo, configs, metric="loss", mode="min", directory=tmp_path / "space")


def test_a_trial_that_only_the_study_knows_as_finished_gets_its_config_back(directory):
    def search():
        objective = lambda trial: trial.suggest_float("x", 0, 1)  # noqa: E731
        return trials.optimize(study, objective, 1, directory=directory, resume=True, engine="inline")

    study = optuna.create_study()
    search()
    events = directory / "events.jsonl"
    events.write_text("".join(events.read_text().splitlines(True)[:3]))  # up to the trial's start
    assert search().best().config == study.best_params


def test_the_records_grow_in_step_with_an_objectives_reports(directory):
    def objective(trial):
        for step in range(300):
            trial.set_user_attr("epoch", step)
            trial.report(0, step)
        return 0

    trials.optimize(optuna.create_study(), objective, 1, directory=directory, engine="inline")
    assert (directory / "events.jsonl").stat().st_size < 300 * 300


def test_an_inline_objective_that_asks_but_never_reports_ends_at_its_time_limit(directory):
    def objective(trial):
        while True:
            trial.set_user_attr("alive", True)

    options = {"directory": directory, "engine": "inline", "time_limit": 0.01}
    assert "time limit" in trials.optimize(optuna.create_study(), objective, 1, **options)[0].error
