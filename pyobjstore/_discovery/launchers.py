"""What started this process: a batch system, a launcher of ranks, or multiprocessing."""

from __future__ import annotations

import itertools
import os
import sys
from typing import NamedTuple

from pyobjstore._system import procfs

# Slurm, PBS, LSF and Grid Engine. Together they differ between any two jobs, and an array's elements.
_BATCH_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "LSB_JOBINDEX", "SGE_JOB_SPOOL_DIR")


class _Launcher(NamedTuple):
    marks: tuple[str, ...]  # variables that tell a rank from its launcher; every rank has the first
    sizes: tuple[str, ...]  # the first of these that is set counts the ranks
    may_be_srun: bool = False


_STEP = _Launcher(("SLURM_STEP_NUM_TASKS", "SLURM_JOB_ID", "SLURM_STEP_ID"), ("SLURM_STEP_NUM_TASKS",), True)
# One launcher often starts another, so the innermost comes first.
_LAUNCHERS = (
    _Launcher(("TORCHELASTIC_RUN_ID",), ()),
    _Launcher(("OMPI_COMM_WORLD_RANK",), ()),
    # MPICH's mpiexec, and srun --mpi=pmi2.
    _Launcher(("PMI_RANK", "PMI_SIZE", "PMI_FD", "MPI_LOCALRANKID"), ("PMI_SIZE", *_STEP.sizes), True),
    _STEP,
)


def batch_job() -> str:
    """Names the batch job that this process runs in; empty outside one."""
    return " ".join(f"{name}={os.environ[name]}" for name in _BATCH_VARIABLES if name in os.environ)


def launch() -> str | None:
    """What the ranks of one torchrun, mpiexec or srun have in common on this machine."""
    for launcher in _LAUNCHERS:
        size = next((os.environ[name] for name in launcher.sizes if name in os.environ), None)
        # A lone task has nobody to share with, and is often a shell whose programs are unrelated.
        if launcher.marks[0] not in os.environ or size == "1":
            continue
        lineage = _lineage(launcher.marks)
        if launcher.may_be_srun and "SLURM_STEP_ID" in os.environ and _was_typed_at_a_shell(lineage):
            continue
        # One daemon may start several batch jobs, each with the variables of the rank that submitted it.
        origin = os.environ.get("SLURM_STEP_ID") if launcher is _STEP else procfs.identity_of(lineage[-1])
        return f"launch {batch_job()} {origin}"
    return None


def multiprocessing_parent(pid: int) -> int:
    """The process for which `pid` works, if multiprocessing or joblib started it; else 0."""
    # parent_process() is still None while a spawned worker imports the main module.
    command = procfs.read(pid, "cmdline")
    if any(mark in command for mark in (b"from multiprocessing.", b"loky.backend.popen_loky_posix")):
        return procfs.parent_of(pid)
    processes = sys.modules.get("multiprocessing.process")
    if pid == procfs.own_pid() and processes and (parent := processes.parent_process()):
        return int(parent.pid)
    return 0


def _lineage(marks: tuple[str, ...]) -> list[int]:
    """This process, the wrappers around it that are the same rank, and last their launcher."""
    settings = {os.fsencode(f"{name}={os.environ[name]}") for name in marks if name in os.environ}
    lineage = [procfs.own_pid()]
    while True:
        child = procfs.status_of(lineage[-1])
        lineage.append(parent := child.parent)
        if procfs.is_hidden(parent):
            # As from inside a user namespace. Launchers give each rank a process group; wrappers share it.
            is_wrapper = procfs.status_of(parent).group == child.group
        else:
            is_wrapper = settings.issubset(procfs.read(parent, "environ").split(b"\0"))
        if not is_wrapper:
            return lineage


def _was_typed_at_a_shell(lineage: list[int]) -> bool:
    """An interactive shell has a terminal, and gives each command a process group of its own."""
    # A hidden process that was taken for the launcher may be that shell.
    rank = lineage if procfs.is_hidden(lineage[-1]) else lineage[:-1]
    return any(
        child.terminal and child.session == parent.session and child.group != parent.group
        for child, parent in itertools.pairwise(map(procfs.status_of, rank))
    )
