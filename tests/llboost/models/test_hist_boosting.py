"""What is special to a patched HistGradientBoosting model: its codes and its tools."""

import pickle

import numpy as np
import pandas as pd
import pytest
import skops.io
from numpy.testing import assert_allclose, assert_array_equal
from onnxruntime import InferenceSession
from sklearn.base import is_classifier
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
)
from sklearn.frozen import FrozenEstimator
from sklearn.inspection import partial_dependence
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skboost import Condition, LLBoostClassifier, LLBoostRegressor, Rule, add_rules

shap = pytest.importorskip("shap")


def patch(model, protect):
    kind = LLBoostClassifier if is_classifier(model) else LLBoostRegressor
    return kind(FrozenEstimator(model), protect=protect, max_trees=8, random_state=0)


def with_segment(n_classes, *steps):
    """Return a model, its patch, and rows of which the first 200 are protected."""
    rng = np.random.default_rng(n_classes)
    X = rng.uniform(size=(400, 3)).astype(np.float32)
    X[200:, 0] += 1
    y = np.where(X[:, 0] > 1, 1 - X[:, 2], X[:, 1])
    y = (y * n_classes).astype(int) if n_classes else y
    X[:, 1:][rng.random((400, 2)) < 0.05] = np.nan
    kind = (
        HistGradientBoostingClassifier if n_classes else HistGradientBoostingRegressor
    )
    last = kind(early_stopping=True, n_iter_no_change=1, tol=0.01, random_state=0)
    model = (make_pipeline(*steps, last) if steps else last).fit(X[:200], y[:200])
    assert last.n_iter_ < last.max_iter
    patched = patch(model, X[:200])
    patched.fit(X[200:300], y[200:300], must_fix=np.arange(100) < 5)
    assert patched.score(X[300:], y[300:]) > model.score(X[300:], y[300:]) + 0.2
    return model, patched.estimator_, X


@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_shap_and_skops_read_the_patched_model(n_classes):
    model, served, X = with_segment(n_classes)
    raw = "decision_function" if n_classes else "predict"
    explanation = shap.TreeExplainer(served)(X)
    total = explanation.values.sum(axis=1) + explanation.base_values
    assert_allclose(total, getattr(served, raw)(X), atol=1e-9)

    trusted = skops.io.get_untrusted_types(data=skops.io.dumps(model))
    loaded = skops.io.loads(skops.io.dumps(served), trusted=trusted)
    assert_array_equal(getattr(loaded, raw)(X), getattr(served, raw)(X))
    assert_array_equal(getattr(loaded, raw)(X[:200]), getattr(model, raw)(X[:200]))
    curves = partial_dependence(served, X, [0], method="recursion")["average"]
    assert np.isfinite(curves).all()


@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_a_patched_pipeline_converts_to_onnx(n_classes):
    from skl2onnx import to_onnx

    _, served, X = with_segment(n_classes, StandardScaler())
    graph = to_onnx(served, X[:1], options={"zipmap": False} if n_classes else None)
    *_, found = InferenceSession(graph.SerializeToString()).run(None, {"X": X})
    expected = served.predict_proba(X) if n_classes else served.predict(X)[:, None]
    assert_allclose(found, expected, atol=1e-5)


def shops(n_rows, *codes):
    """Return rows whose second column has categories, which the model moves first."""
    rng = np.random.default_rng(n_rows)
    places, size = rng.integers(len(codes), size=n_rows), rng.uniform(size=n_rows)
    shop = pd.Categorical([codes[place] for place in places])
    return pd.DataFrame({"size": size, "shop": shop}), size + places % 3


@pytest.mark.parametrize(
    ("known", "new", "other"),
    [
        (["b", "d", "f", None], "c", "e"),
        ([10, 20, 30, 40], 15, 25),
        ([10, 20, 30, None], -1, 35),
        ([10, 20, 30], 40.5, 40),
    ],
)
def test_a_new_category_gets_a_code_and_the_others_keep_their_outputs(
    known, new, other
):
    model = HistGradientBoostingRegressor(max_iter=9).fit(*(old := shops(300, *known)))
    before, (X, y) = pickle.dumps(model), shops(60, new)
    served = patch(model, old[0]).fit(X, y + 9).estimator_
    assert type(served) is type(model)
    assert pickle.dumps(model) == before
    assert np.abs(served.predict(X) - y - 9).mean() < 0.3
    for rest, _ in shops(500, *known), shops(50, other, None):
        assert_array_equal(served.predict(rest), model.predict(rest))

    again = add_rules(served, [Rule([Condition("shop", "in", [other, known[1]])], 2)])
    X, _ = shops(500, *known, new, other)
    listed = X["shop"].isin([other, known[1]])
    assert_allclose(again.predict(X) - served.predict(X), 2 * listed)


def test_a_column_with_no_code_left_gets_the_trees_beside_the_model():
    X, y = shops(3000, *range(255))
    model = HistGradientBoostingRegressor(max_iter=2).fit(X, y)
    rows = shops(20, 7, 300, 301)[0]
    for listed, is_native in ([300], True), ([300, 301], False):
        served = add_rules(model, [Rule([Condition("shop", "in", listed)], 2)])
        assert isinstance(served, HistGradientBoostingRegressor) == is_native
        moved = served.predict(rows) - model.predict(rows)
        assert_allclose(moved, 2 * rows["shop"].isin(listed))
    with pytest.raises(ValueError, match="no category 'seven'"):
        add_rules(model, [Rule([Condition("shop", "==", "seven")], 2)])


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_a_row_with_a_value_that_is_not_finite_is_fixed(value):
    X = np.random.default_rng(0).normal(size=(100, 1))
    model = HistGradientBoostingRegressor(max_iter=3).fit(X, X[:, 0])
    rows, y = np.array([[value]]), [7.0]
    served = patch(model, X).fit(rows, y, must_fix=True).estimator_
    assert_allclose(served.predict(rows), y)


def test_a_warm_start_goes_on_from_the_added_trees():
    X, y = shops(300, "a", "b", "c")
    model = HistGradientBoostingRegressor(max_iter=50, warm_start=True).fit(X, y)
    rule = Rule([Condition("shop", "==", "b"), Condition("size", ">", 0.5)], 5)
    served = add_rules(model, [rule])
    assert served.score(X, y) < 0
    assert served.set_params(max_iter=100).fit(X, y).score(X, y) > 0.8
