"""`pyobjstore trials DIR --stop N` and `--add CONFIG`, on a running experiment."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pyobjstore import trials
from pyobjstore.cli import main
from tests.support import eventually
from tests.trials.helpers import echo, numbered, statuses


@pytest.fixture
def steer(directory, capsys):
    def steer(*arguments):
        status = main(["trials", str(directory), *arguments])
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return steer


def has_reported(directory, count):
    return (directory / "experiment.json").exists() and sum(
        bool(t.history) for t in trials.load(directory)
    ) >= count


def train(config):
    trials.report({"loss": config["i"]})
    while config["i"] < 2:  # one goes on reporting, and one falls silent
        time.sleep(0.01)
        if config["i"] == 0:
            trials.report({"loss": 0})


def test_trials_are_stopped_and_added_and_a_resumed_run_loses_no_config(run, directory, steer):
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(run, train, iter(numbered(2)), progress=False, max_concurrent=2, timeout=90)
        eventually(lambda: has_reported(directory, 2), 60)
        added = json.loads(steer("--add", '{"i": 7}', "--add", '{"i": 8}', "--json"))["added"]
        assert added == [2, 3] and "Stopped trial 3" in steer("--stop", "3")
        assert "finished already" in steer("--stop", "3") and "no trial 9" in steer("--stop", "9")
        assert "Stopped trial 1" in steer("--stop", "0", "--stop", "1")
        results = running.result()
    assert statuses(results) == ["pruned", "pruned", "done", "pruned"] and not results[0].error
    assert results[1].reason == "stopped on request" and results[2].metrics == {"loss": 7}
    assert "is not running" in steer("--stop", "0")
    assert [trial.config["i"] for trial in run(echo, iter(numbered(3)), resume=True)] == [0, 1, 7, 8, 2]


@pytest.mark.parametrize("text", ["rate=0.1", "{'rate': 0.1}", "[1]", '{"a": 1, "a": 2}', '{"a": 0,1}', ""])
def test_a_config_that_is_no_json_object_is_refused_with_an_example(run_here, steer, text):
    run_here(echo, [])
    assert """such as '{"rate": 0.1""" in steer("--add", text)


@pytest.mark.integration
@pytest.mark.parametrize("form", ["search", "objective"])
def test_a_study_is_told_of_added_and_stopped_trials(directory, steer, form):
    optuna = pytest.importorskip("optuna")
    study = optuna.create_study()
    study.enqueue_trial({"i": 0})
    options = {"directory": directory, "progress": False, "total": {"cpu": 2}}
    with ThreadPoolExecutor(1) as thread:
        if form == "search":
            search = trials.OptunaSearch(study, {"i": optuna.distributions.IntDistribution(0, 9)}, n=1)
            running = thread.submit(trials.run, train, search, metric="loss", mode="min", **options)
        else:
            objective = lambda trial: train({"i": (i := trial.suggest_int("i", 0, 9))}) or i  # noqa: E731
            running = thread.submit(trials.optimize, study, objective, 1, **options)
        eventually(lambda: has_reported(directory, 1), 60)
        steer("--add", '{"i": 7}', "--stop", "0")
        running.result()
    assert [trial.state.name for trial in study.trials] == ["PRUNED", "COMPLETE"]
    assert (study.best_params, study.best_value) == ({"i": 7}, 7)


def test_a_stop_that_comes_too_late_for_an_inline_trial_does_not_end_the_next(run_here, directory):
    def train(config):
        if config["i"] == 0:
            (directory / "requests").mkdir()
            (directory / "requests" / "late.request").write_text('{"stop": 0}')
            time.sleep(0.1)  # the driver looks for requests as soon as this returns
        else:
            for step in range(3):
                trials.report({"step": step})

    assert [len(trial.history) for trial in run_here(train, numbered(2), engine="inline")] == [0, 3]
