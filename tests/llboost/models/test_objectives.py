"""A head keeps its own objective: its quantile, weights, link, threshold or labels."""

import pickle

import numpy as np
import pytest
import xgboost
from numpy.testing import assert_allclose, assert_array_equal
from problems import boost, make_data, outputs
from sklearn import linear_model as lm
from sklearn import metrics
from sklearn.base import clone
from sklearn.datasets import make_classification
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier
from sklearn.neural_network import MLPClassifier

from skboost import LLBoostClassifier, LLBoostRegressor
from skboost._llboost.core.links import (
    Expectile,
    Huber,
    Log,
    Quantile,
    Share,
    Sigmoid,
    Softmax,
)

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
RNG = np.random.default_rng(0)
SCORES, VALUES = RNG.normal(size=(3, 40)), RNG.gamma(2, size=(3, 40))


@pytest.mark.parametrize(
    "link",
    [
        Softmax(0.5),
        Sigmoid(2.0),
        Huber(0.7),
        Quantile([0.1, 0.5, 0.9], 3.0),
        Expectile(0.8),
        Share(2.0),
        *(Log(power, SCORES) for power in (1, 1.5, 2)),
    ],
    ids=lambda link: type(link).__name__,
)
def test_a_links_gradient_is_that_of_its_loss(link):
    targets, step = VALUES / VALUES.sum(axis=0), 1e-6 * SCORES[::-1]
    (up, _), (down, _) = (link.loss(SCORES + s, targets, np) for s in (step, -step))
    gradient = link.loss(SCORES, targets, np)[1]
    assert_allclose((up - down) / 2, np.sum(gradient * step, axis=0), atol=1e-12)


@pytest.mark.parametrize("power", [1, 1.5, 2])
def test_the_log_links_loss_is_half_the_deviance(power):
    y = VALUES[:1] * (power == 2 or VALUES[:1] > 1)
    expected = metrics.mean_tweedie_deviance(y[0], np.exp(SCORES[0]), power=power) / 2
    assert Log(power, SCORES).loss(SCORES[:1], y, np)[0].mean() == pytest.approx(
        expected
    )


@pytest.mark.parametrize("level", [0.1, 0.9])
@pytest.mark.parametrize("parameters", [{"rank": 0}, {"kernel": "laplacian"}])
def test_a_quantile_head_moves_to_the_new_quantile(level, parameters):
    data, rng = make_data("regression", 60, 400, 4), np.random.default_rng(1)
    data = data.map_targets(lambda y: y + 3 * rng.normal(size=len(y)))
    data.y[:] += 3 if level < 0.5 else -3  # so that the head is far off
    head = lm.QuantileRegressor(quantile=level, alpha=0).fit(data.X, data.y)
    for X in (data.X_val, data.X_test):
        X[:, 0] += 6 * ("kernel" in parameters)
    model = boost(head, data, **parameters)
    fresh = clone(head).fit(data.X_val, data.y_val)
    old, ours, best = (
        metrics.mean_pinball_loss(data.y_test, each.predict(data.X_test), alpha=level)
        for each in (head, model, fresh)
    )
    covered = np.mean(data.y_test <= model.predict(data.X_test))
    assert ours < min(old, 1.2 * best)
    # The protected rows' price and the penalty stop it a little short.
    assert covered == pytest.approx(level, abs=0.15)


def test_a_huber_head_ignores_outliers():
    data = make_data("regression", 20, 300, 30)
    data.y_val[::10] += 500
    head = lm.HuberRegressor().fit(data.X, data.y)
    test = data.X_test, data.y_test
    assert boost(head, data).score(*test) > head.score(*test) + 0.1


@pytest.mark.parametrize("weights", ["balanced", {0: 1, 1: 12}])
def test_a_weighted_head_keeps_its_recall(weights):
    X, y = make_classification(
        9000, 20, n_informative=8, weights=[0.93], class_sep=0.6, random_state=0
    )
    head = lm.LogisticRegression(class_weight=weights).fit(X[:200], y[:200])
    model = LLBoostClassifier(
        FrozenEstimator(head), protect=X[:200], preserve="outputs", rank=0
    )
    model.fit(X[200:3000], y[200:3000])
    before, after = (
        metrics.balanced_accuracy_score(y[3000:], m.predict(X[3000:]))
        for m in (head, model)
    )
    assert after > before + 0.02


