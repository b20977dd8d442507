import math
import os
import time
from fractions import Fraction

import numpy as np
import pytest

from pyobjstore import ResourceError, trials
from pyobjstore.limits import cpu_count
from pyobjstore.trials._engines.gpus import usable_devices
from pyobjstore.trials._engines.resources import how_many_fit, parse_request, parse_total
from tests.trials.helpers import column, die, echo, meet, numbered, process_identity, statuses


def fitting(resources, total):
    return how_many_fit(parse_request({"cpu": 0, **resources}), parse_total(total))


@pytest.mark.parametrize(
    ("share", "gpus", "fit"),
    [
        *[(share, 1, 3) for share in (0.33, 1 / 3, Fraction(1, 3), np.float32(1 / 3))],
        *[(share, 1, 10) for share in (0.1, np.float32(0.1), 1 - 0.9)],
        *[(0.34, 1, 2), (0.3334, 1, 2), (0.6, 2, 2), (0.4, 3, 6), (2, 5, 2)],
    ],
)
def test_fractions_fill_a_gpu_and_never_span_two(share, gpus, fit):
    assert fitting({"gpu": share}, {"gpu": gpus}) == fit


def test_n_shares_of_one_nth_always_fit():
    assert [fitting({"licence": 1 / n}, {"licence": 1}) for n in range(1, 200)] == list(range(1, 200))
    assert fitting({"licence": 0.1}, {"licence": 0.3}) == 3
    assert fitting({"memory": "1.5GiB"}, {"memory": "6GiB"}) == 4


def test_after_any_order_of_starts_and_stops_no_gpu_is_oversubscribed_and_all_are_free(run_here, tmp_path):
    def train(config):
        device = os.environ["CUDA_VISIBLE_DEVICES"]
        (mark := tmp_path / f"gpu{device}-{config['i']}").touch()
        sharing = len(list(tmp_path.glob(f"gpu{device}-*")))
        meet(tmp_path, 6) if config["i"] >= 34 else time.sleep(config["i"] * 7 % 5 / 200)
        mark.unlink()
        trials.report({"sharing": sharing, "device": device})
        if config["i"] % 3 == 0:
            die()

    results = run_here(train, numbered(40), resources={"cpu": 0, "gpu": 1 / 3}, total={"gpu": 2})
    assert max(column(results, "sharing")) == 3
    assert sorted(column(results[34:], "device")) == ["0"] * 3 + ["1"] * 3


@pytest.mark.parametrize(
    ("resources", "message"),
    [
        ({"cpu": 100_000}, r"cpu=100000.* has .*cpu=\d"),
        ({"licence": 1}, "licence=1.* has .*licence=0"),
        ({"memory": "900TiB"}, "memory=900.*memory="),
        ({"memory": "plenty"}, "plenty"),
        ({"cpu": -1}, "cpu=-1"),
        ({"gpu": math.nan}, "gpu=nan"),
        ({"cpu": math.inf}, "cpu=inf"),
        ({"cpu": "2"}, "cpu='2'"),
        ({"gpu": 1.5}, "cannot span"),
        ({"cpu": 1, "CPU": 2}, "twice"),
    ],
)
def test_an_impossible_request_is_refused_before_any_trial_starts(run, directory, resources, message):
    with pytest.raises(ResourceError, match=message):
        run(echo, [{}], resources=resources)
    assert not directory.exists()


def test_a_resource_table_without_cpus_means_zero_cpus(run_here):
    assert how_many_fit(parse_request(None), {}) == 0
    with pytest.raises(ResourceError, match=r"asks for cpu=1.* has cpu=0"):
        run_here(echo, [{}], total={"CPU": 0})


def test_six_trials_of_a_third_share_two_gpus_and_each_sees_only_its_own(run_here, tmp_path, monkeypatch):
    def train(config):
        meet(tmp_path, 6)
        return {"sees": os.environ["CUDA_VISIBLE_DEVICES"], "process": process_identity()}

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, 7,2")
    results = run_here(train, numbered(14), resources={"GPU": 0.33}, total={"gpu": 2, "cpu": 64})
    assert statuses(results) == ["done"] * 14
    assert sorted(column(results[:6], "sees")) == ["5"] * 3 + ["7"] * 3
    assert len(set(column(results, "process"))) == 14


