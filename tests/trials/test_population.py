import json
import math
import os
import random
import signal
import subprocess
import time

import numpy as np
import pytest

import pyobjstore
from pyobjstore import trials
from tests.support import start_script
from tests.trials.conftest import cases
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


@cases("trainable, workers", [(climb, 4), (Climber, 1)], [(climb, 1), (climb, 2), (Climber, 2), (Climber, 4)])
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


def test_a_nan_member_is_replaced_and_a_failed_one_holds_nobody_up(run_here):
    results = run_here(climb, population([math.nan, "fails", 1, 2], interval=3), **MAXIMISE)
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


@pytest.mark.parametrize("is_donors_lost", [False, True])
def test_an_heir_with_no_checkpoint_of_its_own_inherits_again_or_else_keeps_its_config(
    run_here, directory, monkeypatch, is_donors_lost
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
    expected = ({"width": 3}, [(2, 1)])
    if is_donors_lost:
        next(directory.glob("trials/000001/*-step-2.pos")).unlink()
        expected = ({"width": 2, "pair": (0, 1)}, [])
    resumed = run_here(train, members, resume=True, **options)
    assert ("without its inheritance" in str(resumed.warnings)) == is_donors_lost
    for heir, _ in resumed, trials.load(directory):
        assert (heir.status, heir.config, heir.donors) == ("done", *expected)
    assert json.loads((heir.directory / "config.json").read_text())["width"] == expected[0]["width"]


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


# Runs a seeded population in a fork for each line "folder seconds signal", and says whether it finished.
KILLED = """
    import os, signal, sys, threading, time
    from pyobjstore.trials import Population, last_checkpoint, report, run

    def train(config):
        step, loss = last_checkpoint() or (0, 10.0)
        for step in range(step + 1, 14):
            loss = (loss * config["rate"] + step) % 7
            report({"loss": loss}, checkpoint=(step, loss) if step % config["every"] == 0 else None)

    def configs():
        return [{"rate": 1 + i / 7, "every": 1 + i % 3} for i in range(8)]

    def mutate(config, rng):
        return {**config, "rate": config["rate"] * rng.uniform(0.8, 1.2)}

    for line in sys.stdin:
        folder, seconds, number = line.split()
        if not (pid := os.fork()):
            timer = threading.Timer(float(seconds), os.kill, (os.getpid(), int(number)))
            arm = lambda *_: timer.ident or timer.start()
            run(train, Population(configs(), mutate, 2, seed=0), metric="loss", mode="min", directory=folder,
                resume=True, progress=False, on_report=arm, max_concurrent=3, total={"cpu": 3})
            os._exit(0)
        print(os.waitpid(pid, 0)[1], flush=True)
"""


def test_a_population_that_is_killed_at_random_instants_ends_as_an_uninterrupted_one(tmp_path):
    def finishes(name, seconds, number):
        print(tmp_path / name, seconds, int(number), file=process.stdin, flush=True)
        status = os.waitstatus_to_exitcode(int(process.stdout.readline()))
        assert status in (0, -number, 128 + number)
        return status == 0

    def outcome(name):
        return [
            (trial.status, trial.config, trial.donors, trial.metrics, trial.checkpoint, trial.best_checkpoint)
            for trial in trials.load(tmp_path / name)
        ]

    rng, kills = random.Random(0), 0
    with start_script(KILLED, stderr=subprocess.DEVNULL) as process:
        began = time.monotonic()
        assert finishes("straight", 600, signal.SIGKILL)
        span = (time.monotonic() - began) / 5
        assert sum(len(donors) for _, _, donors, *_ in outcome("straight")) > 4
        while kills < int(os.environ.get("POPULATION_KILLS", 12)):
            name = f"after-{kills}"
            while not finishes(
                name, rng.uniform(0, span), rng.choice([signal.SIGKILL] * 3 + [signal.SIGTERM])
            ):
                kills += 1
            kills += 1
            assert outcome(name) == outcome("straight")
            assert {p.name.split("-", 2)[2] for p in (tmp_path / name).rglob("*.pos")} == {
                p.name.split("-", 2)[2] for p in (tmp_path / "straight").rglob("*.pos")
            }


def test_members_that_were_at_a_meeting_when_the_timeout_came_attend_it_after_a_resume(run, tmp_path):
    def dawdle(step):
        while (step, trials.current().number) == (1, 3) and not (tmp_path / "resumed").exists():
            time.sleep(0.01)

    options = {"params": {"after_report": dawdle}, "resume": True, **MAXIMISE}
    assert statuses(run(climb, population(), timeout=1.5, **options)) == ["interrupted"] * 4
    (tmp_path / "resumed").touch()
    check_the_climb(run(climb, population(), **options))


def test_a_resumed_population_keeps_its_size_and_adds_only_what_is_new(run_here):
    run_here(climb, population([1, 2], interval=9), **MAXIMISE)
    results = run_here(climb, population([9, 2, 7], interval=9), resume=True, **MAXIMISE)
    assert [trial.config["speed"] for trial in results] == [1, 2, 7]
