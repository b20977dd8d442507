"""Checks the models exhaustively with Spin, and that each mutant fails: python -m tests.model.check"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tests.model.mutants import MUTANTS

HERE = Path(__file__).parent


class Search(NamedTuple):
    model: str
    compiler_flags: list[str]
    options: list[str]


STORE = Search("store.pml", ["-DSAFETY", "-DNOREDUCE"], [])
LOCK = Search("lock.pml", ["-DSAFETY"], [])
# For runs that never end although every process gets its turns. Spin cannot seek deadlocks at the same time.
LOCK_PROGRESS = Search("lock.pml", ["-DNP"], ["-l", "-f"])


def explore(search, mutant=None):
    """Returns Spin's first complaint or None, and how many states it stored."""
    with tempfile.TemporaryDirectory(prefix="model-") as folder:

        def run(*command):
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            assert done.returncode == 0, f"{command} failed:\n{done.stdout}{done.stderr}"
            return done.stdout

        for source in HERE.glob("*.pml"):
            text = source.read_text()
            is_mutated = mutant and mutant.file == source.name
            Path(folder, source.name).write_text(mutant.change.apply(text) if is_mutated else text)
        run("spin", *([f"-DONLY={mutant.scenario}"] if mutant else []), "-a", search.model)
        # A mutant fails sooner than the compiler could optimise it.
        run(
            "gcc",
            "-O0" if mutant else "-Og",
            "-w",
            "-DMEMLIM=2000",
            *search.compiler_flags,
            "pan.c",
            "-o",
            "pan",
        )
        report = run("./pan", "-n", "-m100000", *search.options)
    if complaint := re.search(r"pan:1: (.*) \(at depth", report):
        return complaint[1], 0
    is_complete = "errors: 0" in report and not re.search(
        "too small|not completed|MEMLIM|out of memory", report
    )
    assert is_complete, f"the search was cut short:\n{report}"
    return None, float(re.search(r"(\S+) states, stored", report)[1])


def prove(claim, search):
    complaint, states = explore(search)
    return f"FAIL {claim}: {complaint}" if complaint else f"ok   {claim} ({states:,.0f} states)"


def refute(mutant):
    search = STORE if mutant.scenario else LOCK_PROGRESS if "progress" in mutant.failure else LOCK
    complaint, _ = explore(search, mutant)
    if complaint and re.search(mutant.failure, complaint):
        return f"ok   fails when {mutant.mistake} ({complaint})"
    return f"FAIL when {mutant.mistake}, Spin should report {mutant.failure}, not {complaint}"


def main():
    if not shutil.which("spin"):
        return "Spin is not installed (Debian: apt install spin)."
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        checks = [
            pool.submit(prove, "no object is lost, wrong or leaked", STORE),
            pool.submit(prove, "the lock excludes, and never deadlocks", LOCK),
            pool.submit(prove, "every wait for the lock ends", LOCK_PROGRESS),
            *(pool.submit(refute, mutant) for mutant in MUTANTS),
        ]
        for check in checks:
            print("[model]", check.result(), flush=True)
    return any(check.result().startswith("FAIL") for check in checks)


if __name__ == "__main__":
    sys.exit(main())
