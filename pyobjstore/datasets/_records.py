"""Which records a saved file has: each object once, after those that it refers to or borrows from."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import pyobjstore
from pyobjstore._codecs import pieces
from pyobjstore.errors import ObjectNotFoundError

AnyRef: TypeAlias = "pyobjstore.Ref[Any]"
# Saves a home in a file of its own, and returns its path from the folder of the file that borrows from it.
SaveApart: TypeAlias = "Callable[[AnyRef], str]"

IMMUTABLE, MUTABLE, ELSEWHERE = range(3)
BORROWS = 1 << 63  # in a child's position
_ZEROS = memoryview(bytes(1 << 20))


class Record(NamedTuple):
    kind: int
    children: list[int]
    content: Callable[[], list[memoryview]]  # a function, so that only one record is kept in memory at a time


def records_of(root: AnyRef, save_apart: SaveApart | None) -> list[Record]:
    """Objects are written whole, unless that would write some bytes twice."""
    children = _family(root)
    objects = {_key(ref): ref for ref in children}
    homes = [child for found in children.values() for child in found if child._is_home]
    apart = set(filter(_has_other_users, homes)) if save_apart else set()
    is_whole = not apart and len(set(homes)) == len(homes) and objects.keys().isdisjoint(map(_key, homes))
    if is_whole:
        children = {ref: [child for child in found if not child._is_home] for ref, found in children.items()}

    def source_of(child: AnyRef) -> AnyRef:
        return objects.get(_key(child), child)

    order = _children_first(root, lambda ref: list(map(source_of, children.get(ref, ()))))
    positions = {ref: position for position, ref in enumerate(order)}
    used = _used_ranges(children)

    def record_of(ref: AnyRef) -> Record:
        if ref in children:
            named = [positions[source_of(child)] | BORROWS * child._is_home for child in children[ref]]
            return Record(
                MUTABLE if ref.mutable else IMMUTABLE,
                named,
                lambda: ref._frame_buffers(True) if is_whole else [ref._stored(shared=True)],
            )
        if save_apart and ref in apart:
            return Record(ELSEWHERE, [], lambda: [memoryview(os.fsencode(save_apart(ref)))])
        return Record(IMMUTABLE, [], lambda: list(_only(used[ref], ref._stored(shared=True))))

    return list(map(record_of, order))


def _key(ref: AnyRef) -> tuple[str, int]:
    """The same for an object and for its bytes."""
    return ref._key()[0], ref._id & ~pieces.HOME_BIT


def _has_other_users(home: AnyRef) -> bool:
    info = home._describe()
    return bool(info.parents > 1 or not info.is_ended or info.viewers)


def _family(root: AnyRef) -> dict[AnyRef, list[AnyRef]]:
    """The objects that the root leads to through Refs, each with its Refs and homes."""
    children, pending = {}, [root]
    while pending:
        if (ref := pending.pop()) not in children:
            if ref is not root and not ref.exists():
                raise ObjectNotFoundError(f"cannot save {root!r}: it refers to {ref!r}, which was deleted")
            children[ref] = ref._children()
            pending += (child for child in children[ref] if not child._is_home)
    return children


def _children_first(root: AnyRef, children_of: Callable[[AnyRef], list[AnyRef]]) -> dict[AnyRef, None]:
    """No recursion: chains can be long."""
    order: dict[AnyRef, None] = {}
    stack = [(root, False)]
    while stack:
        ref, is_due = stack.pop()
        if is_due:
            order[ref] = None
        elif ref not in order:
            stack.append((ref, True))
            stack.extend((child, False) for child in reversed(children_of(ref)))
    return order


def _used_ranges(children: dict[AnyRef, list[AnyRef]]) -> dict[AnyRef, list[tuple[int, int]]]:
    used = defaultdict(list)
    for ref, found in children.items():
        if homes := [child for child in found if child._is_home]:
            for home, offset, nbytes in pieces.unpack_list(ref._stored(shared=True)):
                if home:
                    used[homes[home - 1]].append((offset, offset + nbytes))
    return used


def _only(ranges: list[tuple[int, int]], home: memoryview) -> Iterator[memoryview]:
    """The home up to its last borrowed byte, with zeros for the others, which nobody asked to save."""
    done = 0
    for start, end in sorted(ranges):
        yield from (_ZEROS[: start - at] for at in range(done, start, len(_ZEROS)))
        yield home[max(start, done) : end]
        done = max(done, end)
