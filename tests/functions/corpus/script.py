"""A script of everyday Python. `script.py ROUTE SEED` prints what each case gives by that route, as JSON.

A case is a function of a number, with any further arguments in its `extras`. It changes no global for good,
so its result depends on nothing but its arguments.
"""

import abc
import collections
import contextlib
import ctypes
import dataclasses
import datetime
import enum
import functools
import multiprocessing
import os
import pickle
import random
import sys
import typing
import xml.dom.minidom
from random import randint

import numpy as np
import project
import pyarrow as pa
from numpy.random import permutation
from project import MISSING
from routes import CASES, case, main

SCALE = 3
UNSET = object()
UserId = typing.NewType("UserId", int)
P = typing.ParamSpec("P")
T = typing.TypeVar("T")


@case()
def seeds_are_obeyed(n):
    random.seed(n)
    np.random.seed(n)
    return randint(0, 10**9), permutation(9)[:8].tolist()


@case(lambda: [random.random, np.random.rand, project.Sampler()], beyond_standard=True)
def generators_in_arguments_are_the_processs_own(n, draw, draw_array, sampler):
    random.seed(n)
    np.random.seed(n)
    return draw(), draw_array(), sampler.draw()


@case(lambda: [pa.table({"x": range(50)}).to_reader(7), iter([1, 2, 3])], beyond_standard=True)
def streams_and_iterators_arrive_whole(n, stream, iterator):
    table = stream.read_all() if hasattr(stream, "read_all") else stream
    return table.num_rows + n, list(iterator)


@case(lambda: [UNSET, MISSING])
def sentinels_keep_their_identity(n, unset, missing, default=UNSET):
    return default is UNSET, project.is_missing(MISSING), NOTHING is Box.empty, n


class Nothing:
    def __reduce__(self):
        return "NOTHING"


NOTHING = Nothing()


@dataclasses.dataclass(frozen=True, slots=True)
class Point:
    x: int
    y: int = 0
    tags: tuple = dataclasses.field(default_factory=tuple, compare=False)

    def label(self):
        return LABELS.get(self, "none")


LABELS = {Point(0): "origin"}


class Box(typing.Generic[T]):
    __slots__ = ("__hidden", "item")
    empty = NOTHING

    def __init__(self, item):
        self.item = self.__hidden = item

    def hidden(self):
        return self.__hidden


@case(lambda: [Point(0), Box(2)])
def slots_and_fields(n, point, box):
    fields = [(each.name, each.default is dataclasses.MISSING) for each in dataclasses.fields(point)]
    moved = dataclasses.replace(point, x=n)
    return fields, point.label(), dataclasses.astuple(moved), hasattr(box, "__dict__"), box.hidden()


class Size(enum.Enum):
    SMALL = TINY = (64, 2)
    LARGE = (512, 8)

    def __init__(self, width, depth):
        self.width, self.depth = width, depth

    @property
    def area(self):
        return self.width * self.depth * SCALE


class Code(int, enum.Enum):
    def __new__(cls, number, text):
        member = int.__new__(cls, number)
        member._value_, member.text = number, text
        return member

    OK = 200, "fine"

    @classmethod
    def _missing_(cls, value):
        return cls.OK


class Name(str, enum.Enum):
    ADAM = "adam"


class Day(datetime.date, enum.Enum):
    FIRST = 2020, 1, 1


class Shape(tuple, enum.Enum):
    SQUARE = 2, 2


class Mode(enum.Flag):
    READ = enum.auto()
    WRITE = enum.auto()
    BOTH = READ | WRITE


class Bits(enum.IntFlag):
    A, B, C = 1, 2, 4


@case(lambda: [Size.TINY, Mode.BOTH, Bits.A | Bits.C])
def enums(n, size, mode, bits):
    sizes = size is Size.SMALL is Size((64, 2)), size.area, list(Size.__members__), len(Size)
    flags = Mode.READ in mode, ~Mode.READ is Mode.WRITE, bits == 5, (bits & Bits.C).name
    return sizes, flags, Code(n).text, Code.OK + 1, Name.ADAM.upper(), Day.FIRST.year, list(Shape.SQUARE)


