"""Checkpoints that are folders, and the best checkpoint."""

import math
import os
import shutil
import tempfile
from pathlib import Path

import pytest

import pyobjstore
from pyobjstore import trials
from tests.support import run_script
from tests.trials.conftest import cases
from tests.trials.helpers import die

MINIMISE = {"metric": "loss", "mode": "min"}


def train(config):
    """Appends its name to a file at each step, from a folder that is gone straight after the report."""
    previous = trials.last_checkpoint()
    text = (previous / "deep" / "trail").read_text() if previous else ""
    for loss in config["losses"][len(text) :]:
        text += config["name"]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "deep", "empty").mkdir(parents=True)
            Path(folder, "deep", "trail").write_text(text)
            Path(folder, "weights").write_bytes(text[-1].encode() * (1 << 20))
            Path(folder, "weights").chmod(0o750)
            Path(folder, "link").symlink_to("deep/trail")
            trials.report({"loss": loss}, checkpoint=trials.Files(folder))
        if len(text) == config.get("dies_at") and trials.current().attempt == 1:
            die()


def trail(folder):
    text = (folder / "deep" / "trail").read_text()
    assert (folder / "link").read_text() == text and (folder / "deep" / "empty").is_dir()
    assert (folder / "weights").read_bytes() == text[-1].encode() * (1 << 20)
    assert (folder / "weights").stat().st_mode & 0o777 == 0o750
    return text


def steps_on_disk(trial):
    return sorted(int(path.stem.rpartition("-")[2]) for path in trial.directory.glob("checkpoint-*.pos"))


def test_files_outlive_their_folder_and_move_with_the_experiment_and_its_mirror(run, directory, tmp_path):
    configs = [{"name": "a", "losses": [3, 1, math.nan, 2, 1, 4], "dies_at": 3}]
    results = run(train, configs, max_failures=1, keep_checkpoints=2, sync_to=tmp_path / "copy", **MINIMISE)
    assert not results.warnings and results[0].attempts == 2
    shutil.move(directory, tmp_path / "moved")
    for place in "moved", "copy":
        (trial,) = trials.load(tmp_path / place)
        assert (trail(trial.checkpoint), trail(trial.best_checkpoint)) == ("aaaaaa", "aa")
        assert trial.best_metrics == {"loss": 1} and steps_on_disk(trial) == [2, 5, 6]
    (trial.checkpoint / "link").write_text("changed")
    assert trail(trial.checkpoint) == "aaaaaa"


def test_files_pass_between_members_of_a_population(run_anywhere):
    configs = [{"name": "a", "losses": [1] * 3}, {"name": "b", "losses": [2] * 3}]
    members = trials.Population(configs, lambda config, _: config | {"name": "c"}, interval=2)
    assert [trail(trial.checkpoint) for trial in run_anywhere(train, members, **MINIMISE)] == ["aaa", "aac"]


def test_the_best_checkpoint_survives_a_resume_and_can_be_given_up(run_here, directory, tmp_path):
    def count(config, last):
        for step in range((trials.last_checkpoint() or 0) + 1, last + 1):
            trials.report({"score": -abs(step - 2)}, checkpoint=step)
        trials.report({"score": 5})  # the best report, but it has no checkpoint

    options = {"metric": "score", "mode": "max", "resume": True}
    run_here(count, [{}], params={"last": 4}, **options)
    events = directory / "events.jsonl"
    events.write_bytes(events.read_bytes()[:-20])
    (trial,) = run_here(count, [{}], params={"last": 7}, **options)
    assert (trial.best_metrics, trial.best_checkpoint, steps_on_disk(trial)) == ({"score": 5}, 2, [2, 7])
    (trial,) = run_here(count, [{}], params={"last": 4}, keep_best=False, directory=tmp_path / "b", **options)
    assert steps_on_disk(trial) == [4]
    with pytest.raises(trials.NoBestTrialError, match="no metric"):
        run_here(count, [{}], params={"last": 1}, directory=tmp_path / "c")[0].best_checkpoint  # noqa: B018


