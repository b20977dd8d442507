"""Many trials of one trainable on shared data, with searches, checkpoints, records and resume.

_run.py assembles:   _searches, _optuna, _population   where configs come from
                     _driver, _crew, _generations      the loop, its workers, a Population's meetings
                     _engine: _local or _ray           where workers run
                     _keeper: _records, _checkpoints, _sync, _progress
In a worker:         _worker, _session, _output
Afterwards:          _reading, _results, _trial, _tables
"""

from pyobjstore.trials._errors import (
    ExperimentError,
    ExperimentExistsError,
    ExperimentNotFoundError,
    NoBestTrialError,
    TrialError,
)
from pyobjstore.trials._optuna import OptunaSearch
from pyobjstore.trials._population import Population
from pyobjstore.trials._reading import load
from pyobjstore.trials._results import Results
from pyobjstore.trials._run import run
from pyobjstore.trials._session import CurrentTrial, current, last_checkpoint, report
from pyobjstore.trials._trial import Record, Trial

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
