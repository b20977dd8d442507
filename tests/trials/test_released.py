"""What version 0.1.0 wrote must open whole, and resume, for ever."""

import pickle
import subprocess
from pathlib import Path

import pytest

from pyobjstore import trials
from tests.trials import released
from tests.trials.helpers import statuses


@pytest.fixture
def runs(tmp_path):
    subprocess.run(["tar", "-xf", Path(__file__).with_name("format-1.tar.xz"), "-C", tmp_path], check=True)
    return tmp_path


def resume(folder, configs):
    trials.run(released.train, configs, directory=folder, resume=True, **released.GOAL)
    return trials.load(folder)


def check_progress(trial, steps):
    rate, reached = trial.config["rate"], range(1, steps + 1)
    assert trial.history == [{"loss": rate / step, "val": {"sum": rate * step}} for step in reached]
    assert [record.step for record in trial.records] == list(reached)
    state = trial.checkpoint
    assert (state["step"], state["frozen"].get()) == (steps, "é")
    assert state["weights"].tolist() == [rate * steps] * 3000


def test_a_released_experiment_loads_whole(runs):
    results = trials.load(runs / "configs")
    assert statuses(results) == ["done", "failed", "pruned", "interrupted"]
    assert (results.metric, results.mode, results.running, results.best().number) == ("loss", "min", False, 0)
    for trial, steps in zip(results, [4, 2, 1, 2], strict=True):
        check_progress(trial, steps)
    assert (results[1].error_summary, results[1].failures) == ("ValueError: diverged", 1)
    assert results[0].seconds == 0.014833
    config = results[3].config
    assert (config["shape"], config["few"].tolist(), config["ref"].get()) == ((1, 2), [0, 1, 2], 7)
    assert config["many"].tolist() == list(range(3000))


def test_a_released_experiment_resumes(runs):
    results = resume(runs / "configs", released.configs())
    assert statuses(results) == ["done", "failed", "pruned", "done", "done"]
    assert [trial.attempts for trial in results] == [1, 1, 1, 2, 1]
    for trial, steps in zip(results, [4, 2, 1, 4, 4], strict=True):
        check_progress(trial, steps)


@pytest.mark.integration
def test_a_released_study_is_rebuilt_and_finishes_its_grid(runs):
    search = released.search(pytest.importorskip("optuna"))
    for trial in resume(runs / "optuna", search):
        check_progress(trial, 4)
    told = [(trial.params["rate"], trial.value) for trial in search.study.trials]
    assert told == [(3, 0.75), (4, 1), (2, 0.5), (1, 0.25)]


def test_a_released_population_goes_on_with_what_it_inherited(runs):
    heir, donor = resume(runs / "population", released.population())
    assert (heir.status, heir.config, heir.donors) == ("done", {"rate": 2}, [(2, 1)])
    assert [report["val"]["sum"] for report in heir.history] == [8, 16, 10, 12]
    check_progress(donor, 4)


def test_released_pickles_of_results_and_of_every_public_name_load(runs):
    """A registered trainable, or a saved value, names these by their modules."""
    pickled = pickle.loads((runs / "objects.pickle").read_bytes())
    assert all(getattr(trials, name) is value for name, value in pickled["public"].items())
    for results in pickled["results"], pickled["loaded"]:
        assert results.best().config == {"rate": 1, "shape": (1, 2)}
        assert results.to_arrow()["loss"].to_pylist() == [0.25, 0.5]
    assert len(pickled["results"][1].history) == 4
