"""Where a script's functions and classes go when they arrive in a process. They travel by value.

1. A process has one class object for each class, however often it arrives. 2. A class that was defined in
this process, or that a worker's initializer brought, is never overwritten. 3. Any other class is as it first
arrived in the current task. Outside our workers, each shared function that is loaded begins a task. 4. A
child of multiprocessing has its parent's script. Its classes count as those that arrive under their names. 5.
In the records of trials, the script's own function or class stands in for the one of its name.
"""

from __future__ import annotations

import builtins
import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from pyobjstore._codecs import reader
from pyobjstore._codecs.by_name import found_in_script
from pyobjstore._system.modules import SCRIPT_NAMES, globals_of

Namespace = dict[str, Any]

initialized: dict[str, set[str]] = {}
"""By module, the globals that this worker's initializer set. Nothing that arrives replaces them."""

_copies: weakref.WeakKeyDictionary[type, frozenset[str]] = weakref.WeakKeyDictionary()
_arrived: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_in_this_task: set[int | str] = set()  # the ids of classes that were filled, and the names that arrived
_workers_main: ModuleType | None = None
_tasks_main: ModuleType | None = None
_has_one_namespace = False
_is_loading_task = ContextVar("pyobjstore.loading_task", default=False)
_is_reading_records = ContextVar("pyobjstore.reading_records", default=False)


def become_worker() -> None:
    """Gives this process an empty `__main__`, in which pickle finds whatever arrives from the script."""
    global _workers_main
    _workers_main = _new_main()
    _copies.clear()
    initialized.clear()
    end_task()


@contextlib.contextmanager
def borrowing_main() -> Iterator[None]:
    """Makes a process that is not one of our workers act as one, for a block that is one task."""
    global _workers_main
    if _workers_main is not None:
        yield
        return
    _workers_main = sys.modules["__main__"]
    try:
        begin_task()
        yield
    finally:
        end_task()
        _workers_main = None


def keep_one_namespace() -> None:
    """From now on all tasks have this task's globals, and the classes that came so far are the worker's."""
    global _workers_main, _has_one_namespace
    if _tasks_main is not None:
        _workers_main, _has_one_namespace = _tasks_main, True
    _copies.clear()


def begin_task() -> None:
    _in_this_task.clear()


def end_task() -> bool:
    """For workers. Its globals now live as long as its functions do. Says whether it had any."""
    global _tasks_main
    had_globals, _tasks_main = _tasks_main is not None, None
    if _workers_main is not None:
        _make_main(_workers_main)
    return had_globals


def load_task(load: Callable[..., Any], *args: Any) -> Any:
    """Calls `load`. In a worker, the script's functions that it loads get `__main__` as their globals."""
    token = _is_loading_task.set(_workers_main is not None)
    try:
        return load(*args)
    finally:
        _is_loading_task.reset(token)


@contextlib.contextmanager
def reading_records() -> Iterator[None]:
    token = _is_reading_records.set(True)
    try:
        yield
    finally:
        _is_reading_records.reset(token)


def note_shared_function(is_foreign: bool) -> None:
    """The frame that is being loaded holds one. A foreign one, from another process, begins a task."""
    reader.loading.get().scratch["is foreign"] = is_foreign
    if is_foreign and _workers_main is None:
        begin_task()


def new_namespace(basics: Namespace) -> Namespace:
    """The globals of the functions that a frame has from one module. Stored pickles name this."""
    basics["__builtins__"] = vars(builtins)  # an import from C code looks for it
    if not (_is_loading_task.get() and basics.get("__name__") in SCRIPT_NAMES):
        return basics
    _tasks_globals().update(basics)
    return _tasks_globals()


def add_to_main(types: Namespace) -> None:
    """That is where typing.get_type_hints looks for what a class's annotations name."""
    if _workers_main is not None:
        own = {} if _is_loading_task.get() else _tasks_globals()
        set_globals(_tasks_globals(), {name: value for name, value in types.items() if name not in own})


def _tasks_globals() -> Namespace:
    global _tasks_main
    if _tasks_main is None:
        _tasks_main = _workers_main if _workers_main and _has_one_namespace else _new_main()
        _make_main(_tasks_main)
    return vars(_tasks_main)


def set_globals(namespace: Namespace, values: Namespace) -> None:
    namespace.update(values if not initialized else _with_initialized(namespace, values))


def _with_initialized(namespace: Namespace, values: Namespace) -> Namespace:
    module = str(namespace.get("__name__"))
    module = "__main__" if module in SCRIPT_NAMES else module
    if module not in initialized:
        return values
    own = vars(sys.modules[module])
    return values | {name: own[name] for name in initialized[module] & own.keys()}


def stand_in(name: str | None, kind: type) -> Any:
    """What takes the place of the function or class that had this name in its script, if anything does."""
    if name is None:
        return None
    is_shared = "is foreign" in reader.loading.get().scratch
    if not (_is_loading_task.get() or (_is_reading_records.get() and not is_shared)):
        return None
    found = found_in_script(name) if _workers_main is None else name in _in_this_task and _arrived.get(name)
    return found if isinstance(found, kind) else None


def inherited(name: str | None, kind: type) -> Any:
    """What a child of multiprocessing has under this name, from running its parent's script."""
    found = found_in_script(name) if name and _is_multiprocessing_child() else None
    return found if isinstance(found, kind) else None


def note_arrival(name: str | None, definition: Any) -> None:
    if name is not None and _workers_main is not None and name not in _in_this_task:
        _in_this_task.add(name)
        _arrived[name] = definition


def arrived() -> Namespace:
    return dict(_arrived)


def note_copy(cls: type, born_with: frozenset[str]) -> None:
    """A new class, with the names of the attributes that Python gave it."""
    _copies[cls] = born_with
    _in_this_task.discard(id(cls))


def needs_filling(cls: type) -> frozenset[str] | None:
    """None if the class must stay as it is. Otherwise, the attributes that no filling removes."""
    if id(cls) in _in_this_task:
        return None
    is_inherited = cls not in _copies and _is_multiprocessing_child()
    is_foreign = reader.loading.get().scratch.get("is foreign")
    return frozenset(vars(cls)) if is_inherited and is_foreign else _copies.get(cls)


def note_filled(cls: type) -> None:
    _in_this_task.add(id(cls))


def _is_multiprocessing_child() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    return bool(_workers_main is None and multiprocessing and multiprocessing.parent_process())


def _new_main() -> ModuleType:
    main = ModuleType("__main__")
    vars(main)["__getattr__"] = _find_arrived
    return main


def _find_arrived(name: str) -> Any:
    # Under `borrowing_main`, the process's own script is still there to be found.
    if (found := _arrived.get(name) or globals_of(_workers_main).get(name)) is None:
        raise AttributeError(f"the script's {name!r} was not sent here, since no task's code mentions it")
    return found


def _make_main(module: ModuleType) -> None:
    sys.modules["__main__"] = sys.modules["__mp_main__"] = module
