"""The two kinds of trainable: a function is called, and a class is stepped."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from pyobjstore import InvalidArgumentError
from pyobjstore.trials._session import Session, last_checkpoint
from pyobjstore.trials._values import number_at, plain


def run_function(session: Session, function: Any, config: dict[str, Any], params: dict[str, Any]) -> Any:
    """Gives the report that it returned, if any."""
    result = function(config, **params)
    if inspect.isgenerator(result):
        with contextlib.closing(result):
            result = _report_each(session, result)
    if result is not None and session.reason is None and not session.rank:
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
    session.unwound = True
    return None


def run_class(session: Session, cls: Any, config: dict[str, Any], params: dict[str, Any]) -> None:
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
        if not session.rank and (session.checkpoint is None or session.checkpoint_step != session.step):
            session.save_last(save())
    finally:
        if hasattr(instance, "cleanup"):
            instance.cleanup()


def _as_metrics(result: Any, session: Session) -> Mapping[str, Any]:
    if isinstance(result, Mapping):
        return result
    if session.rank:  # nothing of it is recorded
        return {}
    number = number_at({"value": plain(result, brief=True)}, "value")
    if number is None:
        raise InvalidArgumentError(
            f"The trainable gave a {type(result).__name__}, not a dict of metrics or a number. "
            "To keep a model, pass it to trials.report(metrics, checkpoint=model)."
        )
    return {session.recipe.metric or "value": number}
