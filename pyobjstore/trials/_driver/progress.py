"""What the user sees: a live table in a terminal or notebook, plain lines otherwise, and warnings."""

from __future__ import annotations

import contextlib
import logging
import math
import queue
import sys
import time
from collections import Counter, deque
from collections.abc import Iterable
from typing import Any

from pyobjstore._system.text import can_redraw, printable
from pyobjstore.trials import _tables
from pyobjstore.trials._results import Results, describe_counts, describe_keys
from pyobjstore.trials._trial import Trial, summarise
from pyobjstore.trials._values import Goal, cost, flatten, number_at, pairs, show

_ROWS = 12
_MAX_WARNINGS = 50
_KINDS_OF_FAILURE = 5
_PATIENCE_SECONDS = 10.0  # before keys that running trials lack are pointed out

_log = logging.getLogger("pyobjstore.trials")


class _Lines:
    period = 30.0

    def say(self, text: str) -> None:
        with contextlib.suppress(AttributeError, OSError, ValueError):  # a closed pipe never ends a run
            sys.stderr.write("".join(printable(line) + "\n" for line in text.splitlines()))
            sys.stderr.flush()

    def finished(self, trial: Trial) -> None:
        outcome = f"{trial.status} ({trial.reason})" if trial.reason else trial.status
        detail = show(trial.error_summary, 200) if trial.status == "failed" else pairs(trial.metrics)
        self.say(f"trial {trial.number} {outcome} {pairs(trial.config_summary)} -> {detail}")

    def draw(self, caption: str, table: list[list[str]], *, final: bool) -> None:
        if not final:
            self.say(f"{caption}\n{_tables.as_text(table)}")


class _Terminal(_Lines):
    period = 0.25

    def __init__(self) -> None:
        from rich.console import Console
        from rich.live import Live

        console = Console(file=sys.stderr)
        self._live = Live(console=console, auto_refresh=False, redirect_stdout=sys.stdout.isatty())

    def finished(self, trial: Trial) -> None:
        if trial.status == "failed":
            super().finished(trial)

    def draw(self, caption: str, table: list[list[str]], *, final: bool) -> None:
        from rich import box
        from rich.console import Group
        from rich.table import Column, Table
        from rich.text import Text  # plain strings would be read as markup

        grid = Table(*(Column(Text(name), no_wrap=True) for name in table[0]), box=box.SIMPLE_HEAD)
        for row in table[1:]:
            grid.add_row(*map(Text, row), style={"failed": "red", "running": "bold"}.get(row[1]))
        with contextlib.suppress(OSError, ValueError):
            self._live.start()
            self._live.update(Group(grid, Text(caption)), refresh=True)
            if final:
                self._live.stop()


class _Notebook(_Terminal):
    period = 0.5

    def __init__(self) -> None:
        self._handle: Any = None

    def draw(self, caption: str, table: list[list[str]], *, final: bool) -> None:
        from IPython.display import display

        bundle = {"text/html": _tables.as_html(table, caption), "text/plain": caption}
        if self._handle is None:
            self._handle = display(bundle, raw=True, display_id=True)
        else:
            self._handle.update(bundle, raw=True)


def _choose_display(may_redraw: bool) -> _Lines:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if hasattr(shell, "kernel"):
        return _Notebook()
    return _Terminal() if may_redraw and can_redraw() else _Lines()


