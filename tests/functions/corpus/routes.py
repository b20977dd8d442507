"""The ways to run the script's cases. Each takes (function, args) pairs, and gives futures or results."""

import concurrent.futures
import contextlib
import functools
import json
import multiprocessing
import random
import tempfile

import pyobjstore
from pyobjstore import trials

CASES = []
ROUNDS = 3


def case(extras=list, *, beyond_standard=False, in_our_workers=False):
    """`beyond_standard`: ProcessPoolExecutor fails it. `in_our_workers`: it needs our tasks' scripts."""

    def register(function):
        CASES.append((function, extras, beyond_standard, in_our_workers))
        return function

    return register


def outcome(get):
    try:
        return get()
    except KeyError as error:
        return error.args


def direct(calls):
    return [outcome(functools.partial(function, *args)) for function, args in calls]


def submitted(pool, calls, wrap=lambda function, args: (function, *args)):
    with pool:
        return [outcome(task.result) for task in [pool.submit(*wrap(*call)) for call in calls]]


def process_pool(calls, wrap=lambda function, args: (function, *args)):
    pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    return submitted(pool, calls, wrap)


def executor(calls):
    return submitted(pyobjstore.Executor(2), calls)


def executor_with_initializer(calls):
    return submitted(pyobjstore.Executor(1, calls[0][0].__globals__["triple_by_name"], [1]), calls)


def chunks(calls):
    with pyobjstore.Executor(2) as pool:
        lazy = [pool.map(function, *([arg] for arg in args), chunksize=2) for function, args in calls]
        return [outcome(each.__next__) for each in lazy]


def shared(function, args):
    return (pyobjstore.share(function, *args),)


def share_at_home(calls):
    return [outcome(*shared(*call)) for call in calls]


def share_in_executor(calls):
    return submitted(pyobjstore.Executor(2), calls, shared)


def share_in_process_pool(calls):
    return process_pool(calls, shared)


def look_up_and_call(name):
    return pyobjstore.Registry().lookup(name)()


def registry(calls):
    for index, (function, args) in enumerate(calls):
        pyobjstore.Registry().register(str(index), functools.partial(function, *args))
    return submitted(pyobjstore.Executor(2), [(look_up_and_call, [str(n)]) for n in range(len(calls))])


def run_as_trial(config, calls):
    trials.report({}, checkpoint=[outcome(functools.partial(calls[config["n"]][0], *calls[config["n"]][1]))])


def trial(calls, engine="local"):
    with tempfile.TemporaryDirectory() as folder:
        configs = [{"n": n} for n in range(len(calls))]
        options = {"directory": folder, "progress": False, "raise_on_failure": True, "engine": engine}
        return [
            each.checkpoint[0]
            for each in trials.run(run_as_trial, configs, params={"calls": calls}, **options)
        ]


def trial_on_ray(calls):
    from tests.remote.machines import RayCluster
    from tests.services import offline

    with offline(), RayCluster() as cluster:
        cluster.add_nodes({"num_cpus": 2})
        return trial(calls, "ray")


def main(route, seed):
    choose = random.Random(seed)
    is_standard = route == "process_pool"
    has_main = route not in ("share_at_home", "share_in_process_pool")
    cases = [each for each in CASES if not (each[2] and is_standard) and (has_main or not each[3])]
    # The numbers of a case do not depend on the others, which a route may leave out.
    numbers = {each[0]: random.Random(seed + each[0].__name__).randrange(1000) for each in cases}
    calls = [(each[0], [numbers[each[0]] + n, *each[1]()]) for each in cases for n in range(ROUNDS)]
    choose.shuffle(calls)
    results = {}
    for (function, args), result in zip(calls, globals()[route](calls), strict=True):
        with contextlib.suppress(TypeError):
            result = json.loads(json.dumps(result))
        if function.__name__.startswith("returns"):  # they must be this process's own again
            result = result == function(*args) or repr(result)
        results[f"{function.__name__}({args[0]})"] = result
    print(json.dumps(results))
