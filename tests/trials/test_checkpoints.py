import os
import time

import numpy as np
import pytest

import pyobjstore
from pyobjstore import trials
from tests.support import run_script
from tests.trials.helpers import numbered, statuses

MIB = 1 << 20


def test_a_checkpoint_is_captured_as_it_was_at_its_report(run):
    def train(config):
        weights = np.zeros(MIB)
        trials.report({}, checkpoint=weights)
        weights += 1
        return {"kept": trials.last_checkpoint().sum()}

    (trial,) = run(train, [{}])
    assert trial.metrics == {"kept": 0} and not trial.checkpoint.any()


def test_a_saved_checkpoint_contains_the_objects_that_its_refs_name(run, directory):
    run(lambda config: trials.report({}, checkpoint={"inner": pyobjstore.put(np.arange(MIB))}), [{}])
    code = """
        import sys
        from pyobjstore import trials
        print(trials.load(sys.argv[1])[0].checkpoint["inner"].get()[-1])
    """
    assert int(run_script(code, directory)) == MIB - 1


@pytest.mark.parametrize(("count", "steps", "keep"), [(1, 60, 1), (1, 30, None), (30, 1, 1)])
def test_checkpoints_that_outrun_the_disk_do_not_pile_up_in_memory(run_here, monkeypatch, count, steps, keep):
    def train(config):
        for step in range(steps):
            trials.report({"used": pyobjstore.stats().used_bytes}, checkpoint=np.full(MIB, step))

    monkeypatch.setattr(os, "fsync", lambda descriptor: time.sleep(0.04))
    before = pyobjstore.stats().used_bytes
    results = run_here(train, numbered(count), keep_checkpoints=keep, max_concurrent=1)
    assert statuses(results) == ["done"] * count
    assert max(report["used"] for trial in results for report in trial.history) - before < 100 * MIB
    assert all(trial.checkpoint[0] == steps - 1 for trial in trials.load(results.directory))


def test_a_checkpoint_that_the_disk_refuses_at_first_is_saved_later(run_here, monkeypatch):
    failures = iter([OSError(5, "Input/output error")] * 3)

    def fsync(descriptor):
        for failure in failures:
            raise failure

    monkeypatch.setattr(os, "fsync", fsync)
    results = run_here(lambda config: trials.report({}, checkpoint="model"), [{}])
    assert results.warnings == [
        "Cannot save a checkpoint (Input/output error). The run goes on, and retries."
    ]
    (trial,) = trials.load(results.directory)
    assert (trial.status, trial.checkpoint) == ("done", "model")
