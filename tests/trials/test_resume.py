import fcntl
import json
import os
import shutil
import signal
import subprocess
import time

import pytest

from pyobjstore import trials
from tests.support import eventually, run_script, start_script
from tests.trials.helpers import echo, numbered, statuses, steps

# Trials 0 and 1 finish. Until the file "resumed" exists, 2 and 3 hang after their second checkpoint.
SCRIPT = """
    import fcntl, os, random, signal, sys, time
    from pathlib import Path
    import numpy as np
    import pyobjstore
    from pyobjstore import trials

    signal.signal(signal.SIGINT, signal.default_int_handler)
    engine, folder = sys.argv[1], Path(sys.argv[2])

    def train(config):
        with open(folder / "starts", "a") as starts:
            print(config["i"], file=starts)
        state = trials.last_checkpoint() or {"step": -1, "inner": pyobjstore.put(np.full(9999, config["x"]))}
        for step in range(state["step"] + 1, 4):
            same = state["inner"].get()[-1] == config["x"] == config["big"][-1] == config["ref"][-1]
            trials.report({"step": step, "same": same}, checkpoint={**state, "step": step})
            if step == 1 and config["i"] >= 2 and not (folder / "resumed").exists():
                fcntl.flock(os.open(folder / f"alive-{config['i']}", os.O_CREAT), fcntl.LOCK_EX)
                (folder / f"hanging-{config['i']}").touch()
                time.sleep(600)

    def configs():
        for i in range(6):
            x = random.random()
            yield {"i": i, "x": x, "big": np.full(9999, x), "ref": pyobjstore.put(np.full(9, x))}

    total = {"cpu": 2} if engine == "local" else None
    trials.run(train, configs(), directory=folder / "experiment", resume=True, engine=engine, total=total,
               max_concurrent=2)
"""


def is_unlocked(path):
    with path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def stop_script(process, number):
    """Signals it, and gives what it wrote to stderr."""
    try:
        process.send_signal(number)
        return process.communicate(timeout=20)[1]
    finally:
        process.kill()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda n: n.name)
def test_a_stopped_run_leaves_no_worker_and_resumes_in_a_new_store(engine, tmp_path, directory, number):
    def is_hanging():
        saved = list(directory.glob("trials/00000[23]/checkpoint-*-step-2.pos"))
        ready = len(saved) == len(list(tmp_path.glob("hanging-*"))) == 2
        return ready and statuses(trials.load(directory))[:2] == ["done"] * 2

    with start_script(SCRIPT, engine, tmp_path, stderr=subprocess.PIPE) as process:
        try:
            eventually(is_hanging, 90)
        finally:
            errors = stop_script(process, number)
    if number == signal.SIGINT:  # its exit status is the interpreter's, and 1 once Ray is loaded
        assert process.returncode != 0 and "KeyboardInterrupt: Interrupted" in errors
    else:
        assert process.returncode == (-number if number == signal.SIGKILL else 128 + number), errors
    assert number == signal.SIGKILL or f"directory={str(directory)!r}, resume=True" in errors
    eventually(lambda: all(map(is_unlocked, tmp_path.glob("alive-*"))), 30)
    before = trials.load(directory)
    assert statuses(before) == ["done", "done", "interrupted", "interrupted"]

    (tmp_path / "resumed").touch()
    run_script(SCRIPT, engine, tmp_path)
    after = trials.load(directory)
    assert statuses(after) == ["done"] * 6
    assert all(trial.history == [{"step": step, "same": True} for step in range(4)] for trial in after)
    assert [trial.config["x"] for trial in after[:4]] == [trial.config["x"] for trial in before]
    assert sorted((tmp_path / "starts").read_text().split()) == list("01223345")
    assert [(trial.attempts, trial.failures) for trial in after[1:3]] == [(1, 0), (2, 0)]


@pytest.mark.parametrize("stuck", ["configs", "disk", "sync"])
def test_a_signal_stops_a_run_that_is_stuck(tmp_path, directory, stuck):
    script = """
        import os, sys, time, pathlib, pyarrow.fs
        from pyobjstore import trials
        stuck, folder = sys.argv[1], pathlib.Path(sys.argv[2])

        def hang(*_, **__):
            (folder / "stuck").touch()
            time.sleep(600)

        def configs():
            yield {}
            if stuck == "configs":
                hang()

        class Slow(pyarrow.fs.LocalFileSystem):
            open_output_stream = hang

        if stuck == "disk":
            os.fsync = hang
        sync_to = (Slow(), folder / "copy") if stuck == "sync" else None
        train = lambda config: trials.report({}, checkpoint=1)
        trials.run(train, configs(), directory=folder / "experiment", sync_to=sync_to)
    """
    with start_script(script, stuck, tmp_path, stderr=subprocess.PIPE) as process:
        try:
            eventually((tmp_path / "stuck").exists, 60)
        finally:
            errors = stop_script(process, signal.SIGTERM)
    assert process.returncode == 128 + signal.SIGTERM and "resume=True" in errors
    assert not trials.load(directory).running


