import builtins
import ctypes
import os
import signal
import sys

import numpy as np
import psutil
import pytest

import pyobjstore
from pyobjstore import trials
from tests.trials.helpers import Counter, die, meet, numbered, statuses, steps


@pytest.mark.parametrize("how", ["exception", "kill"])
def test_a_retry_continues_from_the_last_checkpoint(run, how):
    def train(config):
        for step in steps(5):
            trials.report({"step": step}, checkpoint={"step": step, "weights": np.full(1 << 16, step)})
            if step == 2:
                die() if how == "kill" else 1 / 0

    (trial,) = run(train, [{}], max_failures=1)
    assert (trial.status, trial.attempts, trial.failures) == ("done", 2, 1)
    assert [report["step"] for report in trial.history] == [0, 1, 2, 3, 4]
    assert ("SIGKILL" if how == "kill" else "ZeroDivisionError") in trial.error
    assert trial.checkpoint["weights"][-1] == 4


def test_a_class_is_restored_from_its_last_periodic_checkpoint(run_here):
    (trial,) = run_here(Counter, [{"fail_at": 4}], stop={"count": 5}, checkpoint_every=2, max_failures=1)
    assert [report["count"] for report in trial.history] == [1, 2, 3, 3, 4, 5]
    assert [(record.attempt, record.step) for record in trial.records[2:4]] == [(1, 3), (2, 3)]


def test_a_trial_that_fails_after_its_last_report_takes_no_further_step(run):
    def train(config):
        try:
            for step in steps(100):
                trials.report({"step": step}, checkpoint={"step": step})
        finally:
            die()

    (trial,) = run(train, [{}], stop={"step": 2}, max_failures=1)
    assert (trial.status, trial.metrics) == ("done", {"step": 2})


def test_a_failure_ends_only_its_own_trial_and_keeps_its_first_error(run, directory, caplog):
    def train(config):
        if config["i"] == 1:
            trials.report({"loss": -100})
            raise KeyError(f"attempt {trials.current().attempt}")
        if config["i"] == 2:
            sys.exit(3)
        return {"loss": config["i"]}

    for results in run(train, numbered(4), metric="loss", mode="min", max_failures=2), trials.load(directory):
        assert statuses(results) == ["done", "failed", "failed", "done"]
        assert results[1].attempts == 3
        assert results[1].error_summary == "KeyError: 'attempt 1'"
        assert "raise KeyError(" in results[1].error, "the traceback shows its source"
        assert "in train" in results[1].error and "_worker" not in results[1].error
        assert results.best().number == results.best("all").number == 0
    assert "2 of 4 trials failed" in caplog.text
    assert "trial 1: KeyError: 'attempt 1'" in caplog.text and "trial 2: SystemExit: 3" in caplog.text


def test_raise_on_failure_raises_once_every_trial_has_run(run_here):
    with pytest.raises(trials.TrialError, match="ZeroDivisionError") as raised:
        run_here(lambda config: 1 / config["i"], numbered(3), raise_on_failure=True)
    assert statuses(raised.value.results) == ["failed", "done", "done"]


def test_a_group_of_exceptions_is_summarised_by_its_own_line(run_here):
    def train(config):
        raise getattr(builtins, "ExceptionGroup", RuntimeError)("two loaders", [KeyError(1), KeyError(2)])

    assert "two loaders" in run_here(train, [{}])[0].error_summary


def test_a_checkpoint_that_cannot_be_pickled_fails_its_trial_with_the_cause(run_here):
    (trial,) = run_here(lambda config: trials.report({}, checkpoint=(x for x in ())), [{}])
    assert trial.status == "failed" and "SerializationError" in trial.error


def test_a_native_crash_names_its_signal_and_leaves_a_stack_in_the_log(run_here):
    def crashing_trainable(config):
        ctypes.string_at(1)

    (trial,) = run_here(crashing_trainable, [{}])
    assert "SIGSEGV" in trial.error
    assert "crashing_trainable" in (trial.directory / "output.log").read_text()


def test_killing_every_worker_at_once_costs_only_retries(run, tmp_path, engine):
    def train(config):
        for step in steps(3):
            trials.report({"step": step}, checkpoint={"step": step})
            if step == 1 and config["i"] < 2:
                meet(tmp_path, 2)
                die()

    results = run(train, numbered(4), max_failures=1, total={"cpu": 2} if engine == "local" else None)
    assert [[report["step"] for report in trial.history] for trial in results] == [[0, 1, 2]] * 4
    assert [trial.attempts for trial in results] == [2, 2, 1, 1]


def test_the_run_survives_the_death_of_the_process_that_launches_workers(run_here):
    def train(config):
        if config["i"] == 1 and trials.current().attempt == 1:
            os.kill(os.getppid(), signal.SIGKILL)
            signal.pause()

    assert statuses(run_here(train, numbered(6), max_failures=1)) == ["done"] * 6


def test_a_worker_that_dies_between_trials_costs_no_trial_a_failure(run_here, tmp_path):
    def configs():
        yield {}
        worker = psutil.Process(int((tmp_path / "pid").read_text()))
        worker.kill()
        worker.wait(30)
        yield {}

    results = run_here(lambda _: (tmp_path / "pid").write_text(str(os.getpid())), configs(), max_concurrent=1)
    assert [(trial.status, trial.attempts, trial.error) for trial in results] == [("done", 1, None)] * 2


def test_workers_that_can_never_start_end_the_run_with_an_error(run_here, directory, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import os; os._exit(1)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(pyobjstore.WorkerDiedError, match="before they are ready"):
        run_here(lambda config: None, [{}])
    assert statuses(trials.load(directory)) == ["interrupted"]
