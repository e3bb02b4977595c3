"""A kernel corrects any model on new rows, and vanishes on the protected ones."""

import pickle

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xgboost
from numpy.testing import assert_allclose, assert_array_equal
from problems import Data, boost, booster_for
from scipy import sparse
from scipy.optimize import brentq
from scipy.spatial.distance import cdist
from sklearn import ensemble
from sklearn.base import clone, is_classifier
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import LinearSVC

from skboost import LLBoostRegressor, StarEnsembleRegressor


def segment(n_classes=0, n_old=300, seed=0):
    """Return a narrow table whose new rows lie apart, and follow another law."""
    rng = np.random.default_rng(seed)
    X, moved = rng.normal(size=(n_old + 400, 4)), np.arange(n_old + 400) >= n_old
    X[moved, 0] += 4
    y = (
        np.where(moved, 2 * X[:, 2], 2 * X[:, 1])
        + np.sin(X[:, 3])
        + 0.1 * rng.normal(size=len(X))
    )
    y = np.digitize(y, [0] if n_classes == 2 else [-1, 1]) if n_classes else y
    parts = np.split(np.arange(len(X)), [n_old, n_old + 150])
    return Data(*(array[rows] for rows in parts for array in (X, y)))


TREES = {"n_estimators": 15, "random_state": 0}
HEADS = [
    (0, Ridge()),
    (0, ensemble.RandomForestRegressor(**TREES)),
    (0, ensemble.HistGradientBoostingRegressor(max_iter=20)),
    (0, xgboost.XGBRegressor(n_jobs=1, **TREES)),
    (0, lightgbm.LGBMRegressor(verbose=-1, n_jobs=1, **TREES)),
    (
        0,
        StarEnsembleRegressor(
            n_members=1, epochs_per_member=3, star_epochs=1, random_state=0
        ),
    ),
    (2, ensemble.RandomForestClassifier(4, random_state=0)),  # with many ties
    (3, ensemble.RandomForestClassifier(**TREES)),
    (2, ensemble.GradientBoostingClassifier(**TREES)),
    (3, ensemble.HistGradientBoostingClassifier(max_iter=20)),
    (3, xgboost.XGBClassifier(n_jobs=1, **TREES)),
    (2, lightgbm.LGBMClassifier(verbose=-1, n_jobs=1, **TREES)),
    (3, LinearSVC(random_state=0)),
]


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize(("n_classes", "head"), HEADS, ids=lambda v: type(v).__name__)
def test_any_model_learns_a_segment_and_keeps_the_rest(n_classes, head):
    data = segment(n_classes)
    data.X[:30] = data.X[30:60] * (1 + np.logspace(-16, -3, 30)[:, None])  # near copies
    head = clone(head).fit(data.X, data.y)
    model = pickle.loads(pickle.dumps(boost(head, data, kernel="laplacian")))

    assert not hasattr(model, "coef_")
    for method in ("predict", "predict_proba", "decision_function"):
        if hasattr(head, method):
            expected = getattr(head, method)(data.X)
            assert_allclose(getattr(model, method)(data.X), expected, atol=1e-7)
    assert (
        model.score(data.X_test, data.y_test)
        > 0.78
        > head.score(data.X_test, data.y_test)
    )
    assert model.best_score_ > model.baseline_score_
    if hasattr(head, "predict_proba"):
        probabilities = model.predict_proba(data.X_test)
        assert_allclose(probabilities.sum(axis=1), 1, rtol=1e-6)
        assert_array_equal(probabilities.argmax(axis=1), model.predict(data.X_test))


@pytest.mark.parametrize(
    ("kernel", "function"),
    [
        ("laplacian", lambda d: np.exp(-d)),
        ("rbf", lambda d: np.exp(-(d**2) / 2)),
        (lambda a, b: 1 / (1 + cdist(a, b)), lambda d: 1 / (1 + d)),
    ],
    ids=["laplacian", "rbf", "callable"],
)
@pytest.mark.parametrize("rank", [None, 10])
def test_the_correction_is_kernel_ridge_outside_the_protected_rows(
    kernel, function, rank
):
    data = segment(n_old=40)
    head = Ridge().fit(data.X, data.y)
    model = boost(head, data, kernel=kernel, length_scale=0.7, gamma=3.0, rank=rank)
    scale = np.r_[data.X, data.X_val].std(axis=0) * 0.7

    def k(A, B):
        return function(cdist(A / scale, B / scale))

    energy, vectors = (
        part[..., -(rank or 40) :] for part in np.linalg.eigh(k(data.X, data.X))
    )

    def outside(A):
        shadow = k(A, data.X) @ vectors / energy @ vectors.T @ k(data.X, data.X_val)
        return k(A, data.X_val) - shadow

    gram, drift = outside(data.X_val), outside(data.X)
    errors = data.y_val - head.predict(data.X_val)

    def weights(log_penalty):
        matrix = gram @ gram + drift.T @ drift + np.exp(log_penalty) * gram
        return np.linalg.lstsq(matrix, gram @ errors, rcond=1e-15)[0]

    best = weights(brentq(lambda p: weights(p) @ gram @ weights(p) - 9, -3, 9))
    change = model.predict(data.X_test) - head.predict(data.X_test)
    assert_allclose(change, outside(data.X_test) @ best, atol=1e-4)
    assert (model.rank_, model.length_scale_) == (rank or 40, 0.7)


