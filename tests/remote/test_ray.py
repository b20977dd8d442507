"""What only a cluster does. tests/trials runs the runner's own tests on one too."""

import contextlib
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from pyarrow import flight

import pyobjstore
from pyobjstore import origins, trials
from tests.remote.machines import RayCluster
from tests.services import LOOPBACK, free_port, offline
from tests.support import eventually, fresh_env, run_script
from tests.trials.helpers import column, echo, meet, numbered, statuses, steps, wait_for

pytestmark = [pytest.mark.ray, pytest.mark.integration]
MIB = 1 << 20


@pytest.fixture(scope="module")
def cluster():
    with offline():
        pytest.importorskip("ray")
        with RayCluster() as started:
            started.add_nodes({"num_cpus": 2, "num_gpus": 2, "resources": {"first": 8}}, {"num_cpus": 1})
            yield started


@pytest.fixture
def ray(cluster):
    module = sys.modules["ray"]
    eventually(lambda: module.available_resources().get("CPU") == 3, 60)  # the last test gave all back
    return module


@pytest.fixture
def run(ray, tmp_path):
    def run_on_cluster(*args, name="experiment", **options):
        return trials.run(*args, engine="ray", directory=tmp_path / name, **options)

    return run_on_cluster


@pytest.fixture
def through_cable(cable):
    cable.server_port = free_port()
    return {"port": cable.server_port, "advertise": cable.address}


@pytest.fixture
def background():
    with ThreadPoolExecutor(2) as threads:
        yield threads


def test_ray_tasks_on_one_node_share_one_copy(ray, cable, tmp_path):
    @ray.remote(resources={"first": 1})
    def total(ref, number):
        array = ref.get()
        (tmp_path / f"has-{number}").touch()
        wait_for(lambda: len(list(tmp_path.glob("has-*"))) == 2)
        return array.sum()

    array = np.random.default_rng(0).random(MIB)
    with pyobjstore.serve(LOOPBACK, advertise=cable.address) as server:
        cable.server_port = server.port
        ref = pyobjstore.put(array)
        assert ray.get([total.remote(ref, number) for number in range(2)]) == [array.sum()] * 2
    assert 8 * MIB < cable.carried < 9 * MIB


def test_a_plain_task_on_another_node_is_retried_and_may_answer_with_an_unfetched_ref(ray, tmp_path):
    @ray.remote(max_retries=1, resources={"first": 1})
    def task(fetched, unfetched):
        assert fetched.get() == "fetched"
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return unfetched

    with pyobjstore.serve(LOOPBACK):
        refs = [pyobjstore.put("fetched"), pyobjstore.put("unfetched")]
        tokens = [ref.token for ref in refs]
        result = task.remote(refs.pop(0), refs.pop())
        read = ray.remote(resources={"first": 1})(lambda ref: ref.get())
        assert [ray.get(read.remote(result)) for _ in range(2)] == ["unfetched"] * 2
        assert ray.get(result).get() == "unfetched"
        del result
        eventually(lambda: not any(pyobjstore.Ref.from_token(token).exists() for token in tokens), 30)


def test_data_reaches_each_node_once_and_the_run_leaves_nothing_behind(run, cable, through_cable, tmp_path):
    def train(config, data):
        meet(tmp_path, 3)
        data += 1
        trials.report({"last": data[-1], "node": os.readlink("/proc/self/ns/pid")}, checkpoint=data[:9])

    before = pyobjstore.stats().objects
    data = np.arange(float(MIB))
    results = run(
        train, numbered(12), params={"data": data}, reuse_workers=False, engine_options=through_cable
    )
    assert column(results, "last") == [MIB] * 12
    assert len({*column(results, "node"), os.readlink("/proc/self/ns/pid")}) == 3
    assert results[5].checkpoint.tolist() == list(range(1, 10))
    assert cable.carried // MIB in (8, 16)  # one node may pass it on to the other
    assert origins.decode(pyobjstore.put(1).token).source is None
    eventually(lambda: pyobjstore.stats().objects <= before)


def test_fractions_of_gpus_and_custom_resources_are_placed_by_ray(run, tmp_path):
    def train(config):
        meet(tmp_path, 4)
        return {"gpu": os.environ["CUDA_VISIBLE_DEVICES"]}

    results = run(train, numbered(4), resources={"cpu": 1 / 3, "gpu": 0.5, "first": 1})
    assert sorted(column(results, "gpu")) == ["0", "0", "1", "1"]


