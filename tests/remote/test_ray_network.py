"""Experiments on a Ray cluster whose nodes are hosts on slow links. The tests count the driver's bytes."""

import pytest

from tests.remote.network import Network
from tests.support import eventually

pytestmark = [pytest.mark.ray, pytest.mark.integration]

RATE = 8_000_000
NBYTES = 24_000_000
CHECKPOINT_BYTES = 3_000_000

POPULATION = """
    def train(config):
        state = trials.last_checkpoint() or {"step": 0, "weights": data(size, config["x"])}
        for step in range(state["step"] + 1, 3):
            trials.report({"score": config["x"], "first": state["weights"][0]}, state | {"step": step})

    def evolve(folder, **options):
        members = trials.Population([{"x": x} for x in range(4)], lambda config, rng: config, 1, seed=0)
        results = trials.run(
            train, members, metric="score", mode="max", engine="ray", directory=folder, **options
        )
        assert [trial.status for trial in results] == ["done"] * 4 and results[0].donors == [(1, 3)]
        assert results[0].metrics["first"] == data(8, 3)[0]
        assert np.array_equal(results[0].checkpoint["weights"], data(size, 3))
        return results.warnings
"""


@pytest.fixture(scope="module")
def network():
    with Network(RATE) as started:
        head, *nodes = started.add_hosts(5)
        if not head("import importlib.util; bool(importlib.util.find_spec('ray'))"):
            pytest.skip("Ray is not installed")
        started.start_ray(head, nodes)
        head("from pyobjstore import trials")
        head(POPULATION, size=CHECKPOINT_BYTES)
        yield started


def test_an_heir_fetches_its_checkpoint_from_the_donors_node(network, tmp_path):
    driver = network.hosts[0]
    before = driver.sent()
    assert driver("evolve(folder)", folder=str(tmp_path)) == []
    assert driver.sent() - before < CHECKPOINT_BYTES


def test_uploaded_checkpoints_never_cross_the_drivers_link_and_only_the_needed_ones_stay(network, tmp_path):
    driver, names = network.hosts[0], {"folder": str(tmp_path / "own"), "to": str(tmp_path / "shared")}
    before = driver.sent() + driver.received()
    options = "sync_to=to, keep_best=False, engine_options={'upload_from': '1MiB'}"
    assert driver(f"evolve(folder, {options})", **names) == []
    assert driver.sent() + driver.received() - before < CHECKPOINT_BYTES
    assert len(list((tmp_path / "shared/uploads").iterdir())) == 4
    assert driver(f"evolve(folder + '-elsewhere', resume=True, {options})") == []
    assert len(list((tmp_path / "shared/uploads").iterdir())) == 4
    (tmp_path / "shared").rename(tmp_path / "moved")
    assert "was uploaded to" in driver("failure(lambda: trials.load(folder)[0].checkpoint)")


def test_a_trial_resumes_from_its_upload_and_a_node_that_has_another_disk_there_uploads_nothing(
    network, tmp_path
):
    outcome = network.hosts[0](
        """
        def fail_once(config):
            if (state := trials.last_checkpoint()) is None:
                trials.report({"step": 1}, data(size))
                raise RuntimeError("for now")
            return {"first": state[0]}

        from pyarrow.fs import LocalFileSystem
        options = {"engine_options": {"upload_from": "1MiB"}, "engine": "ray", "progress": False}
        def rest(config):
            if (state := trials.last_checkpoint()) is None:
                trials.report({"step": 1}, data(size))
                time.sleep(600)
            return {"first": state[0]}
        def interrupt(trial, metrics):
            raise SystemExit
        shared = {"directory": folder + "/a", "sync_to": folder + "/b", "progress": False}
        try:
            trials.run(rest, [{}], on_report=interrupt, **options | shared)
        except SystemExit:
            pass
        resumed = trials.run(rest, [{}], resume=True, **shared)  # on this machine
        private = trials.run(
            fail_once, [{}], directory=folder + "/c", sync_to="/dev/shm/mirror", max_failures=1, **options
        )
        assert resumed[0].metrics == private[0].metrics == {"first": data(8)[0]}
        private.warnings, [
            failure(lambda: trials.run(rest, [{}], directory=folder + "/d", sync_to=to, **options))
            for to in (None, (LocalFileSystem(), folder + "/e"))
        ]
        """,
        folder=str(tmp_path),
    )
    warnings, (without, unnamed) = outcome
    assert any("does not see the driver's files" in warning for warning in warnings)
    assert len(list((tmp_path / "b/uploads").iterdir())) == 1
    assert "needs a sync_to" in without and "a URI without a password" in unnamed


def test_an_experiment_starts_with_about_one_copy_from_the_driver_and_survives_a_relay(network, tmp_path):
    driver, *nodes = network.hosts
    start = """
        def train(config, array):
            open(f"{folder}/{count}-{config['number']}", "w").close()
            while len([name for name in os.listdir(folder) if name.startswith(f"{count}-")]) < count:
                time.sleep(0.02)
            return {"sum": array.sum()}

        array = data(n)
        results = trials.run(
            train, [{"number": number} for number in range(4)], params={"array": array},
            engine="ray", directory=f"{folder}/run{count}", progress=False,
        )
        [(trial.status, trial.failures, trial.metrics["sum"] == array.sum()) for trial in results]
    """
    before = driver.sent()
    assert driver(start, folder=str(tmp_path), n=NBYTES, count=4) == [("done", 0, True)] * 4
    assert driver.sent() - before < 2 * NBYTES  # the link's time for that is all that the start can take

    before = {host: host.sent() for host in network.hosts}
    driver.start(start, count=3)
    relay = eventually(
        lambda: next((node for node in nodes if node.sent() - before[node] > NBYTES / 5), None), 60
    )
    network.remove(relay)
    assert driver.result() == [("done", 0, True)] * 4
    assert driver.sent() - before[driver] < 3 * NBYTES
