"""A process that uses every part of the store at random until it is killed."""

import contextlib
import os
import pickle
import queue
import random
import socket
import time

from pyobjstore import ObjectNotFoundError
from tests.crash import payloads

NAMES = [f"name {index}" for index in range(48)]
# Nothing deletes these, or what they contain, so they must always be whole.
LASTING_NAMES = [f"lasting {index}" for index in range(16)]
_LOADED_NAMES = [f"loaded {index}" for index in range(4)]


class Worker:
    def __init__(self, store, mailbox, stream, seed):
        self._store = store
        self._stream = stream
        self._outbox, self._inbox = mailbox
        self._random = random.Random(seed)
        self._held = []  # (Ref, seed, depth): only this process could end these
        self._arrays = []
        self.forks = 0
        self._actions = [
            *[self._put, self._find, self._replace, self._send, self._receive, self._churn] * 3,
            *[self._nest, self._create, self._delete, self._get_or_put, self._reread, self._look] * 2,
            *[self._produce, self._consume] * 2,
            self._fork,
        ]

    def act(self):
        self._random.choice(self._actions)()

    def _payload(self):
        return payloads.make(self._random.getrandbits(48) | 1, payloads.draw_length(self._random))

    def _hold(self, ref, array, depth=0):
        self._held = [*self._held[-5:], (ref, int(array[0]), depth)]

    def _put(self):
        array = self._payload()
        self._hold(self._store.put(array), array)

    def _churn(self):
        """Small calls, which spend the largest share of their time inside the lock."""
        array = payloads.make(1, self._random.randint(2, 2000))
        refs = [self._store.put(array) for _ in range(30)]
        payloads.verify(refs[0])

    def _replace(self):
        self._store.put(self._payload(), self._random.choice(NAMES + LASTING_NAMES), replace=True)

    def _find(self):
        value = payloads.verify(self._store.find(self._random.choice(LASTING_NAMES)))
        self._arrays = [*self._arrays[-2:], payloads.array_in(value)]
        with contextlib.suppress(ObjectNotFoundError):
            payloads.verify(self._store.find(self._random.choice(NAMES)))

    def _delete(self):
        with contextlib.suppress(ObjectNotFoundError):
            self._store.delete(self._random.choice(NAMES))

    def _nest(self):
        children = [held for held in self._held if held[2] < 2][-3:]
        array = self._payload()
        parent = {"own": array, "children": [(ref, seed) for ref, seed, _ in children]}
        ref = self._store.put(parent, self._random.choice(LASTING_NAMES), replace=True)
        self._hold(ref, array, 1 + max((depth for _, _, depth in children), default=0))

    def _create(self):
        array = self._payload()
        name = self._random.choice(LASTING_NAMES)
        with self._store.create(len(array), array.dtype, name, replace=True) as draft:
            filled = draft.array
            if filled.any():
                raise payloads.WrongByteError("a draft shows an earlier object's bytes")
            filled[:] = array
            if self._random.random() < 0.2:
                draft.discard()
        filled[:] = 0  # must never reach the object

    def _get_or_put(self):
        version = self._random.randint(1, 3)
        ref = self._store.get_or_put(
            self._random.choice(_LOADED_NAMES),
            lambda: payloads.make(version, payloads.draw_length(self._random)),
            version,
        )
        if payloads.seed_of(ref.get()) != version:
            raise payloads.WrongByteError("get_or_put gave another version")

    def _send(self):
        """The pickle alone keeps the object, usually past this process's death."""
        array = self._payload()
        message = pickle.dumps((self._store.put(array), int(array[0])))
        try:
            self._outbox.send(message, socket.MSG_DONTWAIT)
        except BlockingIOError:
            receive(message)

    def _receive(self):
        with contextlib.suppress(BlockingIOError):
            receive(self._inbox.recv(4096, socket.MSG_DONTWAIT))

    def _produce(self):
        with contextlib.suppress(queue.Full):
            for _ in range(self._random.randint(1, 20)):
                is_small = self._random.random() < 0.9
                self._stream.put(
                    self._random.randint(2, 2000) if is_small else payloads.draw_length(self._random)
                )

    def _consume(self):
        with contextlib.suppress(queue.Empty):
            for _ in range(self._random.randint(1, 20)):
                self._stream.get()

    def _reread(self):
        for array in self._arrays:
            payloads.seed_of(array)
        for ref, seed, _ in self._held[:2]:
            if payloads.seed_of(payloads.array_in(payloads.verify(ref))) != seed:
                raise payloads.WrongByteError("a Ref leads to another object than was put")

    def _look(self):
        self._random.choice([self._store.check, self._store.stats, self._store.names, self._store.trim])()

    def _fork(self):
        """The child reads what it inherited while its parent drops all of it and reuses the memory."""
        if self._random.random() > 0.5:
            return
        if pid := os.fork():
            self.forks += 1
            self._held, self._arrays = [], []
            self._put()
            assert os.waitpid(pid, 0)[1] == 0, "a forked child failed"
            return
        self._reread()
        os._exit(0)


def receive(message):
    ref, seed = pickle.loads(message)
    if payloads.seed_of(ref.get()) != seed:
        raise payloads.WrongByteError("a pickled Ref leads to another object than was sent")


def work(worker, progress, storm_pid):
    """`progress` is shared with the storm: [actions, when this one began, the longest, forks]."""
    while True:
        os.kill(storm_pid, 0)  # raises once the storm is gone
        progress[1] = began = time.monotonic()
        forks = worker.forks
        worker.act()
        progress[3] += worker.forks - forks
        progress[2] = max(progress[2], time.monotonic() - began)
        progress[0] += 1