class Plugin(abc.ABC):
    known: typing.ClassVar = []

    def __init_subclass__(cls, *, label):
        cls.label = label
        Plugin.known.append(label)

    @abc.abstractmethod
    def read(self): ...


class Csv(Plugin, label="csv"):
    def read(self):
        return super().read() or self.label


class Counting(type):
    made = 0

    def __new__(cls, name, bases, body, *, unit):
        Counting.made += 1
        return super().__new__(cls, name, bases, body | {"unit": unit + body["suffix"]})


class Metres(metaclass=Counting, unit="m"):
    suffix = "!"


class Json(project.Format, extension="json"):
    pass


class Layer(project.Registered):
    name = "layer"


@case(lambda: [Csv()])
def class_keywords_and_hooks(n, plugin):
    hooks = Plugin.known, Counting.made, project.REGISTERED["layer"] is Layer
    return plugin.read(), hooks, Metres.unit, Json.extension, sorted(Plugin.__abstractmethods__), n


class Pair(typing.NamedTuple):
    left: "Point"
    right: int = 2


class Options(typing.TypedDict, total=False):
    rate: float


@typing.runtime_checkable
class Readable(typing.Protocol):
    def read(self): ...


class Outer:
    class Inner(collections.namedtuple("Inner", "a")):
        pass


def annotated(user: UserId, call: typing.Callable[P, T], size: "Size", *args: P.args) -> Box[T]: ...


@case(lambda: [Pair(Point(1)), Outer.Inner(4)])
def annotations(n, pair, inner):
    hints = typing.get_type_hints(annotated)
    types = hints["user"] is UserId, hints["size"].__name__, typing.get_type_hints(Pair)["left"].__name__
    kinds = isinstance(Csv(), Readable), sorted(Options.__optional_keys__), type(inner).__qualname__
    return types, kinds, UserId(n), pair.right, Options(rate=1.0)


def make_counter():
    count = 0

    def add(step):
        nonlocal count
        count += step

    return add, lambda: count


ADD, COUNT = make_counter()


@case()
def closures_share_their_variables(n):
    ADD(n)
    seen = COUNT()
    ADD(-n)
    return seen


@contextlib.contextmanager
def scaled(by):
    global SCALE
    SCALE *= by
    yield
    SCALE //= by


@project.counted
@functools.cache
def triple(n):
    return 3 * n


@case()
def decorators_and_assigned_globals(n):
    before = project.calls()
    with scaled(2):
        area = Size.SMALL.width * SCALE

    class Local:
        scale = SCALE

    return triple(n), project.calls() - before, area, Local.scale


@case(lambda: [project.Api.describe, project.Api().scaled, triple_by_name])
def importable_methods_go_by_name(n, describe, method, function):
    return describe == project.Api.describe, method.__func__ is project.Api.scaled, function is triple_by_name


def triple_by_name(n):
    return 3 * n


@case()
def submodules_and_the_environment(n):
    os.environ["CORPUS"] = str(n)
    return xml.dom.minidom.parseString("<a/>").firstChild.tagName, os.getenv("CORPUS"), sys.argv[2]


@case()
def computed_names(n):
    return globals()["triple_by_" + str.lower("NAME")](n)


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


class Settings:
    instance = None

    def __new__(cls):
        cls.instance = cls.instance or super().__new__(cls)
        return cls.instance


class Packet(ctypes.Structure):
    _fields_ = (("size", ctypes.c_int), ("rate", ctypes.c_double))


WRAPPED, Settings().rate = Wrapper([1, 2, 2]), 3


@case()
def globals_that_pickle_alone_would_break(n):
    return WRAPPED.count(2), Settings().rate, Packet(n, 0.5).size


class Town:
    def __init__(self, name):
        self.roads, self._name = set(), name

    name = property(lambda self: self._name)

    def __hash__(self):
        return hash(self.name)


@dataclasses.dataclass(unsafe_hash=True)
class Cell:
    near: dict = dataclasses.field(default_factory=dict, compare=False)
    place: Point = Point(0)  # a cell without its own would hash by this one


