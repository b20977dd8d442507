"""doctor: tries each thing that the store's speed or safety depends on, and says what a lack of it costs."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
import textwrap
import time
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

import pyobjstore
from pyobjstore import limits, ops
from pyobjstore.cli._output import Answer, terminal_width
from pyobjstore.limits import format_size

_PROBE_BYTES = 16 << 20
_INDENT = " " * 22


class Finding(NamedTuple):
    status: str  # "ok"; "warning": it works, at a cost; "error": the store cannot work
    found: str
    cost: str


def run(_: Namespace) -> Answer:
    probes = {
        "huge pages": _huge_pages,
        "memory": _memory,
        "spill folder": _spill_folder,
        "compiler": _compiler,
    }
    findings = {name: _attempt(probe) for name, probe in probes.items()}
    lines = []
    for name, (status, found, cost) in findings.items():
        lines += _wrapped(f"{status:8}{name:14}", found) + _wrapped(_INDENT, cost)
    data = [{"check": name, **finding._asdict()} for name, finding in findings.items()]
    return Answer(data, lines, failed=any(finding.status == "error" for finding in findings.values()))


def _wrapped(start: str, text: str) -> list[str]:
    if not (width := terminal_width()):
        return [start + text]
    width = max(width, 2 * len(_INDENT))
    return textwrap.wrap(text, width, initial_indent=start, subsequent_indent=_INDENT, break_on_hyphens=False)


def _attempt(probe: Callable[[], Finding]) -> Finding:
    try:
        return probe()
    except (pyobjstore.Error, OSError) as error:
        return Finding("error", str(error), "The store cannot be relied on until this is mended.")


def _huge_pages() -> Finding:
    # Settings do not tell: the store asks for huge pages in a way that overrides most of them.
    with pyobjstore.Store(capacity=4 * _PROBE_BYTES, spill_dir=tempfile.gettempdir()) as store:
        ref = store.put(np.ones(_PROBE_BYTES, np.uint8))
        before, array, start = _huge_mapped_bytes(), ref.get(), time.perf_counter()
        array[::4096].sum()
        seconds_per_gib = (time.perf_counter() - start) * 2**30 / _PROBE_BYTES
        cost = f"A first read of each page takes {seconds_per_gib * 1e3:.0f} ms per GiB"
        if _huge_mapped_bytes() - before >= _PROBE_BYTES // 2:
            return Finding("ok", "in use for large objects", f"{cost}.")
    return Finding(
        "warning",
        f"refused by this kernel (Linux {os.uname().release}) or for this process",
        f"{cost}, and first puts run at about half speed. Linux 6.1 or later grants them unless told not to.",
    )


def _huge_mapped_bytes() -> int:
    sizes = re.findall(rb"ShmemPmdMapped: +(\d+) kB", Path("/proc/self/smaps").read_bytes())
    return 1024 * sum(map(int, sizes))


def _memory() -> Finding:
    source = "this cgroup's limit" if limits.memory_cgroup() else "the machine's RAM"
    capacity = pyobjstore.stats().capacity
    found = f"{format_size(limits.memory_limit())} ({source}); the job's store holds {format_size(capacity)}"
    if capacity > limits.memory_limit():
        return Finding("warning", found, "The capacity is more than there is. Lower PYOBJSTORE_CAPACITY.")
    return Finding("ok", found, "Past that, objects not in use go to disk. PYOBJSTORE_CAPACITY changes it.")


def _spill_folder() -> Finding:
    info = pyobjstore.job_store().info()
    folder = os.path.dirname(info.spill_folder)
    free = shutil.disk_usage(folder).free
    found, remedy = f"{folder}, {format_size(free)} free", "PYOBJSTORE_SPILL_DIR chooses another."
    if not os.access(folder, os.W_OK | os.X_OK):
        return Finding("warning", f"{found}, not writable", f"A put past the capacity will fail. {remedy}")
    if limits.is_in_ram(folder):
        return Finding("warning", f"{found}, in RAM", f"Spilling there frees no memory. {remedy}")
    status = "ok" if free >= info.capacity else "warning"
    return Finding(status, found, f"Puts fail once the store and this disk are both full. {remedy}")


def _compiler() -> Finding:
    try:
        seconds = _build_a_probe()
    except pyobjstore.BuildError as error:
        cause = " ".join(str(error).partition("\ncommand: ")[0].split())
        return Finding("warning", cause, "Ops cannot be built. Nothing else needs a compiler.")
    cost = f"A small op takes {seconds:.2f} s to build, once. The cache is {ops.default_cache_dir()}."
    return Finding("ok", f"{os.environ.get('CC') or 'the default C compiler'} builds ops", cost)


def _build_a_probe() -> float:
    """In the real cache, which may be unusable where a scratch folder is not, and the other way round."""
    cache, name = ops.default_cache_dir(), f"doctor_{os.urandom(8).hex()}"
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, f"{name}.c")
        source.write_text("#include <pyobjstore.h>\nint probe(void) { return 0; }\n")
        start = time.perf_counter()
        try:
            ops.build([source])
            return time.perf_counter() - start
        finally:
            for slot in cache.glob(f"{name}-*"):
                shutil.rmtree(slot)
