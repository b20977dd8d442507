import itertools
import logging
import re
import threading
import types

import numpy as np
import pytest

import pyobjstore
from pyobjstore import trials
from tests.trials.helpers import Counter, column, echo, statuses


def test_a_large_value_in_many_configs_is_stored_and_saved_once(run, directory):
    big = np.arange(1 << 21)
    before = pyobjstore.stats().used_bytes
    used = []

    def configs():
        for i in range(8):
            used.append(pyobjstore.stats().used_bytes - before)
            yield {"nested": {"i": i, "data": big}}

    results = run(lambda config: {"value": config["nested"]["data"][config["nested"]["i"]]}, configs())
    assert column(results, "value") == list(range(8))
    assert max(used) < 1.5 * big.nbytes
    assert len(list((directory / "objects").iterdir())) == 1
    assert np.array_equal(trials.load(directory)[5].config["nested"]["data"], big)


def test_a_config_is_captured_as_it_was_when_it_was_yielded(run_here):
    def configs():
        config = {"data": np.empty(1 << 16), "options": {}}
        for i in range(4):
            config["data"][:] = config["options"]["i"] = i
            yield config

    results = run_here(lambda config: {"seen": [config["data"][-1], config["options"]["i"]]}, configs())
    assert column(results, "seen") == [[i, i] for i in range(4)]
    assert [(t.config["data"][0], t.config["options"]["i"]) for t in results] == [(i, i) for i in range(4)]


def test_configs_are_consumed_only_as_workers_become_free(run, tmp_path):
    def configs():
        for i in range(6):
            yield {"i": i, "finished": len(list(tmp_path.glob("finished-*")))}

    results = run(lambda config: (tmp_path / f"finished-{config['i']}").touch(), configs(), max_concurrent=1)
    assert [trial.config["finished"] for trial in results] == list(range(6))


def test_scikit_learns_grid_and_sampler_work_as_configs(run_here, tmp_path):
    from sklearn.model_selection import ParameterGrid, ParameterSampler

    grid = ParameterGrid({"layers": [(8,), (8, 8)], "rate": np.array([0.1, 0.2])})
    sampler = ParameterSampler({"n": np.arange(100)}, 3, random_state=0)
    results = run_here(lambda config: {"text": repr(config)}, itertools.chain(grid, sampler))
    assert column(results, "text") == [repr(config) for config in [*grid, *sampler]]
    assert [trial.config for trial in trials.load(results.directory)] == [*grid, *sampler]


@pytest.mark.parametrize(
    ("bad", "error"),
    [
        ("no dict", pyobjstore.InvalidArgumentError),
        ({"lock": threading.Lock()}, pyobjstore.SerializationError),
    ],
)
def test_a_bad_config_is_raised_after_the_trials_before_it_have_finished(run_here, directory, bad, error):
    with pytest.raises(error):
        run_here(echo, [{"i": 0}, bad, {"i": 2}])
    assert statuses(trials.load(directory)) == ["done"]


def test_a_config_is_shown_as_its_trial_got_it_even_if_its_objects_change_later(run_here):
    def configs():
        weights = np.zeros(2)
        for value in range(3):
            weights[:] = value
            yield {"weights": weights, "function": echo}

    results = run_here(lambda config: config["weights"][0], configs(), metric="loss", mode="min")
    assert [trial.config["weights"].tolist() for trial in results] == [[0, 0], [1, 1], [2, 2]]
    assert results.best().config["function"] is echo


def test_a_config_keeps_the_objects_that_have_not_changed(run_here):
    configs = [{"model": Counter(), "shape": (1, 2), "scale": lambda x: x, "weights": np.ones(2)}]
    assert [trial.config for trial in run_here(lambda config: None, configs)] == configs


def test_values_of_a_config_that_share_an_object_still_do_in_the_trial_and_on_disk(run, directory):
    big = np.arange(1 << 18)

    def config(rate, size):
        model = types.SimpleNamespace(weights=np.zeros(size))
        optimizer = types.SimpleNamespace(rate=rate, parameters=[model.weights])
        stages = [{"data": big, "optimizer": optimizer}, {"data": big}]
        return {"model": model, "stages": stages, "shape": (size,), "ref": pyobjstore.put(rate)}

    def train(config):
        first, second = config["stages"]
        first["optimizer"].parameters[0] += first["optimizer"].rate
        return {"learnt": config["model"].weights[-1], "same": first["data"] is second["data"]}

    expected = [{"learnt": rate, "same": True} for rate in (1, 2, 3)]
    results = run(train, [config(1, 3), config(2, 3), config(3, 3000)])
    assert [trial.metrics for trial in results] == expected
    assert [train(trial.config) for trial in trials.load(directory)] == expected
    assert sum(path.stat().st_size for path in directory.glob("objects/*")) < 1.1 * big.nbytes


@pytest.mark.integration
def test_an_optimizer_in_a_config_trains_the_model_beside_it(run_here):
    torch = pytest.importorskip("torch")

    def train(config):
        config["model"](torch.ones(1)).backward()
        config["optimizer"].step()
        return {"weight": config["model"].weight.item()}

    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    configs = [{"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=lr)} for lr in (1, 2)]
    assert column(run_here(train, configs), "weight") == [-1, -2]


def test_objects_that_share_only_constants_are_still_saved_apart(run_here, directory):
    constants = {
        "dtype": np.dtype("f4"),
        "kind": int,
        "log": logging.getLogger(),
        "mode": re.I,
        "axes": (0, 1),
    }
    data = types.SimpleNamespace(rows=np.arange(1 << 18), **constants)
    run_here(
        lambda _: None, [{"data": data, "model": types.SimpleNamespace(i=i, **constants)} for i in range(3)]
    )
    assert len(list(directory.glob("objects/*"))) == 1


@pytest.mark.parametrize("first", [1, (1,)])
def test_a_config_that_contains_itself_is_refused_with_the_cause(run_here, directory, first):
    config = {"first": first}
    config["all"] = [config]
    with pytest.raises(pyobjstore.InvalidArgumentError, match="contains itself"):
        run_here(echo, [{}, config])
    assert statuses(trials.load(directory)) == ["done"]


@pytest.mark.parametrize("recovers", [True, False])
def test_a_large_value_that_the_disk_refuses_is_kept_and_saved_later(run_here, directory, recovers):
    def configs():
        (directory / "objects").touch()
        values = np.empty(9999)
        for i in range(2):
            values[:] = i
            yield {"values": values}
        if recovers:
            (directory / "objects").unlink()

    results = run_here(lambda _: None, configs())
    for shown in [results, trials.load(directory)] if recovers else [results]:
        assert [trial.config["values"][-1] for trial in shown] == [0, 1]
    assert recovers or "cannot resume" in results.warnings[-1]


def test_an_integer_too_long_for_json_ends_no_run(run_here, directory):
    results = run_here(echo, [{"n": 10**5000}, {"n": 10**400}], metric="n", mode="max")
    assert column(results, "n") == [hex(10**5000), 10**400]
    assert trials.load(directory)[0].config == {"n": 10**5000}
