"""must_fix: those rows come out right, or an error says which of them clash."""

import pickle
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from problems import KINDS, boost, booster_for, fit_head, make_data, outputs, with_ones
from sklearn import config_context
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import Pipeline

from skboost import FeatureSubspace, LLBoostClassifier, LLBoostRegressor
from skboost.exceptions import ConflictError, HeadKeptWarning


def errors_of(head, data, n):
    wrong = (head.predict(data.X_val) != data.y_val).reshape(len(data.y_val), -1)
    return np.isin(np.arange(len(wrong)), np.flatnonzero(wrong.any(axis=1))[:n])


def leads(model, X, y):
    scores = model.decision_function(X)
    scores = np.c_[0 * scores, scores] if scores.ndim == 1 else scores
    own = np.arange(scores.shape[1]) == y[:, None]
    return scores[own] - np.where(own, -np.inf, scores).max(axis=1)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("alone", [True, False])
@pytest.mark.parametrize(
    ("n_train", "parameters"), [(20, {}), (70, {"rank": 0}), (70, {"max_drift": 4.0})]
)
def test_fixed_rows_come_out_right(kind, dtype, alone, n_train, parameters):
    data = make_data(kind, n_train, 120).map_rows(dtype)
    if kind not in ("binary", "multiclass"):
        data.y_val[:] += 0.5
    head = fit_head(data)
    mask = errors_of(head, data, 4)
    X, y = data.X_val[mask], data.y_val[mask]
    rows = {"X_val": X, "y_val": y, "must_fix": True} if alone else {"must_fix": mask}
    model = boost(head, data, rows, **parameters)

    assert model.status_ == "boosted"
    drift = np.abs(outputs(model, data.X) - outputs(head, data.X)).max()
    assert drift <= (parameters.get("max_drift", np.inf) if parameters else 1e-4)
    if hasattr(head, "classes_"):
        assert leads(model, X, y).min() >= 0.1
        assert_array_equal(model.predict(data.X), head.predict(data.X))
    else:
        assert_allclose(model.predict(X), y, atol=1e-6 if dtype is np.float64 else 1e-4)


def test_the_step_moves_the_protected_rows_least():
    data = make_data("regression", n_train=300, n_val=3, n_features=10)
    data = data.map_rows(lambda X: X * np.geomspace(1, 4, 10))
    data.y_val[:] += 1
    head = fit_head(data)
    model = boost(head, data, {"must_fix": True}, rank=0)
    old, new = with_ones(data.X), with_ones(data.X_val)
    spread = np.linalg.solve(old.T @ old, new.T)
    expected = spread @ np.linalg.solve(
        new @ spread, data.y_val - head.predict(data.X_val)
    )
    assert_allclose(
        model.perturbation_[0], expected, atol=0.01 * np.abs(expected).max()
    )


def test_fixed_rows_are_no_evidence():
    data = make_data("multiclass", n_train=70, n_val=200)
    head = fit_head(data)
    mask = errors_of(head, data, 5)
    fair = {"X_val": data.X_val[~mask], "y_val": data.y_val[~mask]}
    with_them, without = (boost(head, data, r) for r in ({"must_fix": mask}, fair))
    losses = (m.search_results_["out_of_fold_loss"] for m in (with_them, without))
    assert_allclose(*losses, rtol=1e-3)
    assert with_them.score(data.X_test, data.y_test) > head.score(
        data.X_test, data.y_test
    )


@pytest.mark.parametrize("margin", [0.0, 0.7])
def test_a_margin_is_given_and_kept(margin):
    data = make_data("multiclass", n_train=150, n_val=200)
    head = fit_head(data)
    mask, labels = errors_of(head, data, 3), head.predict(data.X)
    model = boost(head, data, {"must_fix": mask}, margin=margin)
    assert leads(model, data.X_val[mask], data.y_val[mask]).min() > margin
    least = np.minimum(leads(head, data.X, labels), margin)
    assert 0 <= (leads(model, data.X, labels) - least + 1e-7).min() < 0.2


@pytest.mark.parametrize("kind", ["regression", "binary", "multiclass"])
@pytest.mark.parametrize(
    ("n_train", "parameters"),
    [(20, {}), (90, {"max_drift": 1.0}), (90, {"kernel": "laplacian"})],
)
def test_a_protected_row_with_another_target_is_a_clash(kind, n_train, parameters):
    data = make_data(kind, n_train)
    head = fit_head(data)
    data.X_val[5], own = data.X[7], head.predict(data.X[7:8])[0]
    weights, mask = np.arange(80) != 0, np.isin(np.arange(80), [2, 5])
    rows = {"must_fix": mask, "sample_weight_val": weights}
    data.y_val[2] = head.predict(data.X_val[2:3])[0]

    data.y_val[5] = own + 3 if kind == "regression" else own == 0
    with pytest.raises(ConflictError, match=r"\[5\].*\[7\].*You can") as caught:
        boost(head, data, rows, **parameters)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.rows.tolist(), error.protected_rows.tolist()) == ([5], [7])

    data.y_val[5] = own
    assert boost(head, data, rows, **parameters).predict(data.X[7:8]) == pytest.approx(
        own
    )


