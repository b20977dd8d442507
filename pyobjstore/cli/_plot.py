"""An experiment's metric curves, drawn with matplotlib."""

from __future__ import annotations

import os
from typing import Any

from pyobjstore import Error, InvalidArgumentError, trials
from pyobjstore._system.text import printable

_HIGHLIGHTED = 8
_PANELS_MAX = 6

Curves = dict[int, list[tuple[int, float]]]  # a trial's number, and its (step, value) points


def plot_curves(results: trials.Results, metric: str | None, ranked: list[int], path: str) -> None:
    """One panel for `metric`, or for each metric if it is None. The first of `ranked` stand out."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise Error("--plot needs matplotlib: pip install matplotlib") from None

    panels = _curves_by_metric(results)
    if not panels or (metric and metric not in panels):
        wanted, known = repr(metric) if metric else "a number", ", ".join(panels) or "none"
        raise InvalidArgumentError(f"no trial has reported {wanted} to plot. Numeric metrics: {known}")
    names = [metric] if metric else list(panels)[:_PANELS_MAX]
    figure = Figure(figsize=(8, 1.5 + 3 * len(names)), layout="constrained")
    formats = figure.canvas.get_supported_filetypes()
    if os.path.splitext(path)[1][1:].lower() not in formats:
        raise InvalidArgumentError(f"the plot's file name must end in one of .{', .'.join(formats)}")
    for axes, name in zip(figure.subplots(len(names), squeeze=False)[:, 0], names, strict=True):
        _draw(axes, name, panels[name], ranked)
    figure.savefig(path, dpi=120)


def _curves_by_metric(results: trials.Results) -> dict[str, Curves]:
    # A retry reports some steps again, and its values replace the failed attempt's.
    points: dict[str, dict[int, dict[int, float]]] = {}
    for row in results.rows(history=True):
        for name, value in row.items():
            if isinstance(value, int | float) and name != "trial" and not name.startswith("report/"):
                points.setdefault(name, {}).setdefault(row["trial"], {})[row["report/step"]] = value
    return {
        name: {number: sorted(steps.items()) for number, steps in curves.items()}
        for name, curves in points.items()
    }


def _draw(axes: Any, name: str, curves: Curves, ranked: list[int]) -> None:
    from matplotlib.collections import LineCollection

    highlighted = [number for number in ranked or curves if number in curves][:_HIGHLIGHTED]
    if others := [points for number, points in curves.items() if number not in highlighted]:
        # One artist for them all: a line each takes minutes for thousands of trials.
        axes.add_collection(LineCollection(others, colors="0.8", linewidths=0.8, zorder=1))
        axes.plot(*zip(*(points[-1] for points in others), strict=True), ".", color="0.8", label="others")
    for number in highlighted:
        axes.plot(*zip(*curves[number], strict=True), marker=".", label=f"trial {number}")
    axes.set_xlabel("report")
    axes.set_ylabel(printable(name), parse_math=False)
    axes.locator_params(axis="x", integer=True)
    axes.legend(title="best first" if ranked else None, loc="upper left", bbox_to_anchor=(1, 1))
