import csv
import decimal
import io
import json
import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pyobjstore import trials
from tests.support import eventually, run_script
from tests.trials.helpers import column, echo, json_lines, numbered, statuses, steps, wait_for


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_late_nested_and_numpy_metrics_are_all_kept(run_here, directory):
    def train(config):
        trials.report({"loss": np.float32(0.5), "n": np.int64(2**40), "ok": np.bool_(True)})
        trials.report({"loss": math.nan, "val": {"top": {1: np.array(0.25)}, "each": np.arange(2)}})
        trials.report({"status": "mine", "price": decimal.Decimal("1.5"), "odd": b"\xff", "none": None})

    (trial,) = run_here(train, [{"rate": 0.1}])
    expected = [
        {"loss": 0.5, "n": 2**40, "ok": True},
        {"loss": math.nan, "val": {"top": {"1": 0.25}, "each": [0, 1]}},
        {"status": "mine", "price": 1.5, "odd": "b'\\xff'", "none": None},
    ]
    on_disk = [line["metrics"] for line in json_lines(trial.directory / "reports.jsonl")]
    assert repr(trial.history) == repr(trials.load(directory)[0].history) == repr(on_disk) == repr(expected)
    assert json.loads((trial.directory / "config.json").read_text()) == {"rate": 0.1}
    rows = read_csv(trial.directory / "reports.csv")
    assert [(row["loss"], row["val/top/1"], row["val/each"]) for row in rows] == [
        ("0.5", "", ""),
        ("nan", "0.25", "[0, 1]"),
        ("", "", ""),
    ]
    (row,) = read_csv(directory / "results.csv")
    assert (row["status"], row["metrics/status"], row["config/rate"]) == ("done", "mine", "0.1")


@pytest.mark.integration
def test_torch_scalars_are_kept_as_numbers(run_here):
    pytest.importorskip("torch")

    def train(config):
        import torch

        weight = torch.ones(2, requires_grad=True)
        return {"loss": (weight * 2).sum(), "half": torch.tensor(0.5).bfloat16(), "one": torch.tensor([3])}

    results = run_here(train, [{}], metric="one", mode="max")
    assert results.best().metrics == {"loss": 4.0, "half": 0.5, "one": [3]}


def test_text_cannot_become_a_formula_nor_a_config_a_path(run_here, directory, tmp_path):
    texts = ["=1+1", "+1", "-1+1", "@SUM(A1)", "\t=1", "\r=1", " =1", "../../../out", "a;=1", "a\0\ud800"]
    results = run_here(lambda c: {"text": c["text"], "=key": -1.5}, [{"text": text} for text in texts])
    assert column(results, "text") == column(trials.load(directory), "text") == texts
    rows = read_csv(directory / "results.csv")
    quoted = ["'" + text for text in texts[:7]]
    assert (
        [row["text"] for row in rows[:9]] == [row["config/text"] for row in rows[:9]] == quoted + texts[7:9]
    )
    assert read_csv(results[0].directory / "reports.csv")[0]["text"] == "'=1+1"
    assert rows[0]["'=key"] == "-1.5"
    assert os.listdir(tmp_path) == ["experiment"]
    assert sorted(os.listdir(directory / "trials")) == [f"{number:06d}" for number in range(10)]
    assert results.to_arrow().num_rows == 10


def test_each_trials_output_goes_to_its_own_file(run, capfd):
    def train(config):
        import ctypes

        print(f"python {config['i']}")
        os.write(2, b"descriptor\n")
        subprocess.run(["echo", "child"], check=True)
        print("h\xe9llo", file=sys.stderr)
        ctypes.CDLL(None).printf(b"native\n")

    results = run(train, numbered(3), max_concurrent=1)
    logs = [(trial.directory / "output.log").read_text(encoding="utf-8") for trial in results]
    assert logs == [f"python {i}\ndescriptor\nchild\nh\xe9llo\nnative\n" for i in range(3)]
    assert "descriptor" not in "".join(capfd.readouterr())


def test_a_trial_that_closes_stdout_or_moves_away_does_not_affect_the_next(run):
    def train(config):
        trials.report({"cwd": os.getcwd()})
        print("mine", config["i"])
        os.chdir("/")
        if config["i"]:
            sys.stdout = io.TextIOWrapper(sys.stdout.buffer)
        else:
            sys.stdout.close()

    results = run(train, numbered(3), max_concurrent=1)
    assert [(t.directory / "output.log").read_text() for t in results] == [f"mine {i}\n" for i in range(3)]
    assert len(set(column(results, "cwd"))) == 1


