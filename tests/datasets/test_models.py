import numpy as np
import pytest
from sklearn import cluster, decomposition, ensemble, linear_model, neighbors, pipeline, preprocessing, svm

import pyobjstore
from tests.datasets.helpers import LARGE, copied_share, round_trip

FEATURES = np.random.default_rng(0).random((400, 100))
LABELS = (FEATURES[:, 0] > 0.5).astype(int)


@pytest.mark.parametrize(
    "model",
    [
        linear_model.LogisticRegression(),
        svm.SVC(),
        neighbors.KNeighborsClassifier(algorithm="kd_tree"),
        ensemble.RandomForestClassifier(5, random_state=0),
        ensemble.HistGradientBoostingClassifier(max_iter=3, max_bins=8),
        cluster.KMeans(2, n_init=1, random_state=0),
        pipeline.make_pipeline(
            preprocessing.StandardScaler(copy=False),
            decomposition.PCA(3, random_state=0),
            linear_model.Ridge(),
        ),
    ],
    ids=lambda model: type(model).__name__,
)
def test_fetched_data_can_be_fitted_on_and_the_fetched_model_predicts(model):
    data = pyobjstore.put((FEATURES, LABELS))
    model.fit(*data.get())
    np.testing.assert_allclose(round_trip(model).predict(data.get()[0]), model.predict(FEATURES.copy()))
    np.testing.assert_array_equal(data.get()[0], FEATURES)


def test_explain_finds_that_trees_copy_their_buffers_and_neighbours_do_not():
    noise = np.random.default_rng(0).random(len(LABELS))
    assert copied_share(ensemble.ExtraTreesRegressor(10).fit(FEATURES, noise)) > 0.95
    assert copied_share(neighbors.KNeighborsRegressor().fit(FEATURES, noise)) < 0.05


class CopiesOnLoading:
    def __init__(self, data):
        self.data = data

    def __setstate__(self, state):
        self.data = state["data"].copy()


def test_explain_names_each_large_part_by_what_really_happened_to_it(store):
    captured = np.ones(3 * LARGE, "u1")
    value = {
        "array": np.ones(LARGE, "u1"),
        "model": CopiesOnLoading(np.ones(2 * LARGE, "u1")),
        "more": [b"x" * LARGE, lambda: captured],
        "small": 1,
    }
    report = pyobjstore.explain(value, store=store)
    assert {part.path: (part.shared_bytes // LARGE, part.copied_bytes // LARGE) for part in report.parts} == {
        "value['array']": (1, 0),
        "value['model'].data": (0, 2),
        "value['more'][0]": (0, 1),
        "value['more'][1].captured": (3, 0),
    }
    assert (report.shared_bytes, report.copied_bytes // LARGE) == (4 * LARGE, 3)
    assert str(report).splitlines()[-1].split()[0] == "total"
    assert store.stats().objects == 0


def test_explain_copes_with_small_cyclic_and_very_long_values():
    cycle = [np.ones(LARGE)]
    cycle.append(cycle)
    assert [part.path for part in pyobjstore.explain(cycle).parts] == ["value[0]"]
    assert pyobjstore.explain(np.ones(3)).shared_bytes == 0
    (part,) = pyobjstore.explain(list(range(100_000))).parts
    assert (part.path, part.type, part.shared_bytes) == ("value", "list", 0)
