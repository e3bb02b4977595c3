"""Which guarantee is chosen, and that what fit reports of it is true."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from problems import boost, booster_for, fit_head, make_data, outputs
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    MinMaxScaler,
    Normalizer,
    RobustScaler,
    StandardScaler,
)

from skboost import FeatureSubspace, LLBoostClassifier, LLBoostRegressor, make_head


def named(X):
    return {f"x{j}": column for j, column in enumerate(X.T)}


CONTAINERS = {
    "array": np.asarray,
    "list": np.ndarray.tolist,
    "sparse": sparse.csr_matrix,
    "pandas": lambda X: pd.DataFrame(named(X)),
    "polars": lambda X: pl.DataFrame(named(X)),
    "arrow": lambda X: pa.table(named(X)),
}
HEADS = [
    ("regression", Ridge()),
    ("multi-output", MultiOutputRegressor(Ridge())),
    ("binary", LogisticRegression()),
    ("multiclass", LogisticRegression()),
    ("multiclass", RidgeClassifier()),
    ("multiclass", OneVsRestClassifier(LogisticRegression())),
]


def wrapped(wrapper, head, X, y):
    scaler = StandardScaler(with_mean=False)
    match wrapper:
        case "pipeline":
            return FrozenEstimator(make_pipeline(scaler, head).fit(X, y))
        case "frozen last step":
            head = FrozenEstimator(head.fit(scaler.fit_transform(X), y))
            return make_pipeline(scaler, head)
        case "boosted":
            first = booster_for(head, gamma=0).fit(X, y, X_val=X, y_val=y)
            return FrozenEstimator(first)
    return FrozenEstimator(head.fit(X, y))


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 10**6),
    head=st.sampled_from(HEADS),
    wrapper=st.sampled_from(["plain", "pipeline", "frozen last step", "boosted"]),
    n_train=st.sampled_from([12, 60]),
    dtype=st.sampled_from([np.float64, np.float32]),
    decades=st.sampled_from([0, 1, 4]),
    container=st.sampled_from(list(CONTAINERS)),
    parameters=st.sampled_from(
        [{}, {}, {"rank": 3}, {"gamma": 1.0}, {"max_drift": 0.3}, {"kernel": "rbf"}]
    ),
)
@pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.ConvergenceWarning",
    "ignore::scipy.linalg.LinAlgWarning",
    "ignore:Singular matrix in solving dual problem",
)
def test_what_fit_reports_is_what_the_users_objects_do(
    seed, head, wrapper, n_train, dtype, decades, container, parameters
):
    (kind, head), rng = head, np.random.default_rng(seed)
    scales = 10 ** rng.uniform(-decades, decades, 25)
    data = make_data(kind, n_train, n_features=25, seed=seed)
    if data.y.dtype.kind != "f":
        data.y[:3] = np.arange(3) % (data.y_val.max() + 1)
    data = data.map_rows(lambda X: CONTAINERS[container]((X * scales).astype(dtype)))
    head = wrapped(wrapper, clone(head), data.X, data.y)
    before = outputs(head, data.X)

    model = clone(booster_for(head, protect=data.X, **parameters))
    model.fit(data.X_val, data.y_val)

    drift = np.abs(outputs(model, data.X) - before).max()
    rounding = (1e-7 if dtype is np.float64 else 1e-4) * max(1, np.abs(before).max())
    assert model.train_drift_ == pytest.approx(drift, abs=float(rounding))
    assert drift <= parameters.get("max_drift", np.inf)
    assert model.perturbation_.any() == (model.status_ == "boosted")
    if getattr(model, "preserve_", "outputs") == "labels":
        assert model.n_flips_ == 0
    elif not {"rank", "max_drift"} & set(parameters):
        assert drift <= rounding
    if hasattr(model, "classes_"):
        assert model.n_flips_ == np.sum(model.predict(data.X) != head.predict(data.X))


@pytest.mark.parametrize("fresh", [[], [FunctionTransformer(np.negative), PCA()]])
def test_fitted_steps_before_a_frozen_head_are_not_fitted_again(fresh):
    data = make_data("regression", n_train=60)
    scaler = StandardScaler().fit(3 * data.X_test + 1)
    rest = make_pipeline(*map(clone, fresh), Ridge()).fit(
        scaler.transform(data.X), data.y
    )
    deployed = make_pipeline(scaler, *fresh, FrozenEstimator(rest[-1]))
    search = GridSearchCV(
        LLBoostRegressor(deployed), {"max_drift": [0.01]}, cv=[(np.arange(60),) * 2]
    )
    search.fit(data.X, data.y, X_val=data.X_val, y_val=data.y_val + 1)
    drift = search.predict(data.X) - rest.predict(scaler.transform(data.X))
    assert 0 < np.abs(drift).max() <= 0.01


def test_a_model_that_is_random_gets_no_guarantee():
    data, rng = make_data("regression"), np.random.default_rng(0)
    shaken = FunctionTransformer(lambda X: X + 0.01 * rng.normal(size=X.shape))
    with pytest.raises(ValueError, match="whatever is random"):
        boost(make_pipeline(shaken, Ridge()).fit(data.X, data.y), data)


@pytest.mark.parametrize(
    "turned",
    [
        lambda X: X.iloc[:, ::-1],
        lambda X: FeatureSubspace.from_array(X.iloc[:, ::-1]),
        lambda X: FeatureSubspace.from_array(pl.DataFrame(X.iloc[:, ::-1])),
        lambda X: FeatureSubspace.from_batches([X[:5].values, X[5:].iloc[:, ::-1]]),
        lambda X: FeatureSubspace.from_batches([X[:5].values, X[5:9], X.iloc[:, ::-1]]),
    ],
)
@pytest.mark.filterwarnings("ignore:X has feature names")
def test_protected_columns_in_another_order_are_refused(turned):
    data = make_data("regression")
    head = FrozenEstimator(fit_head(data.map_rows(CONTAINERS["pandas"])))
    table = CONTAINERS["pandas"](data.X)
    with pytest.raises(ValueError, match="another order"):
        LLBoostRegressor(head, protect=turned(table)).fit(data.X_val, data.y_val)


@pytest.mark.parametrize(
    ("step", "raw"),
    [
        (StandardScaler(), lambda X: 30 * X + 1),
        (StandardScaler(), lambda X: X / 100),
        (StandardScaler(), lambda X: X * np.r_[1e4, np.ones(49)]),
        (RobustScaler(), lambda X: X + 50),
        (MinMaxScaler(), lambda X: 100 * X),
        (Normalizer(), lambda X: 10 * X),
        (FunctionTransformer(np.log), lambda X: np.exp(X + 9)),
        (PCA(10), np.asarray),
        (
            make_column_transformer(("passthrough", ["x3"]), remainder="passthrough"),
            CONTAINERS["pandas"],
        ),
    ],
)
@pytest.mark.parametrize("hold", [lambda X: X, FeatureSubspace.from_array])
def test_protect_that_missed_an_outer_pipeline_is_named(step, raw, hold):
    data = make_data("regression").map_rows(raw)
    step = FrozenEstimator(clone(step).fit(data.X_test))
    head = FrozenEstimator(Ridge().fit(step.transform(data.X), data.y))
    pipeline = make_pipeline(step, LLBoostRegressor(head, protect=hold(data.X)))
    with pytest.raises(ValueError, match=r"never protect|same features"):
        pipeline.fit(data.X_val, data.y_val)
    pipeline[-1].protect = hold(step.transform(data.X))
    pipeline.fit(data.X_val, data.y_val)
    assert_allclose(pipeline.predict(data.X), head.predict(step.transform(data.X)))


@pytest.mark.parametrize(
    "shift", [lambda X: X + 10, lambda X: 10 * X, lambda X: X / 10]
)
def test_new_rows_from_another_domain_are_welcome(shift):
    data = make_data("regression")
    model = LLBoostRegressor(FrozenEstimator(fit_head(data)), protect=data.X)
    X = shift(data.X_val)
    assert model.fit(X, model.estimator.predict(X) + X[:, 0]).status_ == "boosted"


@pytest.mark.parametrize("n_rows", [30, 20_000])
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_a_rare_flag_beside_an_income_is_protected_in_float32(n_rows, container):
    rng = np.random.default_rng(0)
    X = np.zeros((n_rows + 60, 8), np.float32)
    X[:, 0], X[:, 1], X[0, 2] = rng.normal(1e7, 3e6, len(X)), rng.normal(size=len(X)), 1
    X[:, 3] = X[:, 0] / 3  # a copy, but for its rounding
    X[n_rows:, [2, 4, 5]] = rng.normal(size=(60, 3))
    summary = FeatureSubspace.from_array(container(X[:n_rows]))
    assert len(summary.spectrum()) == 3
    model = LLBoostRegressor(make_head(np.zeros(8, np.float32)), protect=summary)
    assert model.fit(X[n_rows:], X[n_rows:, [2, 4, 5]].sum(axis=1)).status_ == "boosted"
    assert np.abs(model.predict(X[:n_rows])).max() < 1e-4


def low_rank(data):
    data.X[:] = data.X[:, :5] @ np.random.default_rng(0).normal(size=(5, 50))


def blank(data):
    data.X[:, :3] = 0


def constant(data):
    data.X[:, :3] = 7


def rare(data):
    for X in (data.X, data.X_val):
        X[1:, :3] = 0


def one_hot(data):
    for X in (data.X, data.X_val):
        X[:, :3] = np.eye(3)[np.arange(len(X)) % 3]


def copies(data):
    data.X[:] = np.tile(data.X[:20], (6, 1))


@pytest.mark.parametrize("convert", [np.asarray, np.float32, sparse.csr_array])
@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (low_rank, "outputs"),
        (copies, "outputs"),
        *((change, "labels") for change in (blank, constant, rare, one_hot)),
    ],
)
def test_auto_keeps_outputs_only_in_a_real_null_space(change, expected, convert):
    data = make_data("multiclass", n_train=120)
    change(data)
    data = data.map_rows(convert)
    model = boost(fit_head(data), data)
    assert model.preserve_ == expected
    rows = np.c_[sparse.csr_array(data.X).toarray(), np.ones(120)]
    spectrum = np.linalg.svd(rows, compute_uv=False)
    assert_allclose(model.spectrum_, spectrum[spectrum > 1e-4], rtol=1e-5)


def test_blank_pixels_do_not_cost_the_gain():
    X, y = load_digits(return_X_y=True)
    head = LogisticRegression(max_iter=2000).fit(X[:200], y[:200])
    model = LLBoostClassifier(FrozenEstimator(head), protect=X[:200])
    model.fit(X[200:800], y[200:800])
    assert model.score(X[800:], y[800:]) > head.score(X[800:], y[800:]) + 0.03


@pytest.mark.parametrize("container", ["pandas", "polars", "arrow"])
def test_tables_can_be_split_and_weighted(container):
    data = make_data("multiclass")
    weights = np.arange(80) % 3
    plain, model = (
        LLBoostClassifier(validation_fraction=0.7, random_state=0, gamma=1.0).fit(
            hold(data.X_val), data.y_val, weights
        )
        for hold in (np.asarray, CONTAINERS[container])
    )
    assert plain.perturbation_.any()
    assert_allclose(model.coef_, plain.coef_, atol=1e-6)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_a_segment_of_an_unseen_category_makes_no_real_null_space(convert):
    rng = np.random.default_rng(0)
    category = np.r_[rng.integers(3, size=300), np.full(100, 3)]
    X = np.hstack([rng.normal(size=(400, 4)), np.eye(4)[category]])
    y = (X[:, 0] + 3 * X[:, 1] * (category == 3) > 0) * 1
    head = FrozenEstimator(LogisticRegression().fit(X[:300], y[:300]))
    model = LLBoostClassifier(head, protect=convert(X[:300]))
    assert model.fit(convert(X[300:]), y[300:]).preserve_ == "labels"


@pytest.mark.parametrize("summarise", [np.asarray, FeatureSubspace.from_array])
def test_large_rows_of_low_rank_are_not_taken_for_unscaled_ones(summarise):
    rng = np.random.default_rng(0)
    old = rng.normal(size=(3000, 20)) @ rng.normal(size=(20, 100))
    new = rng.normal(size=(300, 100))
    model = LLBoostRegressor(make_head(np.ones(100)), protect=summarise(old))
    model.fit(new, new @ rng.normal(size=100))
    assert model.status_ == "boosted"
    assert_allclose(model.predict(old), old.sum(axis=1), atol=1e-8)
