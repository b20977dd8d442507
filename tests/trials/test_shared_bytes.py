"""Bytes that checkpoints share are in the folder, and in its mirror, once."""

import numpy as np
import pytest

import pyobjstore
from pyobjstore import trials

ITEMS = 1 << 19
NBYTES = 8 * ITEMS


def backbones_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.pos")) / NBYTES


def fine_tune(config, backbone=None):
    model = {"backbone": config["backbone"] if backbone is None else backbone}
    for step in range(1, 4):
        trials.report({"step": step}, checkpoint=model | {"head": np.full(10, config["i"] + step)})


@pytest.mark.parametrize("source", ["params", "config"])
def test_a_frozen_backbone_is_written_once_and_the_folders_can_move(run, directory, tmp_path, source):
    given = {"backbone": np.arange(ITEMS)}
    configs = [{"i": i} | (given if source == "config" else {}) for i in range(4)]
    run(fine_tune, configs, params=given if source == "params" else None, sync_to=tmp_path / "mirror")
    for folder in (directory, tmp_path / "mirror"):
        moved = folder.rename(f"{folder}-moved")
        assert 1 < backbones_in(moved) < 1.1
        for trial in trials.load(moved):
            assert np.array_equal(trial.checkpoint["backbone"], given["backbone"])
            assert trial.checkpoint["head"][0] == trial.number + 3


def test_shared_bytes_go_with_their_last_checkpoint_and_no_sooner(run_here, directory, tmp_path):
    def train(config, backbone):
        for step in range(1, config["steps"] + 1):
            if step > 1:
                backbone = pyobjstore.put(np.full(ITEMS, step)).get()
            trials.report({"step": step}, checkpoint=backbone)

    options = {"keep_checkpoints": 1, "sync_to": tmp_path / "mirror", "sync_every": 0.001}
    run_here(train, [{"steps": 1}, {"steps": 12}], params={"backbone": np.full(ITEMS, 1)}, **options)
    for folder in (directory, tmp_path / "mirror"):
        assert 2 < backbones_in(folder) < 2.1
        assert [set(trial.checkpoint) for trial in trials.load(folder)] == [{1}, {12}]
