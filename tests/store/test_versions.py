"""Which versions of get_or_put count as one."""

import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
from pathlib import Path

import numpy as np
import pytest

import pyobjstore
from pyobjstore._store import versions
from tests.support import run_script


class Secret(str):
    def __repr__(self):
        return "***"


class Quantity(float):
    __slots__ = ()

    def __new__(cls, value, unit):
        self = super().__new__(cls, value)
        self.unit = unit
        return self


class Length(Quantity):
    pass


class Weight(Quantity):
    __slots__ = ("unit",)


def different_versions():
    """New objects on each call."""
    record, named = dataclasses.make_dataclass, collections.namedtuple
    noon = datetime.datetime(2027, 1, 1, 12)
    return [
        *(None, 0, 1, True, 1.0, 1j, "1", b"1", "None", Path("1"), decimal.Decimal(1), fractions.Fraction(1)),
        *([1], (1,), {1}, {1: None}, [[1]], [(1, None)], [], (), {}, set()),
        *(record("Blur", ["amount"])(1), record("Noise", ["amount"])(1), record("Blur", ["radius"])(1)),
        *(record("Blur", ["amount"])(2), record("Blur", ["amount"]), record("Noise", ["amount"])),
        *(named("Blur", "amount")(1), named("Noise", "amount")(1), named("Blur", "radius")(1)),
        *(enum.Enum("A", "X Y").X, enum.Enum("A", "X Y").Y, enum.Enum("B", "X").X, enum.Enum("A", "Y X").X),
        *(enum.IntEnum("C", "X").X, enum.IntFlag("D", "X Y")(3), enum.Enum("E", {"X": "1"}, type=str).X),
        *(Secret("1"), Secret("2"), Length(1, "m"), Length(1, "ft"), Weight(1, "kg"), Weight(1, "lb")),
        *(collections.OrderedDict(a=1, b=2), collections.OrderedDict(b=2, a=1), {"a": 1, "b": 2}),
        *(collections.Counter(a=1, b=2), type("Steps", (list,), {})([1])),
        *(np.timedelta64(1, "ns"), np.timedelta64(1, "Y"), np.timedelta64(1, "M"), np.datetime64(1, "ns")),
        *(np.datetime64("2027"), np.datetime64("2027-01-01"), np.float32(0.1), 0.1, np.longdouble(2)),
        *(np.ones((), [("a", "i4")])[()], np.ones((), [("b", "i4")])[()]),
        *(noon, noon.date(), noon.time(), noon.replace(tzinfo=datetime.timezone.utc), noon.isoformat()),
    ]


def test_different_versions_never_count_as_one(store):
    for wrap in (lambda version: version, lambda version: {"step": [version]}):
        numbers = [versions.number_of(wrap(version)) for version in different_versions()]
        assert len(set(numbers)) == len(numbers)
    for index, (first, again) in enumerate(zip(different_versions(), different_versions(), strict=True)):
        assert store.get_or_put("x", lambda index=index: index, first).get() == index
        assert store.get_or_put("x", pytest.fail, again).get() == index


def test_equal_versions_count_as_one():
    for first, second in [
        (np.int32(1), 1),
        ((np.float64(0.5), np.str_("a")), (0.5, "a")),
        ({"a": 1, "b": {8, 0}}, {"b": frozenset([0, 8]), "a": 1}),
    ]:
        assert versions.number_of(first) == versions.number_of(second)


def test_a_scripts_class_is_the_same_version_in_its_spawned_worker():
    run_script("""
        import dataclasses, multiprocessing, os, pyobjstore

        @dataclasses.dataclass
        class Blur:
            axes: set

        def loader():
            return pyobjstore.get_or_put("x", os.getpid, Blur({"x", "y", "z"})).get()

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                assert loader() == pool.apply(loader)
    """)


# The numbers are those that the release before 0.2 gave.
@pytest.mark.parametrize(
    ("version", "number"),
    [
        ("2027-01", 1176036618127679547),
        ([1, 2.5, None, b"x"], 13586642796315416613),
        ({"a": (Path("x"), np.int64(3)), "b": {True}}, 10154380360790624017),
        (datetime.date(2027, 1, 1), 17997806862449420933),
    ],
)
def test_a_plain_version_finds_what_an_earlier_release_stored(store, version, number):
    store._put_version("stored", "x", number)
    assert store.get_or_put("x", pytest.fail, version).get() == "stored"
    assert store.get_or_put("x", lambda: "loaded", [version]).get() == "loaded"


def test_the_number_of_a_version_stays_what_stores_hold():
    assert versions.number_of({"a": [1, (2.5, Path("x"))], "b": {None}}) == 11725495765761556426


def test_what_cannot_be_told_apart_is_refused(store):
    cycle = []
    cycle.append(cycle)
    for version, message in [(cycle, "contain itself"), (Length(1, object()), "cannot be a version")]:
        with pytest.raises(pyobjstore.InvalidArgumentError, match=message):
            store.get_or_put("x", int, version)
