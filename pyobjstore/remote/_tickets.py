"""Takes and ends tickets at an object's server, without fetching the object."""

from __future__ import annotations

import collections
import logging
from collections.abc import Iterable

from pyobjstore import Error
from pyobjstore.origins import Token
from pyobjstore.remote import _client
from pyobjstore.remote._wire import REDEEM, TICKET, TOKENS_MAX

_log = logging.getLogger("pyobjstore.remote")


def take_ticket(token: Token) -> int:
    """0 if the object is gone, or its server cannot be asked."""
    try:
        return _client.ask(TICKET, token)[0].ticket
    except Error as error:
        _log.debug("the origin gave no ticket: %s", error)
        return 0


def end_tickets(tokens: Iterable[Token]) -> None:
    by_server = collections.defaultdict(list)
    for token in tokens:
        if token.ticket and token.source:
            by_server[token.source.host, token.source.port].append(token)
    for served in by_server.values():
        try:
            for start in range(0, len(served), TOKENS_MAX):
                _client.ask(REDEEM, *served[start : start + TOKENS_MAX])
        except Error as error:
            _log.debug("the origin keeps objects that this machine no longer needs: %s", error)
