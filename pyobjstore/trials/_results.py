"""The trials of an experiment."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from pyobjstore import InvalidArgumentError
from pyobjstore._system.text import printable
from pyobjstore.errors import NoBestTrialError
from pyobjstore.trials import _tables
from pyobjstore.trials._trial import Trial
from pyobjstore.trials._values import cost, flatten

if TYPE_CHECKING:
    import pyarrow

Mode = Literal["min", "max"]
_STATUSES = ("running", "waiting", "done", "pruned", "failed", "interrupted")
_SHOWN_TRIALS = 10


def check_goal(metric: object, mode: object) -> None:
    if metric is not None and not isinstance(metric, str):
        raise InvalidArgumentError(f"metric must be the name of one reported value, not {metric!r}.")
    if metric is not None and mode not in ("min", "max"):
        raise InvalidArgumentError(f"metric={metric!r} needs mode='min' or mode='max', but mode is {mode!r}.")
    if metric is None and mode is not None:
        raise InvalidArgumentError(f"mode={mode!r} needs a metric: name the reported value to optimise.")


def describe_counts(counts: Mapping[str, int]) -> str:
    total = sum(counts.values())
    detail = ", ".join(f"{counts[status]} {status}" for status in _STATUSES if counts.get(status))
    return f"{total} trial{'s' * (total != 1)}" + (f" ({detail})" if detail else "")


def describe_keys(keys: Iterable[str]) -> str:
    names = sorted(keys)
    return (", ".join(map(repr, names[:20])) + ", ..." * (len(names) > 20)) or "nothing"


class Results(Sequence[Trial]):
    """The trials in the order of their configs. `running` says whether the experiment was still going."""

    def __init__(
        self,
        directory: str,
        trials: list[Trial],
        metric: str | None,
        mode: Mode | None,
        running: bool = False,
    ) -> None:
        self.directory = Path(directory)
        self.metric = metric
        self.mode = mode
        self.running = running
        self.warnings: list[str] = []
        self._trials = trials

    def __len__(self) -> int:
        return len(self._trials)

    def __iter__(self) -> Iterator[Trial]:
        return iter(self._trials)

    @overload
    def __getitem__(self, index: int) -> Trial: ...
    @overload
    def __getitem__(self, index: slice) -> list[Trial]: ...
    def __getitem__(self, index: int | slice) -> Trial | list[Trial]:
        return self._trials[index]

    @property
    def counts(self) -> dict[str, int]:
        """How many trials have each status."""
        return dict(Counter(trial.status for trial in self))

    @property
    def failed(self) -> list[Trial]:
        return [trial for trial in self if trial.status == "failed"]

    def best(
        self, scope: Literal["last", "all"] = "last", *, metric: str | None = None, mode: Mode | None = None
    ) -> Trial:
        """The best trial by its last value of the metric, or its best. Never a failed trial, nor a NaN."""
        ranking = self.top(1, scope, metric=metric, mode=mode)
        if not ranking:
            raise NoBestTrialError(self._why_no_best(metric or self.metric or ""))
        return ranking[0]

    def top(
        self,
        count: int,
        scope: Literal["last", "all"] = "last",
        *,
        metric: str | None = None,
        mode: Mode | None = None,
    ) -> list[Trial]:
        """Up to `count` trials, ranked as by best(). A tie goes to the earlier trial."""
        if scope not in ("last", "all"):
            raise InvalidArgumentError(f"scope must be 'last' or 'all', not {scope!r}.")
        if metric is None or metric == self.metric:
            metric, mode = self.metric, mode or self.mode
        if metric is None:
            raise NoBestTrialError("This experiment has no metric: call best(metric=..., mode=...).")
        check_goal(metric, mode)
        ranked = []
        for trial in self:
            if trial.status != "failed":
                reports = trial.history if scope == "all" else [trial._last_with(metric)]
                costs = [
                    value for report in reports if (value := cost(report, metric, str(mode))) is not None
                ]
                if costs:
                    ranked.append((min(costs), trial.number, trial))
        return [trial for *_, trial in heapq.nsmallest(count, ranked)]

    def rows(self, *, history: bool = False) -> list[dict[str, Any]]:
        """A flat dict for each trial, with its config and last report. With `history`, for each report."""
        if history:
            return [_tables.report_row(record, trial.number) for trial in self for record in trial.records]
        return [_tables.trial_row(trial) for trial in self]

    def to_arrow(self, *, history: bool = False) -> pyarrow.Table:
        """`rows` as a table. A column of mixed types becomes text."""
        return _tables.to_arrow(self.rows(history=history), ["trial"] if history else _tables.TRIAL_COLUMNS)

    def _why_no_best(self, metric: str) -> str:
        message = f"No trial has a usable value of {metric!r}, among {describe_counts(self.counts)}."
        survivors = [trial for trial in self if trial.status != "failed"]
        if self.failed and not survivors:
            return f"{message} The first error was:\n{self.failed[0].error}"
        keys = {key for trial in survivors for report in trial.history for key in flatten(report)}
        if metric in keys:
            return f"{message} Wherever it was reported last, it was NaN or not a number."
        return f"{message} Their reports have {describe_keys(keys)}."

    def _overview(self) -> tuple[str, list[list[str]]]:
        shown = self.top(_SHOWN_TRIALS) if self.metric else []
        order = f", best {self.metric} first" if shown else ""
        shown += [trial for trial in self[: 2 * _SHOWN_TRIALS] if trial not in shown]
        table = _tables.overview(shown[:_SHOWN_TRIALS], self.metric)
        if len(self) > _SHOWN_TRIALS:
            table.append(["..."] + [""] * (len(table[0]) - 1))
        return printable(f"{describe_counts(self.counts)} in {self.directory}{order}"), table

    def __repr__(self) -> str:
        caption, table = self._overview()
        return f"Results: {caption}" + (f"\n{_tables.as_text(table)}" if self._trials else "")

    def _repr_html_(self) -> str:
        caption, table = self._overview()
        return _tables.as_html(table, caption)
