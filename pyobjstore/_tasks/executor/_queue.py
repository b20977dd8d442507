"""One socket from which all of an Executor's workers take tasks, and on which they send plain replies.

A packet is a task's number, in 8 bytes, and then a body. Shared memory settles who has which task:

    a permit for each task     A semaphore. Whoever takes it first, a worker or cancel(), decides whether
                               the task runs. It is reused, under a new number, once the packet is answered.
    a slot for each worker     The number of the last packet that it read. The kernel writes it there as part
                               of the read, so a worker cannot die with a packet that nobody knows it has.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import itertools
import mmap
import os
import select
import socket
import sys
import termios
import time

from pyobjstore._system.descriptors import memory_file
from pyobjstore._tasks.workers import adopt_socket, socket_pair

BODY_BYTES = 120 * 1024  # up to here, copies through a socket cost less than an object in the store
_AHEAD = 256  # tasks beyond one for each worker
_NUMBER_BYTES = 8
_PACKET_BYTES = _NUMBER_BYTES + BODY_BYTES
_SOCKET_BYTES = 1 << 20  # if the kernel allows
_RESERVED_BYTES = 32  # of a socket's buffer, which no packet may use
_CELL_BYTES = 64  # a cache line, and more than a sem_t
_NO_WAIT = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
_PEEK = _NO_WAIT | int(socket.MSG_PEEK)

# None of these calls waits. PyDLL keeps the GIL, which costs more to hand over than they take.
_libc = ctypes.PyDLL(None, use_errno=True)
_post, _try_wait, _send, _recv = _libc.sem_post, _libc.sem_trywait, _libc.send, _libc.recv
_send.argtypes = _recv.argtypes = ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_int


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _largest_body(end: socket.socket) -> int:
    granted = end.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)
    return min(BODY_BYTES, granted - _RESERVED_BYTES - _NUMBER_BYTES)


class _Cells:
    """The shared memory: the permits, and then the slots."""

    def __init__(self, descriptor: int, slots: int) -> None:
        self._count = slots + _AHEAD
        self._memory = mmap.mmap(descriptor, 0)
        self._permits = [
            ctypes.byref(ctypes.c_char.from_buffer(self._memory, index * _CELL_BYTES))
            for index in range(self._count)
        ]

    def claim(self, number: int) -> bool:
        """Take a task's permit, if nobody has."""
        return not _try_wait(self._permits[number % self._count])

    def _slot(self, slot: int) -> memoryview:
        start = (self._count + slot) * _CELL_BYTES
        return memoryview(self._memory)[start : start + _NUMBER_BYTES].cast("Q")


class TaskQueue(_Cells):
    """The Executor's end. It never waits. One thread at a time may write, and one may read."""

    def __init__(self, slots: int) -> None:
        with contextlib.ExitStack() as stack:
            self._socket, far_end = map(stack.enter_context, socket_pair())
            for end in (self._socket, far_end):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
            memory = memory_file("pyobjstore-executor")
            stack.callback(os.close, memory)
            os.ftruncate(memory, (2 * slots + _AHEAD) * _CELL_BYTES)
            super().__init__(memory, slots)
            self._opened = stack.pop_all()
        self.descriptors = [far_end.fileno(), memory]  # for a WorkerEnd
        self._descriptor = self._socket.fileno()
        self.body_bytes = _largest_body(self._socket)
        for permit in self._permits:
            _libc.sem_init(permit, 1, 0)
        self._free = list(range(self._count))
        self._bases = itertools.count(self._count, self._count)  # an unused slot holds 0
        self._issued: set[int] = set()
        self._buffer = ctypes.create_string_buffer(_PACKET_BYTES)
        self._packet = memoryview(self._buffer).cast("B")
        self._number = self._packet[:_NUMBER_BYTES].cast("Q")

    def fileno(self) -> int:
        return self._descriptor

    def issue(self) -> int | None:
        """The number of a new permit, or None if all are out."""
        if not self._free:
            return None
        number = next(self._bases) + self._free.pop()
        self._issued.add(number)
        _post(self._permits[number % self._count])
        return number

    def retire(self, number: int) -> None:
        """Reuse a claimed permit whose packet no worker can still act on. Repeating this does nothing."""
        if number in self._issued:
            self._issued.remove(number)
            self._free.append(number % self._count)

    def recall_permits(self) -> bool:
        """Reuse those that an interrupt lost. No task may have one. False while packets are unread."""
        if any(fcntl.ioctl(self._descriptor, termios.TIOCOUTQ, bytes(4))):
            return False
        self._issued.intersection_update(map(self.last_read_at, range(self._count - _AHEAD)))
        self._free = list(set(range(self._count)) - {number % self._count for number in self._issued})
        for index in self._free:
            self.claim(index)
        return True

    def is_claimed(self, number: int) -> bool:
        value = ctypes.c_int()
        _libc.sem_getvalue(self._permits[number % self._count], ctypes.byref(value))
        return not value.value

    def last_read_at(self, slot: int) -> int:
        return self._slot(slot)[0]

    def write(self, number: int, body: bytes) -> bool:
        """False if the socket is full."""
        packet = number.to_bytes(_NUMBER_BYTES, sys.byteorder) + body
        if _send(self._descriptor, packet, len(packet), _NO_WAIT) > 0:
            return True
        if ctypes.get_errno() != errno.EAGAIN:
            raise _last_error()
        return False

    def read(self, *, peek: bool = False) -> tuple[int, memoryview] | None:
        """The next reply's number, and its body, which is valid until the next read."""
        size = _recv(self._descriptor, self._buffer, _PACKET_BYTES, _PEEK if peek else _NO_WAIT)
        return (self._number[0], self._packet[_NUMBER_BYTES:size]) if size > 0 else None

    def dismiss_workers(self) -> None:
        self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._descriptor = -1
        self._permits.clear()
        del self._memory
        self._opened.close()


class WorkerEnd(_Cells):
    def __init__(self, descriptors: list[int], slots: int, slot: int) -> None:
        super().__init__(descriptors[1], slots)
        os.close(descriptors[1])
        self._socket = adopt_socket(descriptors[0])
        self.body_bytes = _largest_body(self._socket)
        self._number = self._slot(slot)
        self._number[0] = 0  # a read that had to fault this page in could be cut short by a kill
        self._body = memoryview(bytearray(BODY_BYTES))
        self._poller = select.poll()
        self._poller.register(self._socket, select.POLLIN)

    @property
    def number(self) -> int:
        """Of the task that `take` gave last."""
        return self._number[0]

    def take(self, timeout: float | None = None) -> memoryview | None:
        """Start the next task and give its body, or None at the timeout. Raises EOFError once dismissed."""
        deadline, flags = (0.0, 0) if timeout is None else (time.monotonic() + timeout, _NO_WAIT)
        while True:
            try:
                size = self._socket.recvmsg_into([self._number, self._body], 0, flags)[0]
            except BlockingIOError:
                if (left := deadline - time.monotonic()) <= 0 or not self._poller.poll(left * 1000):
                    return None
                continue
            if not size:
                raise EOFError("this worker was dismissed")
            if self.claim(self._number[0]):
                return self._body[: size - _NUMBER_BYTES]
            self.reply(b"")  # it was withdrawn

    def reply(self, body: bytes) -> None:
        self._socket.sendmsg([self._number, body], (), socket.MSG_NOSIGNAL)
