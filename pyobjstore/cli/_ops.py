"""ops: the cache of compiled ops."""

from __future__ import annotations

import dataclasses
import os
import re
import time
from argparse import Namespace

from pyobjstore import InvalidArgumentError, ops
from pyobjstore.cli._output import Answer, counted, table
from pyobjstore.limits import format_size

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def run(options: Namespace) -> Answer:
    folder = options.cache_dir or ops.default_cache_dir()
    if os.path.isfile(os.path.expanduser(folder)):
        raise InvalidArgumentError(f"{folder} is a file, and the op cache is a folder")
    if options.action == "prune":
        older_than = None if options.older_than is None else _parse_age(options.older_than)
        entries = ops.prune_cache(options.cache_dir, older_than=older_than, max_size=options.max_size)
    elif options.older_than or options.max_size:
        raise InvalidArgumentError("--older-than and --max-size go with `pyobjstore ops prune`")
    else:
        entries = ops.list_cache(options.cache_dir)
    builds = f"{counted(len(entries), 'build')} ({format_size(sum(entry.nbytes for entry in entries))})"
    lines = [f"Removed {builds} from {folder}" if options.action == "prune" else f"{builds} in {folder}"]
    if not os.path.exists(os.path.expanduser(folder)):
        lines[0] += ", which does not exist"
    if entries:
        rows = (
            (entry.state, format_size(entry.nbytes), _local_time(entry.last_used), " ".join(entry.sources))
            for entry in entries
        )
        lines += table(["STATE", "SIZE", "LAST USED", "SOURCES"], rows, numeric=["SIZE"])
    return Answer([dataclasses.asdict(entry) for entry in entries], lines)


def _parse_age(text: str) -> float:
    if match := re.fullmatch(r"(\d+(?:\.\d+)?) *([smhd])", text.strip()):
        return float(match[1]) * _SECONDS[match[2]]
    raise InvalidArgumentError(
        f"{text!r} is not an age: give a number and a unit, such as 30d, 12h, 10m or 0s"
    )


def _local_time(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(timestamp))