def test_gpu_workers_are_reused_only_on_request(run_here):
    def train(config):
        return {"sees": os.environ["CUDA_VISIBLE_DEVICES"], "process": process_identity()}

    results = run_here(train, numbered(3), resources={"gpu": 2}, total={"gpu": 3}, reuse_workers=True)
    assert column(results, "sees") == ["0,1"] * 3
    assert len(set(column(results, "process"))) == 1


def test_a_custom_resource_keeps_trials_apart_until_the_process_is_gone(run_here, tmp_path):
    def train(config):
        import fcntl

        fcntl.flock(os.open(tmp_path / "licence", os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB)

    options = {"resources": {"licence": 1}, "total": {"licence": 1, "cpu": 8}, "reuse_workers": False}
    assert statuses(run_here(train, numbered(6), **options)) == ["done"] * 6


def test_threads_are_limited_to_a_trials_cpus(run, tmp_path):
    def train(config):
        import threadpoolctl

        np.ones((2, 2)) @ np.ones((2, 2))
        pools = {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
        return {"threads": [os.environ["OMP_NUM_THREADS"], *pools]}

    assert column(run(train, [{}], resources={"cpu": 0.5}), "threads") == [["1", 1]]


def test_a_trial_of_several_cpus_has_as_many_threads(run_here):
    (trial,) = run_here(lambda _: dict(os.environ), [{}], resources={"cpu": 3}, total={"cpu": 4})
    assert trial.metrics["OMP_NUM_THREADS"] == trial.metrics["OPENBLAS_NUM_THREADS"] == "3"


def test_trials_that_ask_for_nothing_do_not_all_start_at_once(run_here):
    results = run_here(lambda _: {"process": process_identity()}, numbered(200), resources={"cpu": 0})
    assert len(set(column(results, "process"))) <= cpu_count()


def test_cpus_follow_this_processs_affinity(run_here):
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        with pytest.raises(ResourceError, match="has cpu=1,"):
            run_here(echo, [{}], resources={"cpu": 2})
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.fixture
def install_gpus(tmp_path, monkeypatch):
    def install(listing):
        program = tmp_path / "nvidia-smi"
        program.write_text(f"#!/bin/sh\ncat <<END\n{listing}\nEND\n")
        program.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return install


THREE_GPUS = "\n".join(f"GPU {index}: NVIDIA A100 (UUID: GPU-{index}abc)" for index in range(3))


@pytest.mark.parametrize(
    ("setting", "devices"),
    [
        (None, ["0", "1", "2"]),
        ("2,0", ["2", "0"]),
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
        ("1,-1,2", ["1"]),
        ("0,9,1", ["0"]),
        ("GPU-1abc", ["GPU-1abc"]),
    ],
)
def test_detection_respects_cuda_visible_devices(install_gpus, monkeypatch, setting, devices):
    install_gpus(THREE_GPUS)
    if setting is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert usable_devices() == devices


def test_each_instance_of_a_partitioned_gpu_is_a_device(install_gpus):
    instances = [f"  MIG 1g.5gb     Device  {index}: (UUID: MIG-{index}f)" for index in range(2)]
    install_gpus("\n".join(["GPU 0: NVIDIA A100 (UUID: GPU-0abc)", *instances]))
    assert usable_devices() == ["MIG-0f", "MIG-1f"]


def test_total_cannot_reach_past_cuda_visible_devices(run_here, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    with pytest.raises(ResourceError, match="gpu=2, but CUDA_VISIBLE_DEVICES='3' allows 1"):
        run_here(echo, [{}], resources={"gpu": 1}, total={"gpu": 2})


def test_gpus_that_are_present_but_not_requested_are_pointed_out_and_hidden(run_here, install_gpus, caplog):
    install_gpus(THREE_GPUS)
    results = run_here(lambda _: {"sees": os.environ["CUDA_VISIBLE_DEVICES"]}, [{}])
    assert column(results, "sees") == [""]
    assert "has 3 GPUs, but trials ask for none" in caplog.text
