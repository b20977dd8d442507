"""The command line."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.corners.case import LARGE, case, named_objects, named_store
from benchmarks.corners.runs import run_trials


def command(*arguments):
    return lambda: subprocess.run(
        [sys.executable, "-m", "pyobjstore", *arguments], check=True, capture_output=True
    )


def store_command(*arguments):
    @case("Command line", f"{' '.join(arguments)}, {{}} objects", 3_001)
    def on_a_store(size):
        with named_store() as store, named_objects(size, store):
            yield command(*arguments, store.info().name)


store_command("ls")
store_command("ls", "--json")
store_command("check")
store_command("rm", "--stranded")


@case("Command line", "trials, {} of them", 31)
def trials_command(size):
    with tempfile.TemporaryDirectory() as folder:
        yield command("trials", run_trials(folder, size, 3))


def ops_command(*arguments):
    @case("Command line", f"{' '.join(arguments)}, {{}} builds", 7, 71)
    def on_a_cache(size):
        from pyobjstore import ops

        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "op.c")
            source.write_text("#include <math.h>\ndouble root(double x) { return sqrt(x); }\n")
            slot = ops.build([source], cache_dir=folder).parents[1]
            for copy in range(1, size):  # a slot's name starts with any word
                shutil.copytree(slot, slot.with_name(f"copy{copy}{slot.name}"))
            assert len(ops.list_cache(folder)) == size
            yield command(*arguments, "--cache-dir", folder)


ops_command("ops")
ops_command("ops", "prune")


@case("Command line", "bench, {} B", LARGE)
def bench_command(size):
    yield command("bench", "--size", str(size))


@case("Command line", "doctor, beside {} objects", 3_001)
def doctor_command(size):
    with named_objects(size):
        yield command("doctor")
