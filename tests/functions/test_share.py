import asyncio
import concurrent.futures as futures
import functools
import inspect
import pickle
import threading

import numpy as np
import pytest

import pyobjstore
from pyobjstore import share
from tests.functions.conftest import MIB
from tests.support import run_script

SIZE = MIB // 8
ROUTES = """
    import functools, threading
    import numpy as np

    DATA = None
    LOCK = threading.Lock()
    MISSING = object()

    def by_global(flag=MISSING):
        with LOCK:
            return DATA.sum() if flag is MISSING else None

    def calling(function):
        return function(), DATA.sum()

    def by_helper():
        return [by_global() for _ in "a"][0]

    def decorated(function):
        @functools.wraps(function)
        def wrapper():
            return function()
        return wrapper

    @decorated
    def by_decorated():
        return DATA.sum()

    @functools.lru_cache
    def by_cached():
        return DATA.sum()

    def by_default(data=None):
        return data.sum()

    def by_generator():
        yield DATA.sum()

    async def by_coroutine():
        return DATA.sum()

    class Base:
        table = None

        def of_class(self):
            return self.table.sum()

    class Model(Base):
        def of_instance(self):
            return self.data.sum()

        @staticmethod
        def of_global():
            return DATA.sum()

        def __call__(self):
            return self.of_global()

    def make_closure(data):
        return lambda: data.sum()
"""


@pytest.fixture
def pool(routes):
    with pyobjstore.Executor(1) as pool:
        yield pool


@pytest.fixture
def routes(user_module):
    return user_module("routes", ROUTES)


def route_makers(routes, user_module, data):
    def setting(owner, name, value, function):
        return lambda: (setattr(owner, name, value), function)[1]

    model = routes.Model()
    other = user_module(
        "other",
        """
        import routes
        def by_attribute(): return routes.DATA.sum()
        def by_import():
            from routes import DATA
            return DATA.sum()
        """,
    )
    yield lambda: routes.make_closure(data)
    yield lambda: lambda data=data: data.sum()
    yield lambda: functools.partial(np.sum, data)
    yield setting(model, "data", data, model.of_instance)
    yield setting(routes.by_default, "__defaults__", (data,), routes.by_default)
    yield setting(routes.Base, "table", data, routes.Model().of_class)
    routes.Base.table = None
    for function in (
        *(routes.by_global, routes.by_helper, routes.by_decorated, routes.by_cached, routes.Model()),
        *(other.by_attribute, other.by_import, lambda: routes.DATA.sum(), lambda: routes.by_helper()),
    ):
        yield setting(routes, "DATA", data, function)


def test_data_reached_by_any_route_is_stored_once_and_then_freed(routes, user_module, ledger, caplog):
    pool = pyobjstore.Executor(1, max_tasks_per_child=1)  # a worker keeps a module's globals while it lives
    for make in route_makers(routes, user_module, np.ones(SIZE)):
        task = share(make())
        assert MIB < ledger.nbytes() < 1.1 * MIB, task
        assert pool.submit(task).result() == SIZE, task
        blob = pickle.dumps(task)
        assert len(blob) < 1024 and pickle.loads(blob)() == SIZE
        del task
        ledger.wait_until_empty()
    pool.shutdown()
    assert not caplog.records


def test_globals_and_class_attributes_of_a_script_are_stored_once():
    run_script("""
        import pickle, numpy as np, pyobjstore
        DATA = np.ones(2**18)

        class Model:
            table = DATA
            def total(self, also=DATA):
                return self.table.sum() + DATA.sum() + also.sum()

        task = pyobjstore.share(Model().total)
        assert len(pickle.dumps(task)) < 1024 and task.ref.nbytes < 1.1 * DATA.nbytes
        with pyobjstore.Executor(1) as pool:
            assert pool.submit(task).result() == 3 * 2**18
    """)


def shared_with_each(routes, function, values):
    tasks = []
    for routes.DATA in values:
        tasks.append(share(function))
    return tasks


def test_a_worker_gets_globals_as_they_were_shared_and_home_keeps_its_own(routes, pool):
    tasks = shared_with_each(routes, routes.by_global, np.array([[1], [2]]))
    routes.DATA = mine = np.array([3])
    assert [pool.submit(task).result() for task in tasks * 2] == [1, 2, 1, 2]
    assert [task() for task in tasks] == [3, 3]
    assert tasks[0].load() is routes.by_global and routes.DATA is mine


def test_a_modules_cached_function_never_answers_from_another_tasks_globals(routes, pool):
    tasks = shared_with_each(routes, routes.by_cached, np.array([[1], [2]]))
    sets_only = shared_with_each(routes, routes.by_global, [np.array([5])])
    assert [pool.submit(task).result() for task in [*tasks, *tasks, *sets_only]] == [1, 2, 1, 2, 5]
    assert pool.submit(routes.by_cached).result() == 5


def on_another_thread_during(outer, inner):
    def call_inner():
        with futures.ThreadPoolExecutor(1) as thread:
            return thread.submit(inner).result(20)

    return outer(call_inner)


