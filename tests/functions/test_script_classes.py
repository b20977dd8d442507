"""What loading a value does to a script's class in a process that already has that class."""

import textwrap

import pytest

from tests.support import run_script

SCRIPT = """
import multiprocessing, pyobjstore
UNIT = "m"

class Config:
    rate, table = 1, {}

    def describe(self):
        return self.rate, UNIT

def in_a_new_process(function, *args):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(pyobjstore.share(function), args)

def main():
    global UNIT
%s

if __name__ == "__main__":
    main()
"""


def run_main(body):
    run_script(SCRIPT % textwrap.indent(textwrap.dedent(body), "    "))


@pytest.mark.parametrize("store", ["pyobjstore.put(Config())", "pyobjstore.put([Config])"])
def test_a_task_sees_the_class_as_at_submit_whatever_it_gets(store):
    run_main(f"""
        old = {store}
        Config.rate, UNIT = 2, "km"

        def task(_, refs):
            before = Config().describe()
            Config.rate = 3
            Config.table["key"] = 4
            refs[0].get()
            return before, Config().describe(), Config.table

        with pyobjstore.Executor(1) as pool:
            for function in (task, task, pyobjstore.share(task)):
                assert pool.submit(function, old, [old]).result() == ((2, "km"), (3, "km"), {{"key": 4}})
        assert (Config.rate, Config.table) == (2, {{}})
    """)


def test_an_older_shared_function_does_not_set_back_the_class_of_the_task_that_calls_it():
    run_main("""
        shared = pyobjstore.share(lambda: Config.rate)
        Config.rate = 2
        with pyobjstore.Executor(1) as pool:
            assert pool.submit(lambda: (shared(), Config.rate)).result() == (shared(), 2)
            assert pool.submit(shared).result() == 1
    """)


def test_a_task_that_only_gets_an_instance_sees_its_class_as_at_put():
    run_main("""
        old = pyobjstore.put(Config())
        Config.rate, UNIT = 2, "km"
        with pyobjstore.Executor(1) as pool:
            for _ in range(3):
                assert pool.submit(lambda config: config.describe(), Config()).result() == (2, "km")
                assert pool.submit(lambda config: config.describe(), old).result() == (1, "m")
    """)


def test_what_a_task_does_to_a_class_does_not_reach_the_next():
    run_main("""
        def task():
            seen = Config.rate, dict(Config.table), hasattr(Config, "added"), hasattr(Config, "describe")
            Config.rate = Config.table["key"] = Config.added = 5
            vars(multiprocessing)["kept"] = Config  # or it might be collected
            del Config.describe
            return seen

        with pyobjstore.Executor(1) as pool:
            assert [pool.submit(task).result() for _ in range(3)] == [(1, {}, False, True)] * 3
    """)


def test_what_a_task_sets_on_a_function_does_not_reach_the_next():
    run_script("""
        import pyobjstore

        def count():
            count.calls = getattr(count, "calls", 0) + 1
            return count.calls

        with pyobjstore.Executor(1) as pool:
            assert [pool.submit(count).result() for _ in range(3)] == [1, 1, 1]
    """)


def test_an_idle_worker_lets_go_of_a_large_class_attribute():
    run_main("""
        import numpy, time
        Config.table = numpy.ones(2**18)
        with pyobjstore.Executor(1) as pool:
            assert pool.submit(lambda: Config.table.sum()).result() == 2**18
            while pyobjstore.stats().objects:
                time.sleep(0.01)
    """)


def test_what_a_trial_does_to_a_class_does_not_reach_the_next(tmp_path):
    run_main(f"""
        from pyobjstore import trials
        old = pyobjstore.put(Config())
        Config.rate = 2

        def train(config, stored):
            seen = Config.rate + hasattr(Config, "added")
            Config.rate = Config.added = 5
            vars(multiprocessing)["kept"] = Config
            return {{"seen": seen}}

        resources = {{"cpu": pyobjstore.limits.cpu_count()}}
        results = trials.run(
            train, [{{}}] * 3, params={{"stored": old}}, resources=resources, directory={str(tmp_path)!r}
        )
        assert [trial.metrics["seen"] for trial in results] == [2] * 3
    """)


