"""Exceptions that cross from a worker to its parent, with their traceback."""

from __future__ import annotations

import builtins
import contextlib
import traceback
from typing import Any

from pyobjstore._tasks.sending import serialize_reply
from pyobjstore._tasks.workers._channel import Parcel
from pyobjstore.errors import RemoteError

_GROUP: Any = getattr(builtins, "BaseExceptionGroup", ())  # since Python 3.11


class RemoteTraceback(Exception):
    """The `__cause__` of an exception from a worker. Its text is the traceback there."""

    def __str__(self) -> str:
        return f'\n"""\n{self.args[0]}"""'


class Failure:
    """An exception in a form that can always be sent and received.

    `text` is the formatted traceback, and `summary` the exception's type and message.
    """

    def __init__(self, error: BaseException) -> None:
        self.text = "".join(traceback.format_exception(error))
        self.summary = "".join(traceback.format_exception_only(error)).strip()
        self._message = _message_of(error)
        self._class = _pack(type(error))
        # A group is always rebuilt from its parts, so that each member gets the same care.
        self._group = (
            (error.message, list(map(Failure, error.exceptions))) if isinstance(error, _GROUP) else None
        )
        self._whole = None if self._group else _pack(error)
        self._args = [] if self._group else [(_pack(arg), _describe(arg)) for arg in error.args]
        self._attributes = {name: _pack(value) for name, value in vars(error).items()}

    def exception(self) -> BaseException:
        """The exception, or as much of it as survives pickling, caused by its remote traceback."""
        error = _unpack(self._whole, None)
        # A class whose __init__ formats its message unpickles with that message formatted twice.
        if not isinstance(error, BaseException):
            error = self._from_parts()
            error = RemoteError(self.summary) if error is None else error
        elif _message_of(error) != self._message:
            rebuilt = self._from_parts()
            if rebuilt is not None and _message_of(rebuilt) == self._message:
                error = rebuilt
        result: BaseException = error
        result.__cause__ = RemoteTraceback(self.text)
        return result

    def _from_parts(self) -> BaseException | None:
        """Bypass __init__, whose signature need not match args, and leave out what cannot travel."""
        with contextlib.suppress(Exception):
            kind = _unpack(self._class, None)
            if self._group:
                args = self._group[0], [member.exception() for member in self._group[1]]
                error: BaseException = _GROUP.__new__(kind, *args)
            else:
                error = kind.__new__(kind)
                error.args = tuple(_unpack(arg, description) for arg, description in self._args)
            vars(error).update({name: _unpack(value, None) for name, value in self._attributes.items()})
            str(error)
            return error
        return None


def _pack(value: object) -> Parcel | None:
    try:
        return Parcel.of(serialize_reply(value, value))
    except Exception:
        return None


def _unpack(parcel: Parcel | None, default: Any) -> Any:
    try:
        return default if parcel is None else parcel.open()
    except Exception:
        return default


def _message_of(error: BaseException) -> str | None:
    try:
        return str(error)
    except Exception:
        return None


def _describe(value: object) -> str:
    return f"<{type(value).__qualname__} that could not leave its worker>"
