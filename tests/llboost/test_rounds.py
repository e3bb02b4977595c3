"""partial_fit, and chains of boosts."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from problems import booster_for, fit_head, make_data
from scipy import sparse
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.frozen import FrozenEstimator

from skboost import LLBoostClassifier
from skboost._llboost import roles
from skboost.exceptions import ConflictError

ROUNDS = np.split(np.arange(200), 5)


def frozen(data, **parameters):
    return booster_for(FrozenEstimator(fit_head(data)), protect=data.X, **parameters)


@pytest.mark.parametrize(
    "hold",
    [
        np.asarray,
        np.ndarray.tolist,
        sparse.csr_array,
        lambda X: pd.DataFrame(X).add_prefix("x"),
        pl.DataFrame,
    ],
)
def test_rounds_of_a_regressor_equal_one_fit(hold):
    plain = make_data("multi-output", n_val=200)
    data = plain.map_rows(hold)
    model, weights = frozen(data), np.r_[np.ones(40), np.full(160, 2.0)]
    model.partial_fit(hold(plain.X_val[ROUNDS[0]]), data.y_val[ROUNDS[0]])
    for rows in ROUNDS[1:]:
        model = pickle.loads(pickle.dumps(model))
        model.partial_fit(hold(plain.X_val[rows]), data.y_val[rows], weights[rows])
    assert_allclose(
        model.coef_, clone(model).fit(data.X_val, data.y_val, weights).coef_
    )


@pytest.mark.parametrize("parameters", [{}, {"kernel": "laplacian"}])
def test_what_was_fixed_or_right_stays_so(parameters):
    data = make_data("multiclass", n_train=70, n_val=200)
    noisy = np.where(np.arange(200) % 7, data.y_val, (data.y_val + 1) % 3)
    model, right = frozen(data, **parameters), np.zeros(200, bool)
    head, mask = model.estimator, np.arange(200) % 35 == 0
    for rows in ROUNDS:
        X = data.X_val[rows]
        model.partial_fit(X, noisy[rows], must_fix=mask[rows])
        X[:] = 0  # the model holds its own copy
        now = (model.predict(data.X_val) == noisy) & (np.arange(200) <= rows[-1])
        assert now[right].all()
        assert now[rows][mask[rows]].all()
        assert_array_equal(model.predict(data.X), head.predict(data.X))
        right = now


def test_a_round_that_raises_changes_nothing():
    data = make_data("multiclass")
    model = frozen(data).partial_fit(
        data.X_val, data.y_val, must_fix=np.arange(80) == 3
    )
    stored = pickle.dumps(model)
    with pytest.raises(ConflictError) as caught:
        model.partial_fit(data.X_val[3:4], (data.y_val[3:4] + 1) % 3, must_fix=True)
    assert sorted(caught.value.rows) == [3, 80]
    with pytest.raises(ValueError, match="expecting 50 features"):
        model.partial_fit(data.X_val[:, 1:], data.y_val)
    with pytest.raises(ValueError, match="groups in every call"):
        model.partial_fit(data.X_val, data.y_val, groups=np.arange(80))
    assert pickle.dumps(model) == stored


def test_it_needs_a_frozen_head_and_protect():
    data = make_data("multiclass")
    assert hasattr(frozen(data), "partial_fit")
    assert not hasattr(frozen(data).set_params(protect=None), "partial_fit")
    assert not hasattr(LLBoostClassifier(), "partial_fit")


@pytest.mark.parametrize("chained", [False, True])
def test_pickles_grow_as_the_rows_do(chained):
    data = make_data("multiclass", n_train=60, n_val=800)
    model = frozen(data)
    for rows in np.split(np.arange(800), 10):
        if chained and rows[0]:
            seen = np.r_[data.X, data.X_val[: rows[0]]]
            model = LLBoostClassifier(FrozenEstimator(model), protect=seen)
        model.partial_fit(data.X_val[rows], data.y_val[rows])
    stored = pickle.dumps(model)
    assert len(stored) < 1.15 * (data.X.nbytes + data.X_val.nbytes)
    loaded, last = pickle.loads(stored), (data.X_val[rows], data.y_val[rows])
    assert_allclose(clone(loaded).fit(*last).coef_, clone(model).fit(*last).coef_)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_rounds_may_bring_their_own_categories(library):
    def week(*towns):
        town, size = np.resize(towns, 30), np.linspace(0, 1, 30)
        X = pd.DataFrame({"town": pd.Categorical(town), "size": size})
        if library == "polars":
            X = pl.DataFrame(
                {"town": pl.Series(town, dtype=pl.Enum(towns)), "size": size}
            )
        return X, size + 5 * (town == "c")

    X, y = week("a", "b")
    head = HistGradientBoostingRegressor(max_iter=3, categorical_features=["town"])
    head.fit(X, y)
    model = booster_for(FrozenEstimator(head), protect=X, kernel="laplacian", gamma=30)
    model.partial_fit(*week("c")).partial_fit(*week("d", "a", "c"))
    assert "Categorical" in repr(model._rounds["X"]["town"].dtype)
    assert model.score(*week("b", "c")) > 0.95


def test_new_rows_in_a_file_are_copied(tmp_path):
    data = make_data("regression")
    week = np.memmap(tmp_path / "week", float, "w+", shape=(40, 50))
    week[:] = data.X_val[:40]
    model = frozen(data).partial_fit(week, data.y_val[:40])
    week[:] = data.X_val[40:]
    model.partial_fit(week, data.y_val[40:])
    assert_allclose(model.coef_, clone(model).fit(data.X_val, data.y_val).coef_)


@pytest.mark.parametrize("hold", [np.array, sparse.csr_array, pd.DataFrame])
@pytest.mark.parametrize("most", [2**20, 200])
def test_an_overwritten_protect_is_noticed(hold, most, monkeypatch):
    monkeypatch.setattr(roles, "MAX_SUMMED_CELLS", most)
    data = make_data("regression")
    model, new = frozen(data).set_params(protect=hold(data.X)), (data.X_val, data.y_val)
    model = pickle.loads(pickle.dumps(model.partial_fit(*new))).partial_fit(*new)
    rows = model.protect
    rows *= 2
    with pytest.raises(ValueError, match="overwritten"):
        model.partial_fit(*new)
    model.set_params(protect=rows).partial_fit(*new)
    assert_allclose(model.predict(2 * data.X), model.estimator.predict(2 * data.X))
