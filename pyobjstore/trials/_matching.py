"""Which of a resumed run's configs are recorded already.

Pickles of equal values differ between processes, and two arrays cannot be compared with ==. So both configs
are loaded here in the same way, and then reduced to keys.
"""

from __future__ import annotations

import functools
import inspect
import json
import numbers
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any

import xxhash

import pyobjstore
from pyobjstore import Ref
from pyobjstore.trials._configs import ConfigPacker, as_value, is_plain, recorded_config, summary_of
from pyobjstore.trials._folder import layout
from pyobjstore.trials._trial import Trial


class Matcher:
    """Each recorded trial stands for one config, so a config that is given twice runs twice."""

    def __init__(self, recorded: list[Trial]) -> None:
        self._packer = ConfigPacker()
        self._left: Counter[Hashable] = Counter()
        self.unmatched = len(recorded)
        for trial in recorded:
            first = trial._config_events[0]  # a member of a population may have inherited others since
            try:
                key = _key(as_value(recorded_config(first, layout.objects_folder(trial.folder))))
            except Exception:  # its files or classes are gone, so only its description is left
                key = json.dumps(first["config"])
            self._left[key] += 1

    def take(self, config: dict[str, Any]) -> bool:
        """Whether a recorded trial that no earlier config has taken has this value."""
        if not self.unmatched:
            return False
        loaded = config if is_plain(config) else self._packer.pack(config).unpacked()
        for key in (_key(loaded), json.dumps(summary_of(config))):
            if self._left[key]:
                self._left[key] -= 1
                self.unmatched -= 1
                return True
        return False


def _key(value: Any, functions: tuple[Any, ...] = ()) -> Hashable:
    """`functions` are those whose closures led here."""
    key = functools.partial(_key, functions=functions)
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, bool):
        return bool, value
    if isinstance(value, numbers.Real):  # 1 and 1.0 differ, as max_features does in scikit-learn
        return (int, int(value)) if isinstance(value, numbers.Integral) else (float, repr(float(value)))
    if isinstance(value, Ref):
        return key(value.get())
    if isinstance(value, Mapping):
        return dict, frozenset((key(name), key(item)) for name, item in value.items())
    if isinstance(value, list | tuple):
        return type(value).__name__, tuple(map(key, value))
    if isinstance(value, set | frozenset):
        return set, frozenset(map(key, value))
    if isinstance(value, functools.partial):
        return functools.partial, key((value.func, value.args, value.keywords))
    if inspect.isclass(value) or any(value is outer for outer in functions):
        return type, value.__module__, value.__qualname__
    if inspect.isfunction(value):  # an edit to its body makes no new config, unless it has no name
        code = value.__code__
        constants = [constant for constant in code.co_consts if not inspect.iscode(constant)]
        body = (code.co_code, code.co_names, constants) if value.__name__ == "<lambda>" else None
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        parts = (body, captured, value.__defaults__)
        return value.__module__, value.__qualname__, _key(parts, (*functions, value))
    serialized = pyobjstore.serialize(value)
    return xxhash.xxh3_128_digest(serialized.tobytes()), key(serialized.refs)
