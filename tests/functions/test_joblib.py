"""The joblib backend, beside loky. Most tests share one pool of two workers."""

import multiprocessing
import os
import signal
import threading
import time
import warnings

import joblib
import numpy as np
import psutil
import pytest
import threadpoolctl
from joblib import Parallel, delayed
from joblib.externals.loky import get_reusable_executor

import pyobjstore
import pyobjstore.joblib
from pyobjstore.joblib import _internals
from tests.support import eventually, run_script

LARGE = 1 << 18  # float64s, twice joblib's max_nbytes


@pytest.fixture(autouse=True)
def backend():
    pyobjstore.joblib.register()
    with joblib.parallel_config("pyobjstore", n_jobs=2):
        yield


@pytest.fixture(autouse=True, scope="module")
def no_workers_left():
    yield
    pids = worker_pids(backend="pyobjstore", n_jobs=2, idle_worker_timeout=0)
    eventually(lambda: not any(map(psutil.pid_exists, pids)))
    get_reusable_executor().shutdown()  # loky's


def worker_pids(**options):
    return set(Parallel(**options)(delayed(os.getpid)() for _ in range(8)))


def once_there(path, value):
    eventually(path.exists, 60)
    return value


def stay(path):
    (path / str(os.getpid())).touch()
    time.sleep(60)


def test_joblibs_private_names_mean_what_the_backend_takes_them_for():
    batches = []

    class Spy(_internals.AutoBatchingMixin, joblib.ParallelBackendBase):
        supports_retrieve_callback = True

        def effective_n_jobs(self, n_jobs):
            return 2

        def submit(self, func, callback):
            batches.append(_internals.calls_in(func))
            callback(func())

        def retrieve_result_callback(self, out):
            return out

    class Replaced(Spy):
        submit = None

        def configure(self, **_):
            raise _internals.FallbackToBackend(spy)

    spy = Spy(nesting_level=0)
    assert Parallel(backend=Replaced())([delayed(int)("11", base=2)]) == [3]
    assert batches == [[(int, ("11",), {"base": 2})]]
    parallel = Parallel(backend=spy)
    parallel._ready_batches.put([delayed(int)("1")])
    _internals.drop_unsent_batches(parallel)
    assert parallel([]) == [] and not _internals.has_failed(parallel)
    with pytest.raises(ZeroDivisionError):
        parallel(1 / 0 for _ in "a")
    assert _internals.has_failed(parallel)
    spy.reset_batch_stats()
    spy.batch_completed(1, 1e-3)
    assert spy.compute_batch_size() == 2


@pytest.mark.parametrize("options", [{}, {"batch_size": 7}, {"pre_dispatch": "all"}, {"n_jobs": 1}])
def test_results_keep_their_order(options):
    assert Parallel(**options)(delayed(lambda x: x * x)(i) for i in range(500)) == [i * i for i in range(500)]
    assert Parallel(**options)([]) == []


def test_generators_give_results_before_the_last_is_done(tmp_path):
    for return_as, order in (("generator", [0, 1]), ("generator_unordered", [1, 0])):
        tasks = [delayed(int)("1"), delayed(once_there)(tmp_path / return_as, 2)]
        results = Parallel(return_as=return_as)(tasks[i] for i in order)
        assert next(results) == 1
        (tmp_path / return_as).touch()
        assert list(results) == [2]


def test_workers_are_reused_and_n_jobs_counts_as_in_loky():
    pids = worker_pids() | worker_pids() | worker_pids()
    assert len(pids) <= 2 and os.getpid() not in pids
    assert [joblib.effective_n_jobs(n) for n in (-1, -1000, 3)] == [joblib.cpu_count(), 1, 3]
    with pytest.raises(ValueError, match="n_jobs"):
        worker_pids(n_jobs=0)
    with pytest.raises(ValueError, match="no option 'initialiser'"):
        worker_pids(initialiser=print)


def test_an_error_ends_the_running_tasks_and_the_parallel_works_again(tmp_path):
    def fail():
        eventually(lambda: os.listdir(tmp_path))
        raise KeyError("culprit")

    with Parallel() as parallel:
        with pytest.raises(KeyError, match="culprit") as caught:
            parallel([delayed(stay)(tmp_path), delayed(fail)()])
        assert 'raise KeyError("culprit")' in str(caught.value.__cause__)
        assert not psutil.pid_exists(int(os.listdir(tmp_path)[0]))
        with pytest.raises(pyobjstore.WorkerDiedError, match="SIGKILL"):
            parallel([delayed(signal.raise_signal)(signal.SIGKILL)])
        with pytest.raises(pyobjstore.SerializationError, match="lock"):  # late, so met in a callback
            parallel(delayed(str)(threading.Lock() if i == 20 else i) for i in range(30))
        assert parallel(delayed(abs)(-i) for i in range(3)) == [0, 1, 2]


