"""trials: an experiment's results, read from its folder. Nothing in the folder is unpickled."""

from __future__ import annotations

import contextlib
import json
import os
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from typing import Any

from pyobjstore import Error, InvalidArgumentError, trials
from pyobjstore._system.text import printable, shorten
from pyobjstore.cli._output import ROWS_SHOWN, Answer, counted, left_out, table
from pyobjstore.cli._plot import plot_curves
from pyobjstore.trials._folder import requests

_CELL_WIDTH = 40
_ERROR_WIDTH = 100


def run(options: Namespace) -> Answer:
    results = _load(options.directory)
    if options.stop or options.add:
        return _steer(results, options)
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
        if failed := results.failed:
            yield f"First failure: trial {failed[0].number}, {_cell(failed[0].error_summary, _ERROR_WIDTH)}"
        yield from _table(results, metric, ranked, None if options.all else ROWS_SHOWN)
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


def _steer(results: trials.Results, options: Namespace) -> Answer:
    if options.metric or options.mode or options.plot or options.all:
        raise InvalidArgumentError(
            "--stop and --add show no results, so they take no --metric, --mode, --plot or --all"
        )
    configs = [_parse_config(text) for text in options.add]
    folder = str(results.directory)
    done: dict[str, list[int]] = {"added": [], "stopped": []}

    def lines() -> list[str]:
        return [f"{verb.capitalize()} trial {number} in {folder}" for verb in done for number in done[verb]]

    try:
        # Additions go first, since the run ends with its last trial.
        for config in configs:
            done["added"].append(requests.ask(folder, {"add": config}))
        for number in dict.fromkeys(options.stop):
            done["stopped"].append(requests.ask(folder, {"stop": number}))
    except Error as error:
        raise InvalidArgumentError(". ".join([*lines(), str(error)])) from None
    return Answer({"directory": results.directory, **done}, lines())


def _parse_config(text: str) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
            raise ValueError(f"it names {repeated[0]!r} twice")
        return dict(pairs)

    try:
        config = json.loads(os.fsencode(text), object_pairs_hook=without_repeats)
        if not isinstance(config, dict):
            raise ValueError("it is not in braces")
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(
            """--add takes a JSON object, quoted for the shell, such as '{"rate": 0.1, "bias": true}'. """
            f"{shorten(text, _ERROR_WIDTH)} is not one: {error}"
        ) from None
    return config


def _load(directory: str | None) -> trials.Results:
    """The experiment in the folder, or else the one below it that began or ended last."""
    folder = os.path.expanduser(trials.DEFAULT_PARENT if directory is None else directory)
    try:
        return trials.load(folder)
    except trials.ExperimentNotFoundError:
        children = [entry for entry in os.scandir(folder) if entry.is_dir()] if os.path.isdir(folder) else []
        for child in sorted(children, key=lambda entry: entry.stat().st_mtime_ns, reverse=True):
            with contextlib.suppress(trials.ExperimentNotFoundError):
                return trials.load(child)
        raise


def _as_data(trial: trials.Trial) -> dict[str, Any]:
    fields = ("number", "status", "attempts", "seconds", "metrics", "error", "directory")
    return {field: getattr(trial, field) for field in fields} | {"config": trial.config_summary}


def _table(results: trials.Results, metric: str | None, ranked: list[int], limit: int | None) -> list[str]:
    if not results:
        return []
    rows = {row["trial"]: row for row in results.rows()}
    shown = [rows[number] for number in dict.fromkeys([*ranked, *rows])][:limit]
    # A narrow terminal loses the last columns, so what matters most comes first.
    places = {"trial": -3, "status": -2, metric: -1, "attempts": 1, "seconds": 2, "error": 3}
    filled = dict.fromkeys(name for row in shown for name, value in row.items() if value is not None)
    names = sorted(filled, key=lambda name: places.get(name, 0))
    cells = (
        [_cell(row.get(name), _ERROR_WIDTH if name == "error" else _CELL_WIDTH) for name in names]
        for row in shown
    )
    return table(names, cells) + left_out(len(results), len(shown), "trial")


def _cell(value: object, width: int) -> str:
    text = "-" if value is None else f"{value:.5g}" if isinstance(value, float) else printable(value)
    return shorten(text, width)
