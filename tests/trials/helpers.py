"""Used inside trainables, so it imports nothing that is slow to load."""

import json
import os
import signal
import time

from pyobjstore import trials


def numbered(count):
    return [{"i": i} for i in range(count)]


def echo(config):
    return config


def steps(count):
    """The steps that are still to do, for a trainable whose checkpoints have a "step"."""
    state = trials.last_checkpoint()
    return range(state["step"] + 1 if state else 0, count)


def wait_for(predicate, timeout=60):
    deadline = time.monotonic() + timeout
    while not predicate():
        if time.monotonic() > deadline:
            raise TimeoutError("the test's condition never came true")
        time.sleep(0.005)


def meet(folder, count):
    """Returns only once `count` trials have come here, which proves that they run at the same time."""
    (folder / f"here-{trials.current().number}").touch()
    wait_for(lambda: len(list(folder.glob("here-*"))) >= count)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def process_identity():
    """A PID alone may repeat on another machine."""
    return f"{os.readlink('/proc/self/ns/pid')}/{os.getpid()}"


def json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def column(results, key):
    return [trial.metrics[key] for trial in results]


def statuses(results):
    return [trial.status for trial in results]


class Counter:
    def setup(self, config, start=0):
        self.count = start
        self.config = config

    def step(self):
        self.count += 1
        if self.count == self.config.get("fail_at") and trials.current().attempt == 1:
            raise RuntimeError("stumbled")
        return {"count": self.count, "done": self.count == self.config.get("done_at")}

    def save(self):
        return {"count": self.count}

    def load(self, state):
        self.count = state["count"]