def test_a_class_that_the_initializer_uses_belongs_to_the_worker():
    run_main("""
        def load():
            Config.rate = 7

        def count(config):
            Config.rate += 1
            return config.describe()[0]

        with pyobjstore.Executor(1, load) as pool:
            calls = (count, Config()), (count, pyobjstore.put(Config())), (pyobjstore.share(count), Config())
            assert [pool.submit(*call).result() for call in calls] == [8, 9, 10]
    """)


def test_data_never_changes_a_class_that_a_process_has():
    run_main("""
        class Local:
            rate = 1

        refs = [pyobjstore.put(Local())]
        Local.rate = 2
        refs.append(pyobjstore.put(Local()))

        def read(refs):
            seen = [ref.get().rate for ref in refs]
            type(refs[0].get()).rate = 9
            return seen, refs[1].get().rate

        assert in_a_new_process(read, refs) == ([1, 1], 9)
        assert [ref.get().rate for ref in refs] == [2, 2]
    """)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_each_shared_function_brings_its_classes_data_to_another_pools_worker(method):
    run_main(f"""
        class Local:
            rate = 1

        with multiprocessing.get_context({method!r}).Pool(1) as pool:
            task = lambda config: (isinstance(config, Config), Config.rate, Local.rate)
            for Config.rate in (2, 3):
                Local.rate = Config.rate
                assert pool.apply(pyobjstore.share(task), [Config()]) == (True, Config.rate, Config.rate)
    """)


def test_getting_an_instance_does_not_register_its_class_again():
    run_main("""
        class Plugin:
            known = []

            def __init_subclass__(cls):
                Plugin.known.append(cls)

        class Reader(Plugin):
            pass

        assert type(pyobjstore.put(Reader()).get()) is Reader and Plugin.known == [Reader]
    """)


def test_equal_instances_have_equal_frames():
    run_main("assert pyobjstore.serialize(Config()).matches(pyobjstore.put(Config()))")


def test_enums_abstract_classes_and_dataclasses_survive_task_after_task():
    run_main("""
        import abc, dataclasses, enum

        class Colour(enum.Enum):
            RED = 1

        class Shape(abc.ABC):
            @abc.abstractmethod
            def area(self): ...

        @dataclasses.dataclass(frozen=True, slots=True)
        class Square(Shape):
            side: int
            colour: Colour = Colour.RED

            def area(self):
                return self.side**2

        def grow(square):
            return Square(square.area(), Colour(1)), isinstance(square, Shape)

        with pyobjstore.Executor(1) as pool:
            for square in (Square(3), pyobjstore.put(Square(3))) * 2:
                assert pool.submit(grow, square).result() == (Square(9), True)
    """)


def test_a_class_in_the_form_that_0_1_0_stored_loads_once():
    stored = run_script("""
        import cloudpickle, pyobjstore
        from pyobjstore._codecs.classes import set_class_state

        class Released(pyobjstore.Pickler):
            def reducer_override(self, obj):
                if obj is not Config:
                    return super().reducer_override(obj)
                make, arguments, state, _, _, set_state = cloudpickle.Pickler.reducer_override(self, obj)
                return make, arguments, (set_state, state), None, None, set_class_state

        class Config:
            rate = 1

        print(pyobjstore.serialize(Config(), pickler=Released).tobytes())
    """)
    run_script(f"""
        import pyobjstore
        config = pyobjstore.deserialize({stored.strip()})
        type(config).rate += 1
        assert pyobjstore.deserialize({stored.strip()}).rate == 2
    """)


