"""What a worker runs with: thread limits, random seeds and preloaded libraries."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
import threading
from collections.abc import Iterable
from importlib.machinery import SourceFileLoader
from importlib.util import cache_from_source
from types import CodeType
from typing import Any

from pyobjstore._system.modules import is_library, is_library_path
from pyobjstore.limits import cpu_count

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "POLARS_MAX_THREADS",
    "TF_NUM_INTRAOP_THREADS",
)
_ENVIRON_MODULES = ("os", "collections.abc", "_collections_abc")  # where the methods of os.environ are
_GPU_DEVICES = ("/dev/nvidia", "/dev/kfd", "/dev/dxg")


def thread_variables(count: int) -> dict[str, str]:
    return dict.fromkeys(_THREAD_VARIABLES, str(count))


def default_threads(workers: int) -> int:
    """An equal share of the cores, or less where the environment already asks for less."""
    asked = [os.environ.get(name, "") for name in _THREAD_VARIABLES[:3]]
    return max(1, min([cpu_count() // workers, *(int(text) for text in asked if text.isdecimal())]))


def limit_threads(count: int) -> None:
    """Limit the thread pools of this process: those already loaded, and those loaded later."""
    os.environ.update(thread_variables(count))
    loaded_thread_pools(len(sys.modules)).limit(limits=count)
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(count)


@functools.lru_cache(maxsize=1)
def loaded_thread_pools(module_count: int) -> Any:
    """Finding them takes milliseconds, so it is repeated only after further imports."""
    import threadpoolctl

    return threadpoolctl.ThreadpoolController()


def reseed() -> None:
    """Gives the global random generators new seeds from the system."""
    if "random" in sys.modules:
        sys.modules["random"].seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()


def distrust_stale_bytecode() -> None:
    """Python misses an edit that keeps a file's size and falls in the same second as the one before."""
    cached_code = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        source = loader.get_filename(name)
        with contextlib.suppress(OSError):
            if not is_library_path(source) and _modified(source) >= _modified(cache_from_source(source)):
                return loader.source_to_code(loader.get_data(source), source)
        return cached_code(loader, name)

    is_library_path(__file__)  # its first call imports, so that must not be inside an import
    SourceFileLoader.get_code = get_code  # type: ignore[assignment]


def _modified(path: str) -> int:
    return os.stat(path).st_mtime_ns


class ImportWatcher:
    """Names the libraries that were imported since it was last called.

    It falls silent once the user's code changes the environment. Libraries read variables such as
    KERAS_BACKEND at import, so one that was preloaded would miss the change.
    """

    def __init__(self) -> None:
        self._known = set(sys.modules)
        self._count = len(sys.modules)
        self._is_silent = False
        self._putenv = os.putenv
        os.putenv = self._watch_putenv

    def _watch_putenv(self, name: Any, value: Any, /) -> None:
        if os.environb.get(os.fsencode(name)) != os.fsencode(value):
            caller = sys._getframe(1)
            while caller.f_back and caller.f_globals.get("__name__") in _ENVIRON_MODULES:
                caller = caller.f_back
            self._is_silent |= not is_library_path(caller.f_code.co_filename)
        self._putenv(name, value)

    def __call__(self) -> list[str] | None:
        if self._is_silent or len(sys.modules) == self._count:
            return None
        modules = sys.modules.copy()
        self._count = len(modules)
        fresh = [name for name in modules if name not in self._known]
        self._known.update(fresh)
        # A namespace package has no file, so its modules decide for themselves.
        return [name for name in fresh if is_library(modules[name]) and not name.endswith("__main__")]


def preload(names: Iterable[str]) -> None:
    for name in names:
        # A task that needs a broken module imports it again, and reports the error in its own traceback.
        with contextlib.suppress(Exception, SystemExit):
            importlib.import_module(name)


def is_safe_to_fork() -> bool:
    """False if an import has started what a forked child cannot use: a thread, MPI or a GPU."""
    if threading.active_count() > 1 or "mpi4py.MPI" in sys.modules:
        return False
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith(_GPU_DEVICES):
                return False
    return True
