"""A scikit-learn grid search, from loading the data to the scores."""

import contextlib
import time

import numpy as np

COLUMNS = 100


def write_data(path, nbytes):
    np.save(path, np.random.default_rng(0).random((nbytes // 8 // COLUMNS, COLUMNS)))


def run(backend, path):
    import joblib
    from sklearn.linear_model import Ridge
    from sklearn.model_selection import GridSearchCV

    start, allocating = time.perf_counter(), contextlib.nullcontext
    if backend == "pyobjstore":
        import pyobjstore.joblib

        pyobjstore.joblib.register()
        allocating = pyobjstore.allocating
    with allocating():
        x = np.load(path)
    search = GridSearchCV(Ridge(), {"alpha": [1e5, 1e3, 10, 1e4]}, cv=3, refit=False)
    with joblib.parallel_config(backend, n_jobs=-1):
        search.fit(x, x.sum(axis=1))
    assert search.best_params_ == {"alpha": 10}
    return {"seconds": time.perf_counter() - start, "scores": list(search.cv_results_["mean_test_score"])}
