"""Makes a program's signal handlers wait for work that cannot be entered twice, such as an import.

Blocking the signals would not do: another thread would take them, and Python would still run the handlers
in the main thread.
"""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType


@contextlib.contextmanager
def handlers_postponed() -> Iterator[None]:
    """Handlers run when the block ends. Python's own, which raises KeyboardInterrupt, still acts at once."""
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {
        number: handler
        for number in range(1, signal.NSIG if is_main else 0)
        if callable(handler := signal.getsignal(number)) and handler is not signal.default_int_handler
    }
    arrived: dict[int, FrameType | None] = {}
    is_over = False

    def note(number: int, frame: FrameType | None) -> None:
        if is_over:  # a library has kept this function, to call it from a handler of its own
            handlers[number](number, frame)
        else:
            arrived[number] = frame

    try:
        for number in handlers:
            signal.signal(number, note)
        yield
    finally:
        is_over = True
        # Through a stack, so that one handler's exception stops none of the rest.
        with contextlib.ExitStack() as steps:
            for number, frame in reversed(arrived.items()):
                steps.callback(handlers[number], number, frame)
            for number, handler in handlers.items():
                if signal.getsignal(number) is note:
                    steps.callback(signal.signal, number, handler)
