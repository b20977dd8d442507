"""Decides which job this process belongs to, and keeps that job's store open from import onwards.

Joining is cheap: the store stays an empty memfd until some process first uses it.
"""

from __future__ import annotations

import contextlib
import errno
import os
import sys
import time
from collections.abc import Iterable, Iterator
from hashlib import blake2b

from pyobjstore._system import lazy, procfs
from pyobjstore._system.procfs import Sighting
from pyobjstore.errors import StoreError

# "<job key>:<pid>:<fd>:<digest of the PYOBJSTORE_JOB in force>", for descendants.
_INHERITED = "_PYOBJSTORE_STORE"
# Set for every rank of torchrun, MPICH and Open MPI; the innermost launcher comes first.
_RANK_VARIABLES = ("TORCHELASTIC_RUN_ID", "PMI_RANK", "OMPI_COMM_WORLD_RANK")
_ELECTION_TIMEOUT = 30.0

_anchor: Sighting | None = None


def anchor() -> Sighting:
    """This process's descriptor for the job's store, opened again if the process has closed it."""
    global _anchor
    held = _anchor and procfs.look_at(procfs.own_pid(), _anchor.fd)
    if held and _anchor and held.store_id == _anchor.store_id and _chosen_key() == _inherited()[2]:
        return held
    _anchor = _join()
    os.environ[_INHERITED] = f"{_anchor.job_key}:{_anchor.pid}:{_anchor.fd}:{_chosen_key()}"
    return _anchor


def machine_anchor() -> Sighting:
    """A new descriptor for the store that all of this user's processes in this PID namespace share."""
    return _find_or_found(_machine_key())


def _machine_key() -> str:
    return _digest(f"machine {procfs.machine_id()}")


def _join() -> Sighting:
    key, hint, chosen_then = _inherited()
    if _chosen_key() and _chosen_key() != chosen_then:
        return _find_or_found(_chosen_key())
    if key:
        return _open_first([hint], key) or _find_or_found(key)
    root = procfs.own_pid()
    while parent := _multiprocessing_parent(root):
        # A forkserver that started before the parent's import does not pass the environment on.
        jobs = (seen for seen in procfs.stores_of(parent) if seen.job_key not in ("", _machine_key()))
        if joined := _open_first(jobs):
            return joined
        root = parent
    if launch := _launch():
        return _find_or_found(_digest(launch))
    key = _digest(procfs.identity_of(root))
    if root == procfs.own_pid() and not _has_children():
        return procfs.create_memfd(key)
    return _find_or_found(key)


def _digest(text: str) -> str:
    return blake2b(os.fsencode(text), digest_size=12).hexdigest()


def _chosen_key() -> str:
    chosen = os.environ.get("PYOBJSTORE_JOB")
    return _digest(f"chosen {chosen}") if chosen else ""


def _inherited() -> tuple[str, Sighting | None, str]:
    try:
        key, pid, fd, chosen = os.environ.get(_INHERITED, "").split(":")
        return key, procfs.look_at(int(pid), int(fd)), chosen
    except ValueError:
        return "", None, ""


def _multiprocessing_parent(pid: int) -> int:
    """The process for which `pid` works, if multiprocessing or joblib started it; else 0."""
    # parent_process() is still None while a spawned worker imports the main module.
    command = procfs.read(pid, "cmdline")
    if any(mark in command for mark in (b"from multiprocessing.", b"loky.backend.popen_loky_posix")):
        return procfs.parent_of(pid)
    processes = sys.modules.get("multiprocessing.process")
    if pid == procfs.own_pid() and processes and (parent := processes.parent_process()):
        return int(parent.pid)
    return 0


def _launch() -> str | None:
    """What the ranks of one torchrun, mpiexec or srun have in common on this machine."""
    for variable in _RANK_VARIABLES:
        if variable in os.environ:
            # A rank may be a wrapper script; the launcher is the first ancestor that is no rank.
            setting = os.fsencode(f"{variable}={os.environ[variable]}")
            pid = procfs.parent_of(procfs.own_pid())
            while setting in procfs.read(pid, "environ").split(b"\0"):
                pid = procfs.parent_of(pid)
            return f"launcher {procfs.identity_of(pid)}"
    # A step of one task is usually an interactive shell, whose programs are unrelated.
    if os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        return f"srun {os.environ.get('SLURM_JOB_ID')} {os.environ.get('SLURM_STEP_ID')}"
    return None


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _open_first(sightings: Iterable[Sighting | None], key: str | None = None) -> Sighting | None:
    matching = (seen for seen in sightings if seen and key in (None, seen.job_key))
    return next(filter(None, map(procfs.reopen, matching)), None)


def _find_or_found(key: str) -> Sighting:
    if found := _open_first(procfs.all_stores(), key):
        return found
    with _election(key):
        return _open_first(procfs.all_stores(), key) or procfs.create_memfd(key)


@contextlib.contextmanager
def _election(key: str) -> Iterator[None]:
    """A lock that dies with its holder and leaves no file: an abstract socket name. Nothing listens."""
    socket = lazy.module("socket")
    deadline = time.monotonic() + _ELECTION_TIMEOUT
    name = f"pyobjstore-{os.geteuid()}-{key}"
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
