"""What a report counts as, who hears of it, and reports from awkward places."""

import atexit
import csv
import json
import os
import signal
import sys
import time

import pytest

import pyobjstore
from pyobjstore import trials
from tests.support import run_script
from tests.trials.conftest import cases
from tests.trials.helpers import Counter, column, echo, numbered, process_identity, statuses, steps

MINIMISE = {"metric": "loss", "mode": "min"}


def test_a_report_without_the_metric_is_not_the_result(run_here, directory):
    def train(config):
        trials.report({"loss": 3 - config["i"], "accuracy": 1})
        trials.report({"loss": 2 - config["i"]})
        trials.report({"accuracy": -config["i"]})
        return {"runtime": 1}

    for results in run_here(train, numbered(2), **MINIMISE), trials.load(directory):
        assert results.best().metrics == {"loss": 1} and results[1].history[-1] == {"runtime": 1}
        assert results.best(metric="accuracy", mode="max").number == 0


@cases("is_generator", [(False,)], [(True,)])
def test_a_trial_that_was_unwound_leaves_nothing_to_the_next(run, tmp_path, is_generator):
    def reports(config):
        found = hasattr(sys, "open_run")
        sys.open_run = True
        writer = open(tmp_path / f"log-{config['i']}", "wb")  # noqa: SIM115
        atexit.register(writer.close)
        writer.write(b"buffered")
        yield {"found": found, "step": 1}
        del sys.open_run

    def train(config):
        for metrics in reports(config):
            trials.report(metrics)

    results = run(reports if is_generator else train, numbered(2), stop={"step": 1}, max_concurrent=1)
    assert column(results, "found") == [False, False]
    assert [path.read_text() for path in tmp_path.glob("log-*")] == ["buffered"] * 2


def test_a_class_that_was_stopped_leaves_its_worker_to_the_next(run):
    class Located(Counter):
        def step(self):
            return super().step() | {"process": process_identity()}

    assert len(set(column(run(Located, numbered(3), stop={"count": 1}, max_concurrent=1), "process"))) == 1


def test_a_signal_handler_may_report_at_any_moment(run):
    def train(config):
        def on_timer(*_):
            fired.append(1)
            trials.report({"timer": len(fired)}, checkpoint=len(fired))
            if len(fired) < 40:
                signal.setitimer(signal.ITIMER_REAL, 0.003)

        fired, count = [], 0
        signal.signal(signal.SIGALRM, on_timer)
        signal.setitimer(signal.ITIMER_REAL, 0.003)
        while len(fired) < 40:
            count += 1
            trials.report({"count": count}, checkpoint=count if count % 2 else None)

    (trial,) = run(train, [{}], raise_on_failure=True)
    assert [report["timer"] for report in trial.history if "timer" in report] == list(range(1, 41))
    counts = [report["count"] for report in trial.history if "count" in report]
    assert counts == list(range(1, len(counts) + 1))


def test_a_handler_that_reports_and_exits_while_a_report_waits_loses_nothing(run_here, tmp_path):
    def train(config):
        def on_signal(*_):
            trials.report({"saved": 1}, checkpoint="last words")
            sys.exit()

        signal.signal(signal.SIGUSR1, on_signal)
        trials.report({"pid": os.getpid()}, checkpoint="first")
        while True:
            trials.report({}, checkpoint="later")

    def preempt(trial, metrics):
        if "pid" in metrics:
            time.sleep(0.1)  # the trial's next report now waits for this thread
            os.kill(metrics["pid"], signal.SIGUSR1)
            time.sleep(0.1)

    results = run_here(train, numbered(2), on_report=preempt, max_concurrent=1, raise_on_failure=True)
    assert [(trial.metrics, trial.checkpoint) for trial in results] == [({"saved": 1}, "last words")] * 2


def test_trials_run_in_a_working_directory_that_was_deleted(run_here, tmp_path, monkeypatch):
    (gone := tmp_path / "gone").mkdir()
    monkeypatch.chdir(gone)
    gone.rmdir()
    assert statuses(run_here(echo, numbered(2))) == ["done"] * 2
    with pytest.raises(pyobjstore.InvalidArgumentError, match="working directory has been deleted"):
        trials.run(echo, [{}])


