"""Saves and prints the table of ratios: python -m benchmarks.report [AREA...]"""

import argparse
import collections
import io
import json
import shutil

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from benchmarks.contender import ROOT
from benchmarks.rows import Row

SAVED = ROOT / ".benchmarks" / "ratios.json"
FORMAT = 1
COLUMNS = ("Case", "pyobjstore", "Best peer", "Ratio", "Target", "Result", "Other peers")
SCALES = {
    "s": ((1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")),
    "B": ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB"), (1, "B")),
    "B/s": ((1e9, "GB/s"), (1e6, "MB/s")),
}


def load():
    if not SAVED.exists():
        raise SystemExit("No benchmark has been run yet. Run `make bench`.")
    saved = json.loads(SAVED.read_text())
    if saved["format"] > FORMAT:
        raise SystemExit(f"{SAVED} has format {saved['format']}, but this version reads {FORMAT}. Delete it.")
    return [Row.from_json(row) for row in saved["rows"]]


def save(rows):
    rerun = {row.test for row in rows}
    kept = [row for row in load() if row.test not in rerun] if SAVED.exists() else []
    SAVED.parent.mkdir(exist_ok=True)
    SAVED.write_text(json.dumps({"format": FORMAT, "rows": [row.to_json() for row in kept + rows]}, indent=1))


def number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def quantity(value, unit, nbytes=None):
    if value is None:
        return "missing"
    if nbytes and unit == "s":
        value, unit = nbytes / value, "B/s"
    if unit not in SCALES:
        return number(value) + unit
    scale, suffix = next((step for step in SCALES[unit] if abs(value) >= step[0]), SCALES[unit][-1])
    return f"{number(value / scale)} {suffix}"


def cells(row):
    def shown(value):
        return quantity(value, row.unit, row.nbytes)

    labels = row.ranking + [label for label, value in row.peers.items() if value is None]
    peers = [f"{label} {shown(row.peers[label])}" for label in labels] or [""]
    targets = [] if row.target is None else [f"≥ {number(row.target)}x"]
    if row.limit is not None:
        targets.append(f"{'≥' if row.is_rate or row.nbytes else '≤'} {shown(row.limit)}")
    ratio = "" if row.ratio is None else f"{number(row.ratio)}x"
    return row.name, shown(row.ours), peers[0], ratio, ", ".join(targets), row.verdict, ", ".join(peers[1:])


def as_text(rows):
    counts = collections.Counter(row.verdict for row in rows if row.verdict)
    summary = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
    table = Table("Area", *COLUMNS, box=box.SIMPLE_HEAD, caption=summary and f"Targets: {summary}")
    area = None
    for row in rows:
        table.add_row(*map(Text, (row.area if row.area != area else "", *cells(row))))
        area = row.area
    text = io.StringIO()
    Console(file=text, width=max(shutil.get_terminal_size((260, 24)).columns, 120)).print(table)
    return "".join(line.rstrip() + "\n" for line in text.getvalue().splitlines())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("areas", nargs="*", help="show only these, such as store")
    options = parser.parse_args()
    print(as_text([row for row in load() if not options.areas or row.area in options.areas]), end="")


if __name__ == "__main__":
    main()
