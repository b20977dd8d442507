"""A task has the script's definitions as they were at submit, whatever earlier tasks did."""

from tests.support import run_script

SCRIPT = '''
import abc, collections, dataclasses, enum, gc, time, types, typing, weakref, pyobjstore

UNIT, TABLE, OPTIONS = "m", {"a": [1], "b": []}, types.SimpleNamespace(rate=1)
Pair = collections.namedtuple("Pair", "left right")

class Colour(enum.Enum):
    RED = 1

class Base(abc.ABC):
    depth = 1

class Other:
    pass

@dataclasses.dataclass
class Point(Base):
    x: typing.Optional[int] = 0
    tags: list[str] = dataclasses.field(default_factory=list)
    kinds, zone = {1}, 0

    @property
    def unit(self):
        return [UNIT for _ in "a"]

    @staticmethod
    def scale(by=1, *, also=2):
        return by, also

def make_counter():
    count = 0
    return lambda: count

counter, ORIGIN = make_counter(), Point()

def describe(point):
    names = sorted(name for name in vars(type(point)) if not name.startswith("_"))
    return repr([
        point.unit, point.depth, point.kinds, point.scale(), names, TABLE, OPTIONS, counter(), ORIGIN,
        vars(counter), counter.__doc__, Colour.RED.value, Pair(1, 2), Point.__dataclass_fields__["x"].repr,
    ])

CHANGES = """
UNIT += "m"
TABLE["a"].append(2)
TABLE["b"].append(TABLE["a"].pop())
TABLE[str(TABLE)] = TABLE.pop([*TABLE][-1])
OPTIONS.rate += 1
ORIGIN.x += 1
ORIGIN.tags.append("t")
Base.depth += 1
Point.kinds.add(len(Point.kinds) + 1)
Point.added = 1
Point.renamed = Point.zone; del Point.zone
Point.scale.__defaults__ = (5,)
Point.scale.__kwdefaults__["also"] += 1
Point.scale.__code__ = (lambda by, *, also: -by).__code__
Point.__dataclass_fields__["x"].repr = "changed"
counter.__closure__[0].cell_contents += 1
counter.mark = 1
counter.__doc__ = "text"
Pair.__repr__ = lambda self: "pair"
""".strip().splitlines()
'''


def test_every_change_in_the_script_reaches_the_next_task():
    run_script(
        SCRIPT
        + """
with pyobjstore.Executor(1) as pool:
    for change in CHANGES:
        before = describe(Point())
        assert set(pool.map(describe, [Point()] * 4)) == {before}
        exec(change)
        assert pool.submit(describe, Point()).result() == describe(Point()) != before, change
"""
    )


def test_no_change_in_a_task_reaches_the_next_task():
    run_script(
        SCRIPT
        + """
def task(point, change):
    seen = describe(point)
    exec(change, globals())
    return seen, Base.__name__

with pyobjstore.Executor(1) as pool:
    for change in CHANGES:
        pool.submit(lambda: 0).result()
        seen = pool.map(task, [Point()] * 5, ["", "", "", change, ""])
        assert set(seen) == {(describe(Point()), "Base")}, change
"""
    )


def test_arguments_still_share_objects_with_the_script():
    run_script(
        SCRIPT
        + """
calls = [
    (lambda table: table is TABLE, TABLE),
    (lambda rows: rows[0][0] is TABLE["a"], [(TABLE["a"],)]),
    (lambda point: point is ORIGIN, ORIGIN),
    (lambda parts: parts[0] is type(parts[1]).kinds, [Point.kinds, Point()]),
    (lambda parts: parts == (Point, Point.scale, Colour.RED), (Point, Point.scale, Colour.RED)),
]
with pyobjstore.Executor(1) as pool:
    assert all(pool.submit(*call).result() for call in calls for _ in range(4))
"""
    )


def test_a_class_that_travels_only_because_another_names_it_is_current():
    run_script(
        SCRIPT
        + """
class Bound:
    pass

Base.register(Other)
Base.item = typing.TypeVar("item", bound=Bound)
task = lambda refs: (Base.depth, [ref.get().rate for ref in refs])
with pyobjstore.Executor(1) as pool:
    Other.rate = Bound.rate = 0
    for cls in (Other, Bound) * 3:
        cls.rate += 1
        refs = [pyobjstore.put(Other()), pyobjstore.put(Bound())]
        assert list(pool.map(task, [refs] * 3)) == [(1, [Other.rate, Bound.rate])] * 3
"""
    )


def test_functions_made_in_a_loop_keep_their_own_values():
    run_script(
        SCRIPT
        + """
def adder(number):
    return lambda: number

values = [value for value in (0, 0.0, False, 1, [1], [1], [2]) for _ in range(3)]
with pyobjstore.Executor(1) as pool:
    for make in (adder, lambda value: lambda default=value: default):
        assert repr([pool.submit(make(value)).result() for value in values]) == repr(values)
"""
    )


def test_what_is_put_into_a_tasks_globals_is_let_go():
    run_script(
        SCRIPT
        + """
KEPT = []
with pyobjstore.Executor(1) as pool:
    list(pool.map(lambda n: KEPT.append(pyobjstore.put(n)) if n == 3 else None, range(4)))
    KEPT.append(pyobjstore.put(1))
    del KEPT
    while pyobjstore.stats().objects:
        time.sleep(0.01)
"""
    )
