"""A worker's loop: one attempt at a trial after another, each with its own copy of the data."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import inspect
import os
import threading
import time
import traceback
from typing import Any

from pyobjstore import Ref, SharedFunction
from pyobjstore._codecs import script
from pyobjstore._tasks.workers import reseed
from pyobjstore.trials._configs import unpack
from pyobjstore.trials._folder.layout import OUTPUT
from pyobjstore.trials._messages import Begun, Channel, Ended, Loaded, Output, Ready, Recipe, Start
from pyobjstore.trials._session import Session, StopTrial, activate
from pyobjstore.trials._worker import trainables
from pyobjstore.trials._worker.output import Capture


def bundle(trainable: Any, /, **params: Any) -> tuple[Any, dict[str, Any]]:
    """The driver shares this, bound to the user's trainable and params."""
    return trainable, params


def serve(channel: Channel) -> None:
    """Run trials until the driver dismisses this worker."""
    sending = threading.RLock()

    def send(message: Any) -> None:
        with sending:
            channel.send(message)

    capture = Capture(lambda data: send(Output(data)))
    faulthandler.enable(2)  # a crash in native code leaves its Python stack in the trial's log
    with contextlib.suppress(OSError):  # a batch process that wakes does not push the driver off its core
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    home, pid = os.getcwd(), os.getpid()
    collection_seconds = 0.001
    with contextlib.suppress(EOFError):
        send(Ready())
        while True:
            start = channel.receive()
            send(Begun())
            began = time.monotonic()
            with (
                capture.to(start.directory and f"{start.directory}/{OUTPUT}"),
                contextlib.ExitStack() as loaded,
            ):
                ended = _attempt(start, send, channel, loaded)
            if os.getpid() != pid:  # a child that the trial forked, and let return or exit
                os._exit(ended.error is not None)
            del start
            with contextlib.suppress(OSError):
                os.chdir(home)
            send(ended)
            # Cycles can keep a trial's private copy of the data alive. This takes at most 5% of the time.
            if (now := time.monotonic()) - began > 20 * collection_seconds:
                gc.collect()
                collection_seconds = time.monotonic() - now


def _attempt(start: Start, send: Any, channel: Channel, loaded: contextlib.ExitStack) -> Ended:
    session = result = failure = None
    older_threads = set(threading.enumerate()) - {threading.current_thread()}
    try:
        script.begin_task()
        loaded.callback(script.end_task)
        loaded.enter_context(script.reading_records())
        recipe: Recipe = start.recipe.get()
        trainable, params = loaded.enter_context(recipe.bundle.loaded_as_script())()
        if isinstance(trainable, SharedFunction):
            trainable = loaded.enter_context(trainable.loaded_as_script())
        params.update({key: ref.get() for key, ref in start.param_refs.items()})
        config = unpack(start.config, start.config_refs)
        config.update({key: value.get() for key, value in config.items() if isinstance(value, Ref)})
        if recipe.time_limit is not None:
            send(Loaded())
        reseed()  # an earlier trial's seed would give this one the same numbers as its neighbours
        session = Session(start, recipe, send, channel.receive, older_threads)
        with activate(session), contextlib.suppress(StopTrial):
            if inspect.isclass(trainable):
                trainables.run_class(session, trainable, config, params)
            else:
                result = trainables.run_function(session, trainable, config, params)
    except BaseException as error:
        if not (isinstance(error, SystemExit) and not error.code):
            failure = _format(error)
    if session is None:
        return Ended("", failure, start.seconds)
    return Ended("" if failure else session.reason or "", failure, session.seconds(), result)


def _format(error: BaseException) -> str:
    """The traceback from the user's first frame on."""
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))
