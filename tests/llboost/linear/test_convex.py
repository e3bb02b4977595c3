"""The convex solver against general-purpose optimisers and plain cross-validation."""

from dataclasses import replace

import clarabel
import numpy as np
import pytest
from numpy.testing import assert_allclose
from problems import (
    KINDS,
    boost,
    fit_head,
    logits,
    make_data,
    outputs_only,
    weights_of,
    with_ones,
)
from scipy import sparse
from scipy.linalg import null_space
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.metrics import mean_squared_error
from sklearn.model_selection import LeaveOneGroupOut, PredefinedSplit, cross_val_predict

from skboost import LLBoostRegressor, make_head
from skboost._llboost.core.constraints import KeepLabels, MaxDrift
from skboost._llboost.core.held_out import N_FOLDS
from skboost._llboost.core.links import (
    Identity,
    Sigmoid,
    Softmax,
    with_fitted_temperature,
)
from skboost._llboost.linear.convex import lbfgs, smooth
from skboost._llboost.linear.convex.quadratic import LeastSquares
from skboost._llboost.linear.convex.search import ConvexSearch
from skboost._llboost.linear.problem import NewRows, PenalisedRows, Problem
from skboost._utils.backend import cpu_backend
from skboost._utils.design_matrix import DesignMatrix

CPU = cpu_backend(0)


def new_rows(X, targets, scores=None, weights=None, groups=None):
    return NewRows(
        DesignMatrix(X, CPU),
        np.zeros(targets.shape) if scores is None else scores,
        targets,
        np.ones(X.shape[0]) if weights is None else weights,
        np.arange(X.shape[0]) if groups is None else groups,
    )


def conic_optimum(P, q, blocks):
    """Minimise x P x / 2 + q x, with each block's b - A x in its cone, by Clarabel."""
    A, b, cones = zip(*blocks, strict=True)
    options = clarabel.DefaultSettings()
    options.verbose = False
    matrices = sparse.csc_matrix(np.triu(P)), q, sparse.csc_matrix(np.vstack(A))
    solver = clarabel.DefaultSolver(*matrices, np.concatenate(b), list(cones), options)
    solution = solver.solve()
    assert "Solved" in str(solution.status)
    return np.array(solution.x)


def ball(gamma, size, n_variables):
    A = -np.eye(size + 1, n_variables, k=-1) * (np.arange(n_variables) < size)
    return A, np.r_[gamma, np.zeros(size)], clarabel.SecondOrderConeT(size + 1)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(("n_old", "d", "k"), [(15, 8, 3), (150, 3, 3), (40, 5, 4)])
@pytest.mark.parametrize("gamma", [0.5, 30.0])
def test_keeping_labels_reaches_the_optimum_of_clarabel(n_old, d, k, gamma, container):
    rng, link, margin = np.random.default_rng(0), Softmax(), 0.05
    X = rng.normal(size=(n_old + 30, d))
    W = rng.normal(size=(k, d))
    scores, old, new = W @ X.T, slice(n_old), slice(n_old, None)
    targets = softmax(scores, axis=0)
    truth = link.decide((W + 2 * rng.normal(size=W.shape)) @ X[new].T)
    targets[:, new] = np.arange(k)[:, None] == truth
    labels = KeepLabels(link, margin, 0.0).on_rows(scores[:, old], CPU)
    protected = PenalisedRows(
        DesignMatrix(container(X[old]), CPU), np.ones(n_old), scores[:, old], (labels,)
    )
    rows = new_rows(container(X[new]), truth, scores[:, new])
    found = ConvexSearch(Problem(link, rows, protected), gamma).solve()

    # The variables are the step, each row's log-sum-exp, and each class's share of it.
    n, size = len(X), k * d
    eye = np.eye(size + n + n * k)
    moves = np.einsum("ab,id->iabd", np.eye(k), X).reshape(n, k, size) @ eye[:size]
    partitions, shares = eye[size : size + n], eye[size + n :].reshape(n, k, -1)
    blocks = [ball(gamma, size, len(eye))]
    for i, c in np.ndindex(n, k):
        A = -np.array([moves[i, c] - partitions[i], 0 * eye[0], shares[i, c]])
        blocks.append((A, [scores[c, i], 1, 0], clarabel.ExponentialConeT()))
    blocks.append((shares.sum(axis=1), np.ones(n), clarabel.NonnegativeConeT(n)))
    for i, own in enumerate(scores[:, old].argmax(axis=0)):
        rivals = np.arange(k) != own
        leads = scores[own, i] - scores[rivals, i]
        A, b = moves[i, rivals] - moves[i, own], leads - min(margin, leads.min())
        blocks.append((A, b, clarabel.NonnegativeConeT(k - 1)))
        assert (A[:, :size] @ found.ravel() <= b + 1e-7).all()
    q = partitions.sum(axis=0) - np.einsum("ci,icv->v", targets, moves)
    expected = conic_optimum(0 * eye, q, blocks)[:size].reshape(k, d)

    def gain(step):
        moved = log_softmax(scores + step @ X.T, axis=0) - log_softmax(scores, axis=0)
        return np.sum(targets * moved)

    assert gain(found) == pytest.approx(gain(expected), rel=2e-3)
    assert np.linalg.norm(found) <= gamma * (1 + 1e-12)


