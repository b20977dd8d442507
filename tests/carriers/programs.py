"""What the programs in these tests share. They import it, and so do their workers."""

import gc
import itertools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import pyobjstore

ROOT = Path(__file__).parents[2]
PROMISED_SECONDS = 30
_clock = itertools.count(6, 6)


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


def skip_half_a_minute():
    """Makes ordinary calls from processes whose clocks are ahead. Does nothing where unshare is refused."""
    call = [sys.executable, "-c", "import pyobjstore; pyobjstore.stats()"]
    for seconds in itertools.islice(_clock, 5):
        subprocess.run(
            ["sh", "-c", 'unshare "$@"', "sh", "--time", f"--monotonic={seconds}", "--fork", *call]
        )
