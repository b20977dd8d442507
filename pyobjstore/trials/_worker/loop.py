"""A worker's loop: one attempt at a trial after another."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import os
import time

from pyobjstore._tasks.workers import reseed
from pyobjstore.trials import _rerun
from pyobjstore.trials._folder.layout import OUTPUT
from pyobjstore.trials._messages import Begun, Channel, Ended, Output, Ready, Start
from pyobjstore.trials._worker.attempt import attempt
from pyobjstore.trials._worker.output import Capture
from pyobjstore.trials._worker.ranks import Ranks


def serve(channel: Channel) -> None:
    """Run trials until the driver dismisses this worker."""
    capture = _set_up(channel)
    home = None
    with contextlib.suppress(FileNotFoundError):  # it has been deleted
        home = os.getcwd()
    collection_seconds = 0.001
    with contextlib.suppress(EOFError), contextlib.closing(Ranks(_serve_as_rank)) as ranks:
        channel.send(Ready())
        while True:
            if not isinstance(start := channel.receive(), Start):
                continue  # a verdict that came too late for its trial
            channel.send(Begun())
            began = time.monotonic()
            ended = ranks.run(start, channel) if start.ranks > 1 else _run(start, channel, capture)
            del start
            if home is not None:
                with contextlib.suppress(OSError):
                    os.chdir(home)
            channel.send(ended)
            # Cycles can keep a trial's private copy of the data alive. This takes at most 5% of the time.
            if (now := time.monotonic()) - began > 20 * collection_seconds:
                gc.collect()
                collection_seconds = time.monotonic() - now


def _serve_as_rank(channel: Channel, start: Start, rank: int) -> None:
    channel.send(_run(start, channel, _set_up(channel), rank))


def _set_up(channel: Channel) -> Capture:
    _rerun.mark(is_worker=True)
    faulthandler.enable(2)  # a crash in native code leaves its Python stack in the trial's log
    with contextlib.suppress(OSError):  # a batch process that wakes does not push the driver off its core
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    return Capture(lambda data: channel.send(Output(data)))


def _run(start: Start, channel: Channel, capture: Capture, rank: int = 0) -> Ended:
    pid = os.getpid()
    with capture.to(start.directory and f"{start.directory}/{OUTPUT}"):
        # Without new seeds, one that an earlier trial set would decide this trial's numbers.
        ended = attempt(start, channel, rank=rank, prepare=reseed)
        if ended.unwound:
            gc.collect()  # closes the files in its globals, which the end of a worker would not
    if os.getpid() != pid:  # a child that the trial forked, and let return or exit
        os._exit(ended.error is not None)
    return ended