@pytest.mark.parametrize(
    "head",
    [lm.PoissonRegressor(), lm.GammaRegressor(), lm.TweedieRegressor(power=1.5)],
    ids=str,
)
@pytest.mark.parametrize(("n_train", "limit"), [(20, None), (100, 0.5)])
def test_a_log_link_is_kept(head, n_train, limit):
    data = make_data("regression", n_train, 300).map_targets(lambda y: np.exp(y / 8))
    head = clone(head).fit(data.X, data.y)
    mask = (np.arange(300) == 0) & (limit is None)
    model = boost(head, data, {"must_fix": mask}, max_drift=limit)
    assert type(model.estimator_) is type(head)
    drift = np.abs(model.predict(data.X) - head.predict(data.X)).max()
    assert drift == model.train_drift_ <= (limit or 1e-9)
    assert drift >= 0.99 * (limit or 0)
    assert_allclose(model.predict(data.X_val)[mask], data.y_val[mask])
    test = data.X_test, data.y_test
    assert model.estimator_.score(*test) > head.score(*test) + 0.03
    with pytest.raises(ValueError, match="targets must be"):
        boost(head, data, {"y_val": -data.y_val})


@pytest.mark.parametrize(
    "head",
    [
        FixedThresholdClassifier(lm.LogisticRegression(), threshold=0.2),
        FixedThresholdClassifier(lm.LogisticRegression(), threshold=0.2, pos_label=0),
        FixedThresholdClassifier(lm.RidgeClassifier(), threshold=0.3),
        TunedThresholdClassifierCV(lm.LogisticRegression(), scoring="f1", cv=2),
    ],
    ids=str,
)
def test_labels_are_kept_at_the_heads_threshold(head):
    data = make_data("binary", 100, 400, 15)
    head = clone(head).fit(data.X, np.where(np.arange(100) % 5, data.y, 1 - data.y))
    wrong = np.flatnonzero(head.predict(data.X_val) != data.y_val)
    margins = np.abs(outputs(head, data.X_val[wrong]))
    mask = np.arange(400) == wrong[margins.argmin()]
    model = boost(head, data, {"must_fix": mask})
    assert type(model.estimator_) is type(head)
    assert_array_equal(model.predict(data.X), head.predict(data.X))
    assert_array_equal(model.predict(data.X_val[mask]), data.y_val[mask])
    before, after = (
        metrics.roc_auc_score(data.y_test, outputs(m, data.X_test))
        for m in (head, model)
    )
    assert after > before
    with pytest.raises(ValueError, match='solver="convex"'):
        boost(head, data, solver="random")


@pytest.mark.parametrize(
    "head",
    [
        OneVsRestClassifier(lm.LogisticRegression()),
        MultiOutputClassifier(lm.LogisticRegression()),
        lm.RidgeClassifier(),
        MLPClassifier(hidden_layer_sizes=60, max_iter=30, random_state=0),
    ],
    ids=str,
)
@pytest.mark.parametrize("n_train", [20, 70])
def test_each_of_several_labels_is_kept(head, n_train):
    data = make_data("multi-output", n_train, 300).map_targets(lambda y: (y > 0) * 1)
    head = clone(head).fit(data.X, data.y)
    stored, model = pickle.dumps(head), boost(head, data)
    assert pickle.dumps(head) == stored
    assert_array_equal(model.predict(data.X), head.predict(data.X))
    before, after = (
        np.mean(m.predict(data.X_test) == data.y_test) for m in (head, model)
    )
    assert after > before + 0.02
    assert hasattr(model, "predict_proba") == hasattr(head, "predict_proba")


@pytest.mark.parametrize("kind", ["regression", "binary", "multiclass"])
def test_xgboosts_linear_booster(kind):
    data = make_data(kind)
    head = xgboost.XGBRegressor if kind == "regression" else xgboost.XGBClassifier
    head = head(booster="gblinear", reg_lambda=0.1, n_jobs=1).fit(data.X, data.y)
    before = outputs(head, data.X_test)
    model = pickle.loads(pickle.dumps(boost(head, data)))
    assert type(model.estimator_) is type(head)
    assert_array_equal(outputs(head, data.X_test), before)
    assert_allclose(outputs(model, data.X), outputs(head, data.X), atol=1e-4)
    assert (
        model.score(data.X_test, data.y_test)
        > head.score(data.X_test, data.y_test) + 0.05
    )


def test_quantiles_of_an_overfitted_model_stay_apart():
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(1200, 2))
    X[200:, 0] += 1
    y = 4 * np.maximum(X[:, 0], 1) + rng.normal(size=1200)
    head = xgboost.XGBRegressor(
        objective="reg:quantileerror", quantile_alpha=[0.1, 0.9], n_jobs=1
    ).set_params(n_estimators=40)
    head = FrozenEstimator(head.fit(X[:200], y[:200]))
    model = LLBoostRegressor(head, protect=X[:200], kernel="laplacian", length_scale=6)
    model.fit(X[200:450], np.c_[y, y][200:450])
    covered = np.mean(y[450:, None] < model.predict(X[450:]), axis=0)
    assert_allclose(covered, [0.1, 0.9], atol=0.13)
