"""Data-parallel SGD in TensorFlow, with gradients exchanged through the store.

    python examples/tensorflow_sgd.py [--workers 8] [--steps 30]

The workers start together. On an empty cache one of them compiles the op while the others wait.
They end with the weights that one process gets by training on all the data.
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import pyobjstore

FEATURES = 16
ROWS_PER_WORKER = 64
LEARNING_RATE = 0.1
TIMEOUT = 120


def train(rank, size, steps):
    """Fit a linear model to this rank's share of the data, and return the weights."""
    import tensorflow as tf

    from pyobjstore.tensorflow import delete, from_store, to_store

    x = from_store("x", tf.float32, [None, FEATURES])[rank::size]
    y = from_store("y", tf.float32, [None])[rank::size]
    weights = tf.Variable(tf.zeros(FEATURES))

    def name(step, worker):
        return tf.strings.format("gradient/{}/{}/{}", (size, step, worker))

    @tf.function
    def train_step(step):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(tf.linalg.matvec(x, weights) - y))
        to_store(tape.gradient(loss, weights), name(step, rank))
        gradients = [from_store(name(step, w), tf.float32, [FEATURES], timeout=TIMEOUT) for w in range(size)]
        weights.assign_sub(LEARNING_RATE * tf.reduce_mean(gradients, axis=0))
        if step > 0:  # every worker has begun this step, so all have read the last one's
            delete(name(step - 1, rank))

    for step in tf.range(steps):
        train_step(step)
    return weights.numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()

    random = np.random.default_rng(0)
    x = random.normal(size=(ROWS_PER_WORKER * options.workers, FEATURES)).astype(np.float32)
    truth = random.normal(size=FEATURES).astype(np.float32)
    pyobjstore.put(x, name="x")
    pyobjstore.put(x @ truth, name="y")

    with ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as pool:
        jobs = [pool.submit(train, rank, options.workers, options.steps) for rank in range(options.workers)]
        results = [job.result() for job in jobs]
        alone = pool.submit(train, 0, 1, options.steps).result()

    for weights in results:
        np.testing.assert_array_equal(weights, results[0])
    np.testing.assert_allclose(results[0], alone, atol=1e-5)
    print(f"{options.workers} workers agree, and match one process to {abs(results[0] - alone).max():.1e}")
    print(f"distance from the true weights: {np.linalg.norm(results[0] - truth):.4f}")


if __name__ == "__main__":
    main()
