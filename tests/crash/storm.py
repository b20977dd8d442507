"""Kills processes at random instants while they work in one store: python -m tests.crash.storm

It fails on a wrong byte, a lost object, a stalled survivor, a failed check() or a leaked byte.
"""

import argparse
import contextlib
import ctypes
import gc
import logging
import mmap
import os
import random
import signal
import socket
import sys
import tempfile
import time
import traceback
from typing import NamedTuple

import numpy as np

import pyobjstore
from pyobjstore._system.binding import lib
from tests.crash import payloads
from tests.crash.stream import Stream
from tests.crash.worker import LASTING_NAMES, Worker, receive, work

_VICTIMS = 3
_CHECK_EVERY = 20
_CLEAR_EVERY = 2000
_PAUSE_MAX = 0.001
_PR_SET_CHILD_SUBREAPER = 36
_HANG_SECONDS = 60


class Figures(NamedTuple):
    kills: int
    kills_inside_the_lock: int
    actions: int
    forks: int
    longest_stall_ms: int
    most_objects_on_disk: int
    pickles_lost_with_their_process: int
    messages: int
    messages_lost_with_their_consumer: int
    leaked_bytes: int
    seconds: int


class Storm:
    """Each place has one worker at a time, which leads a process group. The storm spares place 0."""

    def __init__(self, store, seed, stall_limit):
        self._store = store
        self._random = random.Random(seed)
        self._stall_limit = stall_limit
        self._mailbox = socket.socketpair(type=socket.SOCK_DGRAM)
        self._stream = Stream(store)
        self._progress = np.frombuffer(mmap.mmap(-1, 32 * (_VICTIMS + 1))).reshape(-1, 4)
        self._failed = mmap.mmap(-1, 1)  # a worker may be killed before it can report
        self._groups = {}
        self._wanted = {}  # for each place, the count of actions that shows its worker to be under way
        self._pid = os.getpid()
        self._most_spilled = 0
        self._dying = []  # process groups
        self._unloaded = set()  # the tokens of objects with tickets, at the last clearing
        self._lost_pickles = 0

    def run(self, kills):
        began = time.monotonic()
        self._warm_up()
        try:
            for place in range(_VICTIMS + 1):
                self._start(place)
            for count in range(kills):
                place = 1 + count % _VICTIMS
                self._let_work(place)
                self._kill(place)
                self._start(place)
                if count % _CHECK_EVERY == 0:
                    self._inspect()
                if count % _CLEAR_EVERY == 0:
                    self._clear_lost_pickles()
            self._wanted[0] = self._progress[0, 0] + 2
            self._let_work(0)
        finally:
            with contextlib.ExitStack() as stack:
                for place in self._groups:
                    stack.callback(self._kill, place)
        self._inspect()
        recoveries = self._store.stats().recoveries
        messages, lost_messages = self._stream.finish()
        self._empty()
        return Figures(
            kills=kills,
            kills_inside_the_lock=recoveries,
            actions=int(self._progress[:, 0].sum()),
            forks=int(self._progress[:, 3].sum()),
            longest_stall_ms=round(self._progress[:, 2].max() * 1000),
            most_objects_on_disk=self._most_spilled,
            pickles_lost_with_their_process=self._lost_pickles,
            messages=messages,
            messages_lost_with_their_consumer=lost_messages,
            leaked_bytes=self._leaked_bytes(),
            seconds=round(time.monotonic() - began),
        )

    def _warm_up(self):
        """Imports everything once, so that a new worker costs only a fork."""
        child = self._store.put(payloads.make(1, 2))
        for name in LASTING_NAMES:
            payloads.verify(self._store.put({"own": payloads.make(1, 2), "children": [(child, 1)]}, name))
        gc.collect()
        gc.freeze()

    def _start(self, place):
        self._progress[place, 1] = time.monotonic()
        self._wanted[place] = self._progress[place, 0] + 1
        seed = self._random.getrandbits(64)
        self._stream.expect_worker()
        if pid := os.fork():
            os.setpgid(pid, pid)
            self._groups[place] = pid
            return
        try:
            os.setpgid(0, 0)
            work(Worker(self._store, self._mailbox, self._stream, seed), self._progress[place], self._pid)
        except BaseException:
            self._failed[0] = True
            traceback.print_exc()
        finally:
            os._exit(1)

    def _let_work(self, place):
        """Waits until the place's worker is under way, and a random moment more."""
        while True:
            time.sleep(self._random.uniform(0, _PAUSE_MAX))
            self._require_no_failure()
            stall = max(time.monotonic() - self._progress[:, 1].min(), self._progress[:, 2].max())
            assert stall <= self._stall_limit, f"a worker stalled for {stall:.1f} s"
            if self._progress[place, 0] >= self._wanted[place]:
                return

    def _kill(self, place):
        self._dying.append(self._groups.pop(place))
        os.killpg(self._dying[-1], signal.SIGKILL)

    def _await_deaths(self):
        while self._dying:
            group = self._dying.pop()
            with contextlib.suppress(ChildProcessError):
                while True:
                    code = os.waitstatus_to_exitcode(os.waitpid(-group, 0)[1])
                    assert code in (0, -signal.SIGKILL), f"a worker ended by itself, with status {code}"

    def _require_no_failure(self):
        if self._failed[0]:
            time.sleep(0.5)  # for its traceback
            raise AssertionError("a worker failed")

    def _inspect(self):
        self._require_no_failure()
        signal.alarm(_HANG_SECONDS)
        self._await_deaths()
        self._store.check()
        self._most_spilled = max(self._most_spilled, self._store.stats().spilled_objects)

    def _clear_lost_pickles(self):
        """Or every check() would take longer than the last. No pickle waits this long in the mailbox."""
        unloaded = {info.token for info in self._store.objects() if info.tickets}
        for token in unloaded & self._unloaded:
            self._delete_lost(token)
        self._unloaded = unloaded

    def _delete_lost(self, token):
        ref = pyobjstore.Ref.from_token(token)
        payloads.verify(ref)
        self._store.delete(ref)
        self._lost_pickles += 1

    def _empty(self):
        """Verifies and deletes everything. Only a name or an unloaded pickle may have kept anything."""
        with contextlib.suppress(BlockingIOError):
            while True:
                receive(self._mailbox[1].recv(4096, socket.MSG_DONTWAIT))
        for name in self._store.names():
            payloads.verify(self._store.find(name))
        for name in self._store.names():
            self._store.delete(name)
        for info in self._store.objects():
            assert info.tickets, f"nothing keeps {info}"
            self._delete_lost(info.token)

    def _leaked_bytes(self):
        self._store.trim()
        self._store.check()
        stats = self._store.stats()
        assert (stats.objects, stats.names, stats.processes) == (0, 0, 1), stats
        on_disk = sum(
            os.path.getsize(os.path.join(folder, file))
            for folder, _, files in os.walk(self._store.info().spill_folder)
            for file in files
        )
        in_memory = _empty_by_force(lib.pos_descriptor(self._store._open().handle), stats.capacity)
        return max(stats.used_bytes + stats.warm_bytes, in_memory) + max(stats.spilled_bytes, on_disk)


