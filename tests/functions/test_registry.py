import concurrent.futures as futures
import contextlib
import pickle
import threading
import uuid
from pathlib import Path

import numpy as np
import pytest

import pyobjstore
from pyobjstore import Executor, ObjectNotFoundError, Registry
from tests.functions.conftest import MIB
from tests.services import LOOPBACK, free_port, redis_server
from tests.support import run_script


@pytest.fixture(scope="module")
def url():
    pytest.importorskip("redis")
    with redis_server() as url:
        yield url


@pytest.fixture
def client(url):
    with pytest.importorskip("redis").Redis.from_url(url) as client:
        client.flushall()
        yield client


@pytest.fixture(params=["store", pytest.param("redis", marks=pytest.mark.integration)])
def registry(request):
    registry = Registry(request.getfixturevalue("url") if request.param == "redis" else None)
    before = set(registry.names())
    yield registry
    for name in set(registry.names()) - before:
        registry.unregister(name)


def test_any_number_of_processes_can_look_a_name_up_any_number_of_times(registry, user_module):
    project = user_module("registered", "DATA = None\ndef train(index): return DATA[index]")
    project.DATA = np.arange(MIB)
    registry.register("train", project.train)
    with Executor(2, max_tasks_per_child=2) as pool:
        assert list(pool.map(lambda n: registry.lookup("train")(n), range(8))) == list(range(8))
    assert "train" in registry and "train" in registry.names() and "train" not in pyobjstore.names()


def test_values_come_back_as_what_they_were(registry):
    for value in (None, {"a": [1]}, abs, dict, Path, pyobjstore.put(1)):
        registry.register("naïve *name*", value)
        assert registry.lookup("naïve *name*") == value


def test_registering_again_frees_the_old_value_once_no_one_uses_it(registry, ledger):
    registry.register("data", np.zeros(MIB, "u1"))
    old = registry.lookup("data")
    for value in range(1, 4):
        registry.register("data", np.full(MIB, value, "u1"))
    assert (old.max(), registry.lookup("data").min()) == (0, 3)
    del old
    assert ledger.nbytes() < 1.1 * MIB
    registry.unregister("data")
    assert not ledger.objects()


def test_racing_writers_leave_one_value_and_readers_always_find_one(registry, ledger):
    def churn(number):
        for _ in range(40):
            registry.register("raced", number)
            assert registry.lookup("raced") in range(4)

    with futures.ThreadPoolExecutor(4) as threads:
        list(threads.map(churn, range(4)))
    assert len(ledger.objects()) == 1


def test_a_lookup_that_races_with_unregister_finds_the_value_or_nothing(registry):
    def churn():
        for _ in range(500):
            registry.register("raced", 1)
            registry.unregister("raced")

    seen = set()
    with Executor(1) as pool:
        churning = pool.submit(churn)
        while not churning.done():
            with contextlib.suppress(ObjectNotFoundError):
                seen.add(registry.lookup("raced"))
    assert churning.result() is None and seen <= {1} and "raced" not in registry


def test_a_value_outlives_the_process_that_registered_it(registry):
    with Executor(1) as pool:
        pool.submit(registry.register, "left", [1, 2]).result()
    assert registry.lookup("left") == [1, 2]


def test_lookup_can_wait_and_a_missing_name_is_explained(registry):
    with pytest.raises(ObjectNotFoundError, match="Nothing is registered as 'late'"):
        registry.lookup("late")
    with pytest.raises(ObjectNotFoundError):
        registry.unregister("late")
    with pytest.raises(TimeoutError):
        registry.lookup("late", timeout=0.01)
    threading.Timer(0.05, registry.register, ["late", 1]).start()
    assert registry.lookup("late", timeout=30) == 1


def test_a_failed_registration_keeps_the_old_value(registry):
    registry.register("kept", 1)
    with pytest.raises(pyobjstore.SerializationError):
        registry.register("kept", threading.Lock())
    assert registry.lookup("kept") == 1


