"""preserve="labels": no protected row changes its class."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from paper import plain_search
from problems import SOLVERS, boost, fit_head, logits, make_data, weights_of, with_ones
from scipy import stats
from scipy.optimize import minimize
from scipy.special import log_softmax
from sklearn.linear_model import RidgeClassifier

from skboost import LLBoostClassifier, make_head
from skboost._llboost.core.constraints import KEPT_MARGIN


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 10**6),
    n_outputs=st.integers(1, 4),
    n_protected=st.integers(1, 80),
    dtype=st.sampled_from([np.float64, np.float32]),
    ties=st.booleans(),
    solver=st.sampled_from(SOLVERS),
    gamma=st.sampled_from(["auto", 0.01, 1.0, 30.0]),
    rank=st.sampled_from([None, 2]),
)
def test_no_label_flips(seed, n_outputs, n_protected, dtype, ties, solver, gamma, rank):
    rng = np.random.default_rng(seed)
    X, coef = rng.normal(size=(n_protected + 40, 6)), rng.normal(size=(n_outputs, 6))
    if ties:  # small integers put many rows exactly on a boundary
        X, coef = X.round(), coef.round()
    X, head = (
        X.astype(dtype),
        make_head(coef.astype(dtype), 0, range(max(2, n_outputs))),
    )
    y = logits(X @ (coef + rng.normal(size=coef.shape)).T).argmax(axis=1)
    protected = X[:n_protected]
    model = LLBoostClassifier(head, protect=protected, preserve="labels", solver=solver)
    model.set_params(gamma=gamma, rank=rank, random_state=0)
    if solver == "random":
        model.set_params(n_candidates=200)
    # A random head can be far below chance, which only a given gamma accepts.
    assume(gamma != "auto" or head.score(X[n_protected:], y[n_protected:]) >= 0.25)
    model.fit(X[n_protected:], y[n_protected:])
    assert_array_equal(model.predict(protected), head.predict(protected))
    assert (model.n_flips_, model.preserve_) == (0, "labels")
    assert np.linalg.norm(model.perturbation_) <= model.gamma_ * (1 + 1e-12)


@pytest.mark.parametrize("kind", ["binary", "multiclass"])
@pytest.mark.parametrize("gamma", [1.0, 50.0])
def test_the_constrained_optimum_matches_slsqp(kind, gamma):
    data = make_data(kind, n_train=40, n_val=60, n_features=5)
    head = fit_head(data)
    y_val = np.where(
        data.X_val[:, 0] > 0.3, 0, data.y_val
    )  # a shift that must flip rows
    X, X_val, old = with_ones(data.X), with_ones(data.X_val), weights_of(head)
    kept, labels = log_softmax(logits(X @ old.T), axis=1), head.predict(data.X)

    def objective(delta):
        new, moved = (
            log_softmax(logits(r @ (old + delta.reshape(old.shape)).T), axis=1)
            for r in (X_val, X)
        )
        return np.sum(np.exp(kept) * (kept - moved)) - new[np.arange(60), y_val].sum()

    def slack(delta):
        moved = logits(X @ (old + delta.reshape(old.shape)).T)
        margins = moved[np.arange(40), labels][:, None] - moved
        rivals = np.arange(moved.shape[1]) != labels[:, None]
        return np.r_[margins[rivals] - KEPT_MARGIN, gamma**2 - delta @ delta]

    reference = minimize(
        objective,
        0 * old.ravel(),
        method="SLSQP",
        constraints={"type": "ineq", "fun": slack},
        tol=1e-12,
    )
    model, free = (
        boost(
            head,
            data,
            {"y_val": y_val},
            gamma=gamma,
            rank=0,
            preserve=preserve,
            scoring="neg_log_loss",
        )
        for preserve in ("labels", "outputs")
    )
    assert free.n_flips_ > 0 == model.n_flips_
    assert objective(model.perturbation_) == pytest.approx(reference.fun, rel=2e-3)
    assert_allclose(model.perturbation_.ravel(), reference.x, atol=0.02)


@pytest.mark.parametrize("scoring", ["accuracy", "f1_macro", "matthews_corrcoef"])
def test_the_random_solver_rejects_as_the_plain_loop_would(scoring):
    data = make_data("multiclass", n_train=30, n_val=40, n_features=8)
    head = fit_head(data)
    weights, X, X_val = weights_of(head), with_ones(data.X), with_ones(data.X_val)
    rng, labels = np.random.default_rng(0), head.predict(data.X)

    def allowed(weights):
        return np.array_equal((X @ weights.T).argmax(1), labels)

    def accuracy(weights):
        return (
            np.mean((X_val @ weights.T).argmax(1) == data.y_val)
            if allowed(weights)
            else -1
        )

    settings = {
        "solver": "random",
        "gamma": 1.0,
        "n_candidates": 30,
        "scoring": scoring,
    }
    runs = 150 if scoring == "accuracy" else 10
    models = [boost(head, data, random_state=seed, **settings) for seed in range(runs)]
    winners = [model for model in models if model.perturbation_.any()]
    assert len(winners) > runs / 2
    for model in winners:
        # The winner is a whole candidate, not one that was shortened afterwards.
        assert np.linalg.norm(model.perturbation_) == pytest.approx(1, rel=1e-5)
        assert allowed(weights_of(model))
    free = {"rank": 0, "preserve": "outputs"} | settings
    assert any(boost(head, data, random_state=s, **free).n_flips_ for s in range(10))
    if scoring == "accuracy":
        plain = [
            plain_search(X, weights, accuracy, 1.0, 30, 0, rng)[1] for _ in range(600)
        ]
        assert (
            stats.ttest_ind(plain, [model.best_score_ for model in models]).pvalue
            > 1e-3
        )


@pytest.mark.parametrize(
    ("n_train", "parameters", "expected"),
    [
        (20, {}, ("outputs", 20)),
        (20, {"rank": 99}, ("outputs", 20)),
        (20, {"rank": 5}, ("labels", 5)),
        (20, {"preserve": "labels"}, ("labels", 0)),
        (90, {}, ("labels", 0)),
        (90, {"rank": 5, "preserve": "outputs"}, ("outputs", 5)),
    ],
)
def test_what_auto_chooses(n_train, parameters, expected):
    data = make_data("multiclass", n_train)
    model = boost(fit_head(data), data, **parameters)
    assert (model.preserve_, model.rank_) == expected


def test_tall_data_gains_on_unseen_rows_without_a_flip():
    data = make_data("multiclass", n_train=80, n_val=400, n_features=40)
    for head in (fit_head(data), RidgeClassifier().fit(data.X, data.y)):
        model, test = boost(head, data), (data.X_test, data.y_test)
        assert model.score(*test) > head.score(*test) + 0.08
        assert_array_equal(model.predict(data.X), head.predict(data.X))