def _empty_by_force(fd, capacity):
    """The memory that the kernel still had for objects, whatever the store's own counts say."""
    before = os.fstat(fd)
    # The heaps are the end of the file: three times the capacity, rounded up. Unused room lies before them.
    start = (before.st_size - 3 * capacity - (64 << 20)) // mmap.PAGESIZE * mmap.PAGESIZE
    with mmap.mmap(fd, 0, offset=start) as heaps:
        heaps.madvise(mmap.MADV_REMOVE)
    return (before.st_blocks - os.fstat(fd).st_blocks) * 512


def _report_hang(*_):
    raise AssertionError(f"the storm itself has hung for {_HANG_SECONDS} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--capacity", default="8MiB", help="the default makes the store spill")
    parser.add_argument("--stall-limit", type=float, default=1.0, metavar="SECONDS")
    options = parser.parse_args()
    # Workers' children come to this process, which can then wait for their end.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    signal.signal(signal.SIGALRM, _report_hang)
    # Each new worker would warn of the pickles that wait in the mailbox.
    logging.disable(logging.WARNING)
    with (
        tempfile.TemporaryDirectory(prefix="storm-", dir="/var/tmp") as folder,
        pyobjstore.Store(capacity=options.capacity, spill_dir=folder) as store,
    ):
        figures = Storm(store, options.seed, options.stall_limit).run(options.kills)
    for field, value in figures._asdict().items():
        print(f"{field.replace('_', ' ')}: {value}")
    sys.exit("the store leaked" if figures.leaked_bytes else 0)


if __name__ == "__main__":
    main()