def test_a_csv_file_stays_small_when_every_report_has_a_name_of_its_own(run_here):
    (trial,) = run_here(lambda config: ({"loss": 1, f"m{i}": i} for i in range(1000)), [{}])
    with (trial.directory / "reports.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows[0]) == 105 and rows[99]["m99"] == "99" and json.loads(rows[-1]["other"]) == {"m999": 999}


def test_callbacks_hear_of_every_report_and_end_and_cannot_end_the_run(run_anywhere):
    heard = []

    def on_report(trial, metrics):
        heard.append((trial.number, metrics.pop("count"), os.getpid()))
        raise OSError("the tracking server is down")

    def on_finish(trial):
        heard.append((trial.number, trial.status, trial.checkpoint))

    results = run_anywhere(Counter, numbered(2), stop={"count": 2}, on_report=on_report, on_finish=on_finish)
    for number in range(2):
        expected = [(1, os.getpid()), (2, os.getpid()), ("done", {"count": 2})]
        assert [call[1:] for call in heard if call[0] == number] == expected
    assert column(results, "count") == [2, 2] and "tracking server is down" in results.warnings[0]
    with pytest.raises(pyobjstore.InvalidArgumentError, match=r"function of \(trial, metrics\)"):
        run_anywhere(echo, [{}], on_report=lambda metrics: None)


@pytest.mark.integration
def test_tensorboard_gets_every_number_of_every_report(run_here):
    events = pytest.importorskip("tensorboardX.proto.event_pb2")
    reports = [{"loss": 0.5, "val": {"loss": 2}, "note": "text"}, {"loss": 0.25}]
    (trial,) = run_here(lambda config: (report for report in reports), [{}], tensorboard=True)
    (path,) = trial.directory.glob("events.out.tfevents.*")
    data, found = path.read_bytes(), []
    while data:  # a length, its checksum, an event and its checksum
        end = 12 + int.from_bytes(data[:8], "little")
        event, data = events.Event.FromString(data[12:end]), data[end + 4 :]
        found += [(event.step, value.tag, value.simple_value) for value in event.summary.value]
    assert found == [(1, "loss", 0.5), (1, "val/loss", 2), (2, "loss", 0.25)]


def test_at_the_timeout_run_returns_and_the_rest_can_resume(run_anywhere, tmp_path):
    def train(config):
        for step in steps(3):
            trials.report({"loss": step}, checkpoint={"step": step})
            while config["i"] == 1 and step == 1 and not (tmp_path / "resumed").exists():
                trials.report({})
                time.sleep(0.01)

    options = {"resume": True, "max_concurrent": 1, **MINIMISE}
    run_anywhere(train, numbered(1), **options)
    results = run_anywhere(train, numbered(3), timeout=1, **options)
    assert statuses(results) in (["done", "interrupted"], ["done"]) and not results.failed
    (tmp_path / "resumed").touch()
    for trial in run_anywhere(train, numbered(3), **options):
        assert [report["loss"] for report in trial.history if report] == [0, 1, 2]


def test_a_debugger_works_in_the_inline_engine(directory):
    script = """
        import io, sys
        from pyobjstore import trials

        def train(config, data):
            data.append(config["i"])
            breakpoint()
            trials.report({"size": len(data)})

        sys.stdin = io.StringIO("p 'seen', data\\nc\\np 'seen', data\\nq\\ny\\n")
        try:
            trials.run(train, [{"i": 7}, {"i": 8}, {"i": 9}], params={"data": []}, engine="inline",
                       directory=sys.argv[1])
        finally:
            print(trials.load(sys.argv[1]).counts, trials.current(), sys.modules["__main__"].train is train)
            sys.exit()
    """
    output = run_script(script, directory)
    assert "('seen', [7])" in output and "('seen', [8])" in output
    assert "{'done': 1, 'interrupted': 1} None True" in output


def test_a_signal_reaches_an_inline_trial_that_makes_no_report(run_here, directory):
    def train(config):
        trials.report({}, checkpoint=1)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(600)

    with pytest.raises(SystemExit):
        run_here(train, [{}], engine="inline")
    assert [(trial.status, trial.checkpoint) for trial in trials.load(directory)] == [("interrupted", 1)]
