"""Whole searches beside Ray Tune and Optuna, with start-up counted on both sides."""

import contextlib
import os
import shutil
import threading
import time
from pathlib import Path

from benchmarks.measure import GIB, KIB, local_ray, shared_bytes, stopwatch, touch_and_free
from benchmarks.test_trials import run_trials, scratch

CONFIGS = [{"rate": 10 ** (-4 + (i * 13 % 32) / 10)} for i in range(32)]
EPOCHS = 8


def make_data():
    import numpy as np

    x = np.random.default_rng(0).random((GIB // 256, 64), np.float32)
    return x, (x[:, 0] > x[:, 1]).astype(np.int64)


def make_train(library):
    """Local, so that it travels by value like a script's function."""

    def train(config, x, y):
        import importlib

        import numpy as np
        import torch

        report = importlib.import_module(library).report
        torch.manual_seed(0)
        rng = np.random.default_rng(0)
        model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 2))
        optimizer = torch.optim.Adam(model.parameters(), config["rate"])

        def loss_of(rows):
            return torch.nn.functional.cross_entropy(model(torch.tensor(x[rows])), torch.tensor(y[rows]))

        for _ in range(EPOCHS):
            for _ in range(100):
                optimizer.zero_grad()
                loss_of(rng.integers(4096, len(x), 256)).backward()
                optimizer.step()
            report({"loss": loss_of(slice(4096)).item()})

    return train


def unshared_bytes(pid):
    """Its proportional set size without shared memory, which counts whether or not it is mapped."""
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) * KIB for line in lines if line.startswith(("Pss_Anon:", "Pss_File:")))


def measured(search):
    """Its seconds, and the peak memory of this process with all that it starts."""
    import psutil

    def watch():
        me = psutil.Process()
        while not done.wait(0.25):
            sizes = []
            for process in [me, *me.children(recursive=True)]:
                with contextlib.suppress(OSError):
                    sizes.append(unshared_bytes(process.pid))
            totals.append(sum(sizes) + shared_bytes() - shared_before)

    totals, done = [], threading.Event()
    touch_and_free()
    shared_before = shared_bytes()
    threading.Thread(target=watch, daemon=True).start()
    with scratch() as folder:
        seconds, loss = stopwatch(search, os.path.abspath(folder))
    done.set()
    assert loss < 0.1
    return {"seconds": seconds, "bytes": max(totals)}


def ours_search():
    def search(folder):
        import optuna

        import pyobjstore
        from pyobjstore import trials

        with pyobjstore.allocating():
            x, y = make_data()
        # Optuna counts steps from 0, so its first rung is at the second report.
        pruner = optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=4)
        options = {"metric": "loss", "mode": "min", "pruner": pruner, "raise_on_failure": True}
        train = make_train("pyobjstore.trials")
        return (
            trials.run(train, CONFIGS, params={"x": x, "y": y}, directory=folder, **options)
            .best()
            .metrics["loss"]
        )

    return measured(search)


def tune_search():
    def search(folder):
        with local_ray():
            from ray import tune

            x, y = make_data()
            scheduler = tune.schedulers.ASHAScheduler(max_t=EPOCHS, grace_period=2, reduction_factor=4)
            results = tune.Tuner(
                tune.with_parameters(make_train("ray.tune"), x=x, y=y),
                param_space={"rate": tune.grid_search([config["rate"] for config in CONFIGS])},
                tune_config=tune.TuneConfig(
                    metric="loss", mode="min", scheduler=scheduler, reuse_actors=True
                ),
                run_config=tune.RunConfig(storage_path=folder, verbose=0),
            ).fit()
            assert not results.errors
            return results.get_best_result().metrics["loss"]

    return measured(search)


def test_a_search_with_early_stopping(bench):
    ours = bench.run("pyobjstore", ours_search, needs=["torch", "optuna"])
    tune = bench.run("Ray Tune", tune_search, needs=["torch", "ray"])
    bench.row("A search of 32 torch trials on 1 GiB", ours["seconds"], [tune["seconds"]], target=2)
    bench.row("Its peak memory", ours["bytes"], [tune["bytes"]], unit="B", target=2)


def optimize(is_ours):
    import optuna

    from pyobjstore import trials

    def objective(trial):
        x = trial.suggest_float("x", -1, 1)
        return sum((x - i % 3) ** 2 for i in range(3_000_000))

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study, ours = optuna.create_study(), trials.optimize
    with scratch() as folder:
        if is_ours:
            seconds, _ = stopwatch(lambda: ours(study, objective, 40, directory=folder, max_concurrent=2))
        else:
            seconds, _ = stopwatch(lambda: study.optimize(objective, 40, n_jobs=2))
    assert [trial.state.name for trial in study.trials] == ["COMPLETE"] * 40
    return seconds


def test_optimize(bench):
    ours = bench.run("pyobjstore", optimize, True, needs=["optuna"])
    threads = bench.run("study.optimize(n_jobs=2)", optimize, False, needs=["optuna"])
    bench.row("optimize on a pure-Python objective", ours, [threads], target=1.8)


def reporting_files(config):
    from pyobjstore import trials

    own = trials.current().directory
    copies, reports = [], []
    with scratch() as parent:
        (folder := Path(parent, "model")).mkdir()
        for step in range(1, 6):
            for name, megabytes in ("weights", 170), ("optimizer", 330):
                (folder / name).write_bytes(os.urandom(10**6) * megabytes)
            copies.append(stopwatch(shutil.copytree, folder, Path(parent, "copy"))[0])
            shutil.rmtree(Path(parent, "copy"))
            reports.append(stopwatch(lambda: trials.report({}, checkpoint=trials.Files(folder)))[0])
            while not list(own.glob(f"*-step-{step}.pos")):  # as a training step would outlast the write
                time.sleep(0.02)
    return {"copy": copies, "report": reports}


def ours_files():
    return run_trials(reporting_files, [{}])[1][0].metrics


def test_files(bench):
    ours = bench.run("pyobjstore", ours_files)
    bench.row(
        "A report with 500 MB of Files", ours["report"], [ours["copy"].named("shutil.copytree")], target=1
    )