def test_a_signal_that_reaches_the_workers_too_fails_no_trial(run_here, directory):
    def train(config, driver):
        os.kill(driver, signal.SIGTERM)
        os.kill(os.getpid(), signal.SIGTERM)

    received = []
    previous = signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    try:
        with pytest.raises(SystemExit):
            run_here(train, [{}], params={"driver": os.getpid()})
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert received == [signal.SIGTERM], "the program's own handler gets its turn"
    assert statuses(trials.load(directory)) == ["interrupted"]


def test_a_forked_child_that_outlives_a_killed_driver_does_not_keep_the_experiment(run_here, directory):
    script = """
        import os, signal, sys
        from pyobjstore import trials

        def configs():
            if not os.fork():  # as a multiprocessing.Pool would
                print("forked", flush=True)
                sys.stdin.read()
                os._exit(0)
            os.kill(os.getpid(), signal.SIGKILL)
            yield {}

        trials.run(len, configs(), directory=sys.argv[1])
    """
    with start_script(script, directory) as process:
        assert process.stdout.readline() == "forked\n" and process.wait(60) == -signal.SIGKILL
        assert statuses(run_here(echo, [{}], resume=True)) == ["done"]


def test_with_nothing_to_resume_it_starts_afresh_and_a_finished_run_is_not_repeated(run_here):
    first = run_here(lambda config: {"at": time.time() + 1 / config["i"]}, numbered(3), resume=True)
    again = run_here(echo, numbered(4), resume=True)
    assert statuses(again) == ["failed", "done", "done", "done"]
    assert [trial.metrics for trial in again] == [trial.metrics for trial in first] + [{"i": 3}]


def count_to_five(config):
    for step in steps(5):
        trials.report({"step": step}, checkpoint={"step": step})


@pytest.fixture
def cut_short(run_here, directory):
    """The folder of a trial that has checkpoints of steps 2 and 3, and whose end was never recorded."""

    def count_to_three(config):
        for step in steps(3):
            trials.report({"step": step}, checkpoint={"step": step})

    (trial,) = run_here(count_to_three, [{}], keep_checkpoints=2)
    events = directory / "events.jsonl"
    events.write_bytes(events.read_bytes()[:-20])
    return trial.directory


def test_half_written_lines_and_checkpoints_do_not_count(run_here, directory, cut_short):
    with (cut_short / "reports.jsonl").open("a") as reports:
        reports.write('{"attempt": 1, "st')
    (cut_short / "checkpoint-000004-step-4.pos.77.partial").write_bytes(b"half")
    assert trials.load(directory)[0].checkpoint == {"step": 2}
    run_here(count_to_five, [{}], resume=True)
    assert [report["step"] for report in trials.load(directory)[0].history] == [0, 1, 2, 3, 4]
    assert not list(directory.rglob("*.partial"))


def test_a_damaged_checkpoint_gives_way_to_the_one_before(run_here, cut_short, caplog):
    latest = cut_short / "checkpoint-000003-step-3.pos"
    latest.write_bytes(latest.read_bytes()[:-10])
    (trial,) = run_here(count_to_five, [{}], resume=True)
    assert [report["step"] for report in trial.history] == [0, 1, 2, 2, 3, 4]
    assert trial.checkpoint == {"step": 4}
    assert "Using the earlier checkpoint-000002" in caplog.text


def test_a_trial_with_only_damaged_checkpoints_starts_again_and_says_so(run_here, directory, cut_short):
    for path in cut_short.glob("*.pos"):
        path.write_bytes(b"")
    with pytest.raises(trials.ExperimentError, match="Cannot load"):
        trials.load(directory)[0].checkpoint  # noqa: B018
    results = run_here(count_to_five, [{}], resume=True)
    assert len(results[0].history) == 8 and results[0].checkpoint == {"step": 4}
    assert "starts from the beginning" in results.warnings[0]


