"""Sets up a worker's logging as the script set up its own, since the script does not run there."""

from __future__ import annotations

import logging
import logging.handlers
import sys
from typing import Any

_FILES = (
    logging.FileHandler,
    logging.handlers.RotatingFileHandler,
    logging.handlers.TimedRotatingFileHandler,
    logging.handlers.WatchedFileHandler,
)
# Importing a module may give its logger handlers again, and each line would then appear twice.
_WITH_HANDLERS = ("root", "__main__")
_STYLES = {logging.PercentStyle: "%", logging.StrFormatStyle: "{", logging.StringTemplateStyle: "$"}


def describe() -> list[Any]:
    """Each logger's level, and the script's handlers that write to a file or a standard stream."""
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    return [
        (each.name, int(each.level), each.propagate, _describe_handlers(each))
        for each in loggers
        if isinstance(each, logging.Logger) and (each.level or each.name in _WITH_HANDLERS)
    ]


def _describe_handlers(logger: logging.Logger) -> list[Any]:
    found = []
    for handler in logger.handlers if logger.name in _WITH_HANDLERS else ():
        target: Any = handler
        if type(handler) in _FILES:
            place = target.baseFilename
        elif type(handler) is logging.StreamHandler and target.stream in (sys.stdout, sys.stderr):
            place = "stdout" if target.stream is sys.stdout else "stderr"
        else:
            continue
        formatter = handler.formatter or logging.Formatter()
        layout = formatter._fmt, formatter.datefmt, _STYLES.get(type(formatter._style), "%")
        found.append((place, int(handler.level), layout))
    return found


def set_up(description: list[Any]) -> None:
    for name, level, propagate, handlers in description:
        logger = logging.getLogger(name)
        logger.setLevel(level)
        if logger.handlers:  # inherited by a fork, or added by a module that was preloaded
            continue
        logger.propagate = propagate or not handlers
        for place, handlers_level, (text, dates, style) in handlers:
            handler: logging.Handler
            if place in ("stdout", "stderr"):
                handler = logging.StreamHandler(getattr(sys, place))
            else:  # this kind follows the parent when that rotates the file
                handler = logging.handlers.WatchedFileHandler(place, encoding="utf-8", delay=True)
            handler.setLevel(handlers_level)
            handler.setFormatter(logging.Formatter(text, dates, style, validate=False))
            logger.addHandler(handler)
