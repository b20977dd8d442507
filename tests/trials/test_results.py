import math

import pytest

import pyobjstore
from pyobjstore import trials
from tests.trials.helpers import echo

HISTORIES = [
    [{"loss": math.nan}],
    [{"loss": 0.1}, {"loss": math.nan}],
    [{"other": 0}],
    [{"loss": "0"}],
    [{"loss": 0.2}, {"loss": 0.9, "val": {"score": 7}}],
    [{"loss": 0.5, "val": {"score": 3}}],
    [{"loss": 0.5}],
    [{"loss": -5}, "fail"],
    [],
]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    def train(config, histories):
        for metrics in histories[config["i"]]:
            trials.report(metrics)

    configs = [{"i": i, "features": ["<b>\x1b[2J", 0.5][i % 2]} for i in range(len(HISTORIES))]
    options = {"metric": "loss", "mode": "min", "directory": tmp_path_factory.mktemp("experiment")}
    return trials.run(train, configs, params={"histories": HISTORIES}, **options)


@pytest.fixture(params=["returned", "loaded"])
def results(request, finished):
    return finished if request.param == "returned" else trials.load(finished.directory)


def test_a_nan_a_missing_metric_or_a_failed_trial_is_never_the_best(results):
    assert results.best().number == 5
    assert results.best(mode="max").number == 4
    assert results.best(scope="all").number == 1
    assert results.best(metric="val/score", mode="max").number == 4
    assert [trial.number for trial in results.top(9)] == [5, 6, 4]


def test_best_says_why_there_is_none(results):
    with pytest.raises(trials.NoBestTrialError, match=r"'los'.*'loss', 'other', 'val/score'"):
        results.best(metric="los", mode="min")
    with pytest.raises(pyobjstore.InvalidArgumentError, match="needs mode"):
        results.best(metric="other")
    with pytest.raises(pyobjstore.InvalidArgumentError, match="scope"):
        results.best("first")


def test_best_shows_the_error_when_every_trial_failed(run_here):
    results = run_here(lambda config: 1 / 0, [{}], metric="loss", mode="min")
    with pytest.raises(trials.NoBestTrialError, match="ZeroDivisionError"):
        results.best()


def test_best_needs_a_metric(run_here):
    results = run_here(echo, [{"x": 1}, {"x": 2}])
    with pytest.raises(trials.NoBestTrialError, match="no metric"):
        results.best()
    assert results.best(metric="x", mode="max").config == {"x": 2}


def test_to_arrow_has_a_row_for_each_trial_or_report_even_with_mixed_types(results):
    table = results.to_arrow().to_pydict()
    assert table["trial"] == table["config/i"] == list(range(9))
    assert table["status"] == ["done"] * 7 + ["failed", "done"]
    assert table["val/score"] == [None] * 4 + [7, 3] + [None] * 3
    assert table["config/features"][:2] == ["<b>\x1b[2J", "0.5"]
    assert results.to_arrow(history=True)["trial"].to_pylist() == [0, 1, 1, 2, 3, 4, 4, 5, 6, 7]


def test_rows_are_flat_dicts_whose_values_keep_their_types(results):
    assert results.rows()[5].items() >= {"trial": 5, "config/features": 0.5, "val/score": 3}.items()
    assert [row["report/step"] for row in results.rows(history=True) if row["trial"] == 4] == [1, 2]


def test_reprs_rank_the_trials_and_keep_users_text_as_text(results):
    lines = repr(results).splitlines()
    assert "9 trials (8 done, 1 failed)" in lines[0]
    assert lines[2].split()[:2] == ["5", "done"]
    assert repr(results[5]) == "<Trial 5 done config={i: 5, features: 0.5} metrics={loss: 0.5, val/score: 3}>"
    assert "A report must be a dict" in repr(results[7])
    assert "\x1b" not in repr(results) + repr(results[0])
    for markup in (results._repr_html_(), results[0]._repr_html_()):
        assert "<table>" in markup and "&lt;b&gt;" in markup and "<b>" not in markup
