"""Two actors stream rollouts of Atari-sized frames to a learner, which publishes weights back to them."""

import multiprocessing
import time

import numpy as np

from benchmarks.measure import local_ray

ACTORS, DEPTH, ROLLOUTS_A_VERSION = 2, 4, 8
FRAMES, WEIGHTS = (64, 4, 84, 84), (1024, 1024)
FORK = multiprocessing.get_context("fork")


def features_of(frames):
    return (frames.reshape(len(frames), -1)[:, : WEIGHTS[0]] & 1).astype("float32")


def rollout_with(weights, number):
    frames = np.full(FRAMES, number % 128 * 2 + 1, "uint8")
    return {"number": number, "frames": frames, "logits": features_of(frames) @ weights}


def learn(next_rollout, publish, count):
    """Every weight is the version's number, so the logits show whether an actor saw half an update."""
    weights, numbers, versions = np.zeros(WEIGHTS, "float32"), [], set()
    for step in range(1, count + 1):
        rollout = next_rollout()
        frames, logits = rollout["frames"], rollout["logits"]
        assert frames.min() == frames.max() == rollout["number"] % 128 * 2 + 1
        assert logits.min() == logits.max()
        numbers.append(rollout["number"])
        versions.add(logits[0, 0])
        if step % ROLLOUTS_A_VERSION == 0:
            weights += 1
            publish(weights)
    assert sorted(numbers) == list(range(count))
    assert len(versions) > count / ROLLOUTS_A_VERSION / 4, "the actors did not follow the weights"


def with_processes(queue, latest, publish, count):
    def act(first):
        for number in range(first, count, ACTORS):
            queue.put(rollout_with(latest(), number))

    start = time.perf_counter()
    publish(np.zeros(WEIGHTS, "float32"))
    actors = [FORK.Process(target=act, args=(first,), daemon=True) for first in range(ACTORS)]
    for actor in actors:
        actor.start()
    learn(lambda: queue.get(timeout=60), publish, count)
    for actor in actors:
        actor.join()
    return {"seconds": time.perf_counter() - start}


def with_pyobjstore(count):
    import pyobjstore

    def publish(weights):
        pyobjstore.put(weights, "weights", replace=True)

    return with_processes(pyobjstore.Queue(DEPTH), lambda: pyobjstore.get("weights"), publish, count)


def with_multiprocessing(count):
    """The weights lie in shared memory under a lock, and an actor copies them only when they have changed."""
    block = FORK.Array("f", WEIGHTS[0] * WEIGHTS[1])
    shared, own = np.frombuffer(block.get_obj(), "float32").reshape(WEIGHTS), np.zeros(WEIGHTS, "float32")

    def publish(weights):
        with block:
            shared[:] = weights

    def latest():
        with block:
            if own[0, 0] != shared[0, 0]:
                own[:] = shared
        return own

    return with_processes(FORK.Queue(DEPTH), latest, publish, count)


class RayActor:
    def rollout(self, weights, number):
        return rollout_with(weights, number)


def with_ray(count):
    """Each call names the latest weights in Ray's store. Starting Ray and its actors is not timed."""
    with local_ray() as ray:
        actors = [ray.remote(RayActor).remote() for _ in range(ACTORS)]
        latest = ray.put(np.zeros(WEIGHTS, "float32"))
        ray.get([actor.rollout.remote(latest, 0) for actor in actors])
        numbers, pending = iter(range(count)), {}

        def ask(actor):
            if (number := next(numbers, None)) is not None:
                pending[actor.rollout.remote(latest, number)] = actor

        def next_rollout():
            (ready,), _ = ray.wait(list(pending))
            ask(pending.pop(ready))
            return ray.get(ready)

        def publish(weights):
            nonlocal latest
            latest = ray.put(weights)

        start = time.perf_counter()
        for actor in actors * (1 + DEPTH // ACTORS):
            ask(actor)
        learn(next_rollout, publish, count)
        return {"seconds": time.perf_counter() - start}


WAYS = {"pyobjstore": with_pyobjstore, "multiprocessing": with_multiprocessing, "Ray": with_ray}
