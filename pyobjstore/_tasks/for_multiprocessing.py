"""All that is used of multiprocessing's private names: to send its objects, and to be one of its children."""

from __future__ import annotations

import atexit
import copyreg
import multiprocessing
import os
import pickle
import sys
from collections.abc import Callable
from multiprocessing import context, process, reduction
from typing import Any, NamedTuple

from pyobjstore._tasks.loans import Loan, Offer

_OWN = ("connection", "heap", "managers", "process", "queues", "sharedctypes", "synchronize")
_MODULES = frozenset({"socket", "_ctypes", *(f"multiprocessing.{name}" for name in _OWN)})


def is_shared_value(obj: object) -> bool:
    """Whether it is a RawArray or RawValue."""
    return hasattr(type(obj), "from_buffer") and hasattr(obj, "_wrapper")


class Lender:
    """Pickles pipes, proxies, locks and shared values as for a new child. Keep it until they load."""

    def __init__(self, *, may_fork: bool = False) -> None:
        self._may_fork = may_fork
        self.needs_fork = False  # only a fork of this process can load what was pickled
        self.loans: list[Loan] = []
        self._served: dict[type, bool] = {}
        # A semaphore loses its name, and a proxy its referent, when it is dropped.
        self.kept: list[object] = []

    def serves(self, cls: Any) -> bool:
        if cls not in self._served:
            self._served[cls] = any(base.__module__ in _MODULES for base in cls.__mro__)
        return self._served[cls]

    def reduce(self, obj: Any) -> Any:
        reduce = reduction.ForkingPickler._extra_reducers.get(type(obj))  # type: ignore[attr-defined]
        if hasattr(type(obj), "from_buffer") and not is_shared_value(obj):  # of ctypes
            return NotImplemented
        self.kept.append(obj)
        synchronize = sys.modules.get("multiprocessing.synchronize")
        if synchronize and isinstance(obj, synchronize.SemLock) and obj._semlock.name is None:
            return self._reduce_nameless(obj)
        outer = context.get_spawning_popen()
        context.set_spawning_popen(self)  # type: ignore[arg-type]
        try:
            return reduce(obj) if reduce else obj.__reduce_ex__(5)
        finally:
            context.set_spawning_popen(outer)

    def _reduce_nameless(self, lock: Any) -> Any:
        if not self._may_fork:
            raise pickle.PicklingError(
                "a lock, queue, event or value of multiprocessing's fork context can be sent only in an "
                'Executor\'s initargs. Elsewhere use one from get_context("spawn") or from a Manager'
            )
        self.needs_fork = True
        semaphore = lock._semlock
        state = semaphore.handle, semaphore.kind, semaphore.maxvalue, None
        return copyreg.__newobj__, (type(lock),), state  # type: ignore[attr-defined]

    # multiprocessing asks these two of whatever starts a child.

    def duplicate_for_child(self, descriptor: int) -> int:
        return descriptor

    def DupFd(self, descriptor: int) -> Offer:
        self.loans.append(Loan(descriptor))
        return self.loans[-1].offer


class Parentage(NamedTuple):
    """What a child of multiprocessing knows of its parent."""

    pid: int
    name: str
    identity: tuple[int, ...]
    authkey: bytes
    start_method: str | None

    @classmethod
    def of_this_process(cls, start_method: str | None) -> Parentage:
        me = multiprocessing.current_process()
        start_method = start_method or multiprocessing.get_start_method(allow_none=True)
        return cls(os.getpid(), me.name, me._identity, bytes(me.authkey), start_method)


def next_child_number() -> int:
    number: int = next(process._process_counter)  # type: ignore[attr-defined]
    return number


def tracker_descriptors() -> list[int]:
    """That of this process's resource tracker, if it has one."""
    module = sys.modules.get("multiprocessing.resource_tracker")
    descriptor = module and module._resource_tracker._fd
    return [descriptor] if descriptor else []


def become_child(parent: Parentage, number: int, tracker: list[int]) -> None:
    me: Any = multiprocessing.current_process()
    me._identity = (*parent.identity, number)
    me.name = "Worker-" + ":".join(map(str, me._identity))
    me.authkey = parent.authkey
    never_ready = os.pipe()[0]  # a worker ends with its parent, so it never sees the parent dead
    process._parent_process = process._ParentProcess(parent.name, parent.pid, never_ready)  # type: ignore[attr-defined]
    if parent.start_method in multiprocessing.get_all_start_methods():
        multiprocessing.set_start_method(parent.start_method, force=True)
    for descriptor in tracker:  # a tracker of its own would remove the parent's SharedMemory when it ends
        from multiprocessing import resource_tracker

        os.set_inheritable(descriptor, False)
        resource_tracker._resource_tracker._fd = descriptor  # type: ignore[attr-defined]


def forget_parents_exit_handlers() -> None:
    """For a fork of the user's process. multiprocessing's own must stay: it flushes queues."""
    from multiprocessing import util

    atexit._clear()
    atexit.register(util._exit_function)  # type: ignore[attr-defined]


def prepare_children_with(make: Callable[[], object]) -> None:
    """Each spawn or forkserver child unpickles `make()` first, and does not run the script again."""
    from multiprocessing import spawn

    original = getattr(spawn.get_preparation_data, "original", spawn.get_preparation_data)

    def get_preparation_data(name: str) -> dict[str, Any]:
        data = {key: value for key, value in original(name).items() if not key.startswith("init_main")}
        return data | {"pyobjstore": make()}

    vars(get_preparation_data)["original"] = original
    spawn.get_preparation_data = get_preparation_data
