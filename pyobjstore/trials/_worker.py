"""A worker's loop. It needs nothing but a channel, so it is the same under every engine."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import inspect
import os
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from pyobjstore import InvalidArgumentError, Ref
from pyobjstore.trials._configs import unpack
from pyobjstore.trials._layout import OUTPUT
from pyobjstore.trials._messages import Begun, Ended, Loaded, Output, Ready, Recipe, Start
from pyobjstore.trials._output import Capture
from pyobjstore.trials._session import Session, StopTrial, activate, last_checkpoint
from pyobjstore.trials._values import number_at, plain

if TYPE_CHECKING:
    from pyobjstore.trials._engine import Channel


def bundle(trainable: Any, /, **params: Any) -> tuple[Any, dict[str, Any]]:
    """The driver shares this, bound to the user's trainable and params."""
    return trainable, params


def unshared(trainable: Any) -> Any:
    """What `share` wrapped, since it may be a class."""
    return trainable.load() if _is_shared(trainable) else trainable


def _is_shared(trainable: Any) -> bool:
    return type(trainable).__module__.startswith("pyobjstore.") and hasattr(trainable, "load")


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
    session = result = None
    older_threads = set(threading.enumerate()) - {threading.current_thread()}
    try:
        recipe: Recipe = start.recipe.get()
        trainable, params = loaded.enter_context(recipe.bundle._loaded_as_script())()
        if _is_shared(trainable):
            trainable = loaded.enter_context(trainable._loaded_as_script())
        params.update({key: ref.get() for key, ref in start.param_refs.items()})
        config = unpack(start.config, start.config_refs)
        config.update({key: value.get() for key, value in config.items() if isinstance(value, Ref)})
        if start.seconds_left is not None:
            send(Loaded())
        session = Session(start, recipe, send, channel.receive, older_threads)
        with activate(session), contextlib.suppress(StopTrial):
            if inspect.isclass(trainable):
                _run_class(session, trainable, config, params)
            else:
                result = _run_function(session, trainable, config, params)
    except BaseException as error:
        if not (isinstance(error, SystemExit) and not error.code):
            return Ended("", _format(error))
    return Ended((session and session.reason) or "", None, result)


def _format(error: BaseException) -> str:
    """The traceback from the user's first frame on."""
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))


def _run_function(session: Session, function: Any, config: dict[str, Any], params: dict[str, Any]) -> Any:
    """Gives the report that it returned, if any."""
    result = function(config, **params)
    if inspect.isgenerator(result):
        with contextlib.closing(result):
            result = _report_each(session, result)
    if result is not None and session.reason is None:
        return plain(_as_metrics(result, session))
    return None


def _report_each(session: Session, reports: Iterator[Any]) -> Any:
    """Gives what the generator returned, if it came to its end."""
    while session.reason is None:
        try:
            metrics = next(reports)
        except StopIteration as end:
            return end.value
        session.report(_as_metrics(metrics, session))
    return None


def _run_class(session: Session, cls: Any, config: dict[str, Any], params: dict[str, Any]) -> None:
    instance = cls()
    save = getattr(instance, "save", lambda: None)
    periods = [period for period in (session.recipe.checkpoint_every, session.recipe.interval) if period]

    def save_if_due(is_last: bool) -> Any:
        return save() if is_last or any((session.step + 1) % period == 0 for period in periods) else None

    instance.setup(config, **params)
    try:
        if session.checkpoint is not None:
            instance.load(last_checkpoint())
        while session.reason is None:
            try:
                metrics = _as_metrics(instance.step(), session)
            except StopIteration:
                session.reason = ""
            else:
                session.report(metrics, save_if_due, final=bool(metrics.get("done")))
        if session.checkpoint is None or session.checkpoint_step != session.step:
            session.save_last(save())
    finally:
        if hasattr(instance, "cleanup"):
            instance.cleanup()


def _as_metrics(result: Any, session: Session) -> Mapping[str, Any]:
    if isinstance(result, Mapping):
        return result
    number = number_at({"value": plain(result, brief=True)}, "value")
    if number is None:
        raise InvalidArgumentError(
            f"The trainable gave a {type(result).__name__}, not a dict of metrics or a number. "
            "To keep a model, pass it to trials.report(metrics, checkpoint=model)."
        )
    return {session.recipe.metric or "value": number}
