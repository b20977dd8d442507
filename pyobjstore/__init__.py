"""A shared-memory object store with no daemon: put a value once, and get it in any process."""

import sys

if sys.platform != "linux":
    raise ImportError(
        f"pyobjstore runs on Linux only, and this is {sys.platform}. Use a Linux container or WSL 2."
    )

from typing import TYPE_CHECKING

from pyobjstore import _job, _lazy, limits
from pyobjstore._api import (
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
from pyobjstore._draft import Draft, FrameDraft
from pyobjstore._info import ObjectInfo, Stats, StoreInfo
from pyobjstore._ref import Ref
from pyobjstore._store import Store
from pyobjstore.errors import (
    BuildError,
    Error,
    InvalidArgumentError,
    NameTakenError,
    ObjectNotFoundError,
    ResourceError,
    SerializationError,
    StoreError,
    StoreFullError,
    WaitTimeoutError,
    WorkerDiedError,
)

if TYPE_CHECKING:
    from pyobjstore._codecs import Pickler, Serialized, describe, deserialize, register_type, serialize
    from pyobjstore._share import SharedFunction, share
    from pyobjstore.collective import Group
    from pyobjstore.datasets import Explanation, PackedList, SharedArray, explain, load, save
    from pyobjstore.executor import Executor
    from pyobjstore.registry import Registry, RegistryError
    from pyobjstore.remote import serve
    from pyobjstore.workers import RemoteError

__version__ = "0.1.0"

# Imported on first use, which keeps `import pyobjstore` quick.
_LAZY = {
    **dict.fromkeys(
        ["Pickler", "Serialized", "describe", "deserialize", "register_type", "serialize"], "_codecs"
    ),
    **dict.fromkeys(["Explanation", "PackedList", "SharedArray", "explain", "load", "save"], "datasets"),
    "Executor": "executor",
    "Group": "collective",
    **dict.fromkeys(["Registry", "RegistryError"], "registry"),
    "RemoteError": "workers",
    "serve": "remote",
    **dict.fromkeys(["SharedFunction", "share"], "_share"),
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
    "Ref",
    "Registry",
    "RegistryError",
    "RemoteError",
    "ResourceError",
    "SerializationError",
    "Serialized",
    "SharedArray",
    "SharedFunction",
    "Stats",
    "Store",
    "StoreError",
    "StoreFullError",
    "StoreInfo",
    "WaitTimeoutError",
    "WorkerDiedError",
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
    __getattr__ = _lazy.exporter(globals(), _LAZY)


def __dir__() -> list[str]:
    return __all__


# The job begins with its first import, so that this process keeps its workers' results alive.
_job.anchor()
