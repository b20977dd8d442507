import re
from pathlib import Path

import pytest

from tests.support import run_script

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(name, tmp_path, *args):
    """Gives what it printed, and its best trial's accuracy."""
    output = run_script((EXAMPLES / name).read_text(), *args, env={"TMPDIR": tmp_path}, timeout=240)
    return output, float(re.search(r"Best trial: \d+, accuracy ([\d.]+)", output)[1])


def test_the_tuning_example_finds_a_model_that_learns(engine, tmp_path):
    output, accuracy = run_example("tune.py", tmp_path, "--engine", engine, "--rows", 100_000, "--trials", 4)
    assert accuracy > 0.7 and "loaded here" in output


@pytest.mark.integration
def test_the_optuna_example_prunes(tmp_path):
    pytest.importorskip("optuna")
    pytest.importorskip("torch")
    output, accuracy = run_example("optuna_pruning.py", tmp_path)
    assert accuracy > 0.85 and int(re.search(r"Pruned (\d+)", output)[1]) > 0


@pytest.mark.integration
def test_the_population_example_passes_checkpoints_on(tmp_path):
    pytest.importorskip("torch")
    output, accuracy = run_example("population.py", tmp_path)
    assert accuracy > 0.8 and "changed hands 14 times" in output
