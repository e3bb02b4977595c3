"""A summary of rows stands for them, however they arrive."""

import copy
import pickle
import tracemalloc
from dataclasses import FrozenInstanceError, replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from problems import (
    KINDS,
    SOLVERS,
    awkward_rows,
    booster_for,
    fit_head,
    logits,
    make_data,
    outputs,
    outputs_only,
    with_ones,
)
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import log_softmax
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skboost import FeatureSubspace, LLBoostRegressor, make_head
from skboost._llboost.linear import feature_subspace, summary

ROWS = np.random.default_rng(0).normal(1, 1, size=(300, 12))
SHAPES = ["plain", "decaying", "offset", "column scales", "row scales", "indicators"]


def singular_values(X):
    return np.linalg.svd(np.asarray(X, float), compute_uv=False)


def refilled(X, size):
    """Yield batches in one buffer, as some loaders do."""
    buffer = np.empty((size, X.shape[1]))
    for start in range(0, len(X), size):
        buffer[:] = X[start : start + size]
        yield buffer


def merged(X):
    first, second, third = map(FeatureSubspace.from_array, np.split(X, [1, 4]))
    return pickle.loads(pickle.dumps(first.merge(second.merge(third))))


SOURCES = {
    "array": FeatureSubspace.from_array,
    "list": lambda X: FeatureSubspace.from_array(X.tolist()),
    "table": lambda X: FeatureSubspace.from_array(pd.DataFrame(X)),
    "sparse": lambda X: FeatureSubspace.from_array(sparse.coo_matrix(X)),
    "tensor": lambda X: FeatureSubspace.from_array(
        pytest.importorskip("torch").tensor(X)
    ),
    "columns first": lambda X: FeatureSubspace.from_array(np.asfortranarray(X)),
    "one buffer": lambda X: FeatureSubspace.from_batches(refilled(X, 2)),
    "mixed batches": lambda X: FeatureSubspace.from_batches(
        [X[:0], X[:1].tolist(), sparse.csr_array(X[1:3]), X[:0], pd.DataFrame(X[3:])]
    ),
    "merged": merged,
}


@pytest.mark.parametrize("n_rows", [6, 300])
@pytest.mark.parametrize("source", SOURCES)
def test_the_spectrum_is_that_of_the_rows(source, n_rows):
    X = ROWS[:n_rows].copy()
    subspace = SOURCES[source](X)
    assert_array_equal(X, ROWS[:n_rows])
    X[:] = 0
    assert (subspace.n_samples, subspace.n_features) == (n_rows, 12)
    assert_allclose(subspace.spectrum(), singular_values(ROWS[:n_rows]))
    assert_allclose(
        subspace.spectrum(intercept=True), singular_values(with_ones(ROWS[:n_rows]))
    )


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 10**6),
    shape=st.sampled_from(SHAPES),
    n_rows=st.sampled_from([10, 100, 5000]),
    n_batches=st.integers(1, 9),
    scale=st.sampled_from([1e-4, 1.0, 1e4]),
    dtype=st.sampled_from([np.float64, np.float32]),
    intercept=st.booleans(),
    rank=st.sampled_from([None, 3]),
)
def test_the_drift_bound_holds_and_is_tiny_in_a_null_space(
    seed, shape, n_rows, n_batches, scale, dtype, intercept, rank
):
    rng = np.random.default_rng(seed)
    X = awkward_rows(rng, shape, n_rows, 12) @ rng.normal(size=(12, 30))
    X = (scale * X).astype(dtype)
    X_val = np.abs(X).mean() * rng.normal(size=(40, 30)).astype(dtype)
    coef, truth = rng.normal(size=(2, 2, 30)).astype(dtype) / np.abs(X).mean()
    head = make_head(coef, np.ones(2) if intercept else None)
    subspace = FeatureSubspace.from_batches(np.array_split(X, n_batches))
    gamma = float(np.linalg.norm(coef))

    model = LLBoostRegressor(head, protect=subspace, gamma=gamma, rank=rank)
    model.fit(X_val, X_val @ truth.T)

    assert model.best_score_ > model.baseline_score_
    drift = np.abs(model.predict(X) - head.predict(X)).max()
    assert drift <= model.train_drift_
    if rank is None:
        size = (np.abs(X) @ np.abs(coef.T) + 1).max()
        assert drift <= (1e-9 if dtype is np.float64 else 2e-5) * size
        assert model.train_drift_ <= (1e-9 if dtype is np.float64 else 1e-3) * size


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("change", ["none", "dead column", "wakes", "swamped", "late"])
def test_cheap_products_are_used_only_where_they_are_safe(change, dtype, monkeypatch):
    monkeypatch.setattr(summary, "SINGLE_PRECISION_ENTRIES", 1)
    rng = np.random.default_rng(0)
    X = rng.normal(1, 1, size=(20, 3000, 12))
    line = rng.normal(size=(3000, 1)) * rng.normal(size=12)
    match change:
        case "dead column":
            X[..., 3] = 0
        case "wakes":  # two columns that are copies, and zero for a long while
            X[:10, :, 3] = 0
            X[..., 4] = X[..., 3]
        case "swamped":
            X[15] = (1e4 if dtype is np.float32 else 1e9) * line
        case "late":
            X[:3] = line
    X = X.astype(dtype)
    expected = singular_values(X.reshape(-1, 12))
    expected = expected[: 11 if change in ("dead column", "wakes") else 12]
    tolerance = 1e-5 if dtype is np.float32 else 1e-7
    assert_allclose(FeatureSubspace.from_batches(X).spectrum(), expected, tolerance)


