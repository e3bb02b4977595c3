"""Protected outputs stay, whatever the rows look like."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from problems import (
    KINDS,
    SOLVERS,
    awkward_rows,
    boost,
    booster_for,
    fit_head,
    make_data,
    outputs,
    weights_of,
    with_ones,
)
from scipy import sparse
from sklearn.linear_model import Ridge

from skboost import LLBoostRegressor, make_head
from skboost._llboost.linear import subspace
from skboost._utils import blocks


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 10**6),
    shape=st.sampled_from(
        [
            "plain",
            "decaying",
            "offset",
            "column scales",
            "row scales",
            "copies",
            "indicators",
        ]
    ),
    n_protected=st.integers(1, 25),
    n_free=st.integers(5, 60),
    n_outputs=st.integers(1, 4),
    scale=st.sampled_from([1e-4, 1.0, 1e4]),
    dtype=st.sampled_from([np.float64, np.float32]),
    container=st.sampled_from([np.asarray, sparse.csr_array]),
    solver=st.sampled_from(SOLVERS),
    intercept=st.booleans(),
    classify=st.booleans(),
)
def test_protected_outputs_are_unchanged(
    seed, shape, n_protected, n_free, n_outputs, scale, dtype, container, solver,
    intercept, classify,
):  # fmt: skip
    rng = np.random.default_rng(seed)
    n_features = n_protected + n_free
    X = (scale * awkward_rows(rng, shape, n_protected + 40, n_features)).astype(dtype)
    coef = (rng.normal(size=(n_outputs, n_features)) / scale).astype(dtype)
    truth = X @ (coef + rng.normal(size=coef.shape) / scale).T
    truth -= truth.mean(axis=0) * classify
    labels = truth.argmax(axis=1) if n_outputs > 1 else (truth[:, 0] > 0) * 1
    classes = np.arange(max(2, n_outputs)) if classify else None
    head = make_head(coef, np.ones(n_outputs) if intercept else None, classes)
    protected = container(X[:n_protected])
    gamma = float(np.linalg.norm(coef))

    model = booster_for(head, solver=solver, gamma=gamma, protect=protected)
    if classify:
        model.set_params(preserve="outputs")
    y = (labels if classify else truth)[n_protected:]
    model.fit(container(X[n_protected:]), y)

    before = outputs(head, protected)
    drift = np.abs(outputs(model, protected) - before).max()
    rounding = 8 * np.finfo(np.float32).eps * (np.abs(X) @ np.abs(coef.T) + 1).max()
    assert drift <= (1e-9 * np.abs(before).max() if dtype is np.float64 else rounding)
    assert model.train_drift_ == pytest.approx(
        drift, abs=float(rounding) if classify and n_outputs == 2 else 0
    )
    assert np.linalg.norm(model.perturbation_) <= gamma * (1 + 1e-12)
    if (
        solver == "convex"
        and not classify
        and dtype is np.float64
        and shape != "decaying"
    ):
        assert model.best_score_ > model.baseline_score_


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("solver", SOLVERS)
def test_fitted_attributes_describe_the_boosted_head(kind, solver):
    data = make_data(kind)
    head = fit_head(data)
    model = boost(head, data, solver=solver)

    assert model.best_score_ > model.baseline_score_
    assert model.coef_.shape == head.coef_.shape
    assert np.shape(model.intercept_) == np.shape(head.intercept_)
    assert_allclose(weights_of(model), weights_of(head) + model.perturbation_)
    assert_array_equal(weights_of(model.estimator_), weights_of(model))
    assert_allclose(with_ones(data.X) @ model.perturbation_.T, 0, atol=1e-12)
    assert (model.rank_, model.device_) == (len(data.X), "cpu")
    table = model.search_results_
    chosen = table["gamma"].tolist().index(model.gamma_)
    assert table["validation_score"][chosen] == pytest.approx(model.best_score_, 1e-5)
    assert np.isfinite(table["out_of_fold_score"]).all() == (solver == "convex")


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("n_train", [20, 200])
@pytest.mark.parametrize("rank", [0, 7, 0.6])
def test_rank_holds_the_leading_directions(rank, n_train, solver):
    data = make_data("multiclass", n_train).map_rows(
        lambda X: X * np.linspace(1, 2, 50)
    )
    head = fit_head(data)
    model = boost(
        head,
        data,
        rank=rank,
        solver=solver,
        gamma=3.0,
        n_candidates=3000,
        preserve="outputs",
    )

    _, values, right = np.linalg.svd(with_ones(data.X))
    share = np.cumsum(values**2) / np.sum(values**2)
    assert model.rank_ == (np.sum(share < rank) + 1 if rank == 0.6 else rank)
    assert_allclose(model.perturbation_ @ right[: model.rank_].T, 0, atol=1e-12)
    drift = np.abs(outputs(model, data.X) - outputs(head, data.X)).max()
    assert model.train_drift_ == drift > 0.01
    assert model.n_flips_ == np.sum(model.predict(data.X) != head.predict(data.X))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("n_train", [30, 300])
@pytest.mark.parametrize("rank", [None, 1000])
def test_the_numerical_rank_follows_the_dtype(dtype, n_train, rank):
    rng = np.random.default_rng(0)
    X = (
        rng.normal(size=(n_train, 10))
        * np.logspace(0, -4, 10)
        @ rng.normal(size=(10, 50))
    )
    data = make_data("regression")
    model = LLBoostRegressor(make_head(np.ones(50)), protect=X.astype(dtype), rank=rank)
    model.fit(data.X_val.astype(dtype), data.y_val)
    assert model.rank_ == 10
    assert model.gamma_ > 0


@pytest.mark.parametrize("layout", ["wide", "tall", "large sparse"])
def test_directions_too_small_for_a_gram_matrix_are_held(layout, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ENTRIES", 500)
    monkeypatch.setattr(subspace, "DENSE_ENTRIES", 10)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300 if layout == "tall" else 15, 12))
    X = X * np.logspace(0, -9, 12) @ rng.normal(size=(12, 50))
    protect = sparse.csr_array(X) if layout == "large sparse" else X
    data = make_data("regression")
    model = LLBoostRegressor(make_head(np.ones(50)), protect=protect)
    model.fit(data.X_val, data.y_val)
    assert model.rank_ == 12
    assert model.gamma_ > 1
    assert np.abs(X @ model.perturbation_.T).max() < 1e-11


@pytest.mark.parametrize("smallest", [0.3, 1e-5])
def test_long_float32_rows_give_the_leading_directions(smallest, monkeypatch):
    monkeypatch.setattr(subspace, "DENSE_ENTRIES", 10)
    scales = np.geomspace(1, smallest, 50)
    mixing = np.linalg.qr(np.random.default_rng(0).normal(size=(50, 50)))[0]
    data = make_data("regression", 400).map_rows(
        lambda X: np.float32(X * scales @ mixing)
    )
    head = Ridge(fit_intercept=False).fit(data.X, data.y)
    model = boost(head, data, rank=30, gamma=1.0)
    held = np.linalg.svd(data.X.astype(float))[2][:30]
    assert np.linalg.norm(model.perturbation_) > 0.01
    assert_allclose(model.perturbation_ @ held.T, 0, atol=1e-4)


def test_large_sparse_rows_are_never_dense():
    rng = np.random.default_rng(0)
    X = sparse.random_array(
        (600, 100_000), density=0.001, random_state=rng, format="csr"
    )
    X = sparse.hstack([X, sparse.csr_array(rng.normal(size=(600, 20)))], "csr")
    y = X @ rng.normal(size=X.shape[1])
    model = LLBoostRegressor(
        make_head(np.zeros(X.shape[1])), protect=X[:500], gamma=1.0
    )
    tracemalloc.start()
    model.fit(X[500:], y[500:])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 500 * 100_000 * 8 / 3
    assert model.best_score_ > model.baseline_score_
    assert model.train_drift_ < 1e-12


def test_the_head_is_kept_if_rounding_would_break_the_guarantee():
    data = make_data("regression")
    model = LLBoostRegressor(
        make_head(np.full(50, 1e-3)), protect=data.X * 1e3, gamma=1e9
    )
    model.set_params(
        solver="random", n_candidates=1, scoring=lambda m, X, y: m.coef_.std()
    )
    with pytest.warns(UserWarning, match="Rounding would move a protected output"):
        model.fit(data.X_val * 1e-3, data.y_val)
    assert not model.perturbation_.any()


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("kind", KINDS)
def test_zero_wins_when_nothing_beats_the_head(kind, solver):
    data = make_data(kind)
    head = fit_head(data)
    perfect = {"y_val": head.predict(data.X_val)}
    for gamma, expected in ((0.5, 0.5), ("auto", 0), (0, 0)):
        model = boost(head, data, perfect, solver=solver, gamma=gamma)
        assert not model.perturbation_.any()
        assert (model.gamma_, model.best_score_) == (expected, model.baseline_score_)


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_scale_and_the_intercept_column(fit_intercept):
    data = make_data("multi-output")
    head = Ridge(fit_intercept=fit_intercept).fit(data.X, data.y)
    model = boost(head, data, gamma="scale")
    weights = weights_of(head) if fit_intercept else head.coef_
    assert model.perturbation_.shape == weights.shape
    assert model.gamma_ == pytest.approx(
        np.linalg.norm(weights) / weights.shape[1] ** 0.5
    )
    assert np.any(model.intercept_ != head.intercept_) == fit_intercept


def test_an_enormous_gamma_cannot_buy_accuracy_with_drift():
    data = make_data("multiclass")
    with pytest.warns(UserWarning, match="Rounding would move a protected output"):
        model = boost(fit_head(data), data, solver="random", gamma=1e12)
    assert model.train_drift_ == 0
