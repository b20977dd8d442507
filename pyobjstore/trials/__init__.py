"""Many trials of one trainable on shared data, with searches, checkpoints, records and resume.

_run.py assembles:   _searches, _optuna, _population   where configs come from
                     _driver, _crew, _generations      the loop, its workers, a Population's meetings
                     _engine: _local or _ray           where workers run
                     _keeper: _records, _checkpoints, _sync, _progress
In a worker:         _worker, _session, _output
Afterwards:          _reading, _results, _trial, _tables
"""

import importlib
from typing import TYPE_CHECKING, Any

from pyobjstore.trials._errors import (
    ExperimentError,
    ExperimentExistsError,
    ExperimentNotFoundError,
    NoBestTrialError,
    TrialError,
)
from pyobjstore.trials._session import CurrentTrial, current, last_checkpoint, report

if TYPE_CHECKING:
    from pyobjstore.trials._optuna import OptunaSearch
    from pyobjstore.trials._population import Population
    from pyobjstore.trials._reading import load
    from pyobjstore.trials._results import Results
    from pyobjstore.trials._run import run
    from pyobjstore.trials._trial import Record, Trial

# Imported on first use, so that workers start without the driver's half.
_LAZY = {
    "OptunaSearch": "_optuna",
    "Population": "_population",
    "Record": "_trial",
    "Results": "_results",
    "Trial": "_trial",
    "load": "_reading",
    "run": "_run",
}

__all__ = [
    "CurrentTrial",
    "ExperimentError",
    "ExperimentExistsError",
    "ExperimentNotFoundError",
    "NoBestTrialError",
    "OptunaSearch",
    "Population",
    "Record",
    "Results",
    "Trial",
    "TrialError",
    "current",
    "last_checkpoint",
    "load",
    "report",
    "run",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return __all__
