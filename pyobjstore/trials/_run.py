"""run(): checks its arguments, assembles the parts, and takes them down in order."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import pyobjstore
from pyobjstore import InvalidArgumentError
from pyobjstore._system import checks
from pyobjstore._tasks.for_multiprocessing import Lender
from pyobjstore._tasks.sending import subjects_of
from pyobjstore._tasks.share.capture import capture
from pyobjstore.errors import TrialError
from pyobjstore.limits import cpu_count
from pyobjstore.trials import _arguments, _files, _rerun
from pyobjstore.trials._driver.attempts import Rules
from pyobjstore.trials._driver.clerk import Clerk
from pyobjstore.trials._driver.crew import Crew
from pyobjstore.trials._driver.loop import Driver
from pyobjstore.trials._driver.observers import Observers, OnFinish, OnReport
from pyobjstore.trials._driver.progress import Progress, summarise_failures
from pyobjstore.trials._driver.records import Records, new_directory
from pyobjstore.trials._driver.signals import Signals
from pyobjstore.trials._engines.interface import Engine, EngineSettings, Interrupted
from pyobjstore.trials._engines.local import LocalEngine
from pyobjstore.trials._engines.resources import UNIT, parse_request, parse_total
from pyobjstore.trials._folder.checkpoints import Saver
from pyobjstore.trials._folder.mirror import Mirror
from pyobjstore.trials._messages import Recipe
from pyobjstore.trials._optuna import Objectives, ObjectiveSearch, OptunaSearch, PrunedSearch, StudySearch
from pyobjstore.trials._population import Population
from pyobjstore.trials._reading import absolute
from pyobjstore.trials._results import Mode, Results, check_goal
from pyobjstore.trials._searches import Search
from pyobjstore.trials._trial import FINISHED
from pyobjstore.trials._values import Goal
from pyobjstore.trials._worker.attempt import bundle

# How long after a signal the run still waits for each, so that it stops within two seconds.
_SAVE_SECONDS = 1.1
_SYNC_SECONDS = 1.4


def run(
    trainable: Callable[..., Any] | str,
    configs: Iterable[Mapping[str, Any]] | OptunaSearch | Population,
    *,
    params: Mapping[str, Any] | None = None,
    resources: Mapping[str, float | str] | None = None,
    total: Mapping[str, float | str] | None = None,
    ranks: int = 1,
    metric: str | None = None,
    mode: Mode | None = None,
    stop: Mapping[str, float] | None = None,
    time_limit: float | None = None,
    timeout: float | None = None,
    pruner: Any = None,
    max_concurrent: int | None = None,
    max_failures: int = 0,
    raise_on_failure: bool = False,
    reuse_workers: bool | None = None,
    checkpoint_every: int = 1,
    keep_checkpoints: int | None = 1,
    keep_best: bool = True,
    directory: str | os.PathLike[str] | None = None,
    resume: bool = False,
    sync_to: Any = None,
    sync_every: float = 10.0,
    progress: bool = True,
    on_report: OnReport | None = None,
    on_finish: OnFinish | None = None,
    tensorboard: bool = False,
    registry: pyobjstore.Registry | None = None,
    engine: Literal["local", "ray", "inline"] = "local",
    engine_options: Mapping[str, Any] | None = None,
) -> Results:
    """Run `trainable` once for each config, in worker processes that share `params` without copies.

    trainable         function(config, **params); a class with setup(config, **params), step(), save() and
                      load(state); or a name in `registry`, by default the job's
    configs           any iterable of dicts, an OptunaSearch or a Population
    resources, total  what one trial needs (one CPU by default), and what exists beyond what is detected
    ranks             how many processes each trial is, with torchrun's variables; they share `resources`
    metric, mode      the reported value to minimise ("min") or maximise ("max")
    stop, time_limit  end a trial once a reported value is >= its bound, or after so many seconds
    timeout           seconds for this whole call; unfinished trials are then left to resume
    pruner            an Optuna pruner
    max_failures      how often a failed trial is retried, from its last checkpoint
    reuse_workers     by default true, except for trials that use GPUs
    checkpoint_every  the steps between a class's checkpoints; 0 saves it only at its end
    keep_checkpoints  how many of each trial stay on disk; None keeps all
    keep_best         whether each trial's best checkpoint stays too
    directory, resume where the records go, and whether to continue the experiment that is there
    sync_to           a path, URI or (pyarrow file system, path) that mirrors them every `sync_every` seconds
    on_report         called here with (trial, metrics) for each report; on_finish, with each finished trial
    tensorboard       whether each trial's folder gets event files
    engine            "inline" runs one trial at a time in this process, for a debugger

    Ctrl-C raises KeyboardInterrupt and SIGTERM raises SystemExit, once the run is safe to resume.
    """
    _rerun.refuse()
    deadline = None if timeout is None else time.monotonic() + checks.seconds(timeout, "timeout")
    check_goal(metric, mode)
    goal = None if metric is None else Goal(metric, str(mode))
    bounds = _arguments.stop_bounds(stop)
    time_limit = None if time_limit is None else checks.seconds(time_limit, "time_limit")
    max_concurrent = (
        None if max_concurrent is None else checks.whole_number(max_concurrent, "max_concurrent", 1)
    )
    max_failures = checks.whole_number(max_failures, "max_failures", 0)
    checkpoint_every = checks.whole_number(checkpoint_every, "checkpoint_every", 0)
    keep = None if keep_checkpoints is None else checks.whole_number(keep_checkpoints, "keep_checkpoints", 1)
    sync_every = checks.seconds(sync_every, "sync_every")
    params = _arguments.named_values(params, "params")
    if isinstance(trainable, str):
        trainable = (registry or pyobjstore.Registry()).shared(trainable)
    _arguments.check_trainable(trainable, params)
    _arguments.check_callback(on_report, "on_report", ["trial", "metrics"])
    _arguments.check_callback(on_finish, "on_finish", ["trial"])
    ranks = checks.whole_number(ranks, "ranks", 1)
    if ranks > 1 and engine == "inline":
        raise InvalidArgumentError(
            "engine='inline' runs trials in this one process, so it cannot have ranks."
        )
    declared = parse_total(total)
    cpus = min(ranks, declared.get("cpu", cpu_count() * UNIT) // UNIT) if engine == "local" else ranks
    request = parse_request(resources, max(1, cpus))
    reuse = "gpu" not in request if reuse_workers is None else bool(reuse_workers)
    reuse |= ranks > 1  # such a worker only starts the ranks, which are new processes each time
    folder = new_directory(getattr(trainable, "__name__", "")) if directory is None else absolute(directory)
    expected = dict.fromkeys(bounds, "stop key")
    if metric is not None and not isinstance(configs, Objectives):  # an objective gives it only at its end
        expected[metric] = "metric"
    display = Progress(progress, goal, expected, may_redraw=engine != "inline")
    observers = Observers(on_report, on_finish, tensorboard, display.warn)
    options = _arguments.named_values(engine_options, "engine_options")
    mirror = None if sync_to is None else Mirror(sync_to, folder, sync_every, display.warn)
    settings = EngineSettings(request, declared, display.warn, options, mirror)
    population = configs if isinstance(configs, Population) else None
    if resume and directory is None:
        display.warn("resume=True has nothing to resume without a directory, so this run starts afresh.")

    changed = mirror.changed if mirror else lambda _: None
    signals = Signals()
    results = None
    with signals, contextlib.suppress(Interrupted), contextlib.ExitStack() as parts:
        with signals.interruptible():
            search = _make_search(configs, pruner, goal)
            parts.callback(search.close)
            placer = _make_engine(engine, settings)  # first, so that workers start while the rest is stored
        parts.callback(_files.remove_abandoned)  # once the workers are gone
        workers = parts.enter_context(contextlib.ExitStack())
        workers.push(lambda kind, *_: placer.close(hurry=kind is not None))
        with signals.interruptible():
            param_refs = {key: value for key, value in params.items() if isinstance(value, pyobjstore.Ref)}
            bundled = functools.partial(bundle, trainable, **{**params, **dict.fromkeys(param_refs)})
            lender = Lender()  # of the pipes and proxies among the params, for as long as this call lasts
            frame = capture(bundled, subjects_of(trainable, (), params), lender=lender)
            shared: Any = pyobjstore.SharedFunction(pyobjstore.put(frame), "bundle")
            del bundled, frame
            interval = population.interval if population else 0
            recipe = pyobjstore.put(
                Recipe(shared, metric, bounds, time_limit, search.judges, checkpoint_every, interval)
            )
        records = parts.enter_context(contextlib.closing(Records(folder, goal, display.warn, changed)))
        with signals.interruptible():
            if resume and mirror and not records.has_experiment:
                records.refuse_foreign_files()
                mirror.download()
            records.open(resume)
            search.resume(records.id, records.trials)
        records.begin()
        results = Results(folder, records.trials, metric, mode)
        results.warnings = display.warnings
        display.begin(folder, [trial for trial in results if trial.status in FINISHED])
        saver = parts.enter_context(contextlib.closing(Saver(keep, display.warn, changed)))
        clerk = Clerk(records, saver, display, observers, keep_best)
        rules = Rules(recipe, param_refs, ranks, bounds, max_failures, time_limit)
        crew = Crew(placer, max_concurrent, reuse)
        driver = Driver(rules, search, population, crew, clerk, signals, deadline)

        # These run last to first, whatever ends the run.
        parts.push(lambda kind, *_: display.close(results, complete=kind is None))
        if mirror:
            mirror.start(records.id, [trial.folder for trial in results], driver.busy_folders)
            parts.callback(mirror.finish, lambda: signals.deadline(_SYNC_SECONDS))
        parts.callback(lambda: None if signals.received else observers.call_back())
        parts.callback(clerk.finish, lambda: signals.deadline(_SAVE_SECONDS))
        parts.enter_context(workers.pop_all())
        parts.push(lambda kind, *_: None if kind is None else driver.abandon())
        driver.run()

    if signals.received is not None:
        signals.pass_on(display.interrupted(folder if results is not None else None))
    assert results is not None
    if raise_on_failure and results.failed:
        error = TrialError(summarise_failures(results))
        error.results = results
        raise error
    return results


def _make_search(configs: Any, pruner: Any, goal: Goal | None) -> Search:
    if isinstance(configs, Objectives):
        return ObjectiveSearch(configs, pruner)
    if goal is None:
        if pruner is not None or isinstance(configs, OptunaSearch | Population):
            user = "A pruner" if pruner is not None else type(configs).__name__
            raise InvalidArgumentError(f"{user} compares trials, so it needs metric= and mode=.")
        return Search(configs)
    if isinstance(configs, OptunaSearch):
        return StudySearch(configs, pruner, goal)
    is_population = isinstance(configs, Population)
    configs = configs.configs if is_population else configs
    if pruner is None:
        return Search(configs, has_fixed_size=is_population)
    return PrunedSearch(configs, pruner, goal, has_fixed_size=is_population)


def _make_engine(name: str, settings: EngineSettings) -> Engine:
    if name == "local":
        return LocalEngine(settings)
    if name == "inline":
        from pyobjstore.trials._engines.inline import InlineEngine

        return InlineEngine(settings)
    if name == "ray":
        from pyobjstore.trials._engines.ray.engine import RayEngine

        return RayEngine(settings)
    raise InvalidArgumentError(f"engine must be 'local', 'ray' or 'inline', not {name!r}.")