def test_without_a_directory_a_new_one_is_made_and_shown(run_here, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    first, second = (run_here(echo, [{}], directory=None).directory for _ in range(2))
    assert first != second and first.parent == second.parent == tmp_path / "pyobjstore-trials"
    assert str(first) in capsys.readouterr().err


def test_an_existing_experiment_is_never_overwritten(run_here, directory):
    run_here(echo, [{"first": 1}])
    before = {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
    with pytest.raises(FileExistsError, match="resume=True"):
        run_here(echo, [{"second": 2}])
    assert {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()} == before


def test_other_files_in_the_directory_are_never_overwritten(run_here, directory):
    directory.mkdir()
    (directory / "results.csv").write_text("mine")
    with pytest.raises(FileExistsError, match=r"results\.csv"):
        run_here(echo, [{}], resume=True)
    assert (directory / "results.csv").read_text() == "mine"


def test_a_directory_that_cannot_be_made_is_refused_at_once(run_here, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(trials.ExperimentError, match="Give another directory"):
        run_here(echo, [{}], directory=tmp_path / "file" / "experiment")


def test_two_experiments_run_side_by_side(run, tmp_path):
    def train(config):
        (tmp_path / f"{config['name']}-started").touch()
        wait_for(lambda: len(list(tmp_path.glob("*-started"))) == 2)
        return config

    with ThreadPoolExecutor() as threads:
        both = [threads.submit(run, train, [{"name": name}], directory=tmp_path / name) for name in "ab"]
    assert [future.result()[0].metrics for future in both] == [{"name": "a"}, {"name": "b"}]


def test_a_running_experiment_can_be_loaded_but_not_resumed(run, directory, tmp_path):
    def train(config):
        trials.report({"loss": config["i"]}, checkpoint={"model": config["i"]})
        wait_for(lambda: config["i"] == 0 or (tmp_path / "go").exists())

    with ThreadPoolExecutor() as threads:
        future = threads.submit(run, train, numbered(2), metric="loss", mode="max")
        try:
            eventually(lambda: len(list(directory.glob("trials/*/*.pos"))) == 2, 60)
            eventually(lambda: statuses(trials.load(directory)) == ["done", "running"])
            live = trials.load(directory)
            assert live.running and live.best().checkpoint == {"model": 1}
            with pytest.raises(trials.ExperimentExistsError, match="is running"):
                run(train, numbered(2), resume=True)
        finally:
            (tmp_path / "go").touch()
    assert statuses(future.result()) == ["done"] * 2
    assert not trials.load(directory).running


def test_what_is_no_experiment_or_a_newer_or_damaged_one_gets_a_clear_error(run_here, directory, tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no experiment"):
        trials.load(tmp_path)
    run_here(echo, [{}])
    with (directory / "events.jsonl").open("a") as events:
        events.write("nonsense\n")
    with pytest.raises(trials.ExperimentError, match=r"Line 5 of .*events\.jsonl is damaged"):
        trials.load(directory)
    manifest = json.loads((directory / "experiment.json").read_text())
    (directory / "experiment.json").write_text(json.dumps(manifest | {"version": 3}))
    for attempt in (lambda: trials.load(directory), lambda: run_here(echo, [{}], resume=True)):
        with pytest.raises(trials.ExperimentError, match=r"version 3.*Upgrade"):
            attempt()


@pytest.mark.parametrize(("keep", "kept"), [(1, [6]), (2, [5, 6]), (None, [1, 2, 3, 4, 5, 6])])
def test_only_the_latest_checkpoints_stay_on_disk(run_here, keep, kept):
    def train(config):
        for step in steps(6):
            trials.report({}, checkpoint={"step": step})

    (trial,) = run_here(train, [{}], keep_checkpoints=keep)
    names = sorted(path.name for path in trial.directory.glob("checkpoint*"))
    assert names == [f"checkpoint-{step:06d}-step-{step}.pos" for step in kept]


def test_a_failing_log_is_reported_and_written_in_full_once_it_can_be(run, directory, caplog):
    blocked = [directory / "trials" / "000000" / name for name in ("reports.jsonl", "output.log")]

    def configs():
        for path in blocked:
            path.mkdir(parents=True)
        yield {"i": 0}
        for path in blocked:
            path.rmdir()
        yield {"i": 1}

    def train(config):
        for step in range(3):
            print("step", step)
            trials.report({"step": step})
        raise ValueError("the real error")

    trial = run(train, configs(), max_concurrent=1)[0]
    assert "Cannot write a record or log (Is a directory)" in caplog.text
    assert trial.error_summary == "ValueError: the real error"
    assert trials.load(directory)[0].history == [{"step": step} for step in range(3)]
    assert blocked[1].read_text() == "step 0\nstep 1\nstep 2\n"


def test_a_full_disk_ends_no_trial_and_loses_no_result(directory):
    output = run_script(
        """
        import resource, sys, numpy as np, pyobjstore
        from pyobjstore import trials

        def train(config):
            resource.setrlimit(resource.RLIMIT_FSIZE, (2000, resource.RLIM_INFINITY))
            for step in range(50):
                print("x" * 100)
                trials.report({"step": step, "text": "y" * 100})
            resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
            trials.report({"step": 50}, checkpoint=np.arange(5000))

        def configs():
            yield {}
            resource.setrlimit(resource.RLIMIT_FSIZE, (2000, resource.RLIM_INFINITY))

        results = trials.run(train, configs(), directory=sys.argv[1], total={"cpu": 2})
        print(results[0].status, len(results[0].history), results[0].checkpoint[-1], *results.warnings)
        """,
        directory,
    )
    assert output.startswith("done 51 4999")
    assert "Cannot save a checkpoint (File too large)" in output and "only in memory" in output
    assert "could not be written in full" in output
    (trial,) = trials.load(directory)
    assert trial.status == "interrupted" and trial.checkpoint is None and trial.history
    assert not list(directory.rglob("*.partial"))
