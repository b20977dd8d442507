"""Why a store that lives cannot be opened, and what to do about it."""

from __future__ import annotations

from pyobjstore._system import procfs

CLOSED_DESCRIPTORS = (
    "the processes that use it have closed all their descriptors for it, as daemons do. Close descriptors "
    "before the first use of pyobjstore, or use a named Store"
)
_NOT_DUMPABLE = (
    "the kernel hides the processes that have it: they dropped privileges or are otherwise not dumpable. "
    "Import pyobjstore in their parent before it forks them (gunicorn --preload), or use a named Store"
)
_OTHER_NAMESPACE = (
    "the processes that have it are in another user namespace. Start them all inside one namespace, or use "
    "a named Store"
)
_OTHER_USER = (
    "the processes that have it run as another user. Drop privileges before pyobjstore is imported, or fork "
    "this process without an exec"
)
_EVERY_USER = [(0, 0, 2**32 - 1)]  # the map of the machine's first user namespace


def why_hidden(holder: int) -> str:
    """`holder` is a process that has the store, or 0 if none is known."""
    ours = procfs.user_map(procfs.own_pid())
    if procfs.is_hidden(holder):
        if procfs.user_map(holder) != ours:
            return _OTHER_NAMESPACE
        return _NOT_DUMPABLE if procfs.is_ours(holder) else _OTHER_USER
    # The others were most likely started as this process was.
    return _OTHER_NAMESPACE if procfs.is_dumpable() and ours not in ([], _EVERY_USER) else _NOT_DUMPABLE
