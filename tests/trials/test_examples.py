import re
import signal
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from pyobjstore import trials
from tests.support import eventually, run_script, start_script

EXAMPLES = Path(__file__).parents[2] / "examples"
QUIET = {"HF_HUB_OFFLINE": 1, "HF_HUB_DISABLE_TELEMETRY": 1, "MLFLOW_DISABLE_TELEMETRY": "true"}


def run_example(name, tmp_path, *args):
    """Gives what it printed, and its best trial's accuracy."""
    output = run_script((EXAMPLES / name).read_text(), *args, env={"TMPDIR": tmp_path, **QUIET}, timeout=240)
    return output, float(re.search(r"Best trial: \d+, accuracy ([\d.]+)", output)[1])


def test_the_tuning_example_finds_a_model_that_learns(tmp_path):
    """tests/remote/test_ray.py runs it on Ray."""
    output, accuracy = run_example("tune.py", tmp_path, "--rows", 100_000, "--trials", 4)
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


@pytest.mark.integration
@pytest.mark.parametrize(
    ("name", "needs", "metric", "expected_steps"),
    [
        ("lightning_ranks.py", "lightning", "accuracy", range(64, 385, 64)),
        ("transformers_tuning.py", "accelerate", "eval_accuracy", range(32, 161, 32)),
    ],
)
def test_a_trainer_is_interrupted_resumed_and_its_best_model_loaded(
    tmp_path, directory, name, needs, metric, expected_steps
):
    if not find_spec(needs):
        pytest.skip(f"needs {needs}")
    arguments = directory, "--rates", 0.01
    script, env = (EXAMPLES / name).read_text(), {"TMPDIR": tmp_path, **QUIET}
    with start_script(script, *arguments, env=env, stderr=subprocess.PIPE) as process:
        try:
            eventually(lambda: process.poll() is not None or list(directory.rglob("checkpoint-*.pos")), 200)
        finally:
            process.terminate()
        errors = process.communicate(timeout=60)[1]
    assert process.returncode == 128 + signal.SIGTERM, errors
    assert trials.load(directory).counts == {"interrupted": 1}

    _, accuracy = run_example(name, tmp_path, *arguments)
    (trial,) = trials.load(directory)
    evaluations = [record for record in trial.records if metric in record.metrics]
    assert sorted({record.metrics["step"] for record in evaluations}) == list(expected_steps)
    assert next(record for record in evaluations if record.attempt == 2).metrics["step"] > expected_steps[0]
    assert accuracy == pytest.approx(trial.best_metrics[metric], abs=1e-4) and accuracy > 0.9


@pytest.mark.integration
def test_the_mlflow_recipe_shows_its_runs_as_finished(tmp_path):
    if not find_spec("mlflow"):
        pytest.skip("needs mlflow")
    script = (EXAMPLES / "mlflow_runs.py").read_text()
    output = run_script(script, f"sqlite:///{tmp_path}/mlflow.db", env=QUIET, cwd=tmp_path, timeout=240)
    assert len(re.findall(r"trial \d FINISHED \{'rate': '0.\d+'\} \{'loss': ", output)) == 3
