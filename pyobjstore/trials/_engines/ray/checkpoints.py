"""Large checkpoints stay on the node that made them, for as long as the driver could start a trial from one.

So an heir, or a trial that goes on elsewhere, fetches its checkpoint from that node. If the node has gone,
it uses what the driver has: a copy, or a pointer to an upload (_folder/uploads.py).
"""

from __future__ import annotations

import contextlib
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from pyobjstore import Error, Ref
from pyobjstore.trials._engines.ray.protocol import Kept, StartFrom, is_large
from pyobjstore.trials._folder.checkpoints import size_with_contents
from pyobjstore.trials._folder.uploads import Destination
from pyobjstore.trials._messages import Report, Start

_Seat = TypeVar("_Seat")


class Shelf:
    """The checkpoints that a seat keeps. It uploads the largest, if it has a destination."""

    def __init__(self, destination: Destination | None, token_of: Callable[[Ref[Any]], str]) -> None:
        self._destination = destination
        self._token_of = token_of
        self._kept: dict[str, Ref[Any]] = {}

    def messages_for(self, message: Any) -> list[Any]:
        """What the driver gets in place of a worker's message."""
        if not isinstance(message, Report) or (ref := message.checkpoint) is None or not is_large(ref):
            return [message]
        self._kept[token := self._token_of(ref)] = ref
        if self._destination is None or size_with_contents(ref) < self._destination.nbytes_min:
            return [Kept(token), message]
        try:
            name, pointer = self._destination.upload(ref)
        except Exception as error:
            return [Kept(token, upload_error=str(error)), message]
        return [Kept(token, name), message._replace(checkpoint=pointer)]

    def drop(self, token: str) -> None:
        self._kept.pop(token, None)


def with_nearest_checkpoint(command: StartFrom) -> Start:
    with contextlib.suppress(Error):
        (checkpoint := Ref.from_token(command.token)).refs()  # which fetches it
        return command.start._replace(checkpoint=checkpoint)
    return command.start


class Whereabouts(Generic[_Seat]):
    """The driver's side: which seat keeps the original of each checkpoint that the driver still has."""

    def __init__(self) -> None:
        self._places: weakref.WeakKeyDictionary[Ref[Any], tuple[_Seat, str]] = weakref.WeakKeyDictionary()
        self._unneeded: deque[tuple[_Seat, str]] = deque()

    def add(self, checkpoint: Ref[Any], seat: _Seat, token: str) -> None:
        self._places[checkpoint] = seat, token
        weakref.finalize(checkpoint, self._unneeded.append, (seat, token))

    def find(self, checkpoint: Ref[Any] | None) -> tuple[_Seat, str] | None:
        return None if checkpoint is None else self._places.get(checkpoint)

    def take_unneeded(self) -> Iterator[tuple[_Seat, str]]:
        while self._unneeded:
            yield self._unneeded.popleft()
