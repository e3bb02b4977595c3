"""Data as users hold it gives the same model; bad input gives a clear error."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from problems import KINDS, SOLVERS, boost, booster_for, fit_head, make_data, outputs
from scipy import sparse
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.metrics import accuracy_score

from skboost import LLBoostClassifier, LLBoostRegressor


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def frame(X):
    return pd.DataFrame(X, index=np.arange(len(X))[::-1]).add_prefix("x")


CONTAINERS = {
    "list": np.ndarray.tolist,
    "frame": frame,
    "nullable frame": lambda X: frame(X).astype("Float64"),
    "csr": sparse.csr_matrix,
    "coo": sparse.coo_array,
    "float32": np.float32,
    "fortran": np.asfortranarray,
    "read-only": read_only,
    "tensor": lambda X: pytest.importorskip("torch").tensor(X, requires_grad=True),
}


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("kind", ["multi-output", "multiclass"])
@pytest.mark.parametrize("container", CONTAINERS)
def test_containers_give_the_same_model(container, kind, solver):
    data = make_data(kind).map_rows(lambda X: X * (np.abs(X) > 0.3))
    head = (Ridge if kind == "multi-output" else RidgeClassifier)(tol=1e-12)
    results = []
    for rows in (data, data.map_rows(CONTAINERS[container])):
        model = booster_for(head, solver=solver, validation_fraction=0.7, gamma=1.0)
        model.fit(rows.X_val, rows.y_val)
        assert model.perturbation_.any()
        results.append(outputs(model, rows.X_test))
    assert isinstance(results[1], np.ndarray)
    assert_allclose(*results, atol=1e-3 if container == "float32" else 1e-5)


@pytest.mark.parametrize("sparse_side", ["X", "X_val"])
@pytest.mark.parametrize("rank", [None, 5])
def test_sparse_and_dense_rows_mix(sparse_side, rank):
    data = make_data("regression")
    head = fit_head(data)
    mixed = replace(data, **{sparse_side: sparse.csr_array(getattr(data, sparse_side))})
    assert_allclose(*(boost(head, rows, rank=rank).coef_ for rows in (mixed, data)))


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(
    "convert",
    [
        lambda y: np.array(["no", "yes"])[y],
        lambda y: pd.Series(np.array(["no", "yes"])[y], dtype="category"),
        lambda y: pd.Series(np.array(["no", "yes"])[y], dtype="string"),
        lambda y: (y == 1).tolist(),
        lambda y: 2.0 * y - 1,
        lambda y: pytest.importorskip("torch").tensor(y),
    ],
)
def test_labels_of_any_type(convert, solver):
    data = make_data("binary")
    plain, model = (
        LLBoostClassifier(solver=solver, random_state=0).fit(
            rows.X, rows.y, X_val=rows.X_val, y_val=rows.y_val
        )
        for rows in (data, data.map_targets(convert))
    )
    assert_allclose(model.coef_, plain.coef_)
    score = model.score(data.X_test, convert(data.y_test))
    assert score == plain.score(data.X_test, data.y_test)


def test_column_vectors():
    data = make_data("regression")
    expected = boost(fit_head(data), data).predict(data.X_test)
    columns = {"y_val": data.y_val[:, None], "sample_weight_val": np.ones((80, 1))}
    assert_allclose(boost(fit_head(data), data, columns).predict(data.X_test), expected)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rank", [None, 5])
@pytest.mark.parametrize("one_hot", [False, True])  # repeats eigenvalues
def test_weights_are_repeats_in_any_order(kind, solver, rank, one_hot):
    data = make_data(kind, n_val=40 if one_hot else 80)
    if one_hot:
        data = replace(data, X_val=3 * np.eye(50)[:40])
    rng, head = np.random.default_rng(0), fit_head(data)
    counts, counts_val = (
        rng.integers(0, 4, len(data.y)),
        rng.integers(0, 4, len(data.y_val)),
    )
    rows, rows_val = (
        rng.permutation(np.repeat(np.arange(len(c)), c)) for c in (counts, counts_val)
    )
    repeated = replace(
        data,
        X=data.X[rows],
        y=data.y[rows],
        X_val=data.X_val[rows_val],
        y_val=data.y_val[rows_val],
    )
    weights = {"sample_weight": counts, "sample_weight_val": counts_val}
    settings = {"solver": solver, "rank": rank, "gamma": 2.0}
    expected = boost(head, repeated, **settings).perturbation_
    assert expected.any()
    assert_allclose(
        boost(head, data, weights, **settings).perturbation_, expected, atol=1e-5
    )


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("gamma", ["auto", 5.0])
@pytest.mark.parametrize(
    "case", ["lacks a class", "one class", "one row", "contradicts"]
)
@pytest.mark.parametrize("scoring", [None, "neg_log_loss"])
def test_awkward_validation_sets_give_a_valid_model(case, gamma, solver, scoring):
    data = make_data("multiclass")
    head = fit_head(data)
    X, y = {
        "lacks a class": (data.X_val[data.y_val < 2], data.y_val[data.y_val < 2]),
        "one class": (data.X_val[data.y_val == 2], data.y_val[data.y_val == 2]),
        "one row": (data.X_val[:1], (head.predict(data.X_val[:1]) + 1) % 3),
        "contradicts": (
            np.r_[data.X[:5], data.X_val[:9]],
            (np.r_[data.y[:5], data.y_val[:9]] + 1) % 3,
        ),
    }[case]
    model = boost(
        head,
        data,
        {"X_val": X, "y_val": y},
        gamma=gamma,
        solver=solver,
        scoring=scoring,
    )
    assert_array_equal(model.classes_, [0, 1, 2])
    assert_allclose(model.predict_proba(data.X), head.predict_proba(data.X))
    assert_allclose(model.predict_proba(data.X_test).sum(axis=1), 1)


class NeverFitted(LogisticRegression):
    def fit(self, X, y, sample_weight=None):
        pytest.fail("The error must come before the head is fitted.")


DATA = make_data("multiclass")
GOOD = {
    "X": frame(DATA.X),
    "y": DATA.y,
    "X_val": frame(DATA.X_val),
    "y_val": DATA.y_val,
}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": GOOD["X"].assign(x3=np.nan)}, "X contains NaN"),
        ({"X_val": GOOD["X_val"].assign(x3=np.inf)}, "X_val contains infinity"),
        ({"y_val": np.full(80, np.nan)}, "y_val contains NaN"),
        ({"X": GOOD["X"][:0], "y": DATA.y[:0]}, "0 sample"),
        ({"X_val": GOOD["X_val"][:0], "y_val": DATA.y[:0]}, "0 sample"),
        ({"X": DATA.X, "X_val": DATA.X_val[:, 1:]}, "X_val must have the columns of X"),
        ({"X_val": GOOD["X_val"].iloc[:, ::-1]}, "same order"),
        ({"y_val": None}, "given together"),
        ({"X_val": None}, "given together"),
        ({"X_val": None, "y_val": None, "sample_weight_val": DATA.y}, "needs X_val"),
        ({"y_val": DATA.y_val[1:]}, "X_val and y_val have inconsistent"),
        ({"y_val": DATA.y_val + 1}, r"labels \[3\] are unknown"),
        ({"y_val": DATA.y_val.astype(str)}, "are unknown"),
        ({"sample_weight": -np.ones(20)}, "must not be negative"),
        ({"sample_weight_val": np.ones(3)}, "one weight for each of the 80"),
    ],
)
def test_bad_data(change, message):
    with pytest.raises(ValueError, match=message):
        LLBoostClassifier(NeverFitted()).fit(**GOOD | change)


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "estimator": ["ridge", LogisticRegression],
        "solver": ["lbfgs", None],
        "gamma": [-0.1, np.nan, np.inf, "large", None, True, [1.0]],
        "rank": [-1, 1.0, 0.0, 2.5, "full", True],
        "n_candidates": [0, 10.5],
        "scoring": ["acuracy", ["accuracy"], accuracy_score],
        "validation_fraction": [0, 1, 20],
        "device": ["gpu", "cuda:x", 0],
        "verbose": [-1, "yes"],
        "preserve": ["scores"],
    }.items(),
)
def test_bad_parameters(name, values):
    for value in values:
        model = LLBoostClassifier(**{"estimator": NeverFitted(), name: value})
        with pytest.raises(ValueError, match=name):
            model.fit(**GOOD)


@pytest.mark.parametrize(
    ("protect", "X", "y", "message"),
    [
        (DATA.X[:, 1:], DATA.X_val, DATA.y_val, "protect must have the columns"),
        (DATA.X * np.nan, DATA.X_val, DATA.y_val, "protect contains NaN"),
        (DATA.X[:, 1:], DATA.X_val[:, 1:], DATA.y_val, "expecting 50 features"),
        (DATA.X, DATA.X_val, DATA.y_val + 1, "unknown to the head"),
    ],
)
def test_rows_that_do_not_suit_a_frozen_head(protect, X, y, message):
    with pytest.raises(ValueError, match=message):
        LLBoostClassifier(FrozenEstimator(fit_head(DATA)), protect=protect).fit(X, y)


def test_columns_must_be_in_the_order_of_a_frozen_head():
    data = DATA.map_rows(frame)
    with pytest.raises(ValueError, match="same order"):
        boost(fit_head(data), data.map_rows(lambda X: X.iloc[:, ::-1]))


def test_targets_must_match_the_heads_outputs():
    data = make_data("multi-output")
    model = LLBoostRegressor(FrozenEstimator(fit_head(data)), protect=data.X)
    with pytest.raises(ValueError, match=r"1 column\(s\), but the head has 3"):
        model.fit(data.X_val, data.y_val[:, 0])


@pytest.mark.parametrize("fitted", [False, True])
@pytest.mark.parametrize("y_val", [DATA.y_val[1:], DATA.y_val + 1])
def test_a_fit_that_raises_changes_nothing(fitted, y_val):
    model = LLBoostClassifier().fit(**GOOD) if fitted else LLBoostClassifier()
    stored = pickle.dumps(model)
    with pytest.raises(ValueError, match=r"inconsistent|unknown"):
        model.fit(DATA.X[:, :9], DATA.y, X_val=DATA.X_val[:, :9], y_val=y_val)
    assert pickle.dumps(model) == stored
