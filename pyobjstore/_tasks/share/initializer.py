"""Finds out which variables a worker's initializer sets, so that no task's copy of them replaces them."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from pyobjstore import Error, serialize
from pyobjstore._codecs import script
from pyobjstore._codecs.functions import DEFINITIONS, is_filled
from pyobjstore._codecs.plain import ATOMS
from pyobjstore._tasks.share import captured
from pyobjstore._tasks.share.captured import ABSENT, Place, read
from pyobjstore._tasks.share.search import Search


@contextlib.contextmanager
def watching(initializer: Any) -> Iterator[None]:
    """Call the initializer in this block."""
    before = {place: (read(place), _digest(read(place))) for place in _places(initializer, Search())}
    yield
    search, main = Search(), sys.modules["__main__"]
    for place in _places(initializer, search):
        (owner, name), value = place, read(place)
        if value is ABSENT:
            continue
        if place in before:
            is_set = value is not before[place][0] or _digest(value) != before[place][1]
        else:  # in a module that the initializer imported, any container may have been filled
            is_set = owner is main or not isinstance(value, (*ATOMS, *DEFINITIONS))
        if is_set or (name in search.assigned and not isinstance(value, DEFINITIONS)):
            captured.initialized.add(place)
            if isinstance(owner, ModuleType):
                script.initialized.setdefault("__main__" if owner is main else owner.__name__, set()).add(
                    name
                )


def _places(initializer: Any, search: Search) -> list[Place]:
    main = sys.modules["__main__"]
    search.meet_callable(initializer)
    return [*search.new_places(), *((main, name) for name in vars(main) if not name.startswith("__"))]


def _digest(value: Any) -> bytes | None:
    """Tells whether the value was changed in place."""
    if isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or () if is_filled(cell)]
        value = [each for each in (*vars(value).values(), *cells) if not isinstance(each, DEFINITIONS)]
    if not isinstance(value, (*DEFINITIONS, Iterator)):
        with contextlib.suppress(Error):
            return serialize(value).digest()
    return None
