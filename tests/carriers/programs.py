"""What the programs in these tests share. They import it, and so do their workers."""

import gc
import os
import signal
import time
from pathlib import Path

import numpy as np

import pyobjstore

ROOT = Path(__file__).parents[2]
PROMISED_SECONDS = 30


def make(label="made"):
    return pyobjstore.put(label)


def read(ref):
    return ref.get()


def handles():
    """One of each thing that contains a Ref."""
    array = pyobjstore.SharedArray(3, "int32")
    array.array[:] = 7
    return [make(), pyobjstore.PackedList(["item"]), array, pyobjstore.share(np.take, np.arange(9))]


def use(handles):
    ref, items, array, function = handles
    return (ref.get(), items[0], array.array[2], function(4)) == ("made", "item", 7, 4)


def die_once(flag):
    if not os.path.exists(flag):
        Path(flag).touch()
        os.kill(os.getpid(), signal.SIGKILL)


def wait_for_objects(count):
    """Makes ordinary calls until the job has this many objects."""
    deadline = time.monotonic() + PROMISED_SECONDS
    while (found := pyobjstore.stats().objects) != count:
        assert found > count and time.monotonic() < deadline, pyobjstore.job_store().objects()
        gc.collect()
        time.sleep(0.1)