@pytest.mark.parametrize("count", [2, 30])
def test_an_error_in_the_iterable_does_not_wait_for_running_tasks(count):
    def tasks():
        yield delayed(time.sleep)(600)
        yield from [delayed(int)()] * (count - 1)
        raise KeyError("culprit")

    with pytest.raises(KeyError, match="culprit"):
        Parallel(batch_size=1)(tasks())


def test_a_timeout_or_an_abandoned_generator_ends_the_tasks(tmp_path):
    with pytest.raises(multiprocessing.TimeoutError):
        Parallel(timeout=0.2)([delayed(time.sleep)(60)])
    results = Parallel(return_as="generator")([delayed(stay)(tmp_path)])
    (pid,) = eventually(lambda: os.listdir(tmp_path))
    with pytest.warns(UserWarning, match="cancelled"):
        results.close()
    assert not psutil.pid_exists(int(pid))


def test_a_failure_spares_another_call_that_is_under_way(tmp_path):
    other = Parallel(return_as="generator")([delayed(once_there)(tmp_path / "go", 1)])
    with pytest.raises(ZeroDivisionError):
        Parallel()([delayed(divmod)(1, 0)])
    (tmp_path / "go").touch()
    assert list(other) == [1]


def test_nested_calls_use_threads_and_then_none_unless_they_name_a_backend():
    def levels():
        name = type(joblib.parallel.get_active_backend()[0]).__name__
        return [name] if name == "SequentialBackend" else [name, *Parallel(2)([delayed(levels)()])[0]]

    def named():
        return os.getpid() not in worker_pids(backend="pyobjstore", n_jobs=2)

    assert Parallel()([delayed(levels)(), delayed(named)()]) == [
        ["ThreadingBackend", "SequentialBackend"],
        True,
    ]


