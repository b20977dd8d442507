"""A shared function in the real packages. The caller keeps no reference to it, and the data is a global
that was set at run time in the user's own module."""

import textwrap

import pytest

from tests.services import offline_env
from tests.support import run_script

PROGRAM = """
import gc, sys, time
import numpy as np
import pyobjstore
from pyobjstore import share
sys.path.insert(0, sys.argv[1])
import project

def wait_until_freed():
    deadline = time.monotonic() + 20
    while pyobjstore.stats().objects:
        assert time.monotonic() < deadline, pyobjstore.job_store().objects()
        gc.collect()
        time.sleep(0.05)

def main():
    project.DATA = np.arange(2**18)
{}

if __name__ == "__main__":
    main()
"""
PROJECT = """
DATA = None

def item(index):
    return int(DATA[index])

def train(config):
    return {"item": item(config["index"])}

def train_by_steps(config):
    yield train(config)
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "project.py").write_text(PROJECT)

    def run(body):
        program = PROGRAM.format(textwrap.indent(textwrap.dedent(body), "    "))
        run_script(program, tmp_path, env=offline_env(tmp_path), timeout=240)

    return run


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_it_is_a_task_for_multiprocessing_and_process_pools(run, method):
    run(f"""
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor
        context = multiprocessing.get_context({method!r})
        with context.Pool(2) as pool:
            pending = pool.map_async(share(project.item), range(20))
            assert pending.get() == list(range(20))
        with ProcessPoolExecutor(2, context) as pool:
            assert list(pool.map(share(project.item), range(20))) == list(range(20))
        del pending
        wait_until_freed()
    """)


def test_it_is_a_task_for_joblib(run):
    run("""
        from joblib import Parallel, delayed
        assert Parallel(2)(map(delayed(share(project.item)), range(50))) == list(range(50))
        wait_until_freed()
    """)


@pytest.mark.integration
def test_it_is_a_task_for_a_dask_cluster(run):
    pytest.importorskip("distributed")
    run("""
        import dask
        from distributed import Client, LocalCluster
        options = dict(host="127.0.0.1", dashboard_address=None, worker_dashboard_address="127.0.0.1:0")
        options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
        with LocalCluster(n_workers=2, threads_per_worker=2, **options) as cluster, Client(cluster) as client:
            tasks = client.map(share(project.item), range(20))
            gc.collect()
            assert client.gather(tasks) == list(range(20))
            assert client.submit(share(project.item, 7)).result() == 7
            assert dask.delayed(share(project.item))(9).compute() == 9
        del tasks, client, cluster
        wait_until_freed()
    """)


@pytest.mark.integration
@pytest.mark.ray
def test_it_is_a_ray_tune_trainable(run):
    pytest.importorskip("ray")
    run("""
        import ray
        from ray import tune
        ray.init(address="local", num_cpus=1, include_dashboard=False, object_store_memory=10**8)
        space = {"index": tune.grid_search([3, 5])}

        tune.register_trainable("by-name", share(project.train))
        gc.collect()
        analysis = tune.run("by-name", config=space, storage_path=sys.argv[1], verbose=0)
        assert sorted(trial.last_result["item"] for trial in analysis.trials) == [3, 5]

        trainable = tune.with_resources(share(project.train_by_steps), {"cpu": 0.5})
        settings = tune.RunConfig(storage_path=sys.argv[1], verbose=0)
        results = tune.Tuner(trainable, param_space=space, run_config=settings).fit()
        assert sorted(result.metrics["item"] for result in results) == [3, 5]
        ray.shutdown()
    """)
