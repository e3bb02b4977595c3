"""The convex solver against general-purpose optimisers and plain cross-validation."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from problems import KINDS, boost, fit_head, make_data, weights_of, with_ones
from scipy.linalg import null_space
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.metrics import mean_squared_error
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from skboost import LLBoostRegressor, make_head
from skboost._llboost.device import cpu_backend
from skboost._llboost.losses import CrossEntropy, SquaredError, fit_temperature
from skboost._llboost.metrics import one_hot


def outputs_only(head):
    return {} if isinstance(head, Ridge) else {"preserve": "outputs"}


def logits(scores):
    return np.hstack([0 * scores, scores]) if scores.shape[1] == 1 else scores


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("n_val", "rank"), [(8, None), (60, None), (8, 3), (60, 3)])
@pytest.mark.parametrize("gamma", [1.0, 50.0])
def test_the_optimum_matches_slsqp(kind, n_val, rank, gamma):
    data = make_data(kind, n_train=10, n_val=n_val, n_features=22, seed=1)
    rng = np.random.default_rng(0)
    head = fit_head(data)
    weight, weight_val = rng.uniform(0.5, 2, 10), rng.uniform(0.5, 2, n_val)
    X, X_val, old = with_ones(data.X), with_ones(data.X_val), weights_of(head)
    free = null_space(np.linalg.svd(X * weight[:, None] ** 0.5)[2][: rank or 10])
    regression = isinstance(head, Ridge)

    def objective(delta):
        new, moved, kept = X_val @ (old + delta).T, X @ (old + delta).T, X @ old.T
        if regression:
            errors = new - data.y_val.reshape(new.shape)
            return weight_val @ np.sum(errors**2, 1) + weight @ np.sum(
                (moved - kept) ** 2, 1
            )
        new, moved, kept = (log_softmax(logits(s), axis=1) for s in (new, moved, kept))
        divergence = np.sum(np.exp(kept) * (kept - moved), axis=1)
        return weight @ divergence - weight_val @ new[np.arange(n_val), data.y_val]

    start = objective(0)
    reference = minimize(
        lambda a: objective(a.reshape(len(old), -1) @ free.T) / start,
        np.zeros(len(old) * free.shape[1]),
        method="SLSQP",
        constraints={"type": "ineq", "fun": lambda a: 1 - a @ a / gamma**2},
        options={"ftol": 1e-13, "maxiter": 2000},
    )
    weights = {"sample_weight": weight, "sample_weight_val": weight_val}
    scoring = None if regression else "neg_log_loss"
    model = boost(
        head,
        data,
        weights,
        gamma=gamma,
        rank=rank,
        scoring=scoring,
        **outputs_only(head),
    )

    assert objective(model.perturbation_) / start == pytest.approx(
        reference.fun, abs=1e-6
    )
    if gamma == 1:
        assert_allclose(
            model.perturbation_, reference.x.reshape(len(old), -1) @ free.T, atol=1e-4
        )


@pytest.mark.parametrize("kind", KINDS)
def test_with_nothing_held_it_is_the_refit_on_both_sets(kind):
    data = make_data(kind, n_train=60)
    both = np.r_[data.X, data.X_val], np.r_[data.y, data.y_val]
    kind_of_head = Ridge if data.y.dtype.kind == "f" else LogisticRegression
    head, refit = (
        kind_of_head(fit_intercept=False, tol=1e-12, max_iter=1000).fit(*rows)
        for rows in ((data.X, data.y), both)
    )
    model = boost(
        head,
        data,
        rank=0,
        gamma=np.linalg.norm(refit.coef_ - head.coef_),
        **outputs_only(head),
    )
    assert_allclose(model.coef_, refit.coef_, atol=1e-5)


@pytest.mark.parametrize("n_directions", [5, 30])
def test_leave_one_out_matches_refitting(n_directions):
    rng = np.random.default_rng(0)
    X, y, weights = (
        rng.normal(size=(30, n_directions)),
        rng.normal(size=30),
        rng.uniform(1, 3, 30),
    )
    loss = SquaredError(X, np.zeros((1, 30)), y[None], weights, cpu_backend(0))
    for penalty, _, held_out in list(loss.path())[::8]:
        ridge = Ridge(penalty, fit_intercept=False)
        expected = cross_val_predict(
            ridge, X, y, cv=LeaveOneOut(), params={"sample_weight": weights}
        )
        assert_allclose(held_out[0], expected, atol=1e-6)


def test_folds_match_refitting():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(60, 8)), np.repeat([0, 1], 30)
    loss = CrossEntropy(
        X, np.zeros((1, 60)), one_hot(y, 1), np.ones(60), cpu_backend(0), logits=True
    )
    folds = [(np.arange(60) % 5 != k, np.arange(60) % 5 == k) for k in range(5)]
    folds = [tuple(map(np.flatnonzero, fold)) for fold in folds]
    for penalty, _, held_out in list(loss.path())[:4]:
        model = LogisticRegression(C=1 / penalty, fit_intercept=False, tol=1e-10)
        expected = cross_val_predict(model, X, y, cv=folds, method="decision_function")
        assert_allclose(held_out[0], expected, atol=0.03 * np.abs(expected).max())


def error_ratio(data):
    head = fit_head(data)
    after, before = (
        mean_squared_error(data.y_test, model.predict(data.X_test))
        for model in (boost(head, data), head)
    )
    return after / before


def test_auto_nears_the_limit_on_noiseless_gaussian_rows():
    ratios = [
        error_ratio(make_data("regression", 100, 100, 400, seed)) for seed in range(20)
    ]
    assert np.mean(ratios) <= 0.70


def test_auto_does_little_harm_on_noise():
    rng = np.random.default_rng(0)
    problems = (make_data("regression", 30, 30, 100, seed) for seed in range(30))
    noise = (data.map_targets(lambda y: rng.normal(size=len(y))) for data in problems)
    ratios = np.array([error_ratio(data) for data in noise])
    assert np.mean(ratios) <= 1.03
    assert np.mean(ratios == 1) > 0.5


def test_auto_does_little_harm_on_collinear_rows():
    ratios = []
    for seed in range(30):
        tails = np.random.default_rng(seed).standard_t(3, size=(560, 80))
        X = tails * np.logspace(0, -6, 80)
        y = 20 * X[:, 3]
        data = replace(
            make_data("regression"),
            **{"X": X[:40], "X_val": X[40:60], "X_test": X[60:]},
            **{"y": y[:40], "y_val": y[40:60], "y_test": y[60:]},
        )
        ratios.append(error_ratio(data))
    assert np.mean(ratios) <= 1.03


def test_copies_of_a_row_are_no_evidence():
    data = make_data("regression", n_val=30)
    head = fit_head(data)
    tripled = {"X_val": np.tile(data.X_val, (3, 1)), "y_val": np.tile(data.y_val, 3)}
    once, thrice = (boost(head, data, rows).search_results_ for rows in ({}, tripled))
    assert_allclose(thrice["out_of_fold_score"], once["out_of_fold_score"])


def test_a_head_of_zeros_can_be_boosted():
    data = make_data("regression")
    for solver in ("convex", "random"):
        model = LLBoostRegressor(make_head(np.zeros(50)), protect=data.X, solver=solver)
        assert model.fit(data.X_val, data.y_val).best_score_ > model.baseline_score_


def test_the_temperature_recovers_the_scale_of_logits():
    rng = np.random.default_rng(0)
    true = 2 * rng.normal(size=(3, 5000))
    temperature = fit_temperature(true / 7, softmax(true, axis=0), np.ones(5000))
    assert temperature == pytest.approx(1 / 7, rel=0.01)


def test_scores_that_are_not_logits_may_have_any_scale():
    data = make_data("multiclass")
    head, loud = (RidgeClassifier().fit(data.X, data.y) for _ in range(2))
    loud.coef_, loud.intercept_ = 100 * head.coef_, 100 * head.intercept_
    model = boost(head, data)
    assert (
        model.score(data.X_test, data.y_test)
        > head.score(data.X_test, data.y_test) + 0.05
    )
    assert_allclose(
        boost(loud, data).perturbation_, 100 * model.perturbation_, atol=1e-4
    )
