"""Leaves a real process stopped, or dead, inside a store's lock."""

import contextlib
import os
import pickle
import signal
import time

from pyobjstore._system.binding import lib
from tests.support import start_script

_CHECKS_FOR_EVER = """
    import pickle, sys

    store = pickle.loads(bytes.fromhex(sys.argv[1]))
    store.stats()
    print(flush=True)
    while True:
        store.check()
"""


@contextlib.contextmanager
def stopped_in_lock(store):
    """Gives the pid of a process that is stopped inside the lock. It is dead there when the block ends."""
    with start_script(_CHECKS_FOR_EVER, pickle.dumps(store).hex()) as process:
        try:
            assert process.stdout.readline(), "the process could not open the store"
            while not _stops_in_lock(process.pid, store):
                os.kill(process.pid, signal.SIGCONT)
            yield process.pid
        finally:
            process.kill()


def die_in_lock(store):
    """Returns the pid of a process that was killed inside the lock. The store's next call recovers."""
    with stopped_in_lock(store) as pid:
        return pid


def _stops_in_lock(pid, store):
    time.sleep(0.002)
    os.kill(pid, signal.SIGSTOP)
    assert os.WIFSTOPPED(os.waitpid(pid, os.WUNTRACED)[1]), "the process ended: did check() fail?"
    # The C call gives up where Python's would wait.
    return lib.pos_session(store._open().handle) == lib.POS_BUSY
