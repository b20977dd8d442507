"""Lends open descriptors, such as the ends of pipes, to other processes on this machine.

A pickle carries an address and a secret key. Whoever presents the key there gets the descriptor, any number
of times, for as long as the lender keeps its Loan. multiprocessing's own way serves once, and leaks if never
asked.
"""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import weakref
from typing import Any, NamedTuple

from pyobjstore import SerializationError

_KEY_BYTES = 16
_PATIENCE_SECONDS = 1.0  # with a borrower that sends no key

_loans: weakref.WeakValueDictionary[bytes, Loan] = weakref.WeakValueDictionary()
_until_borrowed: dict[bytes, object] = {}
_listener: socket.socket | None = None
_starting = threading.Lock()


class Loan:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = os.dup(descriptor)
        self.close = weakref.finalize(self, os.close, self.descriptor)
        self.offer = Offer(_address(), os.urandom(_KEY_BYTES))
        _loans[self.offer.key] = self

    def last_until_borrowed(self, *others: object) -> None:
        """For a sender that cannot tell when the reader has it. `others` are kept as long."""
        _until_borrowed[self.offer.key] = self, others


class Offer(NamedTuple):
    address: bytes
    key: bytes

    def detach(self) -> int:
        """A new descriptor in this process. multiprocessing calls it by this name."""
        with socket.socket(socket.AF_UNIX) as line, contextlib.suppress(OSError):
            line.settimeout(None)
            line.connect(self.address)
            line.sendall(self.key)
            if descriptors := socket.recv_fds(line, 1, 1)[1]:
                os.set_inheritable(descriptors[0], False)
                return descriptors[0]
        raise SerializationError(
            "cannot receive a pipe or socket: its sender has ended, or is on another machine"
        )


def _address() -> Any:
    global _listener
    with _starting:
        if _listener is None:
            listener = socket.socket(socket.AF_UNIX)
            listener.settimeout(None)
            listener.bind("")  # the kernel picks a name, which is no file
            listener.listen()
            threading.Thread(target=_serve, args=(listener,), name="pyobjstore-loans", daemon=True).start()
            _listener = listener
        return _listener.getsockname()


def _serve(listener: socket.socket) -> None:
    while listener.fileno() >= 0:
        with contextlib.suppress(OSError), listener.accept()[0] as line:
            line.settimeout(_PATIENCE_SECONDS)
            _lend(line, line.recv(_KEY_BYTES))


def _lend(line: socket.socket, key: bytes) -> None:
    if (loan := _loans.get(key)) is not None:
        socket.send_fds(line, [b"\0"], [loan.descriptor], socket.MSG_NOSIGNAL)
        _until_borrowed.pop(key, None)


def _after_fork_in_child() -> None:
    """The child's copies would keep a pipe's reader from seeing its end."""
    global _listener, _starting
    for loan in list(_loans.values()):
        loan.close()
    _loans.clear()
    _until_borrowed.clear()
    if _listener is not None:
        _listener.close()
    _listener, _starting = None, threading.Lock()


os.register_at_fork(after_in_child=_after_fork_in_child)
