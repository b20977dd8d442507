"""Tune a scikit-learn neural network on a million rows, which all trials share without a copy.

python examples/tune.py                            # on this machine
python examples/tune.py --engine ray               # on a Ray cluster
python examples/tune.py --directory runs/mlp       # keeps the records; run it again to resume
"""

import argparse
import tempfile

import numpy as np
from scipy.stats import loguniform
from sklearn.model_selection import ParameterSampler
from sklearn.neural_network import MLPClassifier

import pyobjstore
from pyobjstore import trials
from pyobjstore.limits import format_size

FEATURES = 100
SHARDS = 10  # one for each step, and the last for validation


def make_data(rows):
    """Labels that depend on products of features, which a linear model cannot learn."""
    with pyobjstore.create((rows, FEATURES), "float32") as draft:
        x = np.random.default_rng(0).standard_normal(dtype="float32", out=draft.array)
        labels = x[:, 0] * x[:, 1] + x[:, 2] * x[:, 3] + 0.5 * x[:, 4] > 0
    return draft.ref, labels


def train(config, x, y):
    *shards, validation = zip(np.array_split(x, SHARDS), np.array_split(y, SHARDS), strict=True)
    state = trials.last_checkpoint() or {"step": 0, "model": MLPClassifier(batch_size=500, **config)}
    model = state["model"]
    for step in range(state["step"], len(shards)):
        model.partial_fit(*shards[step], classes=[False, True])
        metrics = {"accuracy": model.score(*validation), "step": step + 1}
        trials.report(metrics, checkpoint={"step": step + 1, "model": model})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--engine", choices=["local", "ray"], default="local")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--trials", type=int, default=8)
    parser.add_argument("--directory", help="where the records go (default: a temporary folder)")
    options = parser.parse_args()

    x, y = make_data(options.rows)
    print(f"Tuning on {options.rows:,} rows ({format_size(x.nbytes)}), stored once", flush=True)
    space = {
        "hidden_layer_sizes": [(8,), (32,), (32, 16)],
        "learning_rate_init": loguniform(1e-4, 3e-2),
        "alpha": loguniform(1e-5, 1e-1),
        "random_state": [0],
    }
    results = trials.run(
        train,
        ParameterSampler(space, options.trials, random_state=0),
        params={"x": x, "y": y},
        metric="accuracy",
        mode="max",
        max_failures=2,
        directory=options.directory or tempfile.mkdtemp(prefix="tune-"),
        resume=True,
        engine=options.engine,
    )

    best = results.best()
    model = best.checkpoint["model"]
    print(f"Best trial: {best.number}, accuracy {best.metrics['accuracy']:.4f}, with {best.config_summary}")
    print(
        f"Its model, loaded here, scores {model.score(x.get()[-1000:], y[-1000:]):.3f} on the last 1,000 rows"
    )


if __name__ == "__main__":
    main()
