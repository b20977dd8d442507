"""What /proc says about processes, and about the machine."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Iterator
from typing import NamedTuple

PID_NAMESPACE = "/proc/self/ns/pid"
UNKNOWN_BOOT = "00000000"
_INITIAL_PID_NAMESPACE = 0xEFFFFFFC  # its inode number, which the kernel fixes


class Status(NamedTuple):
    """A process, as far as every user may see it. All zero once it has ended."""

    parent: int = 0
    group: int = 0
    session: int = 0
    terminal: int = 0
    start_time: int = 0


def own_pid() -> int:
    """This process's number in /proc, which differs from getpid() under another namespace's /proc."""
    return int(os.readlink("/proc/self"))


def own_pids() -> Iterator[int]:
    """This user's processes."""
    return (int(entry) for entry in os.listdir("/proc") if entry.isdigit() and is_ours(int(entry)))


def is_ours(pid: int) -> bool:
    try:
        return os.stat(f"/proc/{pid}").st_uid == os.geteuid()
    except OSError:
        return False


def read(pid: int, name: str) -> bytes:
    """A file under /proc/PID; empty if it cannot be read."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def shared_mapping_at(address: int) -> tuple[str, int] | None:
    """The file that this process maps there, and the offset in it. None if writes there are private."""
    for line in read(own_pid(), "maps").split(b"\n")[:-1]:
        span, permissions, offset, _device, _inode, *path = line.split(maxsplit=5)
        start, end = (int(number, 16) for number in span.split(b"-"))
        if start <= address < end and permissions.endswith(b"s"):
            return os.fsdecode(b"".join(path)), int(offset, 16) + address - start
    return None


def status_of(pid: int) -> Status:
    # The command's name, which comes before these fields, may itself contain spaces and brackets.
    fields = read(pid, "stat").rpartition(b")")[2].split()
    if not fields or fields[0] == b"Z":
        return Status()
    return Status(*map(int, [*fields[1:5], fields[19]]))


def parent_of(pid: int) -> int:
    return status_of(pid).parent


def identity_of(pid: int) -> str:
    """Never the same for two processes, as a pid alone may be."""
    return f"{machine_id()}/{pid}/{status_of(pid).start_time}"


def is_hidden(pid: int) -> bool:
    """Whether a process lives, but the kernel keeps its descriptors and environment from this one."""
    try:
        os.readlink(f"/proc/{pid}/cwd")
    except OSError as error:
        return isinstance(error, PermissionError) and status_of(pid) != Status()
    return False


def is_dumpable() -> bool:
    """False after setuid() or prctl(), when the kernel hides this process from the user's others."""
    return os.stat("/proc/self/fd").st_uid == os.geteuid()


def user_map(pid: int) -> list[tuple[int, ...]]:
    """The ranges of user ids in a process's user namespace: (first inside, first outside, count)."""
    return [tuple(map(int, line.split())) for line in read(pid, "uid_map").splitlines()]


def outer_user() -> int:
    """This process's user, as numbered outside its user namespace."""
    user = os.geteuid()
    ranges = user_map(own_pid())
    return next((outer + user - inner for inner, outer, count in ranges if 0 <= user - inner < count), user)


@functools.cache
def boot_id() -> str:
    try:
        with open("/proc/sys/kernel/random/boot_id", "rb") as file:
            return file.read(8).decode()
    except OSError:  # /proc is mounted with subset=pid
        return UNKNOWN_BOOT


def boot_time() -> float:
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)


def machine_id() -> str:
    """The same for two processes that can see each other."""
    return f"{boot_id()}/{os.stat(PID_NAMESPACE).st_ino}"


def is_in_container() -> bool:
    """Whether the machine has processes that this one cannot see."""
    return os.stat(PID_NAMESPACE).st_ino != _INITIAL_PID_NAMESPACE
