"""Large checkpoints that a cluster's nodes write straight to sync_to, so that they never reach the driver.

The driver gets a *pointer* in place of each. That is a small checkpoint like any other, which is saved,
mirrored, inherited and resumed from, and whose value is loaded from the upload when it is unpickled.
"""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
import secrets
import urllib.parse
import weakref
from typing import Any, NamedTuple

import pyobjstore
from pyobjstore import Error, InvalidArgumentError, Ref, StoreFullError
from pyobjstore.errors import ExperimentError
from pyobjstore.trials._folder import layout

_NAME = re.compile(r"upload-[0-9a-f]{16}-[0-9a-f]{16}\.pos")  # the run's id, then its own
_POINTER_BYTES_MAX = 16 << 10


class Destination(NamedTuple):
    """What a node needs in order to upload."""

    location: str  # sync_to, as an absolute path or a URI
    run: str  # a random id
    nbytes_min: int

    def upload(self, checkpoint: Ref[Any]) -> tuple[str, Ref[Any]]:
        """Gives the upload's name, and its pointer."""
        filesystem, folder = _open(self.location)
        # The same path may well be another disk on this node, where the checkpoint would be lost.
        if not filesystem.get_file_info(f"{folder}/{self.run}").is_file:
            raise ExperimentError("it does not see the driver's files there")
        name = f"upload-{self.run}-{secrets.token_hex(8)}.pos"
        with filesystem.open_output_stream(f"{folder}/{name}", compression=None) as stream:
            pyobjstore.save(checkpoint, stream)
        return name, pyobjstore.put(_Pointer(self.location, name))


class _Pointer:
    def __init__(self, location: str, name: str) -> None:
        self._arguments = location, name

    def __reduce__(self) -> tuple[Any, ...]:
        return download, self._arguments


def download(location: str, name: str) -> Any:
    """Stored checkpoints name this function."""
    try:
        filesystem, folder = _open(location)
        with filesystem.open_input_stream(f"{folder}/{name}", compression=None) as stream:
            checkpoint = pyobjstore.load(stream)
    except StoreFullError:
        raise
    except (OSError, Error) as error:
        raise ExperimentError(
            f"Cannot read a checkpoint that was uploaded to {location} as {layout.UPLOADS}/{name}: {error}"
        ) from None
    return checkpoint.get()


class Uploads:
    """The driver's side. The mirror's thread opens the folder to nodes, and clears out what is not needed."""

    def __init__(self, sync_to: Any, directory: str, nbytes_min: int) -> None:
        self.destination = Destination(_location_of(sync_to), secrets.token_hex(8), nbytes_min)
        self._directory = directory
        self._pointers: dict[str, weakref.ref[Ref[Any]]] = {}  # of this run's uploads, by name

    def add(self, name: str, pointer: Ref[Any]) -> None:
        self._pointers[name] = weakref.ref(pointer)

    def unneeded(self, filesystem: Any, folder: str, *, is_last: bool) -> list[str]:
        """Lets nodes upload until the last call. Gives the files to delete once the mirror is up to date."""
        import pyarrow.fs

        listing = filesystem.get_file_info(pyarrow.fs.FileSelector(folder, allow_not_found=True))
        names, run = {info.base_name for info in listing}, self.destination.run
        if run not in names and not is_last:
            filesystem.create_dir(folder)
            filesystem.open_output_stream(f"{folder}/{run}").close()
        # Memory comes first: a pointer leaves it only once it is on disk, if it is to be saved at all.
        unneeded = {name for name in names if _NAME.fullmatch(name) and self._is_let_go(name, is_last)}
        if unneeded:
            unneeded -= self._named_on_disk()
        return [f"{folder}/{name}" for name in unneeded | (names & {run} if is_last else set())]

    def _is_let_go(self, name: str, is_last: bool) -> bool:
        if name in self._pointers:
            return self._pointers[name]() is None
        # An unknown upload of this run may belong to a report that is still on its way.
        return is_last or self.destination.run not in name

    def _named_on_disk(self) -> set[str]:
        found = set()
        for folder, _, files in os.walk(f"{self._directory}/{layout.TRIALS}", onerror=_raise):
            for path in (f"{folder}/{file}" for file in files if layout.is_checkpoint(file)):
                with contextlib.suppress(FileNotFoundError), open(path, "rb") as stream:
                    found.update(_NAME.findall(stream.read(_POINTER_BYTES_MAX).decode("latin-1")))
        return found


def _raise(error: OSError) -> None:
    raise error


def _location_of(sync_to: Any) -> str:
    if isinstance(sync_to, str) and "://" in sync_to:
        if urllib.parse.urlsplit(sync_to).password is None:
            return sync_to
    elif isinstance(sync_to, str | os.PathLike):
        return os.path.abspath(os.path.expanduser(sync_to))
    raise InvalidArgumentError(
        "With 'upload_from', sync_to must be a path, or a URI without a password, since checkpoint files "
        "name it. Each machine takes its credentials from its environment."
    )


def _open(location: str) -> tuple[Any, str]:
    """The file system, and the folder of the uploads in it."""
    import pyarrow.fs

    filesystem, root = pyarrow.fs.FileSystem.from_uri(location)
    return filesystem, posixpath.join(root, layout.UPLOADS)
