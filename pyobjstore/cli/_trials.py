"""trials: an experiment's results, read from its folder. Nothing in the folder is unpickled."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from pyobjstore import InvalidArgumentError, trials
from pyobjstore.cli._output import ROWS_SHOWN, Answer, counted, left_out, table
from pyobjstore.cli._plot import plot_curves

_CELL_WIDTH = 40
_ERROR_WIDTH = 100


def run(options: Namespace) -> Answer:
    results = trials.load(options.directory)
    metric = options.metric or results.metric
    mode = options.mode or (results.mode if metric == results.metric else None)
    if mode and not metric:
        raise InvalidArgumentError("this experiment has no metric of its own, so --mode needs --metric")
    if options.metric and not mode and not options.plot:
        raise InvalidArgumentError(f"to rank by {metric!r}, say which end is best: --mode min or --mode max")
    ranked = [trial.number for trial in results.top(len(results), metric=metric, mode=mode)] if mode else []
    if options.metric and mode and not ranked and not results.running:
        results.best(metric=metric, mode=mode)  # raises, and names the metrics that there are
    if options.plot:
        plot_curves(results, metric, ranked, options.plot)

    def lines() -> Iterator[str]:
        counts = ", ".join(f"{count} {status}" for status, count in results.counts.items())
        state = ", still running" if results.running else ""
        yield f"{counted(len(results), 'trial')} in {results.directory}{state}: {counts or 'none yet'}"
        if ranked:
            yield f"Best: trial {ranked[0]}, by the {'lowest' if mode == 'min' else 'highest'} last {metric}"
        yield from _table(results, ranked, None if options.all else ROWS_SHOWN)
        if options.plot:
            yield f"The curves are in {options.plot}"

    data = {
        "directory": results.directory,
        "running": results.running,
        "metric": metric,
        "mode": mode,
        "best": ranked[0] if ranked else None,
        "trials": [_as_data(trial) for trial in results] if options.json else [],
    }
    return Answer(data, lines())


def _as_data(trial: trials.Trial) -> dict[str, Any]:
    fields = ("number", "status", "attempts", "seconds", "metrics", "error", "directory")
    return {field: getattr(trial, field) for field in fields} | {"config": trial.config_summary}


def _table(results: trials.Results, ranked: list[int], limit: int | None) -> list[str]:
    if not results:
        return []
    arrow = results.to_arrow()
    positions = {trial.number: position for position, trial in enumerate(results)}
    order = list(dict.fromkeys([*ranked, *positions]))[:limit]
    shown = arrow.take([positions[number] for number in order]).to_pydict()
    shown["error"] = shown.pop("error")  # the widest column goes last
    columns = {
        name: [_cell(value, _ERROR_WIDTH if name == "error" else _CELL_WIDTH) for value in values]
        for name, values in shown.items()
        if any(value is not None for value in values)
    }
    return table(list(columns), zip(*columns.values(), strict=True)) + left_out(
        len(results), len(order), "trial"
    )


def _cell(value: object, width: int) -> str:
    text = "-" if value is None else f"{value:.5g}" if isinstance(value, float) else str(value)
    return text if len(text) <= width else text[: width - 3] + "..."
