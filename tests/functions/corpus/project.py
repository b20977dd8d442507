"""One of the script's own modules."""

import functools
import random

import numpy as np

MISSING = object()
REGISTERED = {}
TABLE = np.zeros((2, 3))
ROW = TABLE[1]
_calls = 0


def is_missing(value):
    return value is MISSING


class Sampler:
    def __init__(self):
        self.draw = random.random


class Format:
    def __init_subclass__(cls, *, extension):
        cls.extension = extension


class Registered:
    name = "base"

    def __init_subclass__(cls):
        REGISTERED[cls.name] = cls


def counted(function):
    @functools.wraps(function)
    def wrapper(*args):
        global _calls
        _calls += 1
        return function(*args)

    return wrapper


def calls():
    return _calls


class Api:
    @classmethod
    def describe(cls): ...

    def scaled(self): ...


class Stop:
    __slots__ = ("next", "place")

    def __init__(self, place):
        self.place = place

    def __hash__(self):
        return hash(self.place)