@pytest.mark.parametrize("n_classes", [0, 3])
@pytest.mark.parametrize("parameters", [{}, {"max_drift": 0.3}, {"rank": 0.9}])
def test_it_combines_with_other_promises(n_classes, parameters, monkeypatch):
    monkeypatch.setattr("skboost._llboost.kernel.head.MAX_PROTECTED_POINTS", 100)
    data = segment(n_classes)
    head = (LogisticRegression() if n_classes else Ridge()).fit(data.X, data.y)
    mask = np.arange(150) < 5
    if n_classes and "rank" in parameters:
        parameters = parameters | {"preserve": "labels"}
    model = boost(head, data, {"must_fix": mask}, kernel="laplacian", **parameters)
    assert_allclose(model.predict(data.X_val[mask]), data.y_val[mask], atol=1e-6)
    assert model.score(data.X_test, data.y_test) > 0.7
    method = "decision_function" if n_classes else "predict"
    drift = np.abs(getattr(model, method)(data.X) - getattr(head, method)(data.X)).max()
    assert drift == pytest.approx(model.train_drift_)
    assert drift <= (parameters.get("max_drift", np.inf) if parameters else 1e-7)
    if is_classifier(head):
        assert_array_equal(model.predict(data.X), head.predict(data.X))


def with_words(X):
    table = pd.DataFrame(X).add_prefix("x").mask(np.abs(X) < 0.05)
    return table.assign(
        town=pd.Categorical(np.where(X[:, 0] > 2, "new", "old"), ["old", "new"])
    )


@pytest.mark.parametrize(
    "head",
    [
        ensemble.HistGradientBoostingRegressor(max_iter=20),
        make_pipeline(
            make_column_transformer(
                (OneHotEncoder(handle_unknown="ignore"), ["town"]),
                remainder=SimpleImputer(),
            ),
            ensemble.RandomForestRegressor(**TREES),
        ),
    ],
    ids=["native", "pipeline"],
)
def test_tables_with_categories_and_gaps_can_be_corrected_twice(head):
    data = segment().map_rows(with_words)
    head = clone(head).fit(data.X, data.y)
    first = boost(head, data, kernel="laplacian")
    assert_allclose(first.predict(data.X), head.predict(data.X), atol=1e-7)
    assert first.score(data.X_test, data.y_test) > 0.8
    seen = pd.concat([data.X, data.X_val])
    second = LLBoostRegressor(FrozenEstimator(first), protect=seen, kernel="laplacian")
    assert second.fit(data.X_test, data.y_test + 1).status_ == "boosted"
    assert_allclose(second.predict(seen), first.predict(seen), atol=1e-7)


@pytest.mark.parametrize(
    "hold", [np.ndarray.tolist, sparse.csr_array, pl.DataFrame, np.float32]
)
def test_containers_give_the_same_correction(hold):
    head, results = Ridge(tol=1e-12), []
    for data in (segment(), segment().map_rows(hold)):
        model = boost(clone(head).fit(data.X, data.y), data, kernel="laplacian")
        results.append(model.predict(data.X_test))
    assert_allclose(*results, atol=1e-4)


def test_a_log_link_keeps_predictions_positive():
    data = segment().map_targets(lambda y: np.exp(y / 3))
    head = PoissonRegressor().fit(data.X, data.y)
    model = boost(head, data, kernel="laplacian")
    assert_allclose(model.predict(data.X), head.predict(data.X), rtol=1e-7)
    assert np.corrcoef(np.log([model.predict(data.X_test), data.y_test]))[0, 1] > 0.8


def test_too_many_rows_are_refused_with_the_way_out(monkeypatch):
    monkeypatch.setattr("skboost._llboost.kernel.head.MAX_HELD_ROWS", 299)
    data = segment()
    head = Ridge().fit(data.X, data.y)
    with pytest.raises(
        ValueError, match=r"at most 299.*max_drift, or preserve='labels'"
    ):
        boost(head, data, kernel="laplacian")
    assert boost(head, data, kernel="laplacian", max_drift=0.1).status_ == "boosted"


class Contrary(LogisticRegression):
    def predict(self, X):
        return 1 - super().predict(X)


@pytest.mark.parametrize(
    ("head", "message"),
    [
        (ensemble.VotingClassifier([("a", LogisticRegression())]), "voting='soft'"),
        (Contrary(), "highest score"),
    ],
)
def test_a_classifier_whose_scores_do_not_decide_is_refused(head, message):
    data = segment(2)
    with pytest.raises(ValueError, match=message):
        booster_for(head, kernel="rbf").fit(data.X, data.y)


def table_with_categories():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(200, 2)), columns=["a", "b"])
    X["c"] = pd.Categorical(rng.choice(["u", "v"], 200))
    X.loc[150:, "b"] += 3
    y = X["a"] + 5 * (X.index >= 150)
    trees = HistGradientBoostingRegressor(max_iter=10).fit(X[:150], y[:150])
    return LLBoostRegressor(FrozenEstimator(trees), protect=X[:150]), X, y


def test_the_shipped_model_reads_columns_by_name():
    model, X, y = table_with_categories()
    shipped = model.set_params(kernel="laplacian").fit(X[150:], y[150:]).estimator_
    assert model.status_ == "boosted"
    assert_allclose(shipped.predict(X[["b", "a", "c"]]), shipped.predict(X))


def test_trees_on_categories_are_pointed_to_the_kernel():
    model, X, y = table_with_categories()
    with pytest.raises(ValueError, match="kernel='laplacian'"):
        model.set_params(trees=False).fit(X[150:], y[150:])
