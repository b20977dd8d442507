"""Shows each trial as an MLflow run, with its curve and how it ended.

python examples/mlflow_runs.py sqlite:///mlflow.db

Only this process talks to MLflow, so a trial that is stopped, pruned or killed cannot leave its run open.
"""

import sys

import mlflow

from pyobjstore import trials

client = mlflow.MlflowClient(sys.argv[1])
found = client.get_experiment_by_name("descent")
experiment = found.experiment_id if found else client.create_experiment("descent")
open_runs = {}


def run_of(trial):
    if trial.number not in open_runs:
        run = client.create_run(experiment, run_name=f"trial {trial.number}").info.run_id
        open_runs[trial.number] = run
        for name, value in trial.config_summary.items():
            client.log_param(run, name, value)
    return open_runs[trial.number]


def on_report(trial, metrics):
    client.log_metric(run_of(trial), "loss", metrics["loss"], step=metrics["epoch"])


def on_finish(trial):
    client.set_terminated(run_of(trial), "FAILED" if trial.status == "failed" else "FINISHED")
    del open_runs[trial.number]


def train(config):
    position = 1.0
    for epoch in range(1, 100):
        position -= config["rate"] * 2 * position
        trials.report({"epoch": epoch, "loss": position**2})


configs = [{"rate": rate} for rate in (0.01, 0.1, 0.3)]
try:
    trials.run(train, configs, stop={"epoch": 5}, on_report=on_report, on_finish=on_finish)
finally:
    for run in open_runs.values():  # of an experiment that was interrupted
        client.set_terminated(run, "KILLED")

for run in client.search_runs([experiment]):
    print(run.info.run_name, run.info.status, run.data.params, run.data.metrics)
