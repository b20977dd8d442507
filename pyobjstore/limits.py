"""What this process may use, by its CPU affinity and cgroups (v1 and v2); sizes as people write them."""

from __future__ import annotations

import math
import operator
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from pyobjstore.errors import InvalidArgumentError

_PREFIXES = "kmgtp"


class MemoryCgroup(NamedTuple):
    """The cgroup whose memory limit is the tightest."""

    limit: int
    usage_path: str
    stat_path: str


def parse_size(size: float | str) -> int:
    """Bytes, from an int or a string: "4GiB" and "4G" are 4 * 2**30, "4GB" is 4 * 10**9."""
    if isinstance(size, str):
        if match := re.fullmatch(r"(\d{1,30}(?:\.\d*)?)\s*(?:([kmgtp])(i?b?)|b?)", size.strip().lower()):
            number, prefix, suffix = match.groups()
            unit: int = (1000 if suffix == "b" else 1024) ** (_PREFIXES.index(prefix) + 1) if prefix else 1
            return round(float(number) * unit) if "." in number else int(number) * unit
    elif isinstance(size, float):
        if size.is_integer() and size >= 0:
            return int(size)
    elif not isinstance(size, bool) and hasattr(size, "__index__") and size >= 0:
        return operator.index(size)
    raise InvalidArgumentError(f"{size!r} is not a size: give a number of bytes, or a string such as '4GiB'")


def format_size(size: float) -> str:
    power = min(max(int(abs(size)).bit_length() - 1, 0) // 10, len(_PREFIXES))
    return f"{size / 1024**power:.1f} {_PREFIXES[power - 1].upper()}iB" if power else f"{size:.0f} B"


def cpu_count() -> int:
    """The CPUs that this process can keep busy."""
    count = len(os.sched_getaffinity(0))
    for folder in _cgroup_folders("cpu"):
        words = _words(f"{folder}/cpu.max") or (
            _words(f"{folder}/cpu.cfs_quota_us") + _words(f"{folder}/cpu.cfs_period_us")
        )
        if len(words) == 2 and words[0].isdigit():
            count = min(count, max(1, math.ceil(int(words[0]) / int(words[1]))))
    return count


def memory_limit() -> int:
    """The machine's RAM, or the cgroup's limit if that is lower."""
    cgroup = memory_cgroup()
    return cgroup.limit if cgroup else ram_size()


def memory_cgroup() -> MemoryCgroup | None:
    """None if no cgroup allows less than the machine has."""
    found = [
        MemoryCgroup(int(word), f"{folder}/{usage}", f"{folder}/memory.stat")
        for folder in _cgroup_folders("memory")
        for words, usage in (
            (_words(f"{folder}/memory.max") + _words(f"{folder}/memory.high"), "memory.current"),
            (_version_1_memory_limits(folder), "memory.usage_in_bytes"),
        )
        for word in words
        if word.isdigit() and int(word) < ram_size()
    ]
    # Of equal limits the first, since the outermost cgroup's usage includes the others'.
    return min(found, key=operator.attrgetter("limit"), default=None)


def is_in_ram(path: str | os.PathLike[str]) -> bool:
    """Whether files at `path` take memory rather than disk."""
    return filesystem_type(path) in ("tmpfs", "ramfs")


def filesystem_type(path: str | os.PathLike[str]) -> str:
    """Such as "ext4" or "nfs4"; empty if it cannot be told."""
    number, folder = os.stat(path).st_dev, os.path.join(os.path.realpath(path), "")
    enclosing = []
    for line in _lines("/proc/self/mountinfo"):
        mount, _, filesystem = line.partition(" - ")
        _, _, device, _, mount_point, *_ = mount.split(" ")
        if device == f"{os.major(number)}:{os.minor(number)}":
            return filesystem.split()[0]
        if folder.startswith(os.path.join(mount_point.replace("\\040", " "), "")):
            enclosing.append((len(mount_point), filesystem.split()[0]))
    # A btrfs subvolume has a device number that no mount shows.
    return max(enclosing, default=(0, ""))[1]


def ram_size() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _lines(path: str) -> list[str]:
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read()).splitlines()
    except OSError:
        return []


def _words(path: str) -> list[str]:
    return " ".join(_lines(path)).split()


def _version_1_memory_limits(folder: str) -> list[str]:
    """The cgroup's own, and the tightest of its ancestors', which a container sees in no other way."""
    own = _words(f"{folder}/memory.limit_in_bytes")
    lines = _lines(f"{folder}/memory.stat") if own else []
    return own + [line.split()[1] for line in lines if line.startswith("hierarchical_memory_limit ")]


def _cgroup_folders(controller: str) -> Iterator[str]:
    """This process's cgroup and its visible ancestors, since any of them may set the limit."""
    memberships = {
        name: path
        for _, names, path in (line.split(":", 2) for line in _lines("/proc/self/cgroup"))
        for name in names.split(",")
    }
    for line in _lines("/proc/self/mountinfo"):
        mount, is_cgroup, filesystem = line.partition(" - cgroup")
        is_v2 = filesystem.startswith("2")
        if not is_cgroup or not (is_v2 or controller in filesystem.split()[-1].split(",")):
            continue
        path = memberships.get("" if is_v2 else controller)
        if path is None:
            continue
        root, mount_point = (field.replace("\\040", " ") for field in mount.split()[3:5])
        below = os.path.relpath(path, root)
        parts = [] if below == "." or below.startswith("..") else below.split("/")
        for depth in range(len(parts) + 1):
            yield os.path.join(mount_point, *parts[:depth])
