"""gamma="auto" does no harm, and loses no gain, on data as people really hold it."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from problems import boost, booster_for, fit_head, make_data
from sklearn.linear_model import LogisticRegression

from skboost import LLBoostClassifier, LLBoostRegressor, make_head
from skboost._llboost.core import held_out
from skboost._llboost.linear.convex import solver
from skboost._utils.backend import cpu_backend
from skboost._utils.design_matrix import ScaledRows


def gain(model, head, data):
    return model.score(data.X_test, data.y_test) - head.score(data.X_test, data.y_test)


def noisy(kind, seed):
    data, rng = make_data(kind, 30, 40, 120, seed), np.random.default_rng(seed)
    if kind == "regression":
        return data.map_targets(lambda y: y + 12 * rng.normal(size=len(y)))
    return data.map_targets(lambda y: np.where(rng.random(len(y)) < 0.3, 1 - y, y))


@pytest.mark.parametrize("kind", ["regression", "binary"])
@pytest.mark.parametrize(("jitter", "n_copies"), [(1e-8, 2), (0.01, 3), (0.15, 8)])
def test_near_copies_are_held_out_together(kind, jitter, n_copies):
    data = noisy(kind, 0)
    X, y = np.tile(data.X_val, (n_copies, 1)), np.tile(data.y_val, n_copies)
    rows = {
        "X_val": X + jitter * np.random.default_rng(1).normal(size=X.shape),
        "y_val": y,
    }
    found, told, apart = (
        boost(fit_head(data), data, rows | groups).search_results_["out_of_fold_loss"]
        for groups in (
            {},
            {"groups": np.arange(len(y)) % 40},
            {"groups": np.arange(len(y))},
        )
    )
    assert_allclose(found, told, rtol=1e-5)
    assert apart.min() < 0.6 * found.min()


def test_a_huge_job_scores_only_the_head_and_the_chosen_step(monkeypatch):
    data = make_data("regression")
    full = boost(fit_head(data), data)
    monkeypatch.setattr(solver, "MAX_SCORES", 1)
    model = boost(fit_head(data), data)
    scores = model.search_results_["validation_score"]
    assert_allclose(scores[~np.isnan(scores)], [full.baseline_score_, full.best_score_])
    assert_allclose(model.perturbation_, full.perturbation_)


def test_rows_that_recur_in_the_data_are_no_copies():
    rng = np.random.default_rng(0)
    words, labels = rng.normal(size=(50, 64)), rng.integers(2, size=50)
    drawn = rng.integers(50, size=700)
    X, y = words[drawn] + 0.15 * rng.normal(size=(700, 64)), labels[drawn]
    head = make_head(np.zeros(64), classes=[0, 1])
    model = LLBoostClassifier(head, protect=X[:10]).fit(X[10:200], y[10:200])
    assert model.score(X[200:], y[200:]) > 0.8


def test_copies_are_found_among_many_rows(monkeypatch):
    monkeypatch.setattr(held_out, "LEAF_ROWS", 128)
    rng = np.random.default_rng(0)
    X = np.tile(rng.normal(size=(500, 100)), (2, 1)) + 0.01 * rng.normal(
        size=(1000, 100)
    )
    rows, y = ScaledRows(X, cpu_backend(0)), np.arange(1000) % 2
    groups = held_out.find_near_copies(rows, y, classes=True)
    assert np.mean(groups[:500] == groups[500:]) > 0.99
    assert len(set(groups)) >= 500


def test_tight_classes_are_not_copies():
    rng, y = np.random.default_rng(0), np.arange(200) % 20
    X = 10 * rng.normal(size=(20, 30))[y] + rng.normal(size=(200, 30))
    groups = held_out.find_near_copies(ScaledRows(X, cpu_backend(0)), y, classes=True)
    assert len(set(groups)) == 200


def test_a_split_keeps_groups_together():
    data, groups = make_data("regression"), np.repeat(list("abcdefghij"), 8)
    model = LLBoostRegressor(gamma=1.0, validation_fraction=0.5, random_state=0)
    mask = model.fit(data.X_val, data.y_val, groups=groups).validation_mask_
    assert sorted(mask.reshape(10, 8).sum(axis=1)) == [0] * 5 + [8] * 5


@pytest.mark.parametrize("kind", ["regression", "multiclass"])
@pytest.mark.parametrize(("n_train", "rank"), [(20, None), (60, 0)])
@pytest.mark.parametrize(
    ("unit", "offset"), [(1e6, 0), (1e-6, 0), (1e6, 1.7e9), (1, 2000), ("all", 0)]
)
def test_the_units_of_a_column_do_not_decide_the_gain(
    kind, n_train, rank, unit, offset
):
    data = make_data(kind, n_train, 150)
    data.y_val[:], data.y_test[:] = (
        y + 9 * X[:, 0] if kind == "regression" else np.where(X[:, 0] > 0.8, 0, y)
        for X, y in ((data.X_val, data.y_val), (data.X_test, data.y_test))
    )
    fitted, first, gains = fit_head(data), np.arange(50) == 0, []
    others = np.full(50, 1e-4) if unit == "all" else np.where(first, unit, 1.0)
    for units, shift in ((np.ones(50), 0 * first), (others, offset * first)):
        coef, rows = fitted.coef_ / units, data.map_rows(lambda X: X * units + shift)  # noqa: B023
        head = make_head(
            coef, fitted.intercept_ - coef @ shift, getattr(fitted, "classes_", None)
        )
        gains.append(gain(boost(head, rows, rank=rank), head, rows))
    assert gains[0] > 0.05
    assert gains[1] == pytest.approx(gains[0], rel=0.15)


@pytest.mark.parametrize("kind", ["regression", "multiclass"])
def test_weights_that_sum_to_one_are_shares(kind):
    data = make_data(kind, 60, 150)
    head, shares = fit_head(data), {"sample_weight_val": np.full(150, 1 / 150)}
    expected = boost(head, data, rank=0).perturbation_
    assert expected.any()
    for more in ({}, {"sample_weight": np.full(60, 1 / 60)}):
        assert_allclose(
            boost(head, data, shares | more, rank=0).perturbation_, expected, atol=1e-6
        )


def test_a_timid_head_is_not_overruled_by_a_few_rows():
    gains = []
    for seed in range(4):
        data = make_data("multiclass", 300, 60, 400, seed)
        signal = np.eye(3)[data.y_test] @ np.random.default_rng(seed).normal(
            size=(3, 400)
        )
        X = data.X_test + 0.15 * signal
        data = replace(
            data,
            X=X[:150],
            y=data.y_test[:150],
            X_val=X[150:200],
            y_val=data.y_test[150:200],
            X_test=X[200:],
            y_test=data.y_test[200:],
        )
        head = LogisticRegression(C=1e-3).fit(data.X, data.y)
        head.intercept_[:] = 0
        model = booster_for(make_head(head.coef_, None, head.classes_), protect=data.X)
        gains.append(gain(model.fit(data.X_val, data.y_val), head, data))
    assert np.mean(gains) > -0.01
