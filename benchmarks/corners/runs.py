"""The trial runner."""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks.corners.case import LARGE, case
from benchmarks.measure import random_array
from pyobjstore import trials


def train(config, data):
    for step in range(config["steps"]):
        trials.report({"step": step, "loss": float(data[step])}, checkpoint={"step": step})


def run_trials(folder, count, steps, trainable=train, **options):
    configs, directory = [{"steps": steps}] * count, tempfile.mkdtemp(dir=folder)
    options |= {"params": {"data": np.arange(1e5)}, "directory": directory, "progress": False}
    results = trials.run(trainable, configs, **options)
    assert [trial.status for trial in results] == ["done"] * count
    return directory


def trials_cases(interface, engine):
    @case(interface, "run {} trials of 3 reports with checkpoints", 31)
    def many_trials(size):
        with tempfile.TemporaryDirectory() as folder:
            yield lambda: run_trials(folder, size, 3, engine=engine)

    @case(interface, "run 1 trial of {} reports with checkpoints", 131)
    def many_reports(size):
        with tempfile.TemporaryDirectory() as folder:
            yield lambda: run_trials(folder, 1, size, engine=engine)


trials_cases("Trials", "local")
trials_cases("Trials on Ray", "ray")


@case("Trials", "load {} trials, and to_arrow", 31)
def load_trials(size):
    with tempfile.TemporaryDirectory() as folder:
        directory = run_trials(folder, size, 3)
        yield lambda: trials.load(directory).to_arrow()


def option_case(words, size=31, **options):
    @case("Trials", f"run {{}} trials of 3 reports, {words}", size)
    def with_option(size):
        with tempfile.TemporaryDirectory() as folder:
            yield lambda: run_trials(folder, size, 3, **options)


option_case("keeping the best checkpoint", metric="loss", mode="min")
option_case("of two ranks", 3, ranks=2)
option_case("with on_report and timeout", on_report=lambda trial, metrics: None, timeout=600)
option_case("with tensorboard", tensorboard=True)
option_case("inline", engine="inline")


def files_case(words, size, count_and_nbytes):
    @case("Trials", f"run 1 trial of 3 reports with Files: {words}", size)
    def with_files(size):
        def report_files(config, data):
            for _ in range(config["steps"]):
                trials.report({}, checkpoint=trials.Files(model))

        count, nbytes = count_and_nbytes(size)
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as model:
            for number in range(count):
                random_array(nbytes, number).tofile(Path(model, str(number)))
            yield lambda: run_trials(folder, 1, 3, report_files)


files_case("{} small ones", 301, lambda size: (size, 3_001))
files_case("one of {} B", LARGE, lambda size: (1, size))


@case("Trials", "optimize, {} empty trials", 31, peer="study.optimize")
def optimize(size):
    import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)

    def objective(trial):
        return trial.suggest_float("x", -1, 1) ** 2

    def ours():
        directory = tempfile.mkdtemp(dir=folder)
        trials.optimize(optuna.create_study(), objective, size, directory=directory, progress=False)

    with tempfile.TemporaryDirectory() as folder:
        yield ours, lambda: optuna.create_study().optimize(objective, size)
