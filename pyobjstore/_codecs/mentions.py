"""The names that a function's bytecode mentions."""

from __future__ import annotations

import dis
import functools
import re
from types import CodeType
from typing import NamedTuple


class Mentions(NamedTuple):
    names: set[str]  # all that could name an attribute, strings included
    globals: list[str]
    assigned: set[str]  # globals and attributes
    imports: list[str]  # by statements inside it. A relative one begins with dots
    marked: list[str]  # as @name in a string


@functools.lru_cache(maxsize=1024)
def mentions_in(code: CodeType) -> Mentions:
    """Those of its nested functions and classes too. The result is shared, so leave it as it is."""
    strings = [text for text in code.co_consts if isinstance(text, str)]
    found = Mentions({*code.co_names, *strings}, [], set(), [], re.findall(r"@(\w+)", " ".join(strings)))
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for index, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            level = steps[index - 2].argval  # then come the names to take from it
            found.imports.append("." * level + step.argval)
        elif step.opname.endswith("_GLOBAL") or step.opname in ("LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            found.globals.append(step.argval)
        if step.opname in ("STORE_GLOBAL", "STORE_ATTR"):
            found.assigned.add(step.argval)
    for inner in (mentions_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)):
        found.names.update(inner.names)
        found.globals.extend(inner.globals)
        found.assigned.update(inner.assigned)
        found.imports.extend(inner.imports)
        found.marked.extend(inner.marked)
    found.globals[:] = dict.fromkeys(found.globals)
    return found
