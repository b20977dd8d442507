"""The lock that lets one builder work while the others wait.

It saves work, and correctness never rests on it. It is a `lockf` lock because that dies with its owner.
A `flock` or an open file description lock lives on in any child that another thread forked meanwhile.
`lockf` locks belong to a whole process, so its threads first take turns among themselves.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator

logger = logging.getLogger("pyobjstore.ops")

_POLL_SECONDS = 0.02

_turns: weakref.WeakValueDictionary[str, threading.Lock]
_turns_guard: threading.Lock
_owners: dict[str, str]


def _forget_threads() -> None:
    global _turns, _turns_guard, _owners
    _turns, _turns_guard, _owners = weakref.WeakValueDictionary(), threading.Lock(), {}


_forget_threads()
os.register_at_fork(after_in_child=_forget_threads)


@contextlib.contextmanager
def locked(folder: str, keep_waiting: Callable[[str], bool]) -> Iterator[bool]:
    """Hold the lock of `folder`, which is made if need be, and yield True.

    While another has it, `keep_waiting(owner)` is called at intervals. If it says no, yield False.
    """
    path = os.path.join(os.path.realpath(folder), "lock")
    with _turns_guard:
        turn = _turns.setdefault(path, threading.Lock())
    with contextlib.ExitStack() as stack:
        while not turn.acquire(timeout=_POLL_SECONDS):
            if not keep_waiting(_owners.get(path, _this_process())):
                yield False
                return
        stack.callback(turn.release)
        stack.callback(_owners.pop, path, None)
        while (owner := _try_lock(path, stack)) is not None:
            _owners[path] = owner
            if not keep_waiting(owner):
                yield False
                return
            time.sleep(_POLL_SECONDS)
        _owners.pop(path, None)
        yield True


def _this_process() -> str:
    return f"process {os.getpid()} on {os.uname().nodename}"


def _try_lock(path: str, stack: contextlib.ExitStack) -> str | None:
    """Take the lock until `stack` closes and return None, or return its owner."""
    while True:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with contextlib.ExitStack() as opened:
            try:
                fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            except FileNotFoundError:  # the folder was pruned
                continue
            opened.callback(os.close, fd)
            try:
                fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EAGAIN, errno.EACCES):
                    owner = os.pread(fd, 256, 0).decode(errors="replace").strip()
                    return owner if owner and owner.isprintable() else "another process"
                logger.info("cannot lock %r (%s): going on without the lock", path, error.strerror)
            if _is_at(fd, path):
                os.pwrite(fd, _this_process().encode(errors="replace").ljust(128), 0)
                stack.push(opened.pop_all())
                return None


def _is_at(fd: int, path: str) -> bool:
    """False for a lock file that was pruned between opening and locking it."""
    try:
        return os.path.samestat(os.fstat(fd), os.stat(path))
    except FileNotFoundError:
        return False
