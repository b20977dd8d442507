"""Objects that several values of a config share, as an optimizer shares its model's weights.

A config is a tree: its short dicts, lists and tuples are branches, and all other objects are leaves. Each
leaf is stored by itself, so that a large one is stored once for all configs. That would give each leaf its
own copy of what they share, so such leaves are stored together.
"""

from __future__ import annotations

import enum
import gc
import logging
import operator
import types
from collections import deque
from collections.abc import Callable
from typing import Any

from pyobjstore import Ref
from pyobjstore.trials._values import ATOMS

SHORT = 256  # a longer container is a leaf
# Pickle only names these, so they are shared however they are stored.
_NAMED = (
    type,
    types.ModuleType,
    types.FunctionType,
    types.BuiltinFunctionType,
    enum.Enum,
    logging.Logger,
    Ref,
)


class _Link:
    """Unpickles as `container[index]`."""

    def __init__(self, container: Any, index: int) -> None:
        self._arguments = (container, index)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, self._arguments


def is_branch(value: Any) -> bool:
    return type(value) in (dict, list, tuple) and len(value) <= SHORT


def is_link(value: Any) -> bool:
    return type(value) is _Link or value is operator.getitem


def keep_aliases(config: dict[str, Any]) -> Any:
    """What to pickle: the config, in which leaves that belong together are links into one new leaf."""
    leaves: list[Any] = []
    _map_leaves(config, leaves.append)
    links = {}
    for group in _groups(leaves) if len(leaves) > 1 else ():
        # In a deque the group is stored as one leaf. Pickle loads a leaf anew wherever it is named, but
        # remembers a link, so all members go through this one link and come from one copy.
        together = _Link([deque(group)], 0)
        links.update({id(leaf): _Link(together, index) for index, leaf in enumerate(group)})
    return _map_leaves(config, lambda leaf: links.get(id(leaf), leaf)) if links else config


def _map_leaves(value: Any, convert: Callable[[Any], Any]) -> Any:
    if not is_branch(value):
        return value if type(value) in ATOMS else convert(value)
    if type(value) is dict:
        return {key: _map_leaves(item, convert) for key, item in value.items()}
    return type(value)([_map_leaves(item, convert) for item in value])


def _groups(leaves: list[Any]) -> list[list[Any]]:
    """The sets of two or more leaves that share something."""
    groups: list[tuple[list[Any], set[int]]] = []
    taken: set[int] = set()
    for leaf in leaves:
        members, parts = [leaf], _changeable_parts(leaf)
        if not taken.isdisjoint(parts):
            for other in [group for group in groups if not group[1].isdisjoint(parts)]:
                members[:0] = other[0]
                parts |= other[1]
                groups = [group for group in groups if group is not other]
        taken |= parts
        groups.append((members, parts))
    return [members for members, _ in groups if len(members) > 1]


def _changeable_parts(leaf: Any) -> set[int]:
    """The ids of the mutable objects that a leaf reaches. An array, tensor or table counts as one."""
    seen, changeable, unvisited = set(), set(), [leaf]
    while unvisited:
        part = unvisited.pop()
        kind = type(part)
        if id(part) in seen or issubclass(kind, _NAMED):
            continue
        seen.add(id(part))
        if kind.__hash__ is None or kind.__dictoffset__:
            changeable.add(id(part))
        if not hasattr(kind, "shape"):
            unvisited += [inner for inner in gc.get_referents(part) if type(inner) not in ATOMS]
    return changeable