def test_cloudpickle_and_the_store_give_a_process_one_class():
    """This also fails if cloudpickle's private table of classes changes."""
    run_main("""
        import cloudpickle

        class Local:
            pass

        same = lambda blob, refs: type(cloudpickle.loads(blob)) is type(refs[0].get())
        assert in_a_new_process(same, cloudpickle.dumps(Local()), [pyobjstore.put(Local())])
    """)


RESUMED = """
import dataclasses, enum, os, signal, sys, pyobjstore
from pyobjstore import trials

class Loss(enum.Enum):
    L1 = 1

@dataclasses.dataclass
class State:
    epoch: int

def relu(x): ...

def train(config, driver):
    state = trials.last_checkpoint()
    if state is None:
        trials.report({}, checkpoint=[State(1), pyobjstore.put(State(2))])
        os.kill(driver, signal.SIGTERM)
        signal.pause()
    return {"same": [config == CONFIG, state[0] == State(1), state[1].get() == State(2)]}

CONFIG = {"loss": Loss.L1, "activation": relu}
try:
    trials.run(train, [CONFIG], params={"driver": os.getpid()}, directory=sys.argv[1], resume=True)
except SystemExit:
    sys.exit()
(trial,) = trials.load(sys.argv[1])
print(trial.metrics["same"], trial.config == CONFIG, trial.checkpoint[0] == State(1))
"""


def test_the_scripts_own_definitions_stand_in_after_a_resume_and_a_load(tmp_path):
    assert [run_script(RESUMED, tmp_path) for _ in range(2)] == ["", "[True, True, True] True True\n"]


def test_another_programs_class_of_the_same_name_stays_apart(tmp_path):
    script = "import sys, pyobjstore\nclass Model: size = %d\n"
    run_script(script % 1 + "pyobjstore.save(pyobjstore.put(Model()), sys.argv[1])", tmp_path / "model")
    assert (
        run_script(script % 2 + "print(pyobjstore.load(sys.argv[1]).get().size)", tmp_path / "model") == "1\n"
    )


@pytest.mark.integration
def test_a_parametrized_pydantic_model_is_the_one_that_subscripting_gives():
    """This also fails if pydantic's private table of such models changes."""
    run_script("""
        import typing, pydantic, pyobjstore
        T = typing.TypeVar("T")

        class Box(pydantic.BaseModel, typing.Generic[T]):
            item: T

        class Order(pydantic.BaseModel):
            size: int
            rest: "Box[Order] | None" = None

        class Counter(Box[int]):
            pass

        def check(box, many, order):
            kinds = isinstance(box, Box[int]), type(many) is Box[list[int]], type(order.rest) is Box[Order]
            return kinds, Box[Order](item={"size": "3"}).item.size, Box[int](item="4").item

        def make():
            return Box[str](item="a"), Box[int](item=1)

        order = Order(size=1, rest={"item": {"size": 2}})
        with pyobjstore.Executor(1) as pool:
            for box in (Box[int](item=1), Counter(item=1)) * 2:
                args = box, Box[list[int]](item=[1]), order
                for call in ((check, *args), (pyobjstore.share(check, *args),)):
                    assert pool.submit(*call).result() == check(*args) == ((True,) * 3, 3, 4)
                assert list(map(type, pool.submit(make).result())) == [Box[str], Box[int]]
        with pyobjstore.Executor(1, make) as pool:  # this worker has a Box[int] before the script's arrives
            assert pool.submit(check, *args).result() == check(*args)
    """)


def test_a_hashed_attribute_that_its_class_leaves_out_stays_behind():
    run_script("""
        import pyobjstore, threading

        class Node:
            def __init__(self):
                self.name, self.lock, self.near = "a", threading.Lock(), set()

            def __hash__(self):
                return hash(self.name or self.lock)

            def __getstate__(self):
                return {"near": self.near, "name": self.name}

        node = Node()
        node.near.add(node)
        copy = pyobjstore.put(node).get()
        assert list(vars(copy).items()) == [("near", {copy}), ("name", "a")]
    """)
