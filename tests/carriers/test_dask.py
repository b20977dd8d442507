"""One real cluster runs all the cases. In each, the program keeps no Ref of its own."""

import pytest

from tests.carriers.programs import ROOT
from tests.support import run_script

PROGRAM = """
    import sys
    import dask, distributed
    from pyobjstore._carriers import for_dask
    from tests.carriers.programs import *

    for_dask._POLL_SECONDS = 0.2
    gc.disable()  # in workers too, since an idle one seldom collects

    def in_script(handles):  # Dask pickles its graph twice
        return use(handles)

    def arguments_are_freed_however_often_the_graph_is_pickled():
        for function in (use, in_script, lambda handles: use(handles)):
            assert client.submit(function, handles()).result()
        ref = make()
        assert client.submit(lambda: ref.get()).result() == "made"
        assert dask.delayed(in_script, pure=True)(handles()).compute()

    def a_task_runs_again_after_an_error_or_the_death_of_its_worker():
        def task(handles):
            assert use(handles)
            die_once(f"{folder}/died")
            if not os.path.exists(flag := f"{folder}/raised"):
                Path(flag).touch()
                raise ValueError
            return True
        assert client.submit(task, handles(), retries=1).result()

    def a_result_is_used_any_number_of_times():
        future = client.submit(handles)
        for _ in range(2):
            assert client.submit(use, future, pure=False).result() and use(future.result())

    def a_task_that_never_reaches_its_worker_leaves_nothing():
        address, pid = client.run(os.getpid).popitem()
        os.kill(pid, signal.SIGSTOP)
        future = client.submit(use, handles(), workers=[address], allow_other_workers=True)
        while not client.processing()[address]:
            time.sleep(0.05)
        time.sleep(0.1)
        os.kill(pid, signal.SIGKILL)
        assert future.result()

    def cancelled_tasks_leave_nothing():
        client.cancel([client.submit(use, handles(), workers=["nobody"]) for _ in range(3)])

    def scattered_values_and_calls_reach_every_worker():
        [future] = client.scatter([tuple(handles())], broadcast=True)
        assert client.submit(use, future).result()
        assert list(client.run(in_script, handles()).values()) == [True, True]

    def spilled_results_last_until_they_are_released():
        def spill(dask_worker):
            while dask_worker.data.fast:
                dask_worker.data.evict()
            gc.collect()
            return len(dask_worker.data.slow)
        futures = [client.submit(handles, pure=False) for _ in range(2)]
        distributed.wait(futures)
        assert sum(client.run(spill).values()) == 2
        time.sleep(0.5)
        assert use(futures[0].result())  # the other is never read

    def a_dataset_lasts_until_it_is_unpublished():
        client.publish_dataset(data=handles())
        one_set = pyobjstore.stats().objects
        client.publish_dataset(data=handles(), override=True)
        wait_for_objects(one_set)
        time.sleep(0.5)
        for _ in range(2):
            gc.collect()
            assert use(client.get_dataset("data"))
        client.unpublish_dataset("data")

    def a_pickle_that_the_program_makes_itself_is_plain():
        header, frames = distributed.protocol.serialize(Plugin(), serializers=["pickle"])
        gc.collect()
        assert use(distributed.protocol.deserialize(header, frames).handles)

    class Plugin(distributed.WorkerPlugin):
        def __init__(self):
            self.handles = handles()

        def setup(self, worker):
            worker.was_set_up = use(vars(self).pop("handles"))

    def fail():
        raise ValueError(make())

    if __name__ == "__main__":
        folder = sys.argv[1]
        options = dict(host="127.0.0.1", dashboard_address=None, worker_dashboard_address="127.0.0.1:0")
        options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
        options["local_directory"] = folder
        cluster = distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options)
        with cluster, distributed.Client(cluster) as client:
            for case in (
                arguments_are_freed_however_often_the_graph_is_pickled,
                a_task_runs_again_after_an_error_or_the_death_of_its_worker,
                a_result_is_used_any_number_of_times,
                a_task_that_never_reaches_its_worker_leaves_nothing,
                cancelled_tasks_leave_nothing,
                scattered_values_and_calls_reach_every_worker,
                spilled_results_last_until_they_are_released,
                a_dataset_lasts_until_it_is_unpublished,
                a_pickle_that_the_program_makes_itself_is_plain,
            ):
                print(case.__name__, flush=True)
                client.wait_for_workers(2)
                case()
                wait_for_objects(0)

            # Dask keeps these pickles until the scheduler ends.
            client.register_plugin(Plugin())
            assert all(client.run(lambda dask_worker: dask_worker.was_set_up).values())
            assert client.submit(fail).exception().args[0].get() == "made"
        del client, cluster
        skip_half_a_minute()
        wait_for_objects(0)
"""


@pytest.mark.integration
def test_objects_live_while_dask_can_deliver_them_and_no_longer(tmp_path):
    pytest.importorskip("distributed")
    run_script(PROGRAM, tmp_path, env={"PYTHONPATH": ROOT}, timeout=240)