class Progress:
    """Only warn() may be called from other threads."""

    def __init__(
        self, enabled: bool, goal: Goal | None, expected: dict[str, str], *, may_redraw: bool
    ) -> None:
        """`expected` has the keys that trials should report, each with its role."""
        self.warnings: list[str] = []
        self._display = _choose_display(may_redraw) if enabled else None
        self._goal = goal
        self._new_warnings: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._counts: Counter[str] = Counter()  # of finished trials
        self._recent: deque[Trial] = deque(maxlen=_ROWS)
        self._best: tuple[float, Trial] | None = None
        self._unseen = expected
        self._seen: set[str] = set()
        self._complain_at: float | None = None
        self._began = self._drawn_at = time.monotonic()

    def warn(self, text: str) -> None:
        self._new_warnings.put(text)

    def say(self, text: str) -> None:
        if self._display:
            self._display.say(text)

    def begin(self, directory: str, finished: list[Trial]) -> None:
        self.say(f"Trials in {directory}" + f", of which {len(finished)} are finished" * bool(finished))
        for trial in finished:
            self._count(trial)
            self.reported(trial.metrics)
        self.show_warnings()

    def retrying(self, trial: Trial, error: str) -> None:
        self.say(f"trial {trial.number} is retried after {show(summarise(error), 200)}")

    def interrupted(self, directory: str | None) -> str:
        text = "Interrupted before any trial started."
        if directory is not None:
            text = f"Interrupted. To continue, run again with directory={directory!r}, resume=True."
        _log.warning("%s", text)
        return text

    def reported(self, metrics: dict[str, Any]) -> None:
        if self._unseen:
            if len(self._seen) < 100:
                self._seen.update(flatten(metrics))
            self._unseen = {
                key: role for key, role in self._unseen.items() if number_at(metrics, key) is None
            }
            self._complain_at = self._complain_at or time.monotonic() + _PATIENCE_SECONDS

    def finished(self, trial: Trial) -> None:
        self._count(trial)
        if self._display:
            self._display.finished(trial)

    def _count(self, trial: Trial) -> None:
        self._counts[trial.status] += 1
        self._recent.append(trial)
        value = cost(trial.metrics, *self._goal) if self._goal and trial.status != "failed" else None
        if value is not None and (self._best is None or value < self._best[0]):
            self._best = (value, trial)

    def tick(self, unfinished: Iterable[Trial]) -> None:
        now = time.monotonic()
        if self._complain_at is not None and now > self._complain_at:
            self._complain_at = math.inf
            self._complain(" so far")
        self.show_warnings()
        if self._display and now - self._drawn_at >= self._display.period:
            self._drawn_at = now
            self._draw(list(unfinished), final=False)

    def show_warnings(self) -> None:
        while not self._new_warnings.empty():
            text = printable(self._new_warnings.get())
            if text not in self.warnings:
                self.warnings.append(text)
                _log.warning("%s", text)
                del self.warnings[_MAX_WARNINGS // 2 : -_MAX_WARNINGS // 2]

    def _complain(self, when: str) -> None:
        for key, role in self._unseen.items():
            self.warn(
                f"No trial has reported a number for the {role} {key!r}{when}. "
                f"They reported {describe_keys(self._seen)}."
            )

    def _draw(self, unfinished: list[Trial], *, final: bool) -> None:
        assert self._display is not None
        counts = self._counts + Counter(trial.status for trial in unfinished)
        caption = f"{describe_counts(counts)} after {time.monotonic() - self._began:.0f} s"
        shown = sorted(unfinished, key=lambda trial: trial.status != "running")[: _ROWS - 2]
        if self._best and self._goal:
            best = self._best[1]
            value = show(number_at(best.metrics, self._goal.metric))
            caption += printable(f"; best {self._goal.metric} {value} in trial {best.number}")
            shown.append(best)
        shown = list(dict.fromkeys([*shown, *reversed(self._recent)]))[:_ROWS]
        shown.sort(key=lambda trial: trial.number)
        self._display.draw(caption, _tables.overview(shown, self._goal and self._goal.metric), final=final)

    def close(self, results: Results, *, complete: bool) -> None:
        if complete and (self._counts["done"] or self._seen):
            self._complain("")
        if self._display:
            self._draw([trial for trial in results if trial.status == "interrupted"], final=True)
        self.show_warnings()
        if failures := summarise_failures(results):
            _log.warning("%s", "\n".join(map(printable, failures.splitlines())))
        if complete:
            self.say(f"{describe_counts(results.counts)} in {time.monotonic() - self._began:.1f} s.")
            if self._best:
                self.say(f"Best: {results.best()!r}")
            self.say(f"Records are in {results.directory}")


def summarise_failures(results: Results) -> str:
    """Failed trials grouped by their first error, with one traceback in full."""
    failed = results.failed
    if not failed:
        return ""
    groups: dict[str, list[int]] = {}
    for trial in failed:
        groups.setdefault(trial.error_summary, []).append(trial.number)
    lines = [f"{len(failed)} of {len(results)} trials failed:"]
    for summary, numbers in list(groups.items())[:_KINDS_OF_FAILURE]:
        names = ", ".join(map(str, numbers[:8])) + f" and {len(numbers) - 8} more" * (len(numbers) > 8)
        lines.append(f"  trial{'s' * (len(numbers) > 1)} {names}: {show(summary, 300)}")
    if len(groups) > _KINDS_OF_FAILURE:
        lines.append(f"  and {len(groups) - _KINDS_OF_FAILURE} other errors: see results.failed")
    first = failed[0]
    lines += [f"First error of trial {first.number} (its output is in {first.directory}):", str(first.error)]
    return "\n".join(lines).rstrip()
