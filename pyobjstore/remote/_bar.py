"""A progress bar for a long transfer in a terminal."""

from __future__ import annotations

import contextlib
import sys
import time
from typing import TYPE_CHECKING

from pyobjstore._system.text import can_redraw

if TYPE_CHECKING:
    from rich.progress import Progress

_QUIET_SECONDS = 1.0


class Bar:
    """It appears on stderr after a second, and is erased by close(). Trouble with it fails no transfer."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._shown_from = time.monotonic() + _QUIET_SECONDS
        self._progress: Progress | None = None

    def show(self, received: int) -> None:
        if time.monotonic() >= self._shown_from and can_redraw():
            with contextlib.suppress(OSError, ValueError):
                progress = self._progress or self._start(received)
                progress.update(progress.task_ids[0], completed=received, refresh=True)

    def close(self) -> None:
        if self._progress is not None:
            with contextlib.suppress(OSError, ValueError):
                self._progress.stop()

    def _start(self, received: int) -> Progress:
        from rich import console, progress

        self._progress = progress.Progress(
            "Fetching",
            progress.BarColumn(),
            progress.DownloadColumn(binary_units=True),
            progress.TransferSpeedColumn(),
            progress.TimeRemainingColumn(),
            console=console.Console(file=sys.stderr),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._progress.add_task("", total=self._total, completed=received)
        self._progress.start()
        return self._progress
