"""Trials as tables: CSV, Arrow, text and HTML."""

from __future__ import annotations

import csv
import html
import io
import itertools
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from pyobjstore._system.text import aligned
from pyobjstore.trials._trial import Record, Trial
from pyobjstore.trials._values import flatten, show

if TYPE_CHECKING:
    import pyarrow

Row = dict[str, Any]
TRIAL_COLUMNS = ("trial", "status", "attempts", "seconds", "error")
_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")  # and their full-width forms
_SPARSE_COLUMNS = 100  # in a CSV file, of those that under a tenth of its rows fill
_SHOWN_COLUMNS = 4  # of the config, and of the metrics


def _with_metrics(row: Row, metrics: Row) -> Row:
    """Metrics keep their names, unless one is taken by a column of ours."""
    for key, value in flatten(metrics).items():
        while key in row:
            key = f"metrics/{key}"
        row[key] = value
    return row


def trial_row(trial: Trial) -> Row:
    own = (trial.number, trial.status, trial.attempts, round(trial.seconds, 6), trial.error_summary or None)
    row = dict(zip(TRIAL_COLUMNS, own, strict=True))
    row |= {f"config/{key}": value for key, value in flatten(trial.config_summary).items()}
    return _with_metrics(row, trial.metrics)


def report_row(record: Record, number: int | None = None) -> Row:
    own: Row = {} if number is None else {"trial": number}
    own |= {"report/attempt": record.attempt, "report/step": record.step, "report/time": record.time}
    return _with_metrics(own, record.metrics)


def _columns(rows: Iterable[Row], first: Iterable[str] = ()) -> list[str]:
    return list(dict.fromkeys(itertools.chain(first, *rows)))


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _cell(value: Any) -> Any:
    if value is None or isinstance(value, int | float):
        return value
    text = _as_text(value)
    is_formula = text.lstrip().startswith(_FORMULA_STARTS) or text.startswith(("\t", "\r", "\n"))
    return ("'" + text if is_formula else text).replace("\0", "\\x00")


def _gather_rare(rows: Sequence[Row]) -> Sequence[Row]:
    """If each report had a name of its own, a column for each would make rows x rows cells."""
    counts = Counter(itertools.chain.from_iterable(rows))
    rare = set([name for name, count in counts.items() if 10 * count < len(rows)][_SPARSE_COLUMNS:])
    if not rare:
        return rows
    other = "other"
    while other in counts:
        other += "'"
    return [
        {name: value for name, value in row.items() if name not in rare}
        | {other: {name: value for name, value in row.items() if name in rare} or None}
        for row in rows
    ]


def to_csv(rows: Sequence[Row], first: Iterable[str] = ()) -> bytes:
    rows = _gather_rare(rows)
    columns = _columns(rows, first)
    text = io.StringIO()
    # All text is quoted, so that a spreadsheet that splits at semicolons finds no formula inside it.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)
    return text.getvalue().encode(errors="backslashreplace")


def to_arrow(rows: Sequence[Row], first: Iterable[str] = ()) -> pyarrow.Table:
    import pyarrow

    def encodable(text: str) -> str:
        return text.encode(errors="backslashreplace").decode()

    def column(values: list[Any]) -> pyarrow.Array:
        kinds = set(map(type, values))
        if bool not in kinds or kinds <= {bool, type(None)}:  # Arrow would take True among floats for 1.0
            try:
                return pyarrow.array(values)
            except (pyarrow.ArrowException, OverflowError, UnicodeError):
                pass  # of mixed types, such as max_features of 0.5 and "sqrt"
        return pyarrow.array([None if value is None else encodable(_as_text(value)) for value in values])

    return pyarrow.table(
        {encodable(name): column([row.get(name) for row in rows]) for name in _columns(rows, first)}
    )


def overview(trials: Sequence[Trial], metric: str | None) -> list[list[str]]:
    """A header and a short row for each trial."""
    configs = [flatten(trial.config_summary) for trial in trials]
    metrics = [flatten(trial.metrics) for trial in trials]
    settings = _columns(configs)
    # Settings that differ between trials say the most.
    settings.sort(key=lambda key: all(config.get(key) == configs[0].get(key) for config in configs))
    settings = settings[:_SHOWN_COLUMNS]
    measures = _columns(metrics, [metric] if metric else [])[:_SHOWN_COLUMNS]
    table = [["trial", "status", *(show(name, 24) for name in settings + measures)]]
    for trial, config, report in zip(trials, configs, metrics, strict=True):
        values = [config.get(key, "") for key in settings] + [report.get(key, "") for key in measures]
        table.append([str(trial.number), trial.status, *(show(value, 24) for value in values)])
    return table


def as_text(table: list[list[str]]) -> str:
    return "\n".join(aligned(table))


def as_html(table: list[list[str]], caption: str) -> str:
    def row(cells: list[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(row(cells, "td") for cells in table[1:])
    return f"<p>{html.escape(caption)}</p><table>{row(table[0], 'th')}{body}</table>"
