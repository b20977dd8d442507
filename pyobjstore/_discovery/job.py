"""Decides which job this process belongs to, and keeps that job's store open from import onwards.

A job's *key* is a digest of what its processes have in common, and is part of its store's name. The
*anchor* is this process's descriptor for that store. Joining is cheap: the store stays an empty file until
its first use.
"""

from __future__ import annotations

import contextlib
import errno
import os
import time
from collections.abc import Iterable, Iterator
from hashlib import blake2b
from typing import NamedTuple

from pyobjstore._discovery import launchers, memory_files, obstacles, presence, spill_folders
from pyobjstore._discovery.memory_files import Opened, Sighting
from pyobjstore._system import lazy, procfs
from pyobjstore.errors import StoreError

_VARIABLE = "_PYOBJSTORE_STORE"
_ELECTION_TIMEOUT = 30.0
# A process that is exiting is hidden for a moment before its presence ends.
_EXIT_PATIENCE = 1.0


class _Membership(NamedTuple):
    """A process's place in its job. Its descendants read it from the environment."""

    key: str = ""
    chosen_key: str = ""  # from the PYOBJSTORE_JOB in force
    batch_job: str = ""  # a digest
    store_id: str = ""
    fd: str = ""
    pid: str = "0"
    process: str = ""  # a digest of its identity


class _OutOfReachError(StoreError):
    """The job has a store, which this process cannot open."""


_membership = _Membership()
_anchor: Opened | None = None
_presence: presence.Presence | None = None


def anchor() -> Opened | None:
    """Joins the job, or joins it again if the anchor was closed. None if its store is out of reach."""
    try:
        return _current_anchor()
    except _OutOfReachError:
        return None


def required_anchor() -> Opened:
    """The same, but raises StoreError with the cause."""
    deadline = time.monotonic() + _EXIT_PATIENCE
    while True:
        try:
            return _current_anchor()
        except _OutOfReachError as obstacle:
            if time.monotonic() > deadline:
                raise StoreError(
                    f"this job's store cannot be opened: {obstacle}. "
                    "To start a separate job here, set PYOBJSTORE_JOB to a new value"
                ) from None
        time.sleep(0.1)


def is_store_used() -> bool:
    """Whether the store is within reach, and some process has set it up."""
    if _anchor and _chosen_key() == _membership.chosen_key:
        with contextlib.suppress(OSError):
            if not os.pread(_anchor.fd, 1, 0):
                return False  # the usual answer, for one system call
    held = _anchor and anchor()
    return bool(held and os.fstat(held.fd).st_size)


def has_store(store_id: str) -> bool:
    """Whether this is the id of the job's store, and the store is within reach."""
    held = _anchor and anchor()
    return bool(held and held.store_id == store_id)


def inherited_from_hidden(store_id: str) -> bool:
    """Whether the store with this id belongs to an ancestor that lives, but is hidden."""
    member = _inherited()
    return member.store_id == store_id and _is_hidden(member)


def machine_anchor() -> Opened:
    """A new descriptor for the store that all of this user's processes in this PID namespace share."""
    key = _machine_key()
    with _election(key):
        return _open_any(memory_files.all_open(), key) or memory_files.create(key)


def end_presence() -> None:
    if _presence:
        _presence.end()


def _current_anchor() -> Opened:
    global _anchor
    seen = _anchor and memory_files.look_at("self", _anchor.fd)
    if _anchor and seen and seen.store_id == _anchor.store_id and _chosen_key() == _membership.chosen_key:
        return _anchor
    end_presence()
    _anchor = None
    return _join(_membership if _membership.key else _inherited())


def _join(member: _Membership) -> Opened:
    """The rules of docs/stores.md, "What a job is", in their order."""
    if _chosen_key() not in ("", member.chosen_key):
        return _find_or_create(_Membership(_chosen_key()))
    if member.key:
        hint = memory_files.look_at(member.pid, member.fd)
        opened = _open_any([hint], member.key)
        return _adopt(opened, member) if opened else _find_or_create(member)
    root = procfs.own_pid()
    while parent := launchers.multiprocessing_parent(root):
        # A forkserver that started before the parent's import does not pass the environment on.
        jobs = (seen for seen in memory_files.open_in(parent) if seen.job_key not in ("", _machine_key()))
        if opened := memory_files.open_first(jobs):
            return _adopt(opened, member)
        root = parent
    if launch := launchers.launch():
        return _find_or_create(_Membership(_digest(launch)))
    key = _digest(procfs.identity_of(root))
    if root == procfs.own_pid() and not _has_children():
        return _adopt(memory_files.create(key), member)
    return _find_or_create(_Membership(key))


