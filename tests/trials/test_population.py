import json
import math
import os
import signal

import numpy as np
import pytest

import pyobjstore
from pyobjstore import trials
from tests.trials.helpers import column, die, echo, statuses

MAXIMISE = {"metric": "height", "mode": "max"}


def faster(config, rng):
    config["speed"] += 10
    return config


def population(speeds=(1, 2, 3, 4), interval=2):
    return trials.Population([{"speed": speed} for speed in speeds], faster, interval, seed=0)


def climb(config, after_report=lambda step: None):
    state = trials.last_checkpoint() or {"step": 0, "height": 0}
    while state["step"] < 6:
        state = {"step": state["step"] + 1, "height": state["height"] + config["speed"]}
        trials.report(state, checkpoint=state)
        after_report(state["step"])


class Climber:
    def setup(self, config):
        self.speed, self.state = config["speed"], {"step": 0, "height": 0}

    def step(self):
        self.state = {"step": self.state["step"] + 1, "height": self.state["height"] + self.speed}
        return self.state

    def save(self):
        return self.state

    def load(self, state):
        self.state = state


def check_the_climb(results):
    """Member 0 inherits from 3 at step 2, and 1 from 0 at step 4. Nobody inherits at the end."""
    assert statuses(results) == ["done"] * 4
    assert [[report["height"] for report in trial.history] for trial in results] == [
        [1, 2, 22, 36, 50, 64],
        [2, 4, 6, 8, 60, 84],
        [3, 6, 9, 12, 15, 18],
        [4, 8, 12, 16, 20, 24],
    ]
    assert [trial.config["speed"] for trial in results] == [14, 24, 3, 4]
    assert [trial.donors for trial in results] == [[(2, 3)], [(4, 0)], [], []]
    assert [trial.checkpoint["height"] for trial in results] == [64, 84, 18, 24]


@pytest.mark.parametrize("workers", [1, 2, 4])
@pytest.mark.parametrize("trainable", [climb, Climber])
def test_the_worst_continue_from_the_best_however_many_run_at_once(run, directory, trainable, workers):
    options = {"stop": {"step": 6}, "checkpoint_every": 0} if trainable is Climber else {}
    results = run(
        trainable, population(), resources={"cpu": 0.25}, max_concurrent=workers, **options, **MAXIMISE
    )
    check_the_climb(results)
    check_the_climb(trials.load(directory))
    assert [trial.attempts for trial in results] == [1] * 4


def test_a_checkpoint_changes_hands_as_the_same_stored_object(run_here):
    def train(config):
        state = trials.last_checkpoint() or {"step": 0, "weights": pyobjstore.put(np.ones(1 << 16))}
        for step in range(state["step"] + 1, 3):
            metrics = {"height": config["speed"], "object": repr(state["weights"]).split(":")[0]}
            trials.report(metrics, checkpoint={**state, "step": step})

    heir, donor = run_here(train, population([1, 2], interval=1), **MAXIMISE)
    assert heir.history[0]["object"] != heir.history[1]["object"] == donor.history[0]["object"]


def test_members_that_crash_are_retried_and_the_outcome_is_the_same(run):
    def crash_once(step):
        if step == 3 and trials.current().attempt == 1:
            die()

    check_the_climb(run(climb, population(), params={"after_report": crash_once}, max_failures=1, **MAXIMISE))


def test_a_nan_member_is_replaced_and_a_failed_one_holds_nobody_up(run):
    results = run(climb, population([math.nan, "fails", 1, 2], interval=3), **MAXIMISE)
    assert statuses(results) == ["done", "failed", "done", "done"]
    assert results[0].donors == [(3, 3)] and results[0].metrics["height"] == 42


def test_an_interrupted_population_resumes_with_its_mutated_configs(run_here):
    def interrupt(step, driver=os.getpid()):  # noqa: B008
        if (step, *trials.current()[:2]) == (3, 0, 1):
            os.kill(driver, signal.SIGTERM)
            signal.pause()

    options = {"params": {"after_report": interrupt}, "resume": True, "max_concurrent": 1, **MAXIMISE}
    with pytest.raises(SystemExit):
        run_here(climb, population(), **options)
    check_the_climb(run_here(climb, population(), **options))


def test_an_heir_whose_inherited_checkpoint_never_reached_the_disk_resumes_with_its_own_config(
    run_here, directory, monkeypatch
):
    def train(config, driver):
        state = trials.last_checkpoint() or {"step": 0, "weights": np.zeros(config["width"])}
        for step in range(state["step"] + 1, 5):
            weights = state["weights"] + np.ones(config["width"])
            trials.report({"height": weights.sum()}, checkpoint={"step": step, "weights": weights})
            if (step, *trials.current()[:2]) == (3, 0, 1):
                os.kill(driver, signal.SIGTERM)
                signal.pause()

    def replace(source, target, replace=os.replace):
        if "-step-3" in target:
            raise OSError(28, "No space left on device")
        replace(source, target)

    members = trials.Population([{"width": 2, "pair": (0, 1)}, {"width": 3}], lambda config, _: config, 2)
    options = {"params": {"driver": os.getpid()}, "max_concurrent": 1, "keep_checkpoints": None, **MAXIMISE}
    with monkeypatch.context() as disk, pytest.raises(SystemExit):
        disk.setattr(os, "replace", replace)
        run_here(train, members, **options)
    assert trials.load(directory)[0].donors == [(2, 1)]
    for heir, _ in run_here(train, members, resume=True, **options), trials.load(directory):
        assert (heir.status, heir.config, heir.donors) == ("done", {"width": 2, "pair": (0, 1)}, [])
    assert json.loads((heir.directory / "config.json").read_text())["width"] == 2


def test_members_without_checkpoints_are_pointed_out(run_here):
    results = run_here(lambda c: ({"height": c["speed"]} for _ in range(5)), population(), **MAXIMISE)
    assert column(results, "height") == [1, 2, 3, 4]
    assert "has no checkpoint" in results.warnings[0]


def test_a_population_checks_its_arguments(run_here):
    for arguments, message in [(([{}], None, 1), "mutate"), (([{}], faster, 0), "interval")]:
        with pytest.raises(pyobjstore.InvalidArgumentError, match=message):
            trials.Population(*arguments)
    with pytest.raises(pyobjstore.InvalidArgumentError, match="at most 10000"):
        trials.Population(iter(dict, None), faster, 1)
    with pytest.raises(pyobjstore.InvalidArgumentError, match="needs metric"):
        run_here(echo, population())


def test_members_keep_their_own_values_from_a_generator_that_refills_one_array(run_here):
    def configs():
        weights = np.zeros(1)
        for value in range(3):
            weights[:] = value
            yield {"weights": weights}

    population = trials.Population(configs(), lambda config, rng: config, interval=2)
    results = run_here(lambda config: config["weights"][0], population, metric="loss", mode="min")
    assert [trial.metrics["loss"] for trial in results] == [0, 1, 2]
