import contextlib
import os
import pty
import sys
import time
import types

from pyobjstore import trials
from pyobjstore.trials._driver import progress
from tests.support import start_script
from tests.trials.helpers import Counter, echo, numbered, wait_for

SCRIPT = """
    import sys, time
    from pyobjstore import trials
    def train(config):
        trials.report({"loss": 0.125})
        time.sleep(0.7)
    trials.run(train, [{"n": "[/red]\\x1b]0;title\\x07"}], metric="loss", mode="min", directory=sys.argv[1])
"""


def test_piped_progress_is_plain_lines(run_here, directory, capsys):
    run_here(lambda c: {"loss": c["i"]}, [{"i": 1, "text": "\x1b[2J\n"}, {"i": 0}], metric="loss", mode="min")
    output, errors = capsys.readouterr()
    assert not output and "\x1b" not in errors
    assert "trial 1 done {i: 0} -> {loss: 0}\n" in errors
    assert "Best: <Trial 1 done" in errors and str(directory) in errors


def test_progress_can_be_turned_off(run_here, capfd):
    run_here(echo, [{}], progress=False)
    assert capfd.readouterr() == ("", "")


def test_a_terminal_gets_a_live_table(directory):
    ours, theirs = pty.openpty()
    screen = b""
    with start_script(SCRIPT, directory, env={"TERM": "xterm", "COLUMNS": 100}, stderr=theirs) as process:
        os.close(theirs)
        with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while chunk := terminal.read(4096):
                screen += chunk
    assert process.returncode == 0
    assert b"running" in screen and b"0.125" in screen and b"[/red]" in screen
    assert b"\x1b[1A" in screen, "it is redrawn in place"
    assert b"\x1b[?25h" in screen, "the cursor is shown again"
    assert b"\x1b]0;" not in screen


def test_a_notebook_gets_one_table_that_is_updated(run_here, monkeypatch):
    shown, updates = [], []

    def display(bundle, raw, display_id):
        shown.append(bundle)
        return types.SimpleNamespace(update=lambda bundle, raw: updates.append(bundle))

    shell = types.SimpleNamespace(kernel=object())
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setitem(sys.modules, "IPython.display", types.SimpleNamespace(display=display))
    run_here(lambda config: time.sleep(0.7), [{"name": "<script>"}])
    assert len(shown) == 1
    assert "<td>done</td><td>&lt;script&gt;</td>" in updates[-1]["text/html"]


def test_a_closed_pipe_does_not_end_the_run(directory):
    ours, theirs = os.pipe()
    os.close(ours)
    with start_script(SCRIPT, directory, stderr=theirs):
        os.close(theirs)
    assert trials.load(directory)[0].status == "done"


def test_a_stop_key_or_metric_that_no_trial_reports_is_pointed_out(run_here, caplog):
    results = run_here(echo, numbered(2), stop={"epoch": 1, "i": 5}, metric="los", mode="min")
    assert results.warnings == [
        "No trial has reported a number for the stop key 'epoch'. They reported 'i'.",
        "No trial has reported a number for the metric 'los'. They reported 'i'.",
    ]
    assert results.warnings[0] in caplog.text


def test_a_mistyped_stop_key_is_pointed_out_while_the_trials_still_run(run_here, tmp_path, monkeypatch):
    class Endless(Counter):
        def step(self):
            wait_for(lambda: not self.count or (tmp_path / "warned").exists())
            return super().step()

    def warning(_, text):
        if "'cuont' so far" in text:
            (tmp_path / "warned").touch()

    monkeypatch.setattr(progress, "_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(progress._log, "warning", warning)
    assert run_here(Endless, [{"done_at": 2}], stop={"cuont": 5})[0].status == "done"