@pytest.mark.parametrize(("n_old", "d", "k"), [(10, 25, 1), (3000, 6, 1), (200, 10, 2)])
@pytest.mark.parametrize("gamma", [0.2, 100.0])
def test_limited_drift_reaches_the_optimum_of_clarabel(n_old, d, k, gamma):
    rng = np.random.default_rng(0)
    old, X = rng.normal(size=(n_old, d)), rng.normal(1, 1, size=(60, d))
    y, weights = rng.normal(size=(k, d)) @ X.T, np.full(n_old, 10 / n_old)
    limit = MaxDrift(0.3, 0.0)
    protected = PenalisedRows(DesignMatrix(old, CPU), weights, None, (limit,))
    found = ConvexSearch(Problem(Identity(), new_rows(X, y), protected), gamma).solve()

    P, q = np.kron(np.eye(k), X.T @ X + old.T * weights @ old), -(y @ X).ravel()
    A = np.kron(np.eye(k), np.vstack([old, -old]))
    limits = A, np.full(len(A), 0.3), clarabel.NonnegativeConeT(len(A))
    expected = conic_optimum(P, q, [ball(gamma, k * d, k * d), limits])
    ours, theirs = (x @ P @ x / 2 + q @ x for x in (found.ravel(), expected))
    assert ours == pytest.approx(theirs, rel=1e-5)
    assert 0.299 < np.abs(found @ old.T).max() <= 0.3


def test_a_solver_that_stops_short_says_so_and_keeps_the_labels(monkeypatch):
    data = make_data("multiclass", n_train=100)
    head = fit_head(data)
    whole = boost(head, data, gamma=3.0)
    monkeypatch.setattr(lbfgs, "MAX_STEPS", 1)
    with pytest.warns(ConvergenceWarning, match="short of the optimum") as caught:
        short = boost(head, data, gamma=3.0)
    assert caught[0].filename.endswith("problems.py")
    assert 0 < short.n_iter_ < whole.n_iter_
    assert short.perturbation_.any()
    assert (short.predict(data.X) == head.predict(data.X)).all()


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
@pytest.mark.parametrize("sizes", [[1] * 30, [1, 1, 2, 2, 3, 8, 13]])
def test_leaving_groups_out_matches_refitting(n_directions, sizes):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(30, n_directions)), rng.normal(size=(30, 2))
    weights = rng.uniform(1, 3, 30)
    groups = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    rows = new_rows(X, y.T, weights=weights, groups=groups)
    for step in list(LeastSquares(Problem(Identity(), rows)).path())[::8]:
        expected = cross_val_predict(
            Ridge(step.penalty, fit_intercept=False),
            X,
            y,
            groups=groups,
            cv=LeaveOneGroupOut(),
            params={"sample_weight": weights},
        )
        assert_allclose(step.held_out.T, expected, atol=1e-6)


def test_folds_match_refitting():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(60, 8)), np.repeat([0, 1], 30)
    folds = PredefinedSplit(np.arange(60) % N_FOLDS)
    path = smooth.SmoothLoss(Problem(Sigmoid(), new_rows(X, y[None] == 1))).path()
    for step in list(path)[:4]:
        model = LogisticRegression(C=1 / step.penalty, fit_intercept=False, tol=1e-10)
        expected = cross_val_predict(model, X, y, cv=folds, method="decision_function")
        assert_allclose(step.held_out[0], expected, atol=0.1 * np.abs(expected).max())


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
    targets = softmax(true, axis=0)
    link = with_fitted_temperature(Softmax(), true / 7, targets, np.ones(5000))
    assert link.temperature == pytest.approx(1 / 7, rel=0.01)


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