def test_total_adds_a_resource_that_no_node_has_and_unused_gpus_are_hidden(run, tmp_path):
    def train(config):
        (tmp_path / "licence").touch(exist_ok=False)
        time.sleep(0.1)
        (tmp_path / "licence").unlink()
        return {"gpus": os.environ["CUDA_VISIBLE_DEVICES"]}

    results = run(train, numbered(4), resources={"licence": 1}, total={"licence": 1})
    assert column(results, "gpus") == [""] * 4
    assert any("has 2 GPUs" in warning for warning in results.warnings)


def test_what_no_node_has_is_refused_before_anything_is_written(run, tmp_path):
    with pytest.raises(pyobjstore.ResourceError, match=r"cpu=3, but no node.*at most cpu=2.*wait_for_nodes"):
        run(echo, [{}], resources={"cpu": 3})
    with pytest.raises(pyobjstore.InvalidArgumentError, match="no option 'adress'"):
        run(echo, [{}], engine_options={"adress": "auto"})
    assert not (tmp_path / "experiment").exists()


def test_a_driver_that_the_nodes_cannot_reach_is_an_error(run):
    with pytest.raises(ConnectionError, match="'advertise'"):
        run(echo, [{}], max_concurrent=1, engine_options={"advertise": f"{LOOPBACK}:{free_port()}"})


def doubles(config, data):
    trials.report({}, checkpoint=2 * data)


NODES = [f"127.0.0.{number}" for number in range(1, 4)]


