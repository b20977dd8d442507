"""Which GPUs this process may use, found without starting CUDA."""

from __future__ import annotations

import functools
import itertools
import os
import re
import shutil
import subprocess

from pyobjstore import ResourceError

VARIABLE = "CUDA_VISIBLE_DEVICES"


def usable_devices(count: int | None = None) -> list[str]:
    """Names for CUDA_VISIBLE_DEVICES: of the devices that exist, or of `count` that are said to."""
    setting = os.environ.get(VARIABLE)
    if setting is None:
        if count is None:
            return list(_installed())
        found = _installed() if count else ()
        return list(found[:count]) if count <= len(found) else [str(index) for index in range(count)]
    # CUDA reads the list up to its first invalid entry.
    entries = (entry.strip() for entry in setting.split(","))
    listed = list(dict.fromkeys(itertools.takewhile(re.compile(r"\d+|(GPU|MIG)-.+").fullmatch, entries)))
    if count is None:
        present = len(_installed()) if listed else 0
        return list(
            itertools.takewhile(lambda name: (int(name) if name.isdecimal() else 0) < present, listed)
        )
    if count > len(listed):
        raise ResourceError(
            f"total has gpu={count}, but {VARIABLE}={setting!r} allows {len(listed)}. "
            "Lower the total, or change that variable."
        )
    return listed[:count]


def _installed() -> tuple[str, ...]:
    program = shutil.which("nvidia-smi")
    try:
        return _list_devices(program) if program else ()
    except (OSError, subprocess.SubprocessError):
        return ()  # a driver that does not answer has no usable GPU


@functools.cache
def _list_devices(program: str) -> tuple[str, ...]:
    listing = subprocess.run(
        [program, "-L"], stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=30, check=True
    ).stdout
    cards = re.split(r"^GPU \d+:", listing, flags=re.MULTILINE)[1:]
    if "MIG-" not in listing:
        return tuple(str(index) for index in range(len(cards)))
    # A partitioned card is usable only by its instances, which have no index.
    return tuple(
        name
        for card in cards
        for name in re.findall(r"MIG-[^\s)]+", card) or re.findall(r"GPU-[^\s)]+", card)
    )
