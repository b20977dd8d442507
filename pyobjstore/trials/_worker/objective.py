"""Runs Optuna's objective(trial). The study stays in the driver, and each use of `trial` is a question to it.

A question is (whether it is for the study, an attribute's name, arguments or None to read the attribute).
An answer is ("value", it), ("error", an exception) or ("method", None).
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Sequence
from typing import Any

import pyobjstore
from pyobjstore import InvalidArgumentError
from pyobjstore.trials._messages import Question
from pyobjstore.trials._session import Session, active, report
from pyobjstore.trials._values import check_choices


def run_objective(objective: Any, names: list[str], config: Any, /, **params: Any) -> dict[str, float] | None:
    """A trainable, once the first two are bound. `names` are those of the objective's values."""
    session = active()
    assert session is not None
    try:
        result = objective(_Trial(session), **params)
    except Exception as error:
        if not isinstance(error, getattr(sys.modules.get("optuna"), "TrialPruned", ())):
            raise
        session.pruned = session.unwound = True
        return None
    if session.rank or session.reason is not None:
        return None
    try:
        values = list(map(float, result if isinstance(result, Sequence) else [result]))
    except (TypeError, ValueError):
        values = []
    if len(values) != len(names) or any(map(math.isnan, values)):
        wanted = "a number" if len(names) == 1 else f"{len(names)} numbers"
        raise InvalidArgumentError(f"The objective returned {result!r:.80}, but the study needs {wanted}.")
    return dict(zip(names, values, strict=True))


class _Remote:
    """Stands for the driver's study or trial."""

    def __init__(self, session: Session, is_study: bool) -> None:
        self._session = session
        self._is_study = is_study

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("_session", "_is_study"):
            raise AttributeError(name)
        if name.startswith("suggest_"):  # known to be a method, which saves a question
            return functools.partial(self._call, name)
        return self._ask(name, None)

    def __reduce__(self) -> Any:
        raise TypeError("Optuna's trial cannot leave the objective's process: pass trial.params instead")

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._ask(name, (args, kwargs))

    def _ask(self, name: str, arguments: Any) -> Any:
        question = pyobjstore.serialize((self._is_study, name, arguments))
        answer = self._session.ask(Question(question.tobytes(), question.refs))
        kind, content = pyobjstore.deserialize(bytearray(answer.frame), answer.refs)
        if kind == "error":
            raise content
        return functools.partial(self._call, name) if kind == "method" else content


class _Trial(_Remote):
    def __init__(self, session: Session) -> None:
        super().__init__(session, is_study=False)
        self.study = _Remote(session, is_study=True)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """For isinstance. A subclass would make every worker import Optuna, which few need."""
        return getattr(sys.modules.get("optuna"), "Trial", _Trial)

    def __deepcopy__(self, _: Any) -> _Trial:
        return self  # scikit-learn and transformers copy the callbacks that hold it

    def suggest_categorical(self, name: str, choices: Sequence[Any]) -> Any:
        check_choices(name, choices)
        return self._call("suggest_categorical", name, choices)

    def report(self, value: float, step: int) -> None:
        if not self._session.rank:
            self._call("report", float(value), int(step))
        report({"step": int(step), "intermediate_value": float(value)})

    def should_prune(self) -> bool:
        """Rank 0 decides, and its TrialPruned stops the others."""
        return not self._session.rank and bool(self._call("should_prune"))