def test_with_tls_data_and_checkpoints_cross_with_the_drivers_settings_alone(
    run, certify, tmp_path, monkeypatch
):
    certify(*NODES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYOBJSTORE_TLS_CA", "ca.pem")
    with mock.patch.object(flight, "FlightClient", wraps=flight.FlightClient) as connect:
        results = run(
            doubles,
            numbered(4),
            params={"data": np.ones(9)},
            engine_options={"tls": ("cert.pem", "key.pem")},
        )
    assert [(trial.attempts, trial.checkpoint.sum()) for trial in results] == [(1, 18)] * 4
    assert {call.args[0].partition(":")[0] for call in connect.call_args_list} == {"grpc+tls"}


@pytest.mark.parametrize("uncertified", ["driver", "nodes"])
def test_a_certificate_that_names_another_host_ends_the_run_and_fails_no_trial(
    run, certify, tmp_path, monkeypatch, uncertified
):
    options = {"tls": certify(*(NODES[1:] if uncertified == "driver" else NODES[:1]))}
    monkeypatch.setenv("PYOBJSTORE_TLS_CA", str(tmp_path / "ca.pem"))
    with pytest.raises(ConnectionError, match="authority that certified that host") as raised:
        run(doubles, [{}], params={"data": np.ones(MIB)}, engine_options=options)
    assert str(raised.value).startswith("A node" if uncertified == "driver" else "The driver")
    assert statuses(trials.load(tmp_path / "experiment")) == ["interrupted"]


def test_a_transfer_that_is_cut_once_costs_no_trial(run, cable, through_cable):
    cable.fail("cut", after=4 * MIB)
    options = {"params": {"data": np.ones(MIB)}, "engine_options": through_cable}
    assert column(run(lambda config, data: data.sum(), numbered(3), **options), "value") == [MIB] * 3
    assert cable.reached.is_set()


@pytest.mark.parametrize("table", [[], [{"Alive": True, "Resources": {}}], [{"Alive": True}]])
def test_an_empty_table_of_resources_ends_no_run(run, ray, table):
    with mock.patch.object(ray, "nodes", return_value=table):
        assert statuses(run(echo, numbered(3))) == ["done"] * 3


def test_two_experiments_share_the_cluster_and_one_outlasts_the_other(run, background, tmp_path):
    def first(config):
        (tmp_path / "first").touch()
        wait_for((tmp_path / "second").exists)

    def second(config):
        (tmp_path / "second").touch()
        wait_for((tmp_path / "first is over").exists)
        trials.report(config, checkpoint=config)

    early = background.submit(run, first, [{}], name="one")
    eventually((tmp_path / "first").exists, 60)
    late = background.submit(run, second, numbered(6), name="two")
    try:
        assert statuses(early.result(60)) == ["done"]
    finally:
        (tmp_path / "first is over").touch()
    assert [trial.checkpoint for trial in late.result(60)] == numbered(6)


def test_a_run_waits_for_nodes_and_outlives_their_loss_mid_transfer_mid_trial_and_mid_checkpoint(
    run, cluster, cable, through_cable, background, tmp_path, caplog, monkeypatch
):
    from pyobjstore.trials._engines.ray import protocol

    def train(config, data):
        for step in steps(4):
            trials.report({"step": step, "last": data[-1]}, checkpoint={"step": step, "large": data[:MIB]})
            if step == 1 and not (tmp_path / "hanging").exists():
                (tmp_path / "hanging").touch()
                time.sleep(600)

    def join():
        return cluster.add_nodes({"num_cpus": 0, "resources": {"late": 1}})[0]

    cable.fail("stall", after=4 * MIB)
    options = {
        "resources": {"cpu": 0, "late": 1},
        "engine_options": {"wait_for_nodes": True, **through_cable},
    }
    running = background.submit(run, train, [{}], params={"data": np.arange(8.0 * MIB)}, **options)
    with contextlib.ExitStack() as afterwards:
        afterwards.callback(lambda: running.done() or join())
        eventually(lambda: "Waiting for one to join" in caplog.text, 30)
        node = join()
        assert cable.reached.wait(60)
        node.kill()
        cable.resume()
        node = join()
        eventually((tmp_path / "hanging").exists, 90)
        joined, doomed = [], []

        def lose_the_sender(message, bring_here=protocol.bring_here):
            if protocol.needs_fetch(message) and not doomed:
                eventually(lambda: joined, 60)  # the trial can get here before join() returns
                doomed.append(joined[0])
                doomed[0].kill()
                eventually(lambda: not message.checkpoint.exists())
            return bring_here(message)

        monkeypatch.setattr(protocol, "bring_here", lose_the_sender)
        node.kill()
        joined.append(join())
        eventually(lambda: doomed, 90)
        node = join()
        (trial,) = running.result(90)
    node.kill()
    assert (trial.status, trial.failures, trial.attempts) == ("done", 0, 3)
    assert trial.history == [{"step": step, "last": 8 * MIB - 1} for step in range(4)]


def test_the_tuning_example_survives_the_loss_of_a_node(ray, cluster, tmp_path):
    example = Path(__file__).parents[2] / "examples" / "tune.py"
    command = [
        sys.executable,
        example,
        "--engine=ray",
        "--rows=200000",
        "--trials=4",
        f"--directory={tmp_path}/run",
    ]
    (node,) = cluster.nodes[1:2]  # the one with two of the three CPUs; no later test needs it
    with subprocess.Popen(command, env=fresh_env(), stdout=subprocess.PIPE, text=True) as process:
        try:
            eventually(
                lambda: len({path.parent for path in tmp_path.glob("run/trials/*/checkpoint-*")}) > 1, 120
            )
            node.kill()
            output = process.communicate(timeout=180)[0]
        finally:
            process.kill()
    assert process.returncode == 0
    assert float(re.search(r"Best trial: \d+, accuracy ([\d.]+)", output)[1]) > 0.6
    results = trials.load(tmp_path / "run")
    assert statuses(results) == ["done"] * 4
    assert max(trial.attempts for trial in results) > 1
    assert all([report["step"] for report in trial.history] == list(range(1, 10)) for trial in results)


def test_without_a_cluster_a_local_one_is_started_from_total_and_stopped_even_by_a_signal(tmp_path):
    pytest.importorskip("ray")
    script = """
        import os, signal, sys, time, ray
        from pyobjstore import trials
        train = lambda config: {"gpu": os.environ["CUDA_VISIBLE_DEVICES"]}
        options = {"address": "local", "init": {"object_store_memory": 100 << 20}}
        (trial,) = trials.run(train, [{}], engine="ray", directory=sys.argv[1], engine_options=options,
                              resources={"gpu": 1 / 3, "x": 1}, total={"cpu": 1, "gpu": 1, "x": 1})
        assert trial.metrics == {"gpu": "0"} and not ray.is_initialized(), trial.error

        def interrupt(config, driver):
            os.kill(driver, signal.SIGTERM)
            time.sleep(600)

        try:
            trials.run(interrupt, [{}], params={"driver": os.getpid()}, engine="ray",
                       directory=sys.argv[1] + "2", engine_options=options)
        except SystemExit:
            assert trials.load(sys.argv[1] + "2")[0].status == "interrupted"
        else:
            sys.exit("the signal was lost")
        while ray.is_initialized():
            time.sleep(0.05)
    """
    with offline():
        run_script(script, tmp_path / "run", timeout=180)
