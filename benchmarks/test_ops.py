"""Building an op in a crowd, and loading a built one."""

import multiprocessing
import os
import shlex
import statistics
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.measure import stopwatch, timed_loop
from benchmarks.rows import Result

SOURCE = """
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
void scale(float *x, size_t n, float k) { while (n--) x[n] *= k; }
"""
DECLARATION = "void scale(float *x, size_t n, float k);"
CROWD, ROUNDS, NEW_PROCESSES = 64, 20, 5

context = multiprocessing.get_context("fork")


def works(scale):
    array = np.ones(4, np.float32)
    scale(array, array.size, 2.0)
    return array.tolist() == [2] * 4


def count_compiles(folder, pause=0):
    """Points CC at a script that notes each run in the returned file."""
    script, log = Path(folder, "cc"), Path(folder, "log")
    log.write_text("")
    note = f"echo >> {shlex.quote(str(log))}; sleep {pause}"
    # With -### the compiler only says what it would do.
    script.write_text(f'#!/bin/sh\ncase "$*" in *-###*) ;; *) {note};; esac\nexec cc "$@"\n')
    script.chmod(0o755)
    os.environ["CC"] = str(script)
    return log


def load_together(start, source, cache):
    from pyobjstore import ops

    start.wait()
    assert works(ops.load([source], DECLARATION, cache_dir=cache).scale)


def crowds(folder):
    import pyobjstore.ops  # noqa: F401 - imported once, for all the processes

    log = count_compiles(folder)
    seconds, bad_rounds = [], 0
    for number in range(ROUNDS):
        log.write_text("")
        start = context.Barrier(CROWD + 1)
        arguments = (start, f"{folder}/scale.c", f"{folder}/cache{number}")
        processes = [context.Process(target=load_together, args=arguments) for _ in range(CROWD)]
        for process in processes:
            process.start()
        start.wait()
        began = time.perf_counter()
        for process in processes:
            process.join()
        seconds.append(time.perf_counter() - began)
        bad_rounds += log.read_text() != "\n" or any(process.exitcode for process in processes)
    return {"seconds": seconds, "bad rounds": bad_rounds}


def test_crowd(bench, tmp_path):
    (tmp_path / "scale.c").write_text(SOURCE)
    us = bench.run("pyobjstore", crowds, str(tmp_path))
    bench.row(f"{CROWD} processes on a cold cache: until all have loaded", us["seconds"])
    name = f"Rounds of {ROUNDS} without exactly one compile and {CROWD} correct loads"
    bench.row(name, us["bad rounds"], unit="", limit=0)
    assert us["bad rounds"].value == 0


def takeover(folder):
    from pyobjstore import ops

    log = count_compiles(folder, pause=2)
    builder, waiter = (
        context.Process(target=ops.build, args=(f"{folder}/scale.c", (), (), folder)) for _ in "ab"
    )
    builder.start()
    while not log.read_text():
        time.sleep(0.001)
    waiter.start()
    time.sleep(0.5)
    killed = time.perf_counter()
    builder.kill()
    while len(log.read_text()) < 2:
        time.sleep(0.001)
    seconds = time.perf_counter() - killed
    waiter.join()
    assert waiter.exitcode == 0
    return seconds


def test_takeover(bench, tmp_path):
    (tmp_path / "scale.c").write_text(SOURCE)
    bench.row(
        "A waiter takes over from a killed builder", bench.run("pyobjstore", takeover, str(tmp_path)), limit=1
    )


def count_processes_started():
    started = []
    sys.addaudithook(
        lambda event, _: event in ("subprocess.Popen", "os.fork", "os.system") and started.append(event)
    )
    return started


def our_load(folder):
    from pyobjstore import ops

    started = count_processes_started()
    seconds, library = stopwatch(
        lambda: ops.load([f"{folder}/scale.c"], DECLARATION, cache_dir=f"{folder}/ours")
    )
    assert works(library.scale)
    array = np.ones(4, np.float32)
    call = statistics.median(timed_loop(lambda: library.scale(array, 4, 1.0)))
    return {"load": seconds, "processes": len(started), "call": call}


def torch_load(folder):
    import ctypes

    from torch.utils import cpp_extension

    # The ninja beside this Python, not a version manager's slow shim for it.
    os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    # The same function, without torch's headers, so that ninja has as little to check as possible.
    source, build = Path(folder, "scale.cpp"), Path(folder, "torch")
    if not build.exists():
        build.mkdir()
        source.write_text(SOURCE.replace("void scale", 'extern "C" void scale'))
    seconds, path = stopwatch(
        lambda: cpp_extension.load("scale", [str(source)], build_directory=str(build), is_python_module=False)
    )
    scale = ctypes.CDLL(path).scale
    assert works(lambda x, n, k: scale(ctypes.c_void_p(x.ctypes.data), ctypes.c_size_t(n), ctypes.c_float(k)))
    return {"load": seconds}


def test_load(bench, tmp_path):
    (tmp_path / "scale.c").write_text(SOURCE)

    def in_new_processes(label, function, **options):
        _, *warm = (bench.run(label, function, str(tmp_path), **options) for _ in range(1 + NEW_PROCESSES))
        seconds = [run["load"].value for run in warm]
        return Result(label, None if None in seconds else seconds), warm[-1]

    us, last = in_new_processes("pyobjstore", our_load)
    torch, _ = in_new_processes("torch cpp_extension", torch_load, needs=["torch", "ninja"])
    bench.row("Load a built op in a new process", us, [torch], target=2)
    bench.row("Load a built op: processes started", last["processes"], unit="", limit=0)
    bench.row("Call an op on a small array", last["call"])


def our_cold_inline(folder):
    from pyobjstore import ops

    seconds, library = stopwatch(lambda: ops.load_inline(SOURCE, DECLARATION, cache_dir=folder))
    assert works(library.scale)
    return seconds


def torch_cold_inline(folder):
    import torch
    from torch.utils import cpp_extension

    os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    source = "void scale(at::Tensor x, float k) { auto p = x.data_ptr<float>(); auto n = x.numel(); "
    source += "while (n--) p[n] *= k; }"
    seconds, module = stopwatch(
        lambda: cpp_extension.load_inline("scale", source, functions=["scale"], build_directory=folder)
    )
    assert works(lambda x, _, k: module.scale(torch.from_numpy(x), k))
    return seconds


def test_cold_inline(bench, tmp_path_factory):
    def empty():
        return str(tmp_path_factory.mktemp("cache"))

    us = Result("pyobjstore", [bench.run("pyobjstore", our_cold_inline, empty()).value for _ in range(3)])
    torch = bench.run("torch load_inline", torch_cold_inline, empty(), needs=["torch", "ninja"])
    bench.row("Compile and load an inline op, from a cold cache", us, [torch], target=10)
