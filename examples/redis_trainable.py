"""A trainable that captures 600 MiB breaks Redis. Through a Registry, Redis holds only a handle.

pip install "pyobjstore[redis]"
python examples/redis_trainable.py                  # starts a redis-server of its own
python examples/redis_trainable.py redis://host/0   # or uses yours
"""

import contextlib
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cloudpickle
import numpy as np
import redis

import pyobjstore

DATA = np.random.default_rng(0).random(600 * 2**20 // 8)


def train(config):
    return float(np.mean((DATA[::1000] - config["guess"]) ** 2))


def run_trial(url, config):
    return pyobjstore.Registry(url).lookup("example-train")(config)


def main(url):
    client = redis.Redis.from_url(url)
    client.ping()
    try:
        client.set("example-train", cloudpickle.dumps(train), ex=1)
        print("Sent to Redis directly: accepted, as this server's limit is above the usual 512 MB")
    except redis.RedisError as error:
        print(f"Sent to Redis directly: failed with {type(error).__name__}: {error}")

    registry = pyobjstore.Registry(url)
    registry.register("example-train", train)  # the cure

    print(f"Through the registry: Redis holds {client.strlen('pyobjstore:registry:example-train')} bytes")
    with pyobjstore.Executor() as pool:
        trials = {guess: pool.submit(run_trial, url, {"guess": guess}) for guess in (0.1, 0.5, 0.9)}
    for guess, trial in trials.items():
        print(f"  guess {guess}: loss {trial.result():.4f}")
    registry.unregister("example-train")


@contextlib.contextmanager
def own_redis():
    if not shutil.which("redis-server"):
        sys.exit("Install redis-server, or give the URL of a running one.")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "redis.sock")
        command = ["redis-server", "--port", "0", "--unixsocket", path, "--save", ""]
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as server:
            try:
                while not path.exists() and server.poll() is None:
                    time.sleep(0.01)
                yield f"unix://{path}"
            finally:
                server.terminate()


if __name__ == "__main__":
    with contextlib.nullcontext(sys.argv[1]) if sys.argv[1:] else own_redis() as redis_url:
        main(redis_url)
