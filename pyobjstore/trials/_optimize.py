"""optimize(): Optuna's study.optimize, with run()'s workers, records and options."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable
from typing import Any

from pyobjstore import InvalidArgumentError
from pyobjstore._system import checks
from pyobjstore.trials import _arguments
from pyobjstore.trials._optuna import Objectives, check_study
from pyobjstore.trials._results import Results
from pyobjstore.trials._run import run
from pyobjstore.trials._worker.objective import run_objective

# Options of study.optimize that have no place here, and what to do without each.
_OPTUNAS_OWN = {
    "n_jobs": "As many trials run at once as fit: max_concurrent= lowers that.",
    "catch": "A trial that raises is told as failed, and the others go on.",
    "gc_after_trial": "Workers collect their garbage themselves.",
    "show_progress_bar": "progress= turns the display on and off.",
}


def optimize(
    study: Any,
    objective: Callable[..., Any],
    n_trials: int | None = None,
    timeout: float | None = None,
    *,
    callbacks: Iterable[Callable[[Any, Any], object]] | None = None,
    **options: Any,
) -> Results:
    """Call `objective(trial, **params)` in worker processes, for an Optuna study that stays in this one.

    As in study.optimize, no trial starts after `timeout` seconds or study.stop(), and `callbacks` are called
    with the study and each finished trial. `n_trials` counts those of the runs that this one resumes.
    `options` are those of run().
    """
    check_study(study)
    for name in _OPTUNAS_OWN.keys() & options.keys():
        raise InvalidArgumentError(f"optimize takes no {name}. {_OPTUNAS_OWN[name]}")
    _arguments.check_objective(objective, _arguments.named_values(options.get("params"), "params"))
    count = None if n_trials is None else checks.whole_number(n_trials, "n_trials", 0)
    deadline = None if timeout is None else time.monotonic() + checks.seconds(timeout, "timeout")
    modes = [direction.name[:3].lower() for direction in study.directions]
    names = list(study.metric_names or (f"value_{index}" for index in range(len(modes))))
    if len(modes) == 1:
        names = [options.get("metric") or (study.metric_names or ["value"])[0]]
        if options.get("mode") not in (None, modes[0]):
            raise InvalidArgumentError(f"mode is {options['mode']!r}, but the study is to {modes[0]}imize.")
        options |= {"metric": names[0], "mode": modes[0]}
    trainable: Any = functools.partial(run_objective, objective, names)
    trainable.__name__ = getattr(objective, "__name__", "objective")
    objectives: Any = Objectives(study, names, count, deadline, list(callbacks or ()))
    return run(trainable, objectives, **options)
