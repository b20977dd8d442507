import signal
import time

from pyobjstore import trials
from tests.support import start_script
from tests.trials.helpers import Counter, meet, numbered, statuses, wait_for


def test_a_time_limit_ends_trials_that_report_and_kills_those_that_hang(run):
    def train(config):
        if config["i"] == 1:
            trials.report({"loss": 1}, checkpoint="kept")
        while config["i"] == 0:
            trials.report({"loss": 2})
            time.sleep(0.02)
        time.sleep(600 if config["i"] < 3 else 0)

    results = run(train, numbered(4), time_limit=0.5, max_failures=3)
    assert statuses(results) == ["done", "done", "failed", "done"]
    assert [trial.reason for trial in results[:3]] == ["time limit"] * 3
    assert results[1].checkpoint == "kept"
    assert "time limit of 0.5 s" in results[2].error
    assert results[2].attempts == 1


def test_a_driver_that_is_busy_with_slow_configs_costs_no_trial_its_time(run_here, tmp_path):
    def configs():
        yield from [{"then": "waits"}, {"then": "reports"}, {"then": "returns"}, {"then": "leaves"}]
        (tmp_path / "busy").touch()
        time.sleep(3.2)

    def train(config):
        meet(tmp_path, 4)
        if config["then"] != "leaves":
            wait_for((tmp_path / "busy").exists)
        for step in range(3 * (config["then"] in ("waits", "reports"))):
            trials.report({"step": step}, checkpoint=step if config["then"] == "waits" else None)
        return {"step": 3}

    results = run_here(train, configs(), time_limit=2, total={"cpu": 4})
    assert [(trial.status, trial.reason, trial.metrics) for trial in results] == [
        ("done", "", {"step": 3})
    ] * 4
    assert max(trial.seconds for trial in results) < 2


def test_a_trial_that_does_little_but_save_checkpoints_still_reaches_its_limit(run):
    (trial,) = run(Counter, [{}], time_limit=0.2)
    assert (trial.reason, trial.checkpoint) == ("time limit", {"count": len(trial.history)})
    assert trial.seconds >= 0.2


def test_the_time_that_a_trial_has_used_survives_the_killing_of_its_driver(run_here, directory):
    script = """
        import os, signal, sys, time
        from pyobjstore import trials

        def train(config, driver):
            time.sleep(1.2)
            for step in range(2):
                trials.report({"step": step}, checkpoint=step)
            os.kill(driver, signal.SIGKILL)

        trials.run(train, [{}], params={"driver": os.getpid()}, directory=sys.argv[1])
    """
    with start_script(script, directory) as process:
        assert process.wait(60) == -signal.SIGKILL
    assert trials.load(directory)[0].seconds >= 1.2
    (trial,) = run_here(lambda _: ({"step": step} for step in range(2, 9)), [{}], resume=True, time_limit=1)
    assert (trial.reason, trial.metrics) == ("time limit", {"step": 2})
