"""One real Ray runs all the cases. In each, the program keeps no Ref of its own."""

import sys
from pathlib import Path

import pytest

from tests import namespaces
from tests.carriers.programs import ROOT
from tests.services import offline_env
from tests.support import run_script

PROGRAM = """
    import pickle, sys
    from tests.carriers.programs import *
    import ray
    from ray import tune

    folder = sys.argv[1]
    remote_use, remote_handles = ray.remote(use), ray.remote(handles)

    @ray.remote(num_cpus=0)
    class Actor:
        def __init__(self, given=None):
            self.is_ready = given is None or use(given)

        def die_once(self):
            die_once(f"{folder}/actor")
            return self.is_ready

        def use(self, handles):
            return self.is_ready and use(handles)

        def handles(self):
            return handles()

    def a_task_is_retried():
        @ray.remote(max_retries=1)
        def task(argument):
            assert use(argument[0])
            die_once(f"{folder}/task-{len(argument[1])}")
            return True
        for size in (0, 200_000):  # Ray sends a small argument with the task, and stores a large one
            assert ray.get(task.remote((handles(), bytes(size))))

    def a_result_and_a_put_value_are_used_any_number_of_times():
        for value in (remote_handles.remote(), ray.put(handles())):
            for _ in range(2):
                assert ray.get(remote_use.remote(value)) and use(ray.get(value))

    def arguments_last_while_a_result_may_be_computed_again():
        result = ray.remote(lambda ref: bytes(200_000)).remote(make())
        ray.get(result)
        time.sleep(0.5)
        assert pyobjstore.stats().objects == registered + 1

    def what_is_never_loaded_leaves_nothing():
        ray.put(handles())
        ray.wait([remote_handles.remote()])
        ray.cancel(remote_use.options(resources={"absent": 1}).remote(handles()))

    def a_graph_keeps_its_arguments_only_while_it_exists():
        graph = remote_use.bind(handles())
        assert ray.get([graph.execute() for _ in range(2)]) == [True, True]

    def an_actor_takes_arguments():
        actor = Actor.remote(handles())
        assert ray.get(actor.use.remote(handles()))

    def a_result_outlives_the_actor_that_made_it():
        actor = Actor.remote()
        results = [actor.handles.remote() for _ in range(2)]
        ray.wait(results, num_returns=2)
        ray.kill(actor)
        time.sleep(0.5)
        for _ in range(2):
            assert use(ray.get(results[0])) and ray.get(remote_use.remote(results[0]))

        # Ray copies the second into the arguments of a task that waits for a CPU, and frees it.
        assert use(ray.get(results[1]))
        busy = ray.remote(lambda: time.sleep(1)).remote()
        waiting = remote_use.remote(results.pop())
        assert ray.get(waiting)

    def a_pickle_that_the_program_makes_itself_is_plain():
        assert use(pickle.loads(ray.cloudpickle.dumps(handles())))

    def train(config, handles):
        return {"works": use(handles)}

    def capturing():
        captured = handles()
        return ray.remote(max_calls=1)(lambda: use(captured))

    tune.register_trainable("before-init", pyobjstore.share(train, handles=handles()))
    registered = pyobjstore.stats().objects
    ray.init(address="local", num_cpus=1, include_dashboard=False, object_store_memory=10**8)
    for case in (
        a_task_is_retried,
        a_result_and_a_put_value_are_used_any_number_of_times,
        arguments_last_while_a_result_may_be_computed_again,
        what_is_never_loaded_leaves_nothing,
        a_graph_keeps_its_arguments_only_while_it_exists,
        an_actor_takes_arguments,
        a_pickle_that_the_program_makes_itself_is_plain,
    ):
        print(case.__name__, flush=True)
        case()
        wait_for_objects(registered)
    one_set = (handles(), pyobjstore.stats().objects - registered)[1]
    a_result_outlives_the_actor_that_made_it()
    wait_for_objects(registered + one_set)  # the first result is freed

    # These last as long as Ray does.
    restarted = Actor.options(max_restarts=1, max_task_retries=1).remote(handles())
    function = capturing()
    calls = [function.remote() for _ in range(2)]
    kept = ray.put(handles())
    del function
    gc.collect()
    skip_half_a_minute()
    assert all(ray.get(calls)) and use(ray.get(kept)) and ray.get(restarted.die_once.remote())
    analysis = tune.run("before-init", num_samples=2, storage_path=folder, verbose=0)
    assert [trial.last_result["works"] for trial in analysis.trials] == [True, True]
    ray.shutdown()
    gc.collect()
    skip_half_a_minute()
    assert not pyobjstore.stats().unloaded_pickles, pyobjstore.job_store().objects()
"""


@pytest.mark.integration
@pytest.mark.ray
def test_objects_live_while_ray_can_deliver_them_and_no_longer(tmp_path):
    pytest.importorskip("ray")
    namespaces.require(["unshare", "--time", "--fork"])
    run_script(PROGRAM, tmp_path, env=offline_env(tmp_path) | {"PYTHONPATH": ROOT}, timeout=280)


@pytest.mark.integration
def test_the_modules_that_bypass_rays_counting_have_not_moved():
    pytest.importorskip("ray")
    from pyobjstore._carriers import for_ray

    root = Path(sys.modules["ray"].__file__).parents[1]
    assert all(root.joinpath(*prefix.split(".")).is_dir() for prefix in for_ray._UNCOUNTED)
