"""The trial runner beside Ray Tune, whose start-up is not counted. Ours is, and so is each side's put."""

import compileall
import contextlib
import os
import signal
import tempfile
import threading
import time

from benchmarks.measure import GIB, MIB, local_ray, random_array, stopwatch, timed, touch_and_free
from benchmarks.rows import Result

TRIALS = 200
# Ray Tune takes seconds for each new process, so it runs fewer trials. The row compares the time of one.
TUNE_FRESH_TRIALS = 12


def make_empty():
    """Local, so that it travels by value like a script's function, and no worker imports this module."""

    def empty(config, data):
        return {"value": float(data[config["i"]])}

    return empty


def scratch():
    """On the project's disk, since /tmp is often memory."""
    return tempfile.TemporaryDirectory(prefix=".bench-", dir=".")


def run_trials(trainable, configs, **options):
    from pyobjstore import trials

    run = trials.run  # imports are counted on neither side
    with scratch() as folder:
        return stopwatch(lambda: run(trainable, configs, directory=folder, raise_on_failure=True, **options))


def ours_empty(count, reuse):
    import pyobjstore

    # As pip does for every installed package, Ray included. Workers would otherwise compile as they start.
    compileall.compile_dir(pyobjstore.__path__[0], quiet=1)
    array = random_array(GIB)
    touch_and_free()
    configs = ({"i": i} for i in range(count))
    seconds, results = run_trials(make_empty(), configs, params={"data": array}, reuse_workers=reuse)
    assert [trial.metrics["value"] for trial in results] == array[:count].tolist()
    return seconds


def tune_empty(count, reuse):
    array = random_array(GIB)
    with local_ray(), scratch() as folder:
        from ray import tune

        def fit():
            return tune.Tuner(
                tune.with_parameters(make_empty(), data=array),
                param_space={"i": tune.grid_search(list(range(count)))},
                tune_config=tune.TuneConfig(reuse_actors=reuse),
                run_config=tune.RunConfig(storage_path=os.path.abspath(folder), verbose=0),
            ).fit()

        touch_and_free()
        seconds, results = stopwatch(fit)
        assert sorted(result.metrics["value"] for result in results) == sorted(array[:count].tolist())
    return seconds


def median_of_runs(bench, runs, reuse):
    """Each in a new process, so that every put is cold."""
    return Result(
        "pyobjstore", [bench.run("pyobjstore", ours_empty, TRIALS, reuse).value for _ in range(runs)]
    )


def test_empty_trials_on_reused_workers(bench):
    ours = median_of_runs(bench, 5, True)
    tune = bench.run("Ray Tune", tune_empty, TRIALS, True, needs=["ray"])
    bench.row("200 empty trials on 1 GiB, workers reused", ours, [tune], target=20)


def test_empty_trials_in_new_processes(bench):
    ours = median_of_runs(bench, 3, False)
    tune = bench.run("Ray Tune", tune_empty, TUNE_FRESH_TRIALS, False, needs=["ray"])
    tune_each = Result(tune.label, tune.value and tune.value / TUNE_FRESH_TRIALS)
    ours_each = Result(ours.label, [seconds / TRIALS for seconds in ours.samples])
    bench.row("An empty trial on 1 GiB in a new process", ours_each, [tune_each], target=30)


def reporting(config):
    from pyobjstore import trials

    # Far more than the channel buffers, so the driver's share of the work counts too.
    start = time.perf_counter()
    for step in range(20_000):
        trials.report({"step": step, "loss": 1 / (step + 1), "accuracy": 0.5})
    return {"seconds": (time.perf_counter() - start) / 20_000}


def ours_reports():
    results = run_trials(reporting, [{}] * 3, max_concurrent=1)[1]
    assert all(len(trial.history) == 20_001 for trial in results)
    return [trial.metrics["seconds"] for trial in results]


def test_report(bench):
    bench.row("A report", bench.run("pyobjstore", ours_reports), limit=100e-6)


def checkpointing(config):
    import pyobjstore
    from pyobjstore import trials

    state = {"weights": random_array(256 * MIB)}
    folder = trials.current().directory
    puts, reports = [], []
    for step in range(1, 8):
        puts += timed(lambda: pyobjstore.put(state), rounds=2)[1:]
        reports += timed(lambda: trials.report({}, checkpoint=state), rounds=1)
        while not list(folder.glob(f"*-step-{step}.pos")):  # as a training step would outlast the write
            time.sleep(0.02)
    return {"put": puts, "report": reports}


def ours_checkpoints():
    return run_trials(checkpointing, [{}])[1][0].metrics


def test_checkpoint(bench):
    ours = bench.run("pyobjstore", ours_checkpoints)
    bench.row(
        "A report with a 256 MiB checkpoint", ours["report"], [ours["put"].named("a put")], target=1 / 1.5
    )


def busy(config):
    from pyobjstore import trials

    state = random_array(256 * MIB)
    while True:
        trials.report({"loss": 1}, checkpoint=state if config["saves"] else None)


def ours_stop(number):
    """From the signal until run() raises, with one trial saving checkpoints and one reporting flat out."""
    from pyobjstore import trials

    def send():
        sent.append(time.perf_counter())
        os.kill(os.getpid(), number)

    sent = []
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with scratch() as folder:
        threading.Timer(2, send).start()
        with contextlib.suppress(KeyboardInterrupt, SystemExit):
            trials.run(busy, [{"saves": True}, {"saves": False}], directory=folder, total={"cpu": 2})
        seconds = time.perf_counter() - sent[0]
        assert trials.load(folder).counts == {"interrupted": 2}
    return seconds


def test_stop(bench):
    slowest = max(
        bench.run("pyobjstore", ours_stop, number).value for number in (signal.SIGINT, signal.SIGTERM)
    )
    bench.row("Stopping a busy run by Ctrl-C or SIGTERM", Result("pyobjstore", slowest), limit=2)


def ours_per_trial(count):
    import pyobjstore

    data = pyobjstore.put(random_array(GIB))
    seconds, results = run_trials(make_empty(), ({"i": i} for i in range(count)), params={"data": data})
    assert results.counts == {"done": count}
    return seconds / count


def test_many_trials(bench):
    few = bench.run("5,000 trials", ours_per_trial, 5_000)
    many = bench.run("pyobjstore", ours_per_trial, 50_000)
    bench.row("One of 50,000 empty trials", many, [few], target=1 / 1.2)
