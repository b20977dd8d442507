"""A task's values are captured once, its globals are its own, and its errors arrive as they were raised."""

import gc
import sys
import threading
import weakref

import numpy as np
import pyarrow as pa
import pytest

import pyobjstore
from pyobjstore import Executor
from tests.support import eventually, run_script


@pytest.fixture(scope="module")
def pool():
    with Executor(1) as pool:
        yield pool


class Counted:
    def __init__(self, size):
        self.data, self.times = bytearray(size), 0

    def __reduce__(self):
        self.times += 1
        return bytearray, (self.data,)


@pytest.mark.parametrize("size", [1, 100_000, 1_000_000])
def test_each_value_is_pickled_once_and_a_stream_arrives_whole(pool, size):
    value, stream = Counted(size), pa.table({"x": np.arange(size)}).to_reader()
    task = pool.submit(lambda data, table, _: (len(data), table.num_rows), value, stream, [1])
    assert task.result() == (size, size) and value.times == 1


def refilled(size):
    buffer = np.zeros(size)
    for buffer[:] in range(6):
        yield buffer


def results_of(iterator):
    found = []
    try:
        found.extend(iterator)
    except Exception as error:
        found.append(type(error))
    return found


@pytest.mark.parametrize("chunksize", [1, 2, 4, 100])
def test_chunksize_changes_no_result(pool, chunksize):
    def mapped(function, *iterables):
        return results_of(pool.map(function, *iterables, chunksize=chunksize))

    def add_one(items):
        items[0] += 1
        return int(items[0])

    def into_one_buffer(n):
        vars(np).setdefault("one_buffer", [0])[0] = n
        return np.one_buffer

    seen = []
    for size in (3, 100_000):
        assert mapped(lambda array: int(array[0]), refilled(size)) == list(range(6))
        assert mapped(add_one, [np.zeros(size)] * 4) == mapped(add_one, [[0]] * 4) == [1] * 4
    assert mapped(lambda n: seen.append(n) or len(seen), range(5)) == [1] * 5
    assert mapped(into_one_buffer, range(3)) == [[0], [1], [2]]
    assert mapped(divmod, [4, 4, 4, 4], [1, 2, 0, 4]) == [(4, 0), (2, 0), ZeroDivisionError]
    assert mapped(bool, [1, 0, threading.Lock(), 1]) == [True, False, pyobjstore.SerializationError]
    assert mapped(threading.Lock().acquire, []) == []


def test_threads_and_handlers_that_a_task_leaves_keep_their_globals(tmp_path):
    run_script(
        """
        import gc, logging, pickle, sys, threading, pyobjstore

        class Model:
            pass

        class Handler(logging.Handler):
            def emit(self, record):
                record.seen.append(NAME)

        def leave():
            logging.getLogger("left").addHandler(Handler())
            sys.go, sys.found = threading.Event(), []
            finish = lambda: sys.go.wait() and sys.found.append((NAME, len(pickle.dumps(Model())) > 0))
            sys.thread = threading.Thread(target=finish)
            sys.thread.start()

        def later():
            gc.collect()
            logging.getLogger("left").warning("", extra={"seen": sys.found})
            sys.go.set(), sys.thread.join()
            return NAME, sys.found

        with pyobjstore.Executor(1) as pool:
            NAME = "first"
            pool.submit(leave).result()
            NAME = "second"
            assert pool.submit(later).result() == ("second", ["first", ("first", True)])
        """
    )


def test_a_task_sees_what_the_initializer_set_by_any_route_and_no_stale_definition():
    run_script("""
        import functools, threading, pyobjstore
        MODEL, SCALE, TABLE = None, 1, {}

        def helper():
            return SCALE

        def load():
            global MODEL, LOCK
            MODEL, TABLE["key"], LOCK, task.mark = "model", helper(), threading.Lock(), "marked"

        class Reader:
            def read(self):
                with LOCK:
                    return MODEL, TABLE, helper()

        def task(reader):
            return *reader.read(), task.mark

        with pyobjstore.Executor(1, load) as pool:
            for SCALE in (2, 1):
                expected = "model", {"key": 1}, SCALE
                assert pool.submit(Reader().read).result() == expected
                assert pool.submit(pyobjstore.share(Reader().read)).result() == expected
                assert pool.submit(lambda each: each.read(), pyobjstore.put(Reader())).result() == expected

            def helper():
                return "new"

            assert pool.submit(task, Reader()).result() == ("model", {"key": 1}, "new", "marked")
            assert type(pool.submit(Reader).result()) is Reader
    """)


def test_a_sentinel_keeps_its_identity_at_home_and_on_the_way_back():
    run_script("""
        import pyobjstore
        from dataclasses import MISSING

        class Unset:
            pass

        PLAIN, UNSET = object(), Unset()
        check = lambda *given: (given == (PLAIN, UNSET, MISSING), PLAIN, UNSET, MISSING)
        pyobjstore.Registry().register("check", check)
        with pyobjstore.Executor(1) as pool:
            remote = lambda *given: pool.submit(check, *given).result()
            for function in (pyobjstore.share(check), pyobjstore.Registry().lookup("check"), remote):
                assert function(PLAIN, UNSET, MISSING) == (True, PLAIN, UNSET, MISSING)
                pyobjstore.serialize([object() for _ in range(1000)])
        assert pyobjstore.put(UNSET).get() is not UNSET
    """)


