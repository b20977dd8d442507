"""epoll, also under gevent. That removes it from `select`, since a wait in it would stop every greenlet."""

from __future__ import annotations

import select
import sys
from typing import Any

EPOLLIN, EPOLLOUT, EPOLLEXCLUSIVE, EPOLLONESHOT, EPOLLET = 1, 4, 1 << 28, 1 << 30, 1 << 31


class Epoll:
    def __init__(self) -> None:
        monkey = sys.modules.get("gevent.monkey")
        self._must_yield = bool(monkey and monkey.is_module_patched("threading"))
        self._epoll: Any = (monkey.get_original("select", "epoll") if monkey else select.epoll)()
        self.register, self.modify = self._epoll.register, self._epoll.modify
        self.unregister, self.close = self._epoll.unregister, self._epoll.close

    def poll(self, seconds: float, most: int) -> list[tuple[int, int]]:
        if self._must_yield:
            sys.modules["gevent"].select.select([self._epoll], [], [], seconds)
        events: list[tuple[int, int]] = self._epoll.poll(0 if self._must_yield else seconds, most)
        return events
