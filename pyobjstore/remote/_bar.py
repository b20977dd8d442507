"""A progress bar for a long transfer in a terminal."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from typing import TYPE_CHECKING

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
        # The bars of several threads would garble each other.
        if time.monotonic() < self._shown_from or threading.current_thread() is not threading.main_thread():
            return
        with contextlib.suppress(AttributeError, OSError, ValueError):
            if sys.stderr.isatty():
                progress = self._progress or self._start(received)
                progress.update(progress.task_ids[0], completed=received, refresh=True)

    def close(self) -> None:
        if self._progress is not None:
            with contextlib.suppress(OSError, ValueError):
                self._progress.stop()

    def _start(self, received: int) -> Progress:
        from rich import console, progress

        terminal = console.Console(file=sys.stderr)
        self._progress = progress.Progress(
            "Fetching",
            progress.BarColumn(),
            progress.DownloadColumn(binary_units=True),
            progress.TransferSpeedColumn(),
            progress.TimeRemainingColumn(),
            console=terminal,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not terminal.is_interactive,
        )
        self._progress.add_task("", total=self._total, completed=received)
        self._progress.start()
        return self._progress
