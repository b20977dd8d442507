import numpy as np
import pyarrow.fs
import pytest

import pyobjstore
from pyobjstore import trials
from tests.trials.helpers import echo, json_lines, numbered, statuses, steps, wait_for


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and path.name != "experiment.lock"]
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def train(config):
    for step in steps(3):
        print("step", step)
        trials.report({"step": step}, checkpoint={"step": step})


@pytest.mark.parametrize(
    "spell",
    [
        lambda path: path,
        lambda path: path.as_uri() + "/",
        lambda path: (pyarrow.fs.LocalFileSystem(), str(path)),
        lambda path: pyarrow.fs.SubTreeFileSystem(str(path), pyarrow.fs.LocalFileSystem()),
    ],
)
def test_the_mirror_ends_up_equal_to_the_folder(run_here, directory, tmp_path, spell):
    configs = [{"big": np.ones(1 << 14)}, {}]
    results = run_here(train, configs, sync_to=spell(tmp_path / "a copy"), sync_every=0.001)
    assert contents(tmp_path / "a copy") == contents(directory)
    assert results.warnings == []


def test_the_mirror_is_kept_up_while_trials_run(run, tmp_path):
    copy = tmp_path / "copy" / "trials" / "000000"

    def train(config):
        for step in (1, 2):
            print("output", step)
            trials.report({}, checkpoint=step)
            expected = [f"checkpoint-00000{step}-step-{step}.pos"]
            wait_for(lambda: [path.name for path in copy.glob("*.pos")] == expected)  # noqa: B023
        print("silent from here")
        wait_for(lambda: (copy / "output.log").exists() and "silent" in (copy / "output.log").read_text())

    assert statuses(run(train, [{}], sync_to=tmp_path / "copy", sync_every=0.02)) == ["done"]


def test_a_trial_that_fails_is_restored_and_fails_again_keeps_appending(run, directory, tmp_path):
    def train(config):
        for step in steps(10):
            print("step", step)
            trials.report({"step": step}, checkpoint={"step": step})
            if step % 2:
                raise ValueError(f"real error at {step}")

    (trial,) = run(train, [{}], max_failures=2, sync_to=tmp_path / "copy", sync_every=0.01)
    assert (trial.status, trial.error_summary) == ("failed", "ValueError: real error at 1")
    lines = json_lines(trial.directory / "reports.jsonl")
    assert [(line["attempt"], line["metrics"]["step"]) for line in lines] == [
        (n // 2 + 1, n) for n in range(6)
    ]
    assert (trial.directory / "output.log").read_text() == "".join(f"step {n}\n" for n in range(6))
    assert "real error at 5" in (trial.directory / "errors.log").read_text()
    assert contents(tmp_path / "copy") == contents(directory)


def test_a_failing_sync_is_reported_and_never_ends_the_run_or_hides_an_error(run_here, tmp_path):
    (tmp_path / "file").touch()
    results = run_here(lambda config: 1 / config["i"], numbered(2), sync_to=tmp_path / "file" / "copy")
    assert statuses(results) == ["failed", "done"] and "ZeroDivisionError" in results[0].error
    assert "Cannot sync" in results.warnings[0] and "incomplete" in results.warnings[-1]


def test_a_sync_that_failed_catches_up(run_here, directory, tmp_path, caplog):
    def configs():
        yield {}
        (tmp_path / "mount").unlink()
        yield {}

    (tmp_path / "mount").touch()
    copy = tmp_path / "mount" / "copy"
    results = run_here(train, configs(), sync_to=copy, sync_every=0.01, max_concurrent=1)
    assert contents(copy) == contents(directory)
    assert "Cannot sync" in results.warnings[0] and "incomplete" not in caplog.text


def test_another_experiments_mirror_is_never_overwritten(run_here, tmp_path):
    run_here(echo, [{"first": 1}], sync_to=tmp_path / "copy")
    before = contents(tmp_path / "copy")
    results = run_here(echo, [{"second": 2}], sync_to=tmp_path / "copy", directory=tmp_path / "second")
    assert contents(tmp_path / "copy") == before
    assert "another experiment" in results.warnings[0]


def test_resume_on_a_new_machine_starts_from_the_mirror(run_here, tmp_path):
    run_here(train, numbered(2), sync_to=tmp_path / "copy")
    results = run_here(echo, numbered(3), sync_to=tmp_path / "copy", directory=tmp_path / "new", resume=True)
    assert [trial.metrics for trial in results] == [{"step": 2}, {"step": 2}, {"i": 2}]
    assert results[0].checkpoint == {"step": 2}
    assert contents(tmp_path / "copy") == contents(tmp_path / "new")

    stale = run_here(echo, numbered(2), sync_to=tmp_path / "copy", resume=True)
    assert "progress that this folder lacks" in stale.warnings[0]
    assert contents(tmp_path / "copy") == contents(tmp_path / "new")


def test_files_that_the_mirror_has_ahead_of_its_events_are_not_taken_for_a_new_trials(run_here, tmp_path):
    copy = tmp_path / "copy"
    run_here(lambda config: trials.report({}, checkpoint="old"), [{}], sync_to=copy)
    (copy / "events.jsonl").write_text("")
    options = {"sync_to": copy, "directory": tmp_path / "new", "resume": True}
    run_here(lambda config: trials.report(config, checkpoint="new"), [{"new": 1}], **options)
    for folder in (tmp_path / "new", copy):
        assert [(trial.history, trial.checkpoint) for trial in trials.load(folder)] == [([{"new": 1}], "new")]


def test_a_mirror_that_is_emptied_during_the_run_is_filled_again(run_here, directory, tmp_path):
    copy = tmp_path / "copy"

    def configs():
        yield {}
        wait_for((copy / "trials" / "000000" / "config.json").exists)
        copy.rename(tmp_path / "lost")
        yield {}

    run_here(train, configs(), sync_to=copy, sync_every=0.05, max_concurrent=1)
    assert contents(copy) == contents(directory)


def test_a_mirror_inside_the_folder_is_refused(run_here, directory):
    with pytest.raises(pyobjstore.InvalidArgumentError, match="inside the experiment"):
        run_here(echo, [{}], sync_to=directory / "copy")


@pytest.mark.parametrize("refusal", [NotImplementedError, PermissionError])
def test_the_mirror_works_where_move_is_refused(run_here, directory, tmp_path, refusal):
    class Blobs(pyarrow.fs.LocalFileSystem):
        def move(self, source, target):
            raise refusal("Move is not implemented for this storage account")

    copy = tmp_path / "copy"
    results = run_here(lambda c: trials.report({"a": 1}, checkpoint=7), [{}], sync_to=(Blobs(), copy))
    assert not results.warnings and not list(copy.rglob("*.partial"))
    assert trials.load(copy)[0].checkpoint == 7


def test_a_driver_that_can_start_no_thread_still_saves_and_mirrors(run_here, tmp_path, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr("threading.Thread.start", refuse)
    results = run_here(lambda c: trials.report({"a": 1}, checkpoint=7), [{}], sync_to=tmp_path / "copy")
    assert "when the run ends" in results.warnings[0]
    assert trials.load(tmp_path / "copy")[0].checkpoint == 7
