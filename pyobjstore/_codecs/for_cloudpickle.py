"""All that is used of cloudpickle's private names.

Its table of class keys is shared, so that a class which comes both through the store and through joblib or
Dask is one class.
"""

from __future__ import annotations

from cloudpickle import cloudpickle as _inside

BUILTIN_TYPES = {*_inside._BUILTIN_TYPE_NAMES, type(None), type(...), type(NotImplemented)}
"""Types that pickle cannot find by name, and cloudpickle can."""


def key_of(cls: type) -> str:
    key: str = _inside._get_or_create_tracker_id(cls)
    return key


def known_key(cls: type) -> str | None:
    key: str | None = _inside._DYNAMIC_CLASS_TRACKER_BY_CLASS.get(cls)
    return key


def track(cls: type, key: str) -> type:
    tracked: type = _inside._lookup_class_or_track(key, cls)
    return tracked


def forget_classes() -> None:
    _inside._DYNAMIC_CLASS_TRACKER_BY_ID.clear()
    _inside._DYNAMIC_CLASS_TRACKER_BY_CLASS.clear()


def class_with(key: str) -> type | None:
    cls: type | None = _inside._DYNAMIC_CLASS_TRACKER_BY_ID.get(key)
    return cls


def give_key(cls: type, key: str) -> None:
    """A class that has a key already answers to both."""
    _inside._DYNAMIC_CLASS_TRACKER_BY_ID[key] = cls
    _inside._DYNAMIC_CLASS_TRACKER_BY_CLASS.setdefault(cls, key)