@pytest.mark.parametrize(
    "resave",
    [
        bytes.rstrip,
        lambda text: text.replace(b"\n", b"\r"),
        lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n").rstrip(),
    ],
    ids=["no last newline", "CR", "Notepad"],
)
def test_records_that_an_editor_has_saved_again_lose_nothing(run_here, directory, resave):
    run_here(echo, numbered(2))
    for path in directory.rglob("*.jsonl"):
        path.write_bytes(resave(path.read_bytes()))
    assert statuses(trials.load(directory)) == ["done"] * 2
    run_here(echo, numbered(3), resume=True)
    loaded = trials.load(directory)
    assert [(trial.attempts, trial.history) for trial in loaded] == [(1, [{"i": i}]) for i in range(3)]


def test_a_list_is_matched_by_value_and_a_config_given_twice_runs_twice(run_here):
    def rates(*values, kind=list):
        results = run_here(echo, kind({"rate": value} for value in values), resume=True)
        assert {trial.attempts for trial in results} == {1}
        return [trial.config["rate"] for trial in results]

    assert rates(1, 2) == [1, 2]
    assert rates(10, 2, 1, 20) == [1, 2, 10, 20]
    assert rates(2, 2, 1.0, kind=tuple) == [1, 2, 10, 20, 2, 1.0]


def test_configs_that_are_not_json_are_matched_by_value_in_another_process(directory):
    script = """
        import functools, sys
        import numpy as np
        from sklearn.svm import SVC
        import pyobjstore
        from pyobjstore import trials

        class Shape:
            def __init__(self, sides):
                self.sides = sides

        def scale(factor):
            return lambda x: x * factor

        def values(n):
            return [np.arange(9999) * n, (n, "a"), {"x", "y", str(n)}, Shape(n), SVC(C=n), scale(n),
                    functools.partial(max, n), pyobjstore.put([n]), np.float32(n), {"b": 0, "a": Shape(n)}]

        configs = [{"n": n, "value": value} for n in map(int, sys.argv[2:]) for value in values(n)]
        results = trials.run(lambda c: c.pop("n"), [{"value": c["value"], "n": 0} for c in configs],
                             directory=sys.argv[1], resume=True, progress=False)
        print(len(results))
    """
    assert run_script(script, directory, 1) == "10\n"
    assert run_script("\n" + script, directory, 2, 1) == "20\n"


@pytest.mark.parametrize("kind", [list, iter])
def test_a_gap_in_the_records_is_reported_and_gives_no_trial_anothers_config(run_here, directory, kind):
    run_here(echo, numbered(3))
    events = directory / "events.jsonl"
    events.write_text(
        "".join(line for line in events.read_text().splitlines(True) if '"trial": 1' not in line)
    )
    assert "has a gap: the records of trial 1 are missing" in trials.load(directory).warnings[0]
    results = run_here(echo, kind(numbered(4)), resume=True)
    assert "has a gap" in results.warnings[0] and "says nothing of trial 1" in results.warnings[1]
    found = {trial.number: trial.metrics["i"] for trial in results}
    assert found == ({0: 0, 2: 2, 3: 1, 4: 3} if kind is list else {0: 0, 2: 2, 3: 3})


@pytest.mark.parametrize(
    ("inner", "message"), [("", "removed or moved"), ("trials", "removed during the run")]
)
def test_a_folder_that_is_removed_during_the_run_is_reported(run_here, directory, inner, message):
    def configs():
        yield {"i": 0}
        shutil.rmtree(directory / inner)
        yield {"i": 1}

    results = run_here(echo, configs(), max_concurrent=1)
    assert [trial.metrics for trial in results] == numbered(2) and message in str(results.warnings)


def test_a_field_of_the_wrong_type_gets_a_message_that_names_the_file(run_here, directory):
    run_here(lambda config: {"loss": 1}, [{"pair": (1, 2)}], metric="loss", mode="min")
    unread = {"time", "created"}
    for path in [directory / "experiment.json", *directory.rglob("*.jsonl")]:
        intact = path.read_text()
        lines = list(map(json.loads, intact.splitlines()))
        for index, line in enumerate(lines):
            for key in line.keys() - unread:
                wrong = {**line, key: 5 if isinstance(line[key], str) else "5"}
                path.write_text("\n".join(map(json.dumps, [*lines[:index], wrong, *lines[index + 1 :]])))
                with pytest.raises(trials.ExperimentError, match=path.name):
                    trials.load(directory)[0].history  # noqa: B018
        path.write_text(intact)