def _find_or_create(member: _Membership) -> Opened:
    if opened := _open_any(memory_files.all_open(), member.key):
        return _adopt(opened, member)
    with _election(member.key):
        opened = _open_any(memory_files.all_open(), member.key)
        opened = opened or _open_any(memory_files.all_mapped(), member.key)
        if not opened and (obstacle := _obstacle(member)):
            raise _OutOfReachError(obstacle)
        return _adopt(opened or memory_files.create(member.key), member)


def _obstacle(member: _Membership) -> str | None:
    """Why the job's store could not be opened, or None if there is none."""
    if any(seen.job_key == member.key for seen in memory_files.all_mapped()):
        return obstacles.CLOSED_DESCRIPTORS
    if _is_hidden(member):
        return obstacles.why_hidden(int(member.pid))
    if member.store_id and presence.is_in_namespace(member.store_id):
        return obstacles.why_hidden(os.getppid())
    return obstacles.why_hidden(0) if presence.is_in_namespace(_of_this_user(member.key)) else None


def _is_hidden(member: _Membership) -> bool:
    pid = int(member.pid)
    return procfs.is_hidden(pid) and _digest(procfs.identity_of(pid)) == member.process


def _adopt(opened: Opened, member: _Membership) -> Opened:
    """Makes `opened` the anchor."""
    global _anchor, _membership, _presence
    _presence = presence.Presence([opened.store_id, _of_this_user(opened.job_key)], spill_folders.job_base())
    _anchor = opened
    batch_job = _batch_job() or member.batch_job
    _membership = _Membership(opened.job_key, _chosen_key(), batch_job, opened.store_id, str(opened.fd))
    _export()
    return opened


def _export() -> None:
    pid = procfs.own_pid()
    member = _membership._replace(pid=str(pid), process=_digest(procfs.identity_of(pid)))
    os.environ[_VARIABLE] = ":".join(member)


def _inherited() -> _Membership:
    fields = os.environ.get(_VARIABLE, "").split(":")
    member = _Membership(*fields) if len(fields) == len(_Membership._fields) else _Membership()
    # Batch systems copy the environment of whoever submits a job.
    return member if _batch_job() in ("", member.batch_job) else _Membership()


def _digest(text: str) -> str:
    return blake2b(os.fsencode(text), digest_size=12).hexdigest() if text else ""


def _batch_job() -> str:
    return _digest(launchers.batch_job())


def _chosen_key() -> str:
    chosen = os.environ.get("PYOBJSTORE_JOB")
    return _digest(f"chosen {chosen}") if chosen else ""


def _machine_key() -> str:
    return _digest(f"machine 2 {procfs.machine_id()}")  # by format, so that older jobs keep their own


def _of_this_user(key: str) -> str:
    """Two users who choose the same PYOBJSTORE_JOB have nothing to do with each other."""
    return _digest(f"{procfs.outer_user()} {key}")


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _open_any(sightings: Iterable[Sighting | None], key: str) -> Opened | None:
    return memory_files.open_first(seen for seen in sightings if seen and seen.job_key == key)


@contextlib.contextmanager
def _election(key: str) -> Iterator[None]:
    """A lock that dies with its holder and leaves no file: an abstract socket name. Nothing listens."""
    socket = lazy.module("socket")
    deadline = time.monotonic() + _ELECTION_TIMEOUT
    name = f"pyobjstore-{procfs.outer_user()}-{key}"
    with socket.socket(socket.AF_UNIX) as lock:
        while True:
            try:
                lock.bind(f"\0{name}")
                break
            except OSError as error:
                if error.errno != errno.EADDRINUSE or time.monotonic() > deadline:
                    raise StoreError(
                        f"cannot start the job's store: {error}. `ss -xap | grep {name}` shows why"
                    ) from error
                time.sleep(0.002)
        yield


def _after_fork_in_child() -> None:
    """A daemon outlives its parent, and its own descendants must be able to tell that it lives."""
    if _anchor and _VARIABLE in os.environ:
        with contextlib.suppress(OSError):
            _export()


os.register_at_fork(after_in_child=_after_fork_in_child)