@pytest.mark.parametrize("unit", [1e-30, 1e-20, 1e20, 1e30])
def test_float32_rows_may_have_any_units(unit, monkeypatch):
    monkeypatch.setattr(summary, "SINGLE_PRECISION_ENTRIES", 1)
    X = np.float32(unit * ROWS)
    assert_allclose(FeatureSubspace.from_array(X).spectrum(), singular_values(X), 1e-5)


@pytest.mark.parametrize("n_rows", [2, 100])
def test_rows_of_zeros_span_nothing(n_rows):
    subspace = FeatureSubspace.from_array(np.zeros((n_rows, 4)))
    assert len(subspace.spectrum()) == 0
    assert_allclose(subspace.spectrum(intercept=True), [n_rows**0.5])


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("n_train", "rank"), [(20, None), (200, 10)])
def test_it_gives_the_fit_that_the_rows_give(kind, solver, n_train, rank):
    data = make_data(kind, n_train)
    head = fit_head(replace(data, X=data.X[:20], y=data.y[:20]))
    model = booster_for(FrozenEstimator(head), solver=solver, gamma=1.0, rank=rank)
    summarised = clone(model).set_params(protect=FeatureSubspace.from_array(data.X))
    model.set_params(protect=data.X, **outputs_only(head))
    for each in (model, summarised):
        each.fit(data.X_val, data.y_val)

    drift = np.abs(outputs(summarised, data.X) - outputs(head, data.X)).max()
    assert drift <= summarised.train_drift_ <= max(10 * drift, 1e-9)
    assert_allclose(summarised.spectrum_, singular_values(with_ones(data.X)))
    classify = not isinstance(head, Ridge)
    if classify:
        assert summarised.preserve_ == "outputs"
        assert summarised.n_flips_ == (0 if rank is None else None)
    if not (classify and rank and solver == "convex"):  # there it has only a bound
        assert model.perturbation_.any()
        assert_allclose(summarised.perturbation_, model.perturbation_, atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "curvature"), [("binary", 1 / 4), ("multiclass", 1 / 2)]
)
@pytest.mark.parametrize("gamma", [0.1, 50.0])
def test_a_classifier_pays_the_quadratic_bound_on_kl(kind, curvature, gamma):
    data = make_data(kind, n_train=60, n_features=8)
    head = fit_head(data)
    X, X_val = with_ones(data.X), with_ones(data.X_val)
    old = np.column_stack([head.coef_, head.intercept_])
    free = np.linalg.svd(X)[2][3:]

    def price(delta):
        return curvature / 2 * np.sum((X @ delta.T) ** 2)

    def objective(flat):
        delta = flat.reshape(len(old), -1) @ free
        new = log_softmax(logits(X_val @ (old + delta).T), axis=1)
        return price(delta) - new[np.arange(len(new)), data.y_val].sum()

    reference = minimize(
        objective,
        np.zeros(len(old) * len(free)),
        method="SLSQP",
        constraints={"type": "ineq", "fun": lambda a: 1 - a @ a / gamma**2},
        options={"ftol": 1e-12},
    )
    model = booster_for(
        FrozenEstimator(head),
        protect=FeatureSubspace.from_array(data.X),
        rank=3,
        gamma=gamma,
        scoring="neg_log_loss",
    ).fit(data.X_val, data.y_val)

    assert_allclose(
        model.perturbation_, reference.x.reshape(len(old), -1) @ free, atol=1e-4
    )
    before, after = head.predict_proba(data.X), model.predict_proba(data.X)
    assert np.sum(before * np.log(before / after)) <= price(model.perturbation_)