def test_fixed_rows_that_contradict_each_other_are_named():
    data = make_data("multiclass", n_train=90)
    data.X_val[9], data.y_val[9] = data.X_val[4], (data.y_val[4] + 1) % 3
    with pytest.raises(ConflictError) as caught:
        boost(fit_head(data), data, {"must_fix": np.arange(80) < 10})
    assert (sorted(caught.value.rows), len(caught.value.protected_rows)) == ([4, 9], 0)


def test_a_row_inside_another_class_clashes_with_a_few_of_its_rows():
    data = make_data("binary", n_train=400, n_val=1, n_features=3)
    head = fit_head(data)
    inside = data.X[head.predict(data.X) == 1].mean(axis=0, keepdims=True)
    rows = {"X_val": inside, "y_val": [0], "must_fix": True}
    with pytest.raises(ConflictError) as caught:
        boost(head, data, rows)
    clashing = caught.value.protected_rows
    assert 0 < len(clashing) <= 10
    model = LLBoostClassifier(FrozenEstimator(head), preserve="labels")
    with pytest.raises(ConflictError):
        model.fit(data.X[clashing], data.y[clashing], **rows)


@pytest.mark.parametrize("kind", ["regression", "multiclass"])
@pytest.mark.parametrize("parameters", [{}, {"rank": 3}])
@pytest.mark.parametrize("gamma", [0, 1e-3])
def test_a_gamma_that_is_too_small_names_one_that_will_do(kind, parameters, gamma):
    data = make_data(kind)
    head = fit_head(data)
    rows = {"must_fix": errors_of(head, data, 3)}
    with pytest.raises(ConflictError, match="too small") as caught:
        boost(head, data, rows, gamma=gamma, **parameters)
    enough = float(re.search(r"Try gamma=(\S+) ", str(caught.value))[1])
    model = boost(head, data, rows, gamma=enough, **parameters)
    assert 0.9 * enough < np.linalg.norm(model.perturbation_) <= enough
    with pytest.raises(ConflictError):
        boost(head, data, rows, gamma=0.9 * enough, **parameters)


def test_rows_picked_for_being_wrong_are_refused_with_the_way_out():
    data = make_data("multiclass")
    head = fit_head(data)
    mask = errors_of(head, data, 20)
    with pytest.raises(ValueError, match=r"no fair sample.*must_fix=True"):
        boost(head, data, {"X_val": data.X_val[mask], "y_val": data.y_val[mask]})


def test_rows_that_are_right_already_keep_the_head():
    data = make_data("multiclass")
    head = fit_head(data)
    rows = {
        "X_val": data.X[:3] * 2,
        "y_val": head.predict(data.X[:3]),
        "must_fix": True,
    }
    with pytest.warns(HeadKeptWarning, match="right already"):
        assert not boost(head, data, rows).perturbation_.any()


def test_a_summary_and_a_split_serve_too():
    data = make_data("regression")
    mask, head = np.arange(80) < 3, FrozenEstimator(fit_head(data))
    summarised = LLBoostRegressor(head, protect=FeatureSubspace.from_array(data.X))
    for model in (
        summarised,
        LLBoostRegressor(validation_fraction=0.6, random_state=0),
    ):
        model.fit(data.X_val, data.y_val, must_fix=pd.Series(mask))
        assert_allclose(model.predict(data.X_val[:3]), data.y_val[:3])


@pytest.mark.parametrize("routing", [False, True])
def test_a_mask_and_groups_are_cut_with_the_folds(routing):
    data = make_data("multiclass", n_val=120)
    head = fit_head(data)
    mask, groups = errors_of(head, data, 6), np.arange(120) // 4
    steps = [("boost", booster_for(FrozenEstimator(head), protect=data.X))]

    def fixed_share(model, X, y):  # of the marked rows that the fold was fitted on
        seen = mask & ~np.isin(data.X_val[:, 0], X[:, 0])
        return model.score(data.X_val[seen], data.y_val[seen])

    prefix = "" if routing else "boost__"
    rows = {f"{prefix}must_fix": mask, f"{prefix}groups": groups, "groups": groups}
    with config_context(enable_metadata_routing=routing):
        search = GridSearchCV(
            Pipeline(steps),
            {"boost__rank": [None, 5]},
            scoring=fixed_share,
            cv=GroupKFold(3),
            error_score="raise",
        ).fit(data.X_val, data.y_val, **rows)
    assert search.cv_results_["mean_test_score"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("rows", "parameters", "message"),
    [
        ({"must_fix": np.ones(20, bool)}, {}, "each of the 80 new rows"),
        ({"must_fix": np.arange(80)}, {}, "boolean mask"),
        ({"groups": [1, 2]}, {}, "groups has the shape"),
        ({"must_fix": True}, {"solver": "random"}, 'solver="convex"'),
        ({}, {"solver": "random", "max_drift": 1}, 'solver="convex"'),
        ({}, {"solver": "random", "margin": 1}, 'solver="convex"'),
        ({}, {"max_drift": -1}, "max_drift must be"),
        ({}, {"margin": -1}, "margin must be"),
        ({}, {"new_classes": "grow"}, "new_classes must be"),
        ({}, {"length_scale": 2.0}, "belongs to a kernel"),
        ({}, {"kernel": "poly"}, "kernel must be"),
        ({}, {"kernel": "rbf", "new_classes": "add"}, "cannot add a class"),
    ],
)
def test_options_without_a_meaning_are_refused(rows, parameters, message):
    data = make_data("multiclass")
    with pytest.raises(ValueError, match=message):
        boost(fit_head(data), data, rows, **parameters)
