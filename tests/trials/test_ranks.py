"""Trials that are several processes."""

import os
import socket
import time

import numpy as np
import pytest

import pyobjstore
from pyobjstore import trials
from tests.support import run_script
from tests.trials.helpers import Counter, column, die, meet, numbered, statuses, steps

SMALL = {"ranks": 2, "resources": {"cpu": 0.5}}


def sum_up(config, count, before_step=lambda rank, step: None):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    with pyobjstore.Group("training", rank, size, timeout=60) as group:
        for step in steps(count):
            before_step(rank, step)
            total = np.array([10.0 * config["i"] + rank + step])
            group.allreduce(total)
            print("rank", rank)
            trials.report({"step": step, "sum": total[0], "rank": rank}, checkpoint={"step": step})


def test_ranks_work_together_and_only_rank_0_reports(run_here, tmp_path):
    def train(config):
        meet(tmp_path, 2)
        sum_up(config, 2)
        return {"rank": int(os.environ["LOCAL_RANK"])}

    for i, trial in enumerate(run_here(train, numbered(2), raise_on_failure=True, **SMALL)):
        sums = [{"step": step, "sum": 20 * i + 1 + 2 * step, "rank": 0} for step in range(2)]
        assert trial.history == [*sums, {"rank": 0}]
        assert (trial.directory / "output.log").read_text().count("rank 1") == 2


def test_a_stop_ends_all_ranks_without_a_failure(run):
    (trial,) = run(sum_up, numbered(1), params={"count": 10**9}, stop={"step": 3}, **SMALL)
    assert (trial.status, trial.error, len(trial.history)) == ("done", None, 4)


def test_a_class_is_stepped_on_every_rank_until_rank_0_stops(run_here):
    (trial,) = run_here(Counter, [{}], stop={"count": 3}, **SMALL)
    assert (trial.status, trial.checkpoint, len(trial.history)) == ("done", {"count": 3}, 3)


def test_one_ranks_failure_is_the_trials_and_all_ranks_retry_from_the_checkpoint(run):
    def stumble(rank, step):
        if (rank, step, trials.current().attempt) == (1, 2, 1):
            die() if trials.current().number else 1 / 0

    raised, killed = run(
        sum_up, numbered(2), params={"count": 4, "before_step": stumble}, max_failures=1, **SMALL
    )
    assert "In rank 1" in raised.error and raised.error_summary.startswith("ZeroDivisionError")
    assert "SIGKILL" in killed.error
    for trial in raised, killed:
        assert (trial.status, trial.attempts) == ("done", 2)
        assert [report["step"] for report in trial.history] == [0, 1, 2, 3]


def test_a_rank_that_hangs_does_not_outlive_anothers_failure(run_here):
    def train(config):
        if os.environ["RANK"] == "0":
            time.sleep(600)
        raise ValueError("diverged")

    assert run_here(train, [{}], **SMALL)[0].error_summary == "ValueError: diverged"
    with pytest.raises(pyobjstore.InvalidArgumentError, match="cannot have ranks"):
        run_here(train, [{}], ranks=2, engine="inline")


@pytest.mark.integration
def test_torch_distributed_finds_its_ranks_and_a_stop_in_mid_collective_is_no_failure(run):
    pytest.importorskip("torch")

    def train(config):
        import torch.distributed

        torch.distributed.init_process_group("gloo")
        for step in range(10**9):
            total = torch.ones(1)
            torch.distributed.all_reduce(total)
            if torch.distributed.get_rank() == 0:
                trials.report({"step": step, "sum": total.item()})

    results = run(train, [{}], stop={"step": 2}, **SMALL)
    assert statuses(results) == ["done"] and results[0].metrics == {"step": 2, "sum": 2}


def test_the_master_port_is_kept_for_rank_0_until_it_listens(run_here):
    def train(config):
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind(address)
        if os.environ["RANK"] == "0":
            socket.create_server(address).close()  # with SO_REUSEADDR, as torch's

    run_here(train, [{}], raise_on_failure=True, **SMALL)


def test_a_trial_that_runs_the_script_again_fails_with_a_pointer_to_ranks(engine, directory):
    script = """
        import subprocess, sys, time
        from pyobjstore import trials

        def train(config):
            if config["relaunches"]:  # as Lightning does, which then waits for that rank
                subprocess.Popen([sys.executable, *sys.argv])
                time.sleep(600)
            subprocess.run([sys.executable, sys.argv[0], "local", sys.argv[2] + "2", "inner"], check=True)

        if "inner" in sys.argv:
            trials.run(len, [{}], directory=sys.argv[2], raise_on_failure=True)
        else:
            configs = [{"relaunches": True}, {"relaunches": False}]
            results = trials.run(train, configs, engine=sys.argv[1], directory=sys.argv[2])
            print(results.counts, results[0].error)
    """
    output = run_script(script, engine, directory)
    assert "{'failed': 1, 'done': 1}" in output and "ranks=2" in output


def test_a_timeout_that_another_rank_hears_of_first_leaves_the_trial_to_resume(run_here):
    def train(config):
        with pyobjstore.Group("training", rank := int(os.environ["RANK"]), 2) as group:
            while True:
                group.allreduce(np.ones(1))
                if rank:  # so that rank 0 never hears
                    trials.report({})

    assert statuses(run_here(train, [{}], timeout=1, **SMALL)) == ["interrupted"]


def test_a_stop_that_waits_behind_a_busy_driver_is_no_failure(run_here):
    def train(config):
        with pyobjstore.Group("training", int(os.environ["RANK"]), 2) as group:
            for step in range(10**9):
                group.allreduce(np.ones(1))
                trials.report({"step": step})

    (trial,) = run_here(train, [{}], stop={"step": 700}, on_report=lambda *_: time.sleep(0.001), **SMALL)
    assert (trial.status, trial.error, len(trial.history)) == ("done", None, 701)


def test_ranks_are_new_processes_but_what_starts_them_is_kept(run_here):
    def train(config):
        return {"rank": os.getpid(), "launcher": os.getppid()}

    results = run_here(train, numbered(2), reuse_workers=False, max_concurrent=1, **SMALL)
    assert [len(set(column(results, key))) for key in ("rank", "launcher")] == [2, 1]
