import functools
import gc
import itertools
import os
import threading

import numpy as np
import pytest

import pyobjstore
from pyobjstore import trials
from tests.support import run_script
from tests.trials import helpers
from tests.trials.helpers import Counter, column, echo, meet, numbered, process_identity, statuses


def test_a_function_reports_and_its_return_value_is_the_last_report(run):
    def train(config, offset):
        for step in range(2):
            trials.report({"loss": config["x"] + step}, checkpoint={"weights": np.full(3, config["x"])})
        return {"loss": config["x"] + offset}

    results = run(train, [{"x": 3}, {"x": 1}, {"x": 2}], params={"offset": 10}, metric="loss", mode="min")
    assert [trial.config for trial in results] == [{"x": 3}, {"x": 1}, {"x": 2}]
    assert results[0].history == [{"loss": 3}, {"loss": 4}, {"loss": 13}]
    best = results.best()
    assert (best.number, best.status, best.error, best.attempts) == (1, "done", None, 1)
    assert best.checkpoint["weights"].tolist() == [1, 1, 1]


def test_a_function_may_return_a_number_or_yield_its_reports(run_here):
    def train(config):
        return [np.float32(0.5), ({"loss": step} for step in range(9)), None, "a model"][config["i"]]

    results = run_here(train, numbered(4), metric="loss", mode="min", stop={"loss": 1})
    assert [trial.history for trial in results] == [[{"loss": 0.5}], [{"loss": 0}, {"loss": 1}], [], []]
    assert statuses(results) == ["done", "done", "done", "failed"]
    assert "checkpoint=model" in results[3].error


@pytest.mark.parametrize("route", ["value", "ref", "config", "config ref", "closure"])
def test_changing_data_in_place_does_not_affect_the_next_trial_on_that_worker(run, route):
    original = np.ones(1 << 18)
    captured = original if route == "closure" else None

    def train(config, data=None):
        data = next(source for source in (data, config.get("data"), captured) if source is not None)
        total = data.sum()
        data *= 0
        return {"total": total, "process": process_identity()}

    given = {"data": pyobjstore.put(original) if "ref" in route else original}
    configs = [given if "config" in route else {}] * 3
    results = run(train, configs, params=given if route in ("value", "ref") else None, max_concurrent=1)
    assert column(results, "total") == [1 << 18] * 3
    assert len(set(column(results, "process"))) == 1
    assert original.all()


def test_a_ref_from_another_store_is_not_copied(run_here, store):
    before = pyobjstore.stats().used_bytes
    params = {"data": store.put(np.ones(1 << 21))}
    (trial,) = run_here(
        lambda _, data: {"sum": data.sum(), "used": pyobjstore.stats().used_bytes}, [{}], params=params
    )
    assert trial.metrics["sum"] == 1 << 21 and trial.metrics["used"] - before < 1 << 22


def test_trials_write_to_a_shared_array_in_params_or_their_config(run_here):
    def train(config, first):
        first.array[config["i"]] = config["second"].array[config["i"]] = config["i"] + 1

    first, second = pyobjstore.SharedArray(3, "int64"), pyobjstore.SharedArray(3, "int64")
    run_here(train, [{"i": i, "second": second} for i in range(3)], params={"first": first})
    assert first.array.tolist() == second.array.tolist() == [1, 2, 3]


def test_a_trainable_that_captures_more_than_redis_could_hold_just_runs(engine, directory):
    output = run_script(
        """
        import sys, numpy as np
        from pyobjstore import trials
        data = np.ones(520 << 20, np.uint8)
        def train(config):
            own = next(line for line in open("/proc/self/status") if line.startswith("RssAnon"))
            return {"last": data[-1], "own": int(own.split()[1]) << 10}
        results = trials.run(train, [{}] * 3, engine=sys.argv[1], directory=sys.argv[2])
        print([(t.metrics["last"], t.metrics["own"] < 400 << 20) for t in results])
        """,
        *(engine, directory),
    )
    assert output.strip() == str([(1, True)] * 3)


def test_a_global_set_at_run_time_reaches_the_trials(run, monkeypatch):
    monkeypatch.setattr(helpers, "TABLE", np.arange(5), raising=False)
    assert run(lambda config: {"sum": helpers.TABLE.sum()}, [{}])[0].metrics == {"sum": 10}


def test_trials_run_at_the_same_time(run, tmp_path, engine):
    total = {"cpu": 2} if engine == "local" else None
    assert statuses(run(lambda config: meet(tmp_path, 2), numbered(2), total=total)) == ["done"] * 2


