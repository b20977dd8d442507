"""The stored form of a class that goes by value. script_classes.py has the rules for loading one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pyobjstore._codecs import script_classes
from pyobjstore._system import lazy


def spare_original(cls: type, reduction: Any) -> Any:
    """cloudpickle's reduction of `cls`, changed so that loading it follows those rules."""
    if reduction is NotImplemented or len(reduction) != 6:
        return reduction
    make, arguments, state, _, _, set_state = reduction
    digest_of = lazy.module(f"{__package__}.class_digest").digest_of  # it needs the pickler, which needs this
    snapshot = set_state, state, script_classes.version_of(cls, digest_of)
    return make_class, (make, arguments), snapshot, None, None, set_class_state


def make_class(make: Callable[..., type], arguments: tuple[Any, ...]) -> type:
    return script_classes.find_or_make(make, arguments)


def set_class_state(cls: type, snapshot: tuple[Any, ...]) -> None:
    """`snapshot` is (set_state, state, version), and a shared function's has True after these."""
    if len(snapshot) == 2:  # stored by 0.1.0, with neither make_class nor a version
        script_classes.note_copy(cls)
        snapshot = (*snapshot, 0)
    script_classes.update(cls, *snapshot)
