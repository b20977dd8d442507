"""Many trials of one trainable on shared data, with searches, checkpoints, records and resume.

               in the process that calls run()                            in each worker
    _searches.py                                         _messages.py
    _optuna.py      --> _driver/ <--> _engines/  <-------------------->  _worker/ --> the trainable
    _population.py         |          local, Ray or inline                  ^              |
                           v                                                '-- _session.py: report()
                        _folder/: records, checkpoints, mirror
                           |
                           v
    load():             _reading.py --> _results.py, _trial.py, _tables.py

Start with _run.py, which checks its _arguments.py and puts these parts together. _configs.py packs configs
for workers and the disk, with the help of _aliases.py, and _values.py turns metrics into JSON data.
_files.py makes a folder a checkpoint, _matching.py finds a resumed run's configs in the records, and
_rerun.py catches a trial that runs the script again. _optimize.py, lightning.py and transformers.py are
built on run() and report().

Users' stored pickles name the modules that define the public names, and _configs.py: these never move.
"""

from typing import TYPE_CHECKING

from pyobjstore._system import lazy
from pyobjstore.errors import (
    ExperimentError,
    ExperimentExistsError,
    ExperimentNotFoundError,
    NoBestTrialError,
    TrialError,
)
from pyobjstore.trials._folder.layout import DEFAULT_PARENT
from pyobjstore.trials._session import CurrentTrial, current, last_checkpoint, report

if TYPE_CHECKING:
    from pyobjstore.trials._files import Files
    from pyobjstore.trials._optimize import optimize
    from pyobjstore.trials._optuna import OptunaSearch
    from pyobjstore.trials._population import Population
    from pyobjstore.trials._reading import load
    from pyobjstore.trials._results import Results
    from pyobjstore.trials._run import run
    from pyobjstore.trials._trial import Record, Trial

# Imported on first use, so that workers start without the driver's half.
_LAZY = {
    "Files": "_files",
    "OptunaSearch": "_optuna",
    "Population": "_population",
    "Record": "_trial",
    "Results": "_results",
    "Trial": "_trial",
    "load": "_reading",
    "optimize": "_optimize",
    "run": "_run",
}

__all__ = [
    "DEFAULT_PARENT",
    "CurrentTrial",
    "ExperimentError",
    "ExperimentExistsError",
    "ExperimentNotFoundError",
    "Files",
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
    "optimize",
    "report",
    "run",
]

if not TYPE_CHECKING:
    __getattr__ = lazy.exporter(globals(), _LAZY)


def __dir__() -> list[str]:
    return __all__