@dataclasses.dataclass(frozen=True, slots=True)
class Word:
    text: str
    rhymes: set = dataclasses.field(default_factory=set, compare=False)


WORD = Word("cat")
WORD.rhymes.add(WORD)
TOWNS, CELLS = [Town(name) for name in "abc"], [Cell(place=Point(x)) for x in (1, 2)]
STOPS = [project.Stop((x, 0)) for x in (1, 2)]
for town in TOWNS:
    town.roads.update(TOWNS)
for one, other in ((0, 1), (1, 0)):
    CELLS[one].near[CELLS[other]] = one
    STOPS[one].next = frozenset([STOPS[other]])


@case()
def graphs_whose_nodes_hash_by_an_attribute(n):
    towns = [sorted(other.name for other in town.roads if town in other.roads) for town in TOWNS]
    return (
        towns,
        list(vars(TOWNS[0])),
        CELLS[1].near[CELLS[0]],
        STOPS[0] in STOPS[1].next,
        WORD in WORD.rhymes,
    )


WEIGHTS = np.zeros(12)
MATRIX, BACKWARDS = WEIGHTS[:8].reshape(2, 4).T, {"every other": WEIGHTS[::-2]}
GRID = np.zeros((300, 300))
INSIDE = Box(GRID[1:-1, 1:-1])


class Bias:
    values = WEIGHTS[8:]


def column(index, grid=GRID.T):
    return grid[index]


@case()
def views_of_one_array_see_each_others_writes(n):
    WEIGHTS[:], INSIDE.item[2], project.TABLE[:] = np.arange(12) + n, n, n
    seen = [each.tolist() for each in (MATRIX, BACKWARDS["every other"], project.ROW)]
    seen.append(column(5)[:5].tolist())
    WEIGHTS[:] = INSIDE.item[:] = project.TABLE[:] = 0
    return seen


@case(in_our_workers=True)
def a_class_and_a_function_have_the_same_globals(n):
    WEIGHTS[:] = n
    with scaled(2):
        seen = Bias.values.tolist(), Size.SMALL.area, project.ROW.size
    WEIGHTS[:] = 0
    return seen


@case()
def subclasses_are_known(n):
    return [each.__name__ for each in Plugin.__subclasses__()], n


@case()
def raises(n):
    raise KeyError(n)


@case()
def returns_the_scripts_objects(n):
    return [Point(n), Size.LARGE, Mode.READ | Mode.WRITE, NOTHING, Outer.Inner(n)]


@case(in_our_workers=True)
def pickle_and_children_find_the_script(n):
    same = pickle.loads(pickle.dumps([Point(n), triple_by_name])) == [Point(n), triple_by_name]
    with multiprocessing.get_context(("fork", "spawn", "forkserver")[n % 3]).Pool(1) as pool:
        return same, pool.apply(Point.label, [Point(0)]), pool.map(Point, [n]) == [Point(n)]


if sys.version_info >= (3, 12):
    exec("""
type Tree[Leaf] = Leaf | list[Tree[Leaf]]
type Row = tuple[Point, ...]

class Stack[Item: Point]:
    def top[**Q, *Ts](self, row: Row, tree: Tree[int]) -> Item: ...

@case()
def type_aliases(n):
    hints = typing.get_type_hints(Stack.top)
    bound, parts = Stack.__type_params__[0].__bound__, len(Tree.__value__.__args__)
    return hints["row"] is Row, parts, Row.__value__.__args__[0] is bound, Stack[Point] and n
""")

if sys.version_info >= (3, 14):
    exec("""
@dataclasses.dataclass
class Node:
    value: int
    next: Node | None = None

def only_for_type_checkers(tensor: Tensor) -> Node:
    return Node(tensor)

@case(lambda: [Node(1, Node(2))])
def lazy_annotations(n, node):
    hint = typing.get_type_hints(Node)["next"]
    return only_for_type_checkers(n).value, node.next.value, hint == Node | None
""")

if __name__ == "__main__":
    assert CASES
    main(*sys.argv[1:])