def test_calls_that_overlap_in_a_worker_share_equal_values_and_refuse_others(routes, pool):
    routes.DATA = np.array([1])
    outer, same = share(routes.calling), share(routes.by_global)
    (other,) = shared_with_each(routes, routes.by_global, [np.array([2])])
    assert pool.submit(on_another_thread_during, outer, same).result() == (1, 1)
    assert pool.submit(outer, other).result() == (1, 1)  # as at home, both see one module
    with pytest.raises(pyobjstore.InvalidArgumentError, match=r"another value of routes\.DATA"):
        pool.submit(on_another_thread_during, outer, other).result()


def test_at_home_nothing_waits_and_no_assignment_is_undone(routes):
    routes.DATA = np.array([1])
    outer, inner = share(routes.calling), share(routes.by_global)
    assert on_another_thread_during(outer, inner) == (1, 1)
    assert outer(lambda: setattr(routes, "DATA", np.array([2]))) == (None, 2) and routes.DATA == 2


def test_generators_and_coroutines_keep_their_globals_between_other_calls(routes, pool):
    def interleaved(generators, coroutines):
        lazy = [make() for make in (*generators, *coroutines)]
        return [*map(next, lazy[:2]), *map(asyncio.run, lazy[2:])]

    values = np.array([[1], [2]])
    tasks = [shared_with_each(routes, each, values) for each in (routes.by_generator, routes.by_coroutine)]
    assert pool.submit(interleaved, *tasks).result() == [1, 2, 1, 2]


def test_a_lazy_result_keeps_the_globals_after_the_call(routes, pool):
    routes.DATA = np.ones(3)
    lazy = share(lambda: map(lambda _: routes.by_global(), "ab"))  # noqa: C417
    assert pool.submit(lambda: list(lazy())).result() == [3, 3]


@pytest.mark.parametrize("initializer", ["serving.load", "loads_after_importing"])
def test_what_an_initializer_set_in_a_module_stays(user_module, initializer):
    serving = user_module(
        "serving",
        """
        MODEL, TABLES, SCALE = None, {}, 1
        def load():
            global MODEL
            MODEL, TABLES["a"] = "model", 1
        def predict(): return MODEL, TABLES, SCALE
        def closure(): return lambda: (MODEL, TABLES, SCALE)
        """,
    )
    starter = user_module("starter", "def load():\n    import serving\n    serving.load()")
    serving.SCALE = 2
    with pyobjstore.Executor(1, serving.load if initializer == "serving.load" else starter.load) as pool:
        for task in (share(serving.predict), serving.closure()):
            assert pool.submit(task).result() == ("model", {"a": 1}, 2)


def test_a_global_is_pickled_once(routes):
    class Counted:
        def __reduce__(self):
            times.append(1)
            return int, ()

    routes.DATA, times = Counted(), []
    share(routes.by_global)
    assert times == [1]


def test_a_shared_class_keeps_its_identity_and_its_instances_see_the_globals(routes, pool):
    routes.DATA = np.ones(3)
    model, total = pool.submit(lambda make: (model := make(), model()), share(routes.Model)).result()
    assert type(model) is routes.Model and total == 3


def test_a_module_that_the_worker_has_no_path_to_is_found(request):
    with pyobjstore.Executor(1) as pool:
        module = request.getfixturevalue("user_module")("late", "def answer(): return 42")
        assert pool.submit(share(module.answer)).result() == 42


def test_a_global_that_cannot_be_pickled_is_pointed_out(routes, caplog):
    routes.DATA = {"lock": routes.LOCK}
    share(routes.by_global)
    assert "routes.DATA cannot be pickled" in caplog.text


@pytest.mark.parametrize("size", [1, SIZE])
def test_it_keeps_the_name_docstring_and_remaining_signature(size):
    def train(data, config: dict, rate=0.1, *, labels) -> float:
        pass

    train.__doc__ = "A long story. " * 1000
    task = share(train, np.ones(size), labels=np.ones(size))
    blob = pickle.dumps(task)
    assert len(blob) < 1024
    for each in (task, pickle.loads(blob)):
        assert (each.__name__, each.__doc__) == ("train", train.__doc__)
        assert str(inspect.signature(each)) == "(config: dict, rate=0.1) -> float"


def test_arguments_bind_as_in_partial_and_refs_arrive_as_values():
    task = share(lambda *args, **kwargs: (args, kwargs), pyobjstore.put(1), fn=pyobjstore.put(2), c=3)
    assert task(4, c=5, self=6) == ((1, 4), {"fn": 2, "c": 5, "self": 6})


def test_each_unpickled_copy_loads_its_own_target_once():
    task = share(lambda seen: seen.append(1) or len(seen), [])
    first, second = (pickle.loads(pickle.dumps(task)) for _ in range(2))
    assert [first(), first(), second(), task()] == [1, 2, 1, 1]


def test_a_deleted_function_fails_when_called_and_not_when_unpickled():
    task = share(abs)
    blob = pickle.dumps(task)
    pyobjstore.delete(task.ref)
    stale = pickle.loads(blob)
    with pytest.raises(pyobjstore.ObjectNotFoundError):
        stale(1)


def test_what_is_not_callable_is_refused():
    with pytest.raises(ValueError, match="use put"):
        share(np.ones(3))


def test_a_captured_object_that_cannot_be_pickled_is_named_with_the_remedy():
    lock = threading.Lock()
    with pytest.raises(
        pyobjstore.SerializationError, match=r"the variable lock of <lambda>: .* inside the function"
    ):
        share(lambda: lock)