@pytest.mark.parametrize("name", ["", 7, None, "é" * 101])
def test_a_bad_name_is_refused(name):
    with pytest.raises(ValueError, match="1 to 200 bytes"):
        Registry().register(name, 1)


def test_a_url_that_is_not_redis_is_refused():
    with pytest.raises(ValueError, match="redis://"):
        Registry("localhost:6379")


@pytest.mark.integration
def test_a_600_mib_trainable_breaks_redis_but_runs_through_the_registry(url, client):
    data = np.ones(600 * MIB, "u1")
    data[-1] = 42

    def train(index):
        return int(data[index])

    redis = pytest.importorskip("redis")
    with pytest.raises((redis.ConnectionError, redis.ResponseError)):
        client.set("train", pytest.importorskip("cloudpickle").dumps(train))

    registry = Registry(url)
    registry.register("train", train)
    assert 0 < sum(client.memory_usage(key) for key in client.scan_iter()) < 1024
    for _ in range(2):  # unrelated jobs
        code = "import sys, pyobjstore; print(pyobjstore.Registry(sys.argv[1]).lookup('train')(-1))"
        assert run_script(code, url) == "42\n"
    registry.unregister("train")


@pytest.mark.integration
def test_an_unreachable_redis_is_explained_without_its_password(ledger):
    pytest.importorskip("redis")
    address = f"{LOOPBACK}:{free_port()}"
    registry = pickle.loads(pickle.dumps(Registry(f"redis://:hunter2@{address}/0")))
    for action in (lambda: registry.register("a", 1), lambda: registry.lookup("a")):
        with pytest.raises(pyobjstore.Error, match=f"Cannot use Redis at redis://{address}") as caught:
            action()
        assert "hunter2" not in str(caught.value) + repr(registry)
    assert not ledger.objects()


@pytest.mark.integration
def test_an_entry_whose_store_is_gone_is_explained_and_can_be_replaced(url, client):
    run_script("import sys, pyobjstore; pyobjstore.Registry(sys.argv[1]).register('old', 1)", url)
    registry = Registry(url)
    with pytest.raises(ObjectNotFoundError, match="store that held its value is gone"):
        registry.lookup("old")
    registry.register("old", 2)
    assert registry.lookup("old") == 2
    registry.unregister("old")


@pytest.mark.integration
def test_a_named_store_keeps_values_between_jobs_and_another_job_frees_them(url, client):
    name = f"test-{uuid.uuid4().hex}"
    store = pyobjstore.Store(name)
    try:
        code = "import sys, pyobjstore as p\nstore = p.Store(sys.argv[2])\n"
        code += "p.Registry(sys.argv[1], store=store).register('a', 1)"
        run_script(code, url, name)
        assert Registry(url).lookup("a") == 1
        Registry(url).register("a", 2)
        assert store.stats().objects == 0
        Registry(url).unregister("a")
    finally:
        store.destroy()


@pytest.mark.integration
@pytest.mark.parametrize(
    ("entry", "message"), [("junk", "no pyobjstore handle"), ('{"version": 2}', "newer")]
)
def test_a_foreign_entry_is_explained(url, client, entry, message):
    client.set("pyobjstore:registry:odd", entry)
    with pytest.raises(pyobjstore.StoreError, match=message):
        Registry(url).lookup("odd")


@pytest.mark.integration
def test_the_example_shows_the_failure_and_its_cure(url, client):
    example = Path(__file__).parents[2] / "examples" / "redis_trainable.py"
    output = run_script(example.read_text(), url, timeout=120)
    assert "Sent to Redis directly: failed" in output and output.count("loss") == 3


def test_a_registered_function_can_be_had_by_handle(registry, ledger):
    registry.register("sized", np.ones(MIB, "u1").__len__)
    registry.register("plain", 1)
    task = registry.shared("sized")
    assert ledger.nbytes() < 1.1 * MIB
    registry.unregister("sized")
    assert task() == MIB
    with pytest.raises(ValueError, match="not a function"):
        registry.shared("plain")
