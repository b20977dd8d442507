"""Draws the README's chart from the saved table: python -m benchmarks.chart"""

import re

import matplotlib
from matplotlib.figure import Figure

from benchmarks import report
from benchmarks.contender import ROOT

CHART = ROOT / "docs" / "benchmarks" / "ratios.svg"

# Each bar's caption, and a pattern for "area: name" of its row. Of several rows, the worst is shown.
HEADLINES = {
    "First put of 1 GiB": r"store: Cold put, 1 GiB$",
    "Later puts of 1 GiB": r"store: Warm put, 1 GiB, in turns",
    "A new process reads 1 GiB": r"store: New process: get 1 GiB and read each page$",
    "np.load and put of 1 GiB": r"borrowing: np.load and put of 1 GiB$",
    "Put, get and free 1 KiB": r"handle: Put, get and free, 1 KiB",
    "DataLoader, 38 MB batches": r"torch: DataLoader.*38 MB",
    "A stream of 1 KiB arrays": r"queue: Stream, 1 KiB",
    "2,000 small tasks on 1 GiB": r"functions: 2,000 small tasks.*joblib$",
    "200 empty trials on 1 GiB": r"trials: 200 empty trials on 1 GiB, workers reused$",
    "1 GiB between two nodes": r"remote: 1 GiB between nodes, into new memory$",
    "45 MB to 16 hosts": r"broadcast: 45 MB .* to 16 hosts$",
}


def headline_rows(rows):
    for caption, pattern in HEADLINES.items():
        matching = (row for row in rows if row.ratio and re.match(pattern, f"{row.area}: {row.name}"))
        row = min(matching, key=lambda row: row.ratio, default=None)
        if row is None:
            raise SystemExit(f"The saved table has no ratio for {caption!r}. Run `make bench` first.")
        yield caption, row


def draw(headlines):
    captions, rows = zip(*headlines, strict=True)
    ratios = [row.ratio for row in rows]
    figure = Figure(figsize=(8, 0.9 + 0.32 * len(rows)), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlim=(min(1, *ratios) * 0.9, max(ratios) * 4))
    colours = ["#2b6cb0" if ratio >= 1 else "#c05621" for ratio in ratios]
    bars = axes.barh(captions, [ratio - 1 for ratio in ratios], left=1, height=0.65, color=colours)
    axes.bar_label(bars, [f"{report.number(row.ratio)}x {row.ranking[0]}" for row in rows], padding=4)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.set_xlabel("Times faster than the best peer measured in the same run (log scale)")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.tick_params(which="minor", labelbottom=False)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    return figure


if __name__ == "__main__":
    # Text stays text and ids stay fixed, so the file is small and changes only with the figures.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ratios"})
    draw(headline_rows(report.load())).savefig(CHART, metadata={"Date": None})