def test_without_reuse_every_trial_has_a_new_process(run):
    results = run(lambda config: {"process": process_identity()}, numbered(4), reuse_workers=False)
    assert len(set(column(results, "process"))) == 4


def test_a_stop_condition_ends_a_trial_at_that_very_report(run, tmp_path):
    def train(config):
        try:
            for epoch in itertools.count():
                try:
                    trials.report({"val": {"epoch": epoch}}, checkpoint=epoch)
                except Exception:
                    return {"swallowed": True}
        finally:
            (tmp_path / "cleaned up").touch()

    (trial,) = run(train, [{}], stop={"val/epoch": 3})
    assert (trial.status, trial.reason, trial.checkpoint) == ("done", "val/epoch reached 3", 3)
    assert len(trial.history) == 4
    assert (tmp_path / "cleaned up").exists()


def test_a_class_is_stepped_until_it_stops_and_saved_at_its_end(run_here):
    results = run_here(
        Counter, [{}, {"done_at": 13}], params={"start": 10}, stop={"count": 15}, checkpoint_every=4
    )
    assert [[report["count"] for report in trial.history] for trial in results] == [
        [11, 12, 13, 14, 15],
        [11, 12, 13],
    ]
    assert [trial.checkpoint for trial in results] == [{"count": 15}, {"count": 13}]


def test_a_class_may_end_by_stop_iteration_and_is_cleaned_up(run_here, tmp_path):
    class Finite(Counter):
        def step(self):
            if self.count == 2:
                raise StopIteration
            return super().step()

        def cleanup(self):
            (tmp_path / "cleaned up").touch()

    (trial,) = run_here(Finite, [{}], checkpoint_every=0)
    assert (trial.status, trial.checkpoint, len(trial.history)) == ("done", {"count": 2}, 2)
    assert (tmp_path / "cleaned up").exists()


def test_registered_names_and_shared_trainables_run(run, tmp_path):
    registry = pyobjstore.Registry()
    registry.register("counter", Counter)
    for index, trainable in enumerate(["counter", pyobjstore.share(Counter)]):
        assert run(trainable, [{"done_at": 2}], directory=tmp_path / str(index))[0].checkpoint == {"count": 2}
    registry.unregister("counter")
    shared = pyobjstore.share(lambda config, data: {"sum": data.sum()}, data=np.ones(5))
    assert run(shared, [{}])[0].metrics == {"sum": 5}


def test_a_registered_trainables_data_is_not_stored_again(run_here):
    data = np.ones(1 << 21)
    registry = pyobjstore.Registry()
    registry.register("captures", lambda config: {"sum": data.sum(), "used": pyobjstore.stats().used_bytes})
    before = pyobjstore.stats().used_bytes
    (trial,) = run_here("captures", [{}], registry=registry)
    registry.unregister("captures")
    assert trial.metrics["sum"] == 1 << 21 and trial.metrics["used"] - before < 1 << 22


def test_threads_of_a_trial_may_report_at_once(run):
    def train(config):
        def work(name):
            for step in range(20):
                trials.report({"name": name, "step": step}, checkpoint=step if step % 5 == 0 else None)

        threads = [threading.Thread(target=work, args=(name,)) for name in "ab"]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    (trial,) = run(train, [{}])
    assert [record.step for record in trial.records] == list(range(1, 41))
    assert [report["step"] for report in trial.history if report["name"] == "a"] == list(range(20))


def test_no_configs_give_empty_results(run_here):
    results = run_here(echo, [])
    assert (len(results), results.to_arrow().num_rows) == (0, 0)


def test_a_run_leaves_no_object_descriptor_or_thread_behind(run_here, tmp_path):
    def train(config, data):
        trials.report({"i": 1}, checkpoint={"own": data + 1, "inner": pyobjstore.put(data)})
        if config["i"] == 1:
            raise ValueError
        if config["i"] == 2:
            helpers.die()

    def usage():
        gc.collect()
        return len(os.listdir("/proc/self/fd")), threading.active_count()

    def objects():
        # Ids rather than a count, since other tests' objects may end meanwhile.
        return {info.id for info in pyobjstore.job_store().objects()}

    def experiment(name):
        configs = [{"i": i, "big": np.ones(1 << 16)} for i in range(4)]
        places = {"directory": tmp_path / name, "sync_to": tmp_path / f"{name}-copy"}
        return run_here(train, configs, params={"data": np.ones(1 << 16)}, max_failures=1, **places)

    experiment("warm-up")
    before, stored = usage(), objects()
    results = experiment("measured")
    assert statuses(results) == ["done", "failed", "failed", "done"]
    assert usage() == before
    assert objects() <= stored
    pyobjstore.check()


