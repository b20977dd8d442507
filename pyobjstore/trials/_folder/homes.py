"""Bytes that checkpoints share, such as a frozen backbone. They are saved once, among the objects.

Such a file is named by its content, is written before the first checkpoint that names it, and is removed
after the last. Only the thread that saves checkpoints does either, so none is removed just as it is needed.
"""

from __future__ import annotations

import contextlib
import glob
import os
import re
from collections.abc import Callable
from typing import Any

from pyobjstore import Error, Ref
from pyobjstore._system import lazy
from pyobjstore.trials._folder import layout
from pyobjstore.trials._folder.files import save_object

_NAME = re.compile(r"shared-[0-9a-f]{32}\.pos")


def is_home(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def homes_of(checkpoint_path: str) -> set[str]:
    """The names of the files that a checkpoint needs."""
    return set(map(os.path.basename, lazy.module("pyobjstore.datasets._files").homes_apart(checkpoint_path)))


class Homes:
    def __init__(self, changed: Callable[[str], None]) -> None:
        self._changed = changed
        self._names: dict[tuple[str, int], str] = {}  # by stored object, whose bytes never change
        self._config_files: dict[tuple[str, int], str] = {}
        self._users: dict[str, str] | None = None  # for each file, one checkpoint that names it

    def note_saved(self, ref: Ref[Any], path: str) -> None:
        """A config's value is among the objects already, and stays for good. Its file can serve as a home."""
        with contextlib.suppress(Error):
            if not any(child._is_home for child in ref._children()):  # else the file has a whole copy
                self._config_files[ref._as_home()._key()] = path

    def save_checkpoint(self, ref: Ref[Any], path: str, check: Callable[[], None]) -> None:
        objects = layout.objects_folder(os.path.dirname(path))
        users = self._known_users(objects)

        def save_apart(home: Ref[Any]) -> str:
            if os.path.exists(saved := self._config_files.get(home._key(), "")):
                return os.path.relpath(saved, os.path.dirname(path))
            if (name := self._names.get(home._key())) is None:
                digest = lazy.module("xxhash").xxh3_128_hexdigest(home.frame(shared=True))
                name = self._names[home._key()] = f"shared-{digest}.pos"
            users.setdefault(name, path)
            if not os.path.exists(f"{objects}/{name}"):
                save_object(home, f"{objects}/{name}", check)
                self._changed(f"{objects}/{name}")
            return os.path.relpath(f"{objects}/{name}", os.path.dirname(path))

        save_object(ref, path, check, save_apart)

    def remove_unused(self, trial_folder: str) -> None:
        """If a checkpoint cannot be read, everything stays."""
        objects = layout.objects_folder(trial_folder)
        users = self._known_users(objects)
        unused = {name for name, user in users.items() if not os.path.exists(user)}
        if not unused:
            return
        with contextlib.suppress(OSError, Error):
            others = glob.iglob(f"{glob.escape(os.path.dirname(trial_folder))}/*")
            for folder in (trial_folder, *others):
                for path in (f"{folder}/{file.name}" for file in layout.checkpoint_files(folder)):
                    users |= dict.fromkeys(found := set(filter(is_home, homes_of(path))), path)
                    if not (unused := unused - found):
                        return
            self._names = {key: name for key, name in self._names.items() if name not in unused}
            for name in unused:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(f"{objects}/{name}")
                del users[name]
                self._changed(f"{objects}/{name}")

    def _known_users(self, objects: str) -> dict[str, str]:
        if self._users is None:  # an earlier run may have left files
            self._users = dict.fromkeys(filter(is_home, glob.glob("*", root_dir=objects)), "")
        return self._users
