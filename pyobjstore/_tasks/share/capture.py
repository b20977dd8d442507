"""Serializes a function together with the variables that it reads from the user's own modules.

A function or class of an importable module goes by name, so a global that was set at run time would stay
behind. Sending it by value instead would break isinstance, and pickling of its results. So it still goes by
name, and the globals and class attributes that its code mentions go with it.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import sys
from typing import TYPE_CHECKING, Any

from pyobjstore import SerializationError, Serialized, serialize
from pyobjstore._system.modules import is_library_path
from pyobjstore._tasks.sending import JOB_STORE, CodePickler
from pyobjstore._tasks.share import captured
from pyobjstore._tasks.share.captured import Place
from pyobjstore._tasks.share.search import Search

if TYPE_CHECKING:
    from pyobjstore._tasks.for_multiprocessing import Lender

_log = logging.getLogger("pyobjstore.share")


def capture(
    target: Any, subjects: dict[str, Any], *, as_data: bool = False, lender: Lender | None = None
) -> Serialized:
    """A frame that loads as a Captured. With `as_data`, it treats the script's classes as `get` does."""
    left_out: set[Place] = set()
    while True:
        variables = _Variables(Search(), left_out)
        arrival = SharedCall(captured.arrive, _import_folders(), None if as_data else captured.this_process())
        fields = target, variables, variables.search.caches, captured.this_process(), os.urandom(12)
        make_pickler = functools.partial(_SearchingPickler, variables, subjects, lender)
        try:
            return serialize(
                SharedCall(captured.assemble, arrival, *fields), pickler=make_pickler, store=JOB_STORE
            )
        except SerializationError as error:
            if variables.current is None or variables.builder.has_read_stream:
                raise
            owner, name = variables.current
            left_out.add(variables.current)
            _log.warning(
                "share: %s.%s cannot be pickled (%s), so workers will use the value that importing gives it",
                *(owner.__name__, name, error.__cause__ or error),
            )


class SharedCall:
    """Unpickles as the result of a call. Listings show a shared function under this name."""

    def __init__(self, function: Any, *args: Any) -> None:
        self._reduction = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduction


class _Variables:
    """Pickles as a dict of the variables that the search has found by then."""

    builder: Any

    def __init__(self, search: Search, left_out: set[Place]) -> None:
        self.search = search
        self.current: Place | None = None  # the one that is being pickled
        self._left_out = left_out

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, self._items()

    def _items(self) -> Any:
        for place, value in self.search.new_variables():
            if place not in self._left_out:
                yield place, _Variable(self, place, value)
        yield None, _Later(self)


class _Variable:
    def __init__(self, variables: _Variables, place: Place, value: Any) -> None:
        self._variables, self._place, self._value = variables, place, value

    def __reduce__(self) -> tuple[Any, ...]:
        self._variables.current = self._place
        self._variables.builder.variables.append(self._value)
        return captured.same, (self._value,)


class _Later:
    """Pickling the variables may meet more code, which has variables of its own."""

    def __init__(self, variables: _Variables) -> None:
        self._variables = variables

    def __reduce__(self) -> tuple[Any, ...]:
        self._variables.current = None
        return self._variables.__reduce__() if self._variables.search.has_news() else (dict, ())


class _SearchingPickler(CodePickler):
    def __init__(self, variables: _Variables, subjects: dict[str, Any], lender: Lender | None, *args: Any):
        super().__init__(*args)
        self._variables, self.subjects, self.lender = variables, subjects, lender
        variables.builder = args[0]

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) in (SharedCall, _Variables, _Variable, _Later):
            return NotImplemented
        self._variables.search.meet(obj)
        return super().reducer_override(obj)

    def explain(self, obj: Any, error: Exception) -> str:
        if (place := self._variables.current) is not None:
            self.subjects = {f"{place[0].__name__}.{place[1]}": captured.read(place)}
        return super().explain(obj, error)


def _import_folders() -> list[str]:
    paths = []
    for path in sys.path:
        with contextlib.suppress(FileNotFoundError):  # the working directory was deleted
            paths += [path if path[:1] == "/" else os.path.abspath(path)] if isinstance(path, str) else []
    return _users_folders(tuple(paths))


@functools.lru_cache(maxsize=1)
def _users_folders(paths: tuple[str, ...]) -> list[str]:
    return [folder for folder in map(os.path.abspath, paths) if not is_library_path(os.path.join(folder, ""))]
