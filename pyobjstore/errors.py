"""Every error that pyobjstore raises. Each also derives from the built-in that matches it."""

import pickle
from typing import Any


class Error(Exception):
    """The base of all pyobjstore errors."""


class ObjectNotFoundError(Error, KeyError):
    """No object has this name, or the Ref's object is gone."""

    def __str__(self) -> str:
        # KeyError would show the message in quotes.
        return Exception.__str__(self)


class NameTakenError(Error, ValueError):
    """Another object has this name."""


class StoreFullError(Error, MemoryError):
    """Neither memory nor the spill folder's disk has room."""


class WaitTimeoutError(Error, TimeoutError):
    """A wait ran out of time."""


class WorkerDiedError(Error, RuntimeError):
    """A worker or rank ended without an answer."""


class BuildError(Error, RuntimeError):
    """An op could not be compiled or loaded."""


class ResourceError(Error, ValueError):
    """A resource request can never be met."""


class StoreError(Error, RuntimeError):
    """A store or stored file is closed, damaged, foreign or out of reach."""


class SerializationError(Error, TypeError, pickle.PicklingError):
    """A value cannot be stored."""


class InvalidArgumentError(Error, ValueError):
    """An argument makes no sense, or is past a stated limit."""


class RegistryError(Error, ConnectionError):
    """The registry's Redis server cannot be reached, or refused a command."""


class RemoteError(Error, RuntimeError):
    """Stands in for an exception whose class cannot be rebuilt outside its worker."""


class TransferError(StoreError, ConnectionError):
    """An object's origin is out of reach, or what it sent did not arrive whole."""


class TrialError(Error, RuntimeError):
    """Trials failed under `raise_on_failure`. `results` has all of them, failed or not."""

    results: Any  # a trials.Results


class NoBestTrialError(Error, ValueError):
    """No trial has a usable value of the metric."""


class ExperimentError(Error):
    """An experiment's folder cannot be used: it is damaged, unwritable or of a newer format."""


class ExperimentExistsError(ExperimentError, FileExistsError):
    """The folder already holds an experiment, or one is running there."""


class ExperimentNotFoundError(ExperimentError, FileNotFoundError):
    """The folder holds no experiment."""