def test_thread_limits_and_the_initializer(monkeypatch):
    def limits():
        return {
            int(os.environ["OMP_NUM_THREADS"]),
            *(p["num_threads"] for p in threadpoolctl.threadpool_info()),
        }

    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    assert Parallel()([delayed(limits)()]) == [{max(1, pyobjstore.limits.cpu_count() // 2)}]
    with joblib.parallel_config("pyobjstore", inner_max_num_threads=2, initializer=os.chdir, initargs=["/"]):
        assert Parallel()([delayed(limits)(), delayed(os.getcwd)()]) == [{2}, "/"]
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert Parallel()([delayed(limits)()]) == [{2}]


def test_every_task_may_write_to_its_own_large_array_wherever_it_is_held():
    script = f"""
        import joblib, numpy as np, pyobjstore.joblib
        from joblib import delayed

        DATA = np.zeros({LARGE})

        def add(number, data=None, same=None):
            data = DATA if data is None else data["x"] if type(data) is dict else data
            assert same is None or same is data
            data += number
            return data[:2]

        pyobjstore.joblib.register()
        for arguments in ({{}}, {{"data": DATA, "same": DATA}}, {{"data": {{"x": DATA}}}}):
            parallel = joblib.Parallel(2, "pyobjstore", batch_size=4)
            results = parallel(delayed(add)(number, **arguments) for number in range(16))
            assert [result[0] for result in results] == list(range(16)), (arguments, results)
        assert not DATA.any()
    """
    run_script(script)


def test_an_array_is_stored_once_with_no_file_and_freed_after_the_call(tmp_path):
    data = np.ones(8 * LARGE)
    eventually(lambda: pyobjstore.stats().used_bytes < data.nbytes / 2)

    def look(_):
        return pyobjstore.stats().used_bytes // data_nbytes, os.listdir(tmp_path)

    data_nbytes = data.nbytes
    with Parallel(temp_folder=tmp_path) as parallel:
        assert parallel(delayed(look)(each) for each in [data, [data]] * 10) == [(1, [])] * 20
        eventually(lambda: pyobjstore.stats().used_bytes < data.nbytes / 2)


def test_arrays_that_a_generator_makes_are_freed_as_it_goes():
    def look(array):
        return array[0], pyobjstore.stats().used_bytes // array.nbytes

    results = Parallel(batch_size=1)(delayed(look)(np.full(LARGE, float(i))) for i in range(40))
    assert [first for first, _ in results] == list(range(40)) and max(held for _, held in results) < 12


@pytest.mark.parametrize(
    ("name", "size", "max_nbytes", "within_a_call", "between_calls"),
    [
        ("loky", LARGE, "1M", 0, 0),
        ("pyobjstore", LARGE, "1M", 0, 2),
        ("pyobjstore", LARGE, None, 1, 2),
        ("pyobjstore", 10, "1M", 1, 2),
    ],
)
def test_what_tasks_see_of_an_array_that_changes(name, size, max_nbytes, within_a_call, between_calls):
    data = np.zeros(size)

    def tasks():
        for number in range(20):
            data[:] = number >= 10
            yield delayed(np.max)(data)

    with Parallel(backend=name, max_nbytes=max_nbytes, batch_size=1) as parallel:
        results = parallel(tasks())
        assert (results[0], results[-1]) == (0, within_a_call)
        data[:] = 2
        assert parallel([delayed(np.max)(data)]) == [between_calls]


def test_tasks_write_to_a_memmaps_file_through_any_view(tmp_path):
    def double(view):
        view *= 2
        return type(view), getattr(view, "filename", None)

    out = np.memmap(tmp_path / "out", np.int64, "w+", offset=24, shape=(6, 4))
    out[:] = expected = np.arange(24).reshape(6, 4)
    views = [out[:2].T, out[2, ::-1], np.asarray(out)[3:, 1::2]]
    kinds = Parallel()(delayed(double)(view) for view in views)
    expected[:3] *= 2
    expected[3:, 1::2] *= 2
    assert (out == expected).all()
    assert kinds == [(np.memmap, out.filename)] * 2 + [(np.ndarray, None)]

    private = np.memmap(tmp_path / "out", np.int64, "c")
    private[:] = 5
    assert Parallel()([delayed(np.max)(private)]) == [5]
    (tmp_path / "out").unlink()
    assert Parallel()([delayed(np.sum)(out)]) == [expected.sum()]


def test_proxies_and_refs_arrive_as_themselves():
    ref = pyobjstore.put("value")
    with multiprocessing.get_context("spawn").Manager() as manager:
        seen = manager.list()
        Parallel()(delayed(lambda into, ref: into.append(ref.get()))(seen, ref) for _ in range(3))
        assert list(seen) == ["value"] * 3


def test_ctrl_c_ends_the_program_and_its_tasks(tmp_path):
    script = """
        import joblib, os, psutil, signal, time, pyobjstore.joblib

        def interrupt(pid):
            os.kill(pid, signal.SIGINT)
            time.sleep(600)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        pyobjstore.joblib.register()
        try:
            joblib.Parallel(2, "pyobjstore")([joblib.delayed(interrupt)(os.getpid())])
        except KeyboardInterrupt:
            print(psutil.Process().children(recursive=True))
    """
    assert run_script(script) == "[]\n"


def test_scikit_learn_gives_lokys_results():
    from scipy import sparse
    from sklearn import base, ensemble, linear_model, model_selection, pipeline, preprocessing

    class Shift(base.TransformerMixin, base.BaseEstimator):
        def fit(self, x, y=None):
            self.mean_ = x.mean(axis=0)
            return self

        def transform(self, x):
            return x - self.mean_

    random = np.random.default_rng(0)
    x = random.normal(size=(7000, 20))
    y = x @ random.normal(size=20) + random.normal(size=len(x))
    model = pipeline.make_pipeline(Shift(), preprocessing.StandardScaler(copy=False), linear_model.Ridge())
    grid = {"ridge__alpha": [0.1, 10, 1000, -1]}  # the last one fails, and scores nan

    def results():
        search = model_selection.GridSearchCV(model, grid, cv=3).fit(x, y)
        sampled = model_selection.RandomizedSearchCV(model, grid, n_iter=2, cv=2, random_state=0).fit(x, y)
        folds = model_selection.cross_validate(model, x, y, cv=3, return_estimator=True)
        assert type(folds["estimator"][0][0]) is Shift
        bagging = ensemble.BaggingRegressor(linear_model.Ridge(), 4, random_state=0).fit(x, y)
        return [
            search.cv_results_["mean_test_score"],
            sampled.cv_results_["mean_test_score"],
            folds["test_score"],
            model_selection.cross_val_predict(linear_model.Ridge(), sparse.csr_matrix(x), y, cv=2),
            bagging.predict(x),
        ]

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ours = results()
        with joblib.parallel_config("loky"):
            lokys = results()
    for mine, theirs in zip(ours, lokys, strict=True):
        np.testing.assert_array_equal(mine, theirs)