def test_a_reply_has_the_scripts_own_functions_and_uses_its_reducers():
    run_script("""
        import copyreg, threading, pyobjstore

        class Connection:
            def __init__(self):
                self.lock = threading.Lock()

        def relu(x): ...

        copyreg.pickle(Connection, lambda _: (Connection, ()))
        with pyobjstore.Executor(1) as pool:
            config, connection = pool.submit(lambda given: (given, Connection()), {"f": relu}).result()
        assert config == {"f": relu} and type(connection) is Connection
    """)


def test_a_computed_name_is_found_and_unrelated_globals_are_no_obstacle():
    run_script("""
        import argparse, sys, pyobjstore
        ARGS = argparse.Namespace(sizes=[2])

        class Net:
            def size(self):
                return ARGS.sizes[0]

        def build(name):
            return globals()[name]().size() + getattr(sys.modules[__name__], name)().size()

        def run(*call):
            return pool.submit(*call).result()

        with pyobjstore.Executor(1) as pool:
            assert run(build, "Net") == 4
    """)


def test_tasks_log_as_the_script_set_up(tmp_path):
    output = run_script(
        """
        import logging, sys, pyobjstore
        handlers = logging.StreamHandler(sys.stdout), logging.FileHandler(sys.argv[1])
        logging.basicConfig(level=logging.INFO, format="{levelname}: {message}", style="{", handlers=handlers)
        logging.getLogger("noisy").setLevel(logging.ERROR)
        log = logging.getLogger(__name__)
        log.info("script")
        with pyobjstore.Executor(1) as pool:
            pool.submit(lambda: (log.info("task"), log.debug("no"), logging.getLogger("noisy").warning("no")))
        """,
        tmp_path / "log",
    )
    assert output == (tmp_path / "log").read_text() == "INFO: script\nINFO: task\n"


def test_neither_side_keeps_the_data_of_a_finished_task(pool, ledger):
    def submit_local_class():
        data = np.ones(100_000)

        class Local:
            def total(self):
                return data.sum()

        assert pool.submit(Local().total).result() == len(data)
        return weakref.ref(data)

    cycle = [np.ones(100_000)]
    cycle.append(cycle)
    assert pool.submit(len, cycle).result() == 2
    ledger.wait_until_empty()
    data = submit_local_class()
    ledger.wait_until_empty()
    eventually(lambda: gc.collect() >= 0 and data() is None)


class Problems(Exception):
    def __len__(self):
        return 0


class HttpError(Exception):
    def __init__(self, code, *, url):
        super().__init__(f"{code} at {url}")


def fail(make):
    raise make()


def test_a_falsy_exception_is_raised(pool):
    with pytest.raises(Problems):
        pool.submit(fail, Problems).result()
    assert results_of(pool.map(fail, [Problems])) == [Problems]


if sys.version_info >= (3, 11):

    def test_a_group_arrives_with_each_of_its_members(pool):
        group = ExceptionGroup  # noqa: F821
        make = lambda: group("outer", [KeyError(threading.Lock()), group("in", [HttpError(500, url="x")])])  # noqa: E731
        error = pool.submit(fail, make).exception()
        first, inner = error.exceptions
        assert (type(error), error.message, type(first)) == (group, "outer", KeyError)
        assert (type(inner.exceptions[0]), str(inner.exceptions[0])) == (HttpError, "500 at x")


@pytest.mark.integration
def test_a_traceback_shows_the_lines_of_a_notebook_cell(tmp_path):
    pytest.importorskip("IPython")
    output = run_script(
        """
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance()
        shell.run_cell("import pyobjstore\\ndef work():\\n    return 1 / 0  # the line at fault")
        shell.run_cell("print(pyobjstore.Executor(1).submit(work).exception().__cause__)")
        """,
        env={"IPYTHONDIR": tmp_path},
    )
    assert "return 1 / 0  # the line at fault" in output


def test_what_cannot_be_pickled_is_named_by_its_path(tmp_path):
    output = run_script(
        """
        import sys, threading, types, pyobjstore
        from pyobjstore import trials
        PRINT_LOCK, STATE = threading.Lock(), types.SimpleNamespace(parts=[1, (n for n in "a")])

        class Model:
            def fit(self):
                return STATE

        def work(config=None, **params):
            return PRINT_LOCK

        with pyobjstore.Executor(1) as pool:
            calls = [work], [id, Model()], [lambda: {"done": threading.Lock()}]
            errors = [pool.submit(*call).exception() for call in calls]
        for refused in (
            lambda: pyobjstore.share(work),
            lambda: trials.run(lambda _, log: 0, [{}], params={"log": [PRINT_LOCK]}, directory=sys.argv[1]),
        ):
            try:
                refused()
            except pyobjstore.SerializationError as error:
                errors.append(error)
        print(*(str(error).partition(":")[0] for error in errors), sep="\\n")
        """,
        tmp_path,
    )
    assert output.splitlines() == [
        "cannot send the global PRINT_LOCK of work",
        "cannot send the item 1 of the attribute parts of the global STATE of the attribute fit of the "
        "class Model of argument 1 of id",
        "cannot send the item 'done' of the result",
        "cannot send the global PRINT_LOCK of work",
        "cannot send the item 0 of the argument log of <lambda>",
    ]