def test_a_trainable_can_be_called_directly_for_debugging():
    with pytest.warns(UserWarning, match="outside a trial"):
        trials.report({"loss": 1})
    assert (trials.last_checkpoint(), trials.current()) == (None, None)


class NoLoad:
    setup, step, save = Counter.setup, Counter.step, Counter.save


@pytest.mark.parametrize(
    ("trainable", "configs", "options", "message"),
    [
        (echo, [{}], {"metric": "loss"}, "needs mode"),
        (echo, [{}], {"metric": "loss", "mode": "minimize"}, "needs mode"),
        (echo, [{}], {"mode": "min"}, "needs a metric"),
        (echo, {"rate": [1, 2]}, {}, "ParameterGrid"),
        (echo, 5, {}, "iterable of dicts"),
        (echo, [{}], {"params": {"data": 1}}, r"\(config, data=\.\.\.\)"),
        (echo, [{}], {"stop": {"epoch": "8"}}, "must be a number"),
        (echo, [{}], {"stop": {"epoch": float("nan")}}, "must be a number"),
        (echo, [{}], {"time_limit": 0}, "time_limit"),
        (echo, [{}], {"max_concurrent": 0}, "max_concurrent"),
        (echo, [{}], {"max_failures": -1}, "max_failures"),
        (echo, [{}], {"keep_checkpoints": 0}, "keep_checkpoints"),
        (echo, [{}], {"pruner": object()}, "needs metric"),
        (echo, [{}], {"engine": "spark"}, "'local', 'ray' or 'inline'"),
        (echo, [{}], {"engine_options": {"address": "x"}}, "takes no engine_options"),
        (echo, [{}], {"sync_to": 5}, "sync_to must be"),
        (echo, [{}], {"sync_to": "nonsense://place"}, "cannot open sync_to"),
        (5, [{}], {}, "must be a function"),
        (NoLoad, [{}], {}, r"no load\(\)"),
        (Counter, [{}], {"params": {"data": 1}}, "Counter.setup"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(
    run_here, directory, trainable, configs, options, message
):
    with pytest.raises(pyobjstore.InvalidArgumentError, match=message):
        run_here(trainable, configs, **options)
    assert not directory.exists()


def test_what_a_generator_returns_is_its_last_report(run_here):
    def train(config):
        yield {"loss": 2}
        return {"loss": 1}

    assert run_here(train, [{}])[0].history == [{"loss": 2}, {"loss": 1}]


def test_a_trial_can_pickle_the_scripts_classes_and_give_its_functions_to_a_pool(directory):
    script = """
        import multiprocessing, pickle, sys
        import pyobjstore
        from pyobjstore import trials

        class Model:
            pass

        def square(x):
            return x * x

        def train(config):
            (trials.current().directory / "model.pickle").write_bytes(pickle.dumps(Model()))
            with multiprocessing.get_context("fork").Pool(1) as pool:
                return {"squares": pool.map(square, [2, 3])}

        pyobjstore.Registry().register("train", train)
        for index, trainable in enumerate([train, "train"]):
            folder = f"{sys.argv[1]}/{index}"
            for trial in trials.run(trainable, [{}, {}], directory=folder, max_concurrent=1):
                model = pickle.loads((trial.directory / "model.pickle").read_bytes())
                print(type(model) is Model, trial.metrics["squares"])
    """
    assert run_script(script, str(directory)).splitlines() == ["True [4, 9]"] * 4


@pytest.mark.parametrize("bind", [functools.partial, pyobjstore.share])
def test_a_class_with_bound_arguments_is_refused_with_the_remedy(run_here, bind):
    with pytest.raises(pyobjstore.InvalidArgumentError, match="give them in params="):
        run_here(bind(Counter, start=3), [{}])


def test_a_thread_that_a_trial_leaves_behind_cannot_report_as_the_next_trial(run_here, tmp_path):
    def monitor():
        helpers.wait_for((tmp_path / "second").exists)
        trials.report({"i": 0})
        (tmp_path / "reported").touch()

    def train(config):
        if config["i"] == 0:
            threading.Thread(target=monitor).start()
        else:
            (tmp_path / "second").touch()
            helpers.wait_for((tmp_path / "reported").exists)
        return config

    second = run_here(train, numbered(2), max_concurrent=1)[1]
    assert second.history == [{"i": 1}]
    assert "did not start" in (second.directory / "output.log").read_text()


def test_a_child_that_a_trial_forks_can_exit_cleanly(run_here):
    def train(config):
        if (child := os.fork()) == 0:
            raise SystemExit
        return {"status": os.waitpid(child, 0)[1]}

    assert run_here(train, [{}])[0].history == [{"status": 0}]