def test_a_best_checkpoint_that_the_disk_refuses_is_still_among_the_results(run_here, monkeypatch):
    def replace(source, target, replace=os.replace):
        if target.endswith("-step-1.pos"):
            raise OSError(28, "No space left on device")
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace)
    results = run_here(train, [{"name": "a", "losses": [1, 2, 3]}], **MINIMISE)
    assert (trail(results[0].best_checkpoint), trail(results[0].checkpoint)) == ("a", "aaa")
    assert "only in memory" in results.warnings[-1]


@cases("form", [(Path,)], [(str,), (lambda folder: {"epoch": 1, "path": Path(folder)},)])
def test_a_path_that_is_gone_when_its_trial_ends_is_pointed_out(run, tmp_path, form):
    def report_a_path(config):
        with tempfile.TemporaryDirectory() as folder:
            trials.report({}, checkpoint=form(folder if config["vanishes"] else str(tmp_path)))

    (warning,) = run(report_a_path, [{"vanishes": False}, {"vanishes": True}]).warnings
    assert "trial 1" in warning and "trials.Files(folder)" in warning


def test_files_refuses_what_it_cannot_keep(tmp_path):
    (tmp_path / "file").touch()
    for path, message in (tmp_path / "file", "is a file"), (tmp_path / "absent", "is missing"), (3, "path"):
        with pytest.raises(pyobjstore.InvalidArgumentError, match=message):
            trials.Files(path)
    (tmp_path / "loop").symlink_to(tmp_path)
    with pytest.raises(pyobjstore.Error, match="links to a folder that contains it"):
        pyobjstore.put(trials.Files(tmp_path))


def test_files_refuses_the_folder_that_holds_the_trials_own_checkpoints(run_here):
    def save_there(config):
        trials.report({}, checkpoint=trials.Files(trials.current().directory))

    (trial,) = run_here(save_there, [{}], engine="inline")
    assert "Save to a subfolder" in trial.error


def test_many_copies_share_one_descriptor_and_outlive_a_forked_child(run_here):
    def read_often(config):
        train(config)
        copies, descriptors = [trials.last_checkpoint()], len(os.listdir("/proc/self/fd"))
        copies += [trials.last_checkpoint() for _ in range(5)]
        if not os.fork():
            return None
        os.wait()
        assert [trail(copy) for copy in set(copies)] == ["a"] * 6
        assert len(os.listdir("/proc/self/fd")) <= descriptors

    run_here(read_often, [{"name": "a", "losses": [1]}], raise_on_failure=True)


def test_an_heirs_best_checkpoint_is_not_hidden_by_its_donors_of_the_same_step(run_here):
    def train(config):
        if not trials.last_checkpoint():
            trials.report(config, checkpoint=config)
        trials.report({"loss": 9})

    members = trials.Population([{"loss": 1}, {"loss": 2}], lambda config, _: config, interval=1)
    _, heir = run_here(train, members, engine="inline", **MINIMISE)
    assert (heir.checkpoint, heir.best_checkpoint) == ({"loss": 1}, {"loss": 2})


def test_no_temporary_copy_outlives_its_process_even_a_killed_one(directory, tmp_path):
    script = """
        import os, signal, sys
        from pyobjstore import trials

        def train(config):
            trials.report({}, checkpoint={"files": trials.Files(os.path.dirname(sys.argv[0]))})
            assert (trials.last_checkpoint()["files"] / "script.py").exists()
            if config["dies"]:
                os.kill(os.getpid(), signal.SIGKILL)

        results = trials.run(train, [{"dies": False}, {"dies": True}], directory=sys.argv[1])
        print(results.counts, os.listdir(os.environ["TMPDIR"]), os.listdir(results[1].checkpoint["files"]))
    """
    (scratch := tmp_path / "scratch").mkdir()
    output = run_script(script, directory, env={"TMPDIR": scratch})
    assert output == "{'done': 1, 'failed': 1} [] ['script.py']\n" and not list(scratch.iterdir())
