"""The script whose classes and functions are in e7ebbb6.tar.xz, which `script.py write FOLDER` wrote.

Never write that archive again: it stands for what users have on their disks.
"""

import contextlib
import dataclasses
import enum
import os
import pickle
import signal
import sys

import numpy as np

import pyobjstore
from pyobjstore import trials

SCALE = 3


class Loss(enum.Enum):
    L1 = 1
    L2 = 2


@dataclasses.dataclass
class State:
    epoch: int
    seen: list = dataclasses.field(default_factory=list)

    def scaled(self):
        return SCALE * self.epoch


def train(config, driver=None):
    state = trials.last_checkpoint() or State(0)
    for epoch in range(state.epoch + 1, 4):
        metrics = {"is_l1": config["loss"] == Loss.L1, "is_state": isinstance(state, State)}
        trials.report(metrics, checkpoint=State(epoch))
        if driver and epoch == 2:
            os.kill(driver, signal.SIGTERM)
            signal.pause()


def score(x):
    return pyobjstore.get(pyobjstore.put(SCALE * x))


def write(folder):
    import settings

    os.environ["PYOBJSTORE_DIR"] = folder
    with contextlib.suppress(SystemExit):
        trials.run(train, [{"loss": Loss.L1}], params={"driver": os.getpid()}, directory=f"{folder}/run")
    store = pyobjstore.Store("released", capacity="4MiB", spill_dir="/tmp/pyobjstore-released")
    store.put([State(2, [1]), Loss.L2], name="instances")
    store.put({name: getattr(pyobjstore, name) for name in pyobjstore.__all__}, name="public")
    store.put(store, name="itself")
    store.get_or_put("versioned", lambda: 5, version=("a", 1))
    settings.RATE = 7
    registry = pyobjstore.Registry(store=store)
    for name, value in {"score": score, "State": State, "rate": settings.rate, "data": State(4)}.items():
        registry.register(name, value)
    registry.register("shared", pyobjstore.share(score, 5))
    handles = {
        "ref": store.put(np.arange(5)),
        "store": store,
        "packed": pyobjstore.PackedList(["é", State(1)], store=store),
        "shared array": pyobjstore.SharedArray(2, store=store),
        "function": registry.shared("score"),
        "registry": registry,
    }
    with open(f"{folder}/handles.pickle", "wb") as file:
        pickle.dump(handles, file)


if __name__ == "__main__":
    if sys.argv[1] == "write":
        write(sys.argv[2])
    else:
        exec(sys.argv[2])
