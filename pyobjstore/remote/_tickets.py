"""Takes and ends tickets at an object's server, without fetching the object."""

from __future__ import annotations

import collections
import logging
from collections.abc import Iterable

from pyobjstore import Error
from pyobjstore.origins import Token
from pyobjstore.remote import _client
from pyobjstore.remote._wire import REDEEM, TICKET, TOKENS_MAX, Description

_log = logging.getLogger("pyobjstore.remote")


def take_tickets(tokens: Iterable[Token]) -> list[int]:
    """One for each. It is 0 if the object is gone, or its server cannot be asked."""
    return [answer.ticket for answer in _ask_each_server(TICKET, list(tokens))]


def end_tickets(tokens: Iterable[Token]) -> None:
    _ask_each_server(REDEEM, [token for token in tokens if token.ticket])


def _ask_each_server(action: str, tokens: list[Token]) -> list[Description]:
    """Answers in the order of `tokens`. A server that fails is not asked again, and its answers are empty."""
    answers: dict[int, Description] = {}
    by_server = collections.defaultdict(list)
    for index, token in enumerate(tokens):
        if token.source:
            by_server[token.source.host, token.source.port].append(index)
    for indices in by_server.values():
        try:
            for start in range(0, len(indices), TOKENS_MAX):
                batch = indices[start : start + TOKENS_MAX]
                answers.update(
                    zip(batch, _client.ask(action, *(tokens[index] for index in batch)), strict=True)
                )
        except Error as error:
            _log.debug("an origin did not answer %r: %s", action, error)
    return [answers.get(index, Description()) for index in range(len(tokens))]
