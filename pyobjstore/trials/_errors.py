from __future__ import annotations

from typing import TYPE_CHECKING

from pyobjstore import Error

if TYPE_CHECKING:
    from pyobjstore.trials._results import Results


class TrialError(Error, RuntimeError):
    """Trials failed under `raise_on_failure`. `results` has all of them, failed or not."""

    results: Results


class NoBestTrialError(Error, ValueError):
    """No trial has a usable value of the metric."""


class ExperimentError(Error):
    """An experiment's folder cannot be used: it is damaged, unwritable or of a newer format."""


class ExperimentExistsError(ExperimentError, FileExistsError):
    """The folder already holds an experiment, or one is running there."""


class ExperimentNotFoundError(ExperimentError, FileNotFoundError):
    """The folder holds no experiment."""
