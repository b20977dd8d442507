"""The trainables of format-1.tar.xz, which pyobjstore 0.1.0 wrote with `python released.py FOLDER`.

Never write that archive again: it stands for what users have on their disks.
"""

import contextlib
import os
import pickle
import signal
import sys

import numpy as np

import pyobjstore
from pyobjstore import trials

GOAL = {"metric": "loss", "mode": "min"}


def train(config, halt_at=None, driver=None):
    """Four steps. At `halt_at`, a trial's number and step, the run is interrupted."""
    state = trials.last_checkpoint() or {"step": 0, "weights": np.zeros(3000), "frozen": pyobjstore.put("é")}
    for step in range(state["step"] + 1, 5):
        state = {**state, "step": step, "weights": state["weights"] + config["rate"]}
        print("step", step)
        trials.report({"loss": config["rate"] / step, "val": {"sum": state["weights"][-1]}}, checkpoint=state)
        if config.get("fails") and step == 2:
            raise ValueError("diverged")
        if halt_at == (trials.current().number, step):
            os.kill(driver, signal.SIGTERM)
            signal.pause()


def configs():
    return [
        {"rate": 2},
        {"rate": 1, "fails": True},
        {"rate": 9},
        {"rate": 1, "shape": (1, 2), "few": np.arange(3), "many": np.arange(3000), "ref": pyobjstore.put(7)},
        {"rate": 3},
    ]


def search(optuna):
    sampler = optuna.samplers.GridSampler({"rate": [1, 2, 3, 4]}, seed=0)
    study = optuna.create_study(sampler=sampler, pruner=optuna.pruners.NopPruner())
    return trials.OptunaSearch(study, {"rate": optuna.distributions.IntDistribution(1, 4)}, 4)


def population():
    return trials.Population(
        [{"rate": 8}, {"rate": 4}], lambda config, _: {"rate": config["rate"] / 2}, interval=2, seed=0
    )


def write(folder):
    import optuna

    def interrupted(name, source, halt_at, **options):
        options |= {"params": {"halt_at": halt_at, "driver": os.getpid()}, "max_concurrent": 1}
        with contextlib.suppress(SystemExit):
            trials.run(train, source, directory=f"{folder}/{name}", **GOAL, **options)

    interrupted("configs", configs(), (3, 2), pruner=optuna.pruners.ThresholdPruner(upper=5))
    interrupted("optuna", search(optuna), (2, 2))
    interrupted("population", population(), (0, 3))
    odd = [{"rate": 1, "shape": (1, 2)}, {"rate": 2, "many": np.arange(3000)}]
    results = trials.run(train, odd, directory=f"{folder}/finished", **GOAL)
    public = {name: getattr(trials, name) for name in trials.__all__}
    with open(f"{folder}/objects.pickle", "wb") as file:
        pickle.dump({"public": public, "results": results, "loaded": trials.load(results.directory)}, file)


if __name__ == "__main__":
    write(sys.argv[1])
