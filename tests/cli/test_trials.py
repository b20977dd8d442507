import os
import re
import shutil
import sys

import pytest

from pyobjstore import trials
from tests.support import eventually, start_script

TAG = "\x1b[31m$x_$"


def train(config):
    if config["rate"] == 0:
        raise ValueError("a rate of zero")
    for step in range(3):
        trials.report({"loss": config["rate"] / (step + 1), "val": {"score": config["rate"]}, TAG: step})


@pytest.fixture(scope="module")
def experiment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs") / "experiment"
    configs = [{"rate": rate, "tag": TAG} for rate in (6.0, 3.0, 0, float("nan"), *range(10, 30))]
    trials.run(train, configs, metric="loss", mode="min", directory=directory)
    return directory


def test_the_best_trials_come_first_and_failures_give_their_error(cli, experiment):
    output = cli("trials", experiment)
    assert "24 trials" in output
    assert "23 done, 1 failed" in output
    assert "Best: trial 1, by the lowest last loss" in output
    assert re.findall(r"^(\d+) ", output, re.MULTILINE)[1:4] == ["1", "0", "4"]
    assert "4 more trials" in output
    assert "First failure: trial 2, ValueError: a rate of zero" in output
    assert "\x1b" not in output
    assert re.search(
        r"^2 +failed .*ValueError: a rate of zero$", cli("trials", experiment, "--all"), re.MULTILINE
    )


def test_json_has_every_trial_and_no_nan(cli, experiment):
    data = cli.json("trials", experiment)
    assert (data["best"], data["running"], len(data["trials"])) == (1, False, 24)
    assert data["trials"][1]["config"] == {"rate": 3.0, "tag": TAG}
    assert data["trials"][1]["metrics"]["loss"] == 1.0
    assert data["trials"][3]["metrics"]["loss"] is None


def test_another_metric_ranks_once_it_has_a_mode(cli, experiment):
    assert cli.json("trials", experiment, "--metric", "val/score", "--mode", "max")["best"] == 23
    assert "--mode min or --mode max" in cli("trials", experiment, "--metric", "val/score", status=1)
    assert "'loss'" in cli("trials", experiment, "--metric", "los", "--mode", "min", status=1)


def test_a_narrow_terminal_keeps_the_metric_that_ranks(cli, experiment):
    lines = cli.in_terminal(24, "trials", experiment)
    assert [line.split() for line in lines[3:5]] == [["trial", "status", "loss"], ["1", "done", "1"]]


def test_a_folder_of_experiments_gives_its_latest(cli, experiment, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "pyobjstore-trials holds no experiment" in cli("trials", status=1)
    for name, changed in (("a", 1), ("b", 3), ("c", 2)):
        os.utime(shutil.copytree(experiment, f"pyobjstore-trials/{name}"), (changed, changed))
    os.mkdir("pyobjstore-trials/notes")
    for arguments in ([], ["pyobjstore-trials"]):
        assert cli.json("trials", *arguments)["directory"] == str(tmp_path / "pyobjstore-trials/b")


def test_a_folder_without_an_experiment_is_named(cli, tmp_path):
    assert f"{tmp_path} holds no experiment" in cli("trials", tmp_path, status=1)


def test_a_running_experiment_shows_its_reports_and_ls_shows_its_data(cli, tmp_path):
    code = """
        import os, sys, time
        import numpy as np
        from pyobjstore import trials

        def train(config, data, stop):
            trials.report({"loss": 0.25})
            for _ in range(6000):
                if os.path.exists(stop):
                    return
                time.sleep(0.01)

        if __name__ == "__main__":
            params = {"data": np.ones((4321, 123)), "stop": sys.argv[2]}
            trials.run(train, [{}], params=params, metric="loss", mode="min", directory=sys.argv[1])
    """
    directory, stop = tmp_path / "live", tmp_path / "stop"
    with start_script(code, directory, stop) as driver:
        try:
            eventually(lambda: "0.25" in cli.process("trials", directory).stdout, timeout=60)
            output, listing = cli("trials", directory), cli.process("ls").stdout
        finally:
            stop.touch()
            driver.communicate(timeout=60)
    assert "still running: 1 running" in output
    assert re.search(rf"4\.1 MiB +memory .*\[{driver.pid}\]", listing)


def test_a_plot_without_matplotlib_says_what_to_install(cli, experiment, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "pip install matplotlib" in cli("trials", experiment, "--plot", tmp_path / "a.png", status=1)


@pytest.mark.integration
def test_a_plot_draws_the_best_curves_and_takes_names_as_text(cli, experiment, tmp_path):
    matplotlib = pytest.importorskip("matplotlib")
    path = tmp_path / "curves.svg"
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        cli("trials", experiment, "--plot", path)
        assert re.findall(r">trial (\d+)<", path.read_text())[:3] == ["1", "0", "4"]
        cli("trials", experiment, "--plot", path, "--metric", TAG)
        assert r"\x1b[31m$x_$" in path.read_text()
    assert "val/score" in cli("trials", experiment, "--plot", path, "--metric", "typo", status=1)
    assert "must end in" in cli("trials", experiment, "--plot", tmp_path / "curves", status=1)
    assert "No such file" in cli("trials", experiment, "--plot", tmp_path / "no/a.png", status=1)
