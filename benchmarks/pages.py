"""Writes the saved rows into docs/benchmarks/: python -m benchmarks.pages

A table follows a mark, which chooses the rows of one area by a pattern for their names:

    <!-- rows: AREA PATTERN -->    a line for each row
    <!-- grid: AREA PATTERN -->    a cell for each row. The pattern's two groups name its line and its column
"""

import re

from benchmarks import report
from benchmarks.contender import ROOT

PAGES = ROOT / "docs" / "benchmarks"
_TABLE = re.compile(r"(?P<mark><!-- (?P<form>rows|grid): (?P<area>\w+) ?(?P<pattern>.*?) -->)\n+(\|.*\n)*\n*")
_LEFT_TO_THE_SOURCE = ("Target", "Result")


def as_rows(rows, _pattern):
    lines = [dict(zip(report.COLUMNS, report.cells(row), strict=True)) for row in rows]
    return [{title: line[title] for title in line if title not in _LEFT_TO_THE_SOURCE} for line in lines]


def as_grid(rows, pattern):
    lines = {}
    for row in rows:
        case, column = re.search(pattern, row.name).groups()
        line = lines.setdefault(case, {"Case": case, "Peer": "".join(row.ranking[:1])})
        line[column[0].upper() + column[1:]] = _cell(row)
    return list(lines.values())


def _cell(row):
    figure = report.quantity(row.ours, row.unit, row.nbytes)
    if row.ratio is None:
        return figure
    ratio = f"{report.number(float(f'{row.ratio:.2g}'))}x"
    return f"{figure}, **{ratio}**" if round(row.ratio, 2) < 1 else f"{figure}, {ratio}"


def as_markdown(lines):
    """Each line is a dict of its cells by column. Empty columns are left out."""
    every_title = dict.fromkeys(title for line in lines for title in line)
    titles = [title for title in every_title if any(line.get(title) for line in lines)]
    table = [titles, ["---"] * len(titles), *([line.get(title, "") for title in titles] for line in lines)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in table)


def with_tables(text, rows):
    """A table none of whose rows has been run stays as it is."""

    def table(found):
        chosen = [row for row in rows if row.area == found["area"] and re.search(found["pattern"], row.name)]
        if not chosen:
            return found[0]
        lines = (as_rows if found["form"] == "rows" else as_grid)(chosen, found["pattern"])
        return f"{found['mark']}\n\n{as_markdown(lines)}\n"

    return _TABLE.sub(table, text).rstrip() + "\n"


if __name__ == "__main__":
    saved = report.load()
    for page in PAGES.glob("*.md"):
        page.write_text(with_tables(page.read_text(encoding="utf-8"), saved), encoding="utf-8")
