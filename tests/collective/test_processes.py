"""Ranks as real processes, which can be killed."""

import contextlib
import signal
import socket
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from tests.support import eventually, fresh_env, run_script, start_script

RANK = """
import signal, sys
import numpy as np
import pyobjstore

signal.signal(signal.SIGINT, signal.default_int_handler)
rank, size, count = map(int, sys.argv[1:4])
try:
    with pyobjstore.Group("g", rank, size, timeout=60) as group:
        print("joined", flush=True)
        exec(sys.argv[4])
except (pyobjstore.Error, KeyboardInterrupt) as error:
    print(type(error).__name__, error, flush=True)
"""
FOR_EVER = "array = np.zeros(count)\nwhile True: group.allreduce(array)"
ONCE = "array = np.ones(count); group.allreduce(array); print(set(array.tolist()), flush=True)"
# Keeps the job's store, and counts its names and objects when asked.
WATCHER = """
import sys, pyobjstore
for _ in sys.stdin:
    print(len(pyobjstore.names(".pyobjstore/")), pyobjstore.stats().objects, flush=True)
"""


class Job:
    def __init__(self, stack):
        self._stack, self._env = stack, {"PYOBJSTORE_JOB": uuid.uuid4().hex}
        self._watcher = self._start(WATCHER)
        assert self.is_empty()

    def _start(self, *arguments):
        process = self._stack.enter_context(start_script(*arguments, env=self._env))
        self._stack.callback(process.kill)
        return process

    def rank(self, rank, size, body, count=10):
        return self._start(RANK, rank, size, count, body)

    def joined(self, bodies, count=10):
        ranks = [self.rank(rank, len(bodies), body, count) for rank, body in enumerate(bodies)]
        assert [rank.stdout.readline() for rank in ranks] == ["joined\n"] * len(ranks)
        return ranks

    def counts(self):
        print(file=self._watcher.stdin, flush=True)
        return tuple(map(int, self._watcher.stdout.readline().split()))

    def is_empty(self):
        return self.counts() == (0, 0)

    def check_the_name_works_and_leaves_nothing(self):
        assert [rank.stdout.read() for rank in self.joined([ONCE] * 2)] == ["{2.0}\n"] * 2
        eventually(self.is_empty)


@pytest.fixture
def job():
    with contextlib.ExitStack() as stack:
        yield Job(stack)


@pytest.mark.parametrize(("victim", "count"), [(0, 10), (2, 1 << 20)])
def test_a_killed_rank_is_named_by_all_the_others(job, victim, count):
    ranks = job.joined([FOR_EVER] * 3, count)
    dead = ranks.pop(victim)
    dead.kill()
    for rank in ranks:
        report = rank.stdout.readline()
        assert report.startswith("WorkerDiedError") and f"rank {victim} died (pid {dead.pid})" in report
    job.check_the_name_works_and_leaves_nothing()


def test_a_death_is_seen_while_another_rank_is_still_busy(job):
    waiting, victim, _ = job.joined(["group.barrier()", "group.barrier()", "sys.stdin.read()"])
    victim.kill()
    assert "rank 1 died" in waiting.stdout.readline()


def test_nothing_is_left_when_every_rank_is_killed(job):
    for rank in job.joined(["sys.stdin.read()"] * 2):
        rank.kill()
    eventually(job.is_empty)


def test_a_name_is_usable_after_a_crash_while_joining(job):
    lonely = job.rank(0, 5, ONCE)
    eventually(lambda: job.counts()[0] == 1, 30)
    lonely.kill()
    lonely.wait()
    job.check_the_name_works_and_leaves_nothing()


def test_ctrl_c_ends_a_wait_and_the_others_hear_of_it(job):
    interrupted, other = job.joined(["group.barrier()", "input(); group.barrier(); group.barrier()"])
    interrupted.send_signal(signal.SIGINT)
    assert interrupted.stdout.readline().startswith("KeyboardInterrupt")
    assert "rank 0 left" in other.communicate("\n", timeout=30)[0]


def test_a_forked_child_neither_takes_part_nor_ends_the_group(job):
    fork = (
        "import os\n"
        "if os.fork() == 0: group.barrier()\n"  # the child goes on to leave the `with` block
        "os.wait()\n" + ONCE
    )
    forking, other = job.joined([fork, ONCE])
    assert "belongs to the process that this one forked from" in forking.stdout.readline()
    assert forking.stdout.readline() == other.stdout.readline() == "{2.0}\n"


def test_memory_is_steady_over_100_000_steps():
    script = """
        import multiprocessing, numpy as np, psutil, pyobjstore

        def rank(number):
            array = np.empty(64)
            with pyobjstore.Group("steady", number, 2) as group:
                readings = []
                for steps in (1000, 100_000):
                    for step in range(steps):
                        array[:] = step + number
                        group.allreduce(array if step % 10 else [array])
                        assert array[-1] == 2 * step + 1
                    readings.append((psutil.Process().memory_info().rss, pyobjstore.stats().used_bytes))
                    group.barrier()
            (rss, used), (rss_after, used_after) = readings
            return rss_after - rss < 1 << 20 and used_after == used

        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(pool.map(rank, range(2), chunksize=1))
    """
    assert run_script(script, timeout=200) == "[True, True]\n"


@pytest.mark.integration
def test_the_torch_example_under_torchrun_matches_one_process():
    pytest.importorskip("torch")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3"]
    loopback = ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    example = Path(__file__).parents[2] / "examples/torch_sgd.py"
    done = subprocess.run(
        [*torchrun, *loopback, example], env=fresh_env(), capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    assert "3 ranks agree, and match one process" in done.stdout
