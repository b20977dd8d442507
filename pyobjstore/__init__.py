"""A shared-memory object store with no daemon: put a value once, and get it in any process."""

import sys

if sys.platform != "linux":
    raise ImportError(
        f"pyobjstore runs on Linux only, and this is {sys.platform}. Use a Linux container or WSL 2."
    )

from typing import TYPE_CHECKING

from pyobjstore import _carriers, _old_names, limits
from pyobjstore._discovery import job as _job
from pyobjstore._store import ref as _ref_module
from pyobjstore._store.allocating import allocating
from pyobjstore._store.api import (
    c_library,
    check,
    create,
    delete,
    find,
    get,
    get_include,
    get_or_put,
    job_store,
    names,
    put,
    stats,
    stores,
    trim,
    wait,
)
from pyobjstore._store.draft import Draft, FrameDraft
from pyobjstore._store.info import ObjectInfo, Stats, StoreInfo
from pyobjstore._store.ref import Ref
from pyobjstore._store.store import Store
from pyobjstore._system import lazy
from pyobjstore.errors import (
    BuildError,
    Error,
    InvalidArgumentError,
    NameTakenError,
    ObjectNotFoundError,
    RegistryError,
    RemoteError,
    ResourceError,
    SerializationError,
    StoreError,
    StoreFullError,
    WaitTimeoutError,
    WorkerDiedError,
)

if TYPE_CHECKING:
    from pyobjstore._codecs.pickler import Pickler, register_type
    from pyobjstore._codecs.reader import describe, deserialize
    from pyobjstore._codecs.serialized import Serialized, serialize
    from pyobjstore._store.queue import Queue, ShutDown
    from pyobjstore._tasks.executor import Executor
    from pyobjstore._tasks.share import SharedFunction, share
    from pyobjstore.collective import Group
    from pyobjstore.datasets import Explanation, PackedList, SharedArray, explain, load, save
    from pyobjstore.registry import Registry
    from pyobjstore.remote import serve

__version__ = "0.2.0"

# Imported on first use, which keeps `import pyobjstore` quick.
_LAZY = {
    **dict.fromkeys(["Pickler", "register_type"], "_codecs.pickler"),
    **dict.fromkeys(["describe", "deserialize"], "_codecs.reader"),
    **dict.fromkeys(["Serialized", "serialize"], "_codecs.serialized"),
    **dict.fromkeys(["Explanation", "PackedList", "SharedArray", "explain", "load", "save"], "datasets"),
    **dict.fromkeys(["Queue", "ShutDown"], "_store.queue"),
    "Executor": "_tasks.executor",
    "Group": "collective",
    "Registry": "registry",
    "serve": "remote",
    **dict.fromkeys(["SharedFunction", "share"], "_tasks.share"),
}

__all__ = [
    "BuildError",
    "Draft",
    "Error",
    "Executor",
    "Explanation",
    "FrameDraft",
    "Group",
    "InvalidArgumentError",
    "NameTakenError",
    "ObjectInfo",
    "ObjectNotFoundError",
    "PackedList",
    "Pickler",
    "Queue",
    "Ref",
    "Registry",
    "RegistryError",
    "RemoteError",
    "ResourceError",
    "SerializationError",
    "Serialized",
    "SharedArray",
    "SharedFunction",
    "ShutDown",
    "Stats",
    "Store",
    "StoreError",
    "StoreFullError",
    "StoreInfo",
    "WaitTimeoutError",
    "WorkerDiedError",
    "allocating",
    "c_library",
    "check",
    "create",
    "delete",
    "describe",
    "deserialize",
    "explain",
    "find",
    "get",
    "get_include",
    "get_or_put",
    "job_store",
    "limits",
    "load",
    "names",
    "put",
    "register_type",
    "save",
    "serialize",
    "serve",
    "share",
    "stats",
    "stores",
    "trim",
    "wait",
]

if not TYPE_CHECKING:
    __getattr__ = lazy.exporter(globals(), _LAZY)


def __dir__() -> list[str]:
    return __all__


_old_names.install()
_carriers.install()
# The store knows nothing of the network code, which lies above it and is loaded only when it is needed.
_ref_module.reach_other_machines_with(lambda: lazy.module("pyobjstore.remote"))
# The job begins with its first import, so that this process keeps its workers' results alive.
_job.anchor()