def test_a_grid_search_reads_and_factorises_the_rows_once(monkeypatch):
    data, calls = make_data("multiclass", n_train=200), []
    original = feature_subspace.find_subspace
    monkeypatch.setattr(
        feature_subspace, "find_subspace", lambda *a: calls.append(a) or original(*a)
    )
    once = iter(np.array_split(data.X, 7))
    subspace = FeatureSubspace.from_batches(once)
    model = booster_for(FrozenEstimator(fit_head(data)), protect=subspace)
    grid = {"gamma": np.geomspace(0.01, 1, 5), "rank": [0, 5, 10, 20, 0.9]}
    search = GridSearchCV(model, grid, cv=2).fit(data.X_val, data.y_val)
    assert len(calls) == 1
    assert search.best_estimator_.protect is subspace
    assert np.ptp(search.cv_results_["mean_test_score"]) > 0


def test_it_is_immutable():
    subspace = FeatureSubspace.from_array(ROWS)
    assert copy.deepcopy(subspace) is subspace
    for name in ("n_samples", "feature_names"):
        with pytest.raises(FrozenInstanceError):
            setattr(subspace, name, 1)
    subspace.spectrum()[:] = 0
    model = LLBoostRegressor(make_head(np.ones(12)), protect=subspace, rank=2)
    model.fit(ROWS, ROWS[:, 0]).spectrum_[:] = 0
    subspace.merge(subspace)
    assert_allclose(subspace.spectrum(), singular_values(ROWS))


def test_memory_does_not_grow_with_the_stream():
    rng, peaks = np.random.default_rng(0), []
    for n_batches in (10, 100):
        tracemalloc.start()
        FeatureSubspace.from_batches(rng.random((500, 60)) for _ in range(n_batches))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]


def spoiled(value):
    X = ROWS.copy()
    X[7, 3] = value
    return X


TABLE = pd.DataFrame(ROWS).add_prefix("x")


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (spoiled(np.nan), "Batch 2 contains NaN.* row 7"),
        (np.float32(spoiled(-np.inf)), "Batch 2 contains NaN, infinity.* row 7"),
        (spoiled(1e200), "Batch 2 contains .* too large .* row 7"),
        (sparse.csr_array(spoiled(np.nan)), "Batch 2 contains NaN.* row 7"),
        (ROWS[:, :5], "Batch 2 has 5 features, but the first batch has 12"),
        (TABLE.iloc[:, ::-1], "Batch 2 has other column names"),
        (ROWS[0], "Batch 2 must be a matrix"),
        ((ROWS, ROWS[:, 0]), "Batch 2 must be a matrix .* no labels"),
        (ROWS * 1j, "Batch 2 must be a matrix"),
        ([["a"] * 12], "Batch 2 must be a matrix"),
        (None, "Batch 2 must be a matrix"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_batch_is_named(batch, message):
    with pytest.raises(ValueError, match=message):
        FeatureSubspace.from_batches([TABLE, ROWS, batch, ROWS])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda s: FeatureSubspace(ROWS), TypeError, "from_array"),
        (lambda s: s.from_batches([]), ValueError, "no rows"),
        (lambda s: s.from_array(ROWS[:0]), ValueError, "no rows"),
        (lambda s: s.from_array(ROWS[:, :0]), ValueError, "0 feature"),
        (lambda s: s.from_array(iter([ROWS])), ValueError, "from_batches"),
        (lambda s: s.from_batches(ROWS), ValueError, "from_array"),
        (lambda s: s.from_array(ROWS, device="gpu"), ValueError, "device must be"),
        (lambda s: s.merge(ROWS), TypeError, "from_array"),
        (lambda s: s.merge(s.from_array(ROWS[:, :5])), ValueError, "5 features"),
        (lambda s: s.merge(s.from_array(TABLE.iloc[:, ::-1])), ValueError, "names"),
    ],
)
def test_misuse_names_the_remedy(call, error, message):
    with pytest.raises(error, match=message):
        call(FeatureSubspace.from_array(TABLE))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("head", "X", "parameters", "message"),
    [
        (make_pipeline(StandardScaler(), Ridge()), TABLE, {}, "cannot pass through"),
        (MLPRegressor(hidden_layer_sizes=12, max_iter=1), TABLE, {}, "hidden layers"),
        (Ridge(), TABLE.iloc[:, :5], {}, "X has 5 features"),
        (Ridge(), TABLE.iloc[:, ::-1], {}, "other column names"),
        (None, TABLE, {"preserve": "labels"}, "needs the protected rows"),
    ],
)
def test_a_fit_refuses_what_a_summary_cannot_serve(head, X, parameters, message):
    y = (ROWS[:, 0] > 1) * 1
    frozen = make_head(ROWS[0], classes=[0, 1])
    frozen = frozen if head is None else FrozenEstimator(head.fit(X, y))
    model = booster_for(frozen, protect=FeatureSubspace.from_array(TABLE), **parameters)
    with pytest.raises(ValueError, match=message):
        model.fit(X, y)
