"""Every error that pyobjstore raises. Each also derives from the built-in that matches it."""

import pickle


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
