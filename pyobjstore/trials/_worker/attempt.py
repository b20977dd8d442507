"""One attempt at a trial, with its own copy of the trainable and the data."""

from __future__ import annotations

import contextlib
import inspect
import threading
import traceback
from collections.abc import Callable
from typing import Any

from pyobjstore import Ref, SharedFunction
from pyobjstore._codecs import script
from pyobjstore.trials._configs import unpack
from pyobjstore.trials._files import temporary_scope
from pyobjstore.trials._messages import Channel, Ended, Loaded, Recipe, Start
from pyobjstore.trials._session import Session, StopTrial, activate
from pyobjstore.trials._worker import trainables


def bundle(trainable: Any, /, **params: Any) -> tuple[Any, dict[str, Any]]:
    """The driver shares this, bound to the user's trainable and params."""
    return trainable, params


def attempt(
    start: Start,
    channel: Channel,
    *,
    rank: int = 0,
    prepare: Callable[[], None] = lambda: None,
    passed_on: tuple[type[BaseException], ...] = (),
) -> Ended:
    """`prepare` is called once all is loaded. Any exception but `passed_on` is the trial's failure."""
    session = result = failure = None
    older_threads = set(threading.enumerate()) - {threading.current_thread()}
    with contextlib.ExitStack() as loaded:
        try:
            script.begin_task()
            loaded.callback(script.end_task)
            loaded.enter_context(script.reading_records())
            loaded.enter_context(temporary_scope())
            recipe: Recipe = start.recipe.get()
            trainable, params = loaded.enter_context(recipe.bundle.loaded_as_script())()
            if isinstance(trainable, SharedFunction):
                trainable = loaded.enter_context(trainable.loaded_as_script())
            params.update({key: ref.get() for key, ref in start.param_refs.items()})
            config = unpack(start.config, start.config_refs)
            config.update({key: value.get() for key, value in config.items() if isinstance(value, Ref)})
            if recipe.time_limit is not None and not rank:
                channel.send(Loaded())
            prepare()
            session = Session(start, recipe, channel, older_threads, rank)
            with activate(session), contextlib.suppress(StopTrial):
                if inspect.isclass(trainable):
                    trainables.run_class(session, trainable, config, params)
                else:
                    result = trainables.run_function(session, trainable, config, params)
        except passed_on:
            raise
        except BaseException as error:
            if not (isinstance(error, SystemExit) and not error.code):
                failure = _format(error)
    if session is None:
        return Ended("", failure, start.seconds)
    session.flush()  # a signal handler may have reported, and then raised
    return Ended(
        "" if failure else session.reason or "",
        failure,
        session.seconds(),
        result,
        session.obeyed,
        session.unwound,
        session.pruned,
        session.lost_path_warning(),
    )


def _format(error: BaseException) -> str:
    """The traceback from the user's first frame on."""
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))
