"""A patch moves towards its teacher, and keeps every promise on the way."""

import pickle

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from catboost import CatBoostClassifier
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier, VotingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import LinearSVC

from skboost import (
    Condition,
    FeatureSubspace,
    LLBoostClassifier,
    LLBoostRegressor,
    Rule,
    make_head,
    wrap_booster,
)
from skboost.exceptions import HeadKeptWarning

RNG = np.random.default_rng(0)
X = RNG.normal(size=(4000, 4))
VALUES = X[:, 0] + X[:, 1] - X[:, 2]
LABELS = np.array(["no", "yes"])[(VALUES + RNG.normal(size=len(X)) > 0) * 1]
THREE = np.array(["c", "a", "b"])[
    np.digitize(VALUES + RNG.normal(size=len(X)), [-1, 1])
]
OLD, NEW, HELD, TEST = (
    slice(*ends) for ends in [(40,), (40, 600), (600, 2000), (2000, None)]
)
SMALL = {"n_estimators": 10, "min_child_samples": 3, "n_jobs": 1, "verbose": -1}


def taught(model, teacher, rows=X, **parameters):
    kind = LLBoostClassifier if hasattr(model, "classes_") else LLBoostRegressor
    return kind(
        FrozenEstimator(model),
        teacher=FrozenEstimator(teacher),
        random_state=0,
        **{"protect": rows[OLD]} | parameters,
    )


def disagreement(model, teacher, rows=X[TEST]):
    return np.mean(model.predict(rows) != np.ravel(teacher.predict(rows)))


def trees(y=LABELS, rows=X):
    return lgb.LGBMClassifier(**SMALL).fit(rows[OLD], y[OLD])


def refit(y=LABELS):
    return LogisticRegression().fit(X[:600], y[:600])


@pytest.mark.parametrize("y", [LABELS, THREE], ids=["two", "three"])
@pytest.mark.parametrize("method", ["trees", "kernel", "weights"])
def test_a_classifier_follows_its_teacher_without_labels(method, y):
    model, teacher = trees(y), refit(y)
    if method == "weights":  # which learned too little, and sees a few rows
        model = LogisticRegression(C=0.02).fit(X[:12], y[:12])
    options = {"kernel": "laplacian"} if method == "kernel" else {}
    protect = X[:4] if method == "weights" else X[OLD]
    patch = taught(model, teacher, protect=protect, **options).fit(X[NEW])
    assert (patch.status_, patch.preserve_) == ("boosted", "labels")
    assert_array_equal(patch.predict(protect), model.predict(protect))
    assert disagreement(patch, teacher) < 0.6 * disagreement(model, teacher)


@pytest.mark.parametrize("rows", [np.asarray, sparse.csr_array])
def test_weights_become_those_of_a_linear_teacher_that_breaks_no_promise(rows):
    model, teacher = LogisticRegression().fit(X[OLD], THREE[OLD]), refit(THREE)
    agreed = X[OLD][model.predict(X[OLD]) == teacher.predict(X[OLD])]
    patch = taught(model, teacher, protect=rows(agreed)).fit(rows(X[NEW]))
    # The least ridge that is tried shrinks the step by 1%.
    left, whole = (m.coef_ - teacher.coef_ for m in (patch, model))
    assert np.linalg.norm(left) < 0.02 * np.linalg.norm(whole)


TABLE = pd.DataFrame(X[:, :3], columns=list("abc")).assign(
    town=pd.Categorical(np.array(["x", "y", "z"])[np.digitize(X[:, 3], [-0.5, 0.5])])
)
ENCODE = make_column_transformer((OneHotEncoder(), ["town"]), remainder="passthrough")
TEACHERS = {
    "Pipeline": make_pipeline(ENCODE, LogisticRegression()),
    "scores only": make_pipeline(ENCODE, LinearSVC()),
    "forest": make_pipeline(ENCODE, RandomForestClassifier(30, random_state=0)),
    "labels only": make_pipeline(ENCODE, VotingClassifier([("a", LinearSVC())])),
    "search": GridSearchCV(lgb.LGBMClassifier(**SMALL), {"num_leaves": [8]}, cv=2),
    "CatBoost": CatBoostClassifier(
        60, cat_features=("town",), verbose=0, allow_writing_files=False, thread_count=1
    ),
    "threshold": FixedThresholdClassifier(
        make_pipeline(ENCODE, LogisticRegression()), threshold=0.8
    ),
}


@pytest.mark.parametrize("name", TEACHERS)
def test_any_model_of_the_same_rows_can_teach(name):
    model, teacher = trees(rows=TABLE), TEACHERS[name].fit(TABLE[:600], LABELS[:600])
    patch = taught(model, teacher, TABLE).fit(TABLE[NEW])
    assert type(patch.estimator_) is lgb.LGBMClassifier
    assert_array_equal(patch.predict(TABLE[OLD]), model.predict(TABLE[OLD]))
    before, after = (disagreement(m, teacher, TABLE[TEST]) for m in (model, patch))
    assert after < 0.75 * before


def test_the_teachers_classes_may_be_in_another_order():
    model, teacher = trees(THREE), refit(THREE)
    turned = make_head(
        teacher.coef_[::-1], teacher.intercept_[::-1], classes=teacher.classes_[::-1]
    )
    one, other = (taught(model, t).fit(X[NEW]) for t in (teacher, turned))
    assert disagreement(one, other) < 0.03


def test_a_threshold_is_applied_to_the_teachers_probabilities():
    model = wrap_booster(trees().booster_, ["no", "yes"], threshold=0.6)
    patch = LLBoostClassifier(model, protect=X[OLD], teacher=FrozenEstimator(refit()))
    wanted = refit().predict_proba(X[TEST])[:, 1] > 0.6
    before, after = (
        np.mean((each.predict(X[TEST]) == "yes") != wanted)
        for each in (model, patch.fit(X[NEW]))
    )
    assert after < 0.6 * before
    assert_array_equal(patch.predict(X[OLD]), model.predict(X[OLD]))


@pytest.mark.parametrize("drift", [None, 0.3])
@pytest.mark.parametrize("method", ["trees", "counts", "kernel", "weights"])
def test_a_regressor_follows_as_far_as_its_promise_allows(method, drift):
    y, protect = np.maximum(VALUES + 3, 0), X[:2] if method == "weights" else X[OLD]
    model = {
        "counts": lgb.LGBMRegressor(objective="poisson", **SMALL),
        "weights": Ridge(alpha=100),
    }.get(method, xgb.XGBRegressor(n_estimators=5, n_jobs=1))
    model.fit(X[OLD], y[OLD])
    teacher = LinearRegression().fit(X, y)  # which predicts some negative counts
    kernel = "laplacian" if method == "kernel" else None
    patch = taught(model, teacher, protect=protect, max_drift=drift, kernel=kernel)
    patch.fit(X[NEW])
    moved = np.abs(patch.predict(protect) - model.predict(protect)).max()
    assert moved <= (drift or 1e-6)
    before, after = (
        np.mean((each.predict(X[TEST]) - teacher.predict(X[TEST])) ** 2)
        for each in (model, patch)
    )
    assert after < 0.8 * before


def test_a_summary_of_the_protected_rows_keeps_their_outputs():
    model, teacher = Ridge(alpha=100).fit(X[OLD], VALUES[OLD]), Ridge().fit(X, VALUES)
    whole = taught(model, teacher, protect=X[:2]).fit(X[NEW])
    summary = taught(model, teacher, protect=FeatureSubspace.from_array(X[:2]))
    assert_allclose(summary.fit(X[NEW]).coef_, whole.coef_, atol=1e-6)


def test_all_promises_hold_together():
    model, teacher, y = trees(rows=TABLE), TEACHERS["Pipeline"], LABELS[NEW]
    teacher = clone(teacher).fit(TABLE[:600], LABELS[:600])
    fixed = np.isin(range(len(y)), np.flatnonzero(teacher.predict(TABLE[NEW]) != y)[:3])
    rule = Rule([Condition("a", ">", 2.5)], 0.25, name="kept")
    patch = taught(model, teacher, TABLE, rules=[rule], ignore_columns=["c"])
    patch.set_params(holdout=TABLE[HELD], max_change_rate=0.04, max_drift=1.0)
    patch.fit(TABLE[NEW], y, must_fix=fixed)

    def moved(rows):
        new, old = (m.predict(rows, raw_score=True) for m in (patch.estimator_, model))
        return new - old

    assert_array_equal(patch.predict(TABLE[NEW])[fixed], y[fixed])
    assert_array_equal(patch.predict(TABLE[OLD]), model.predict(TABLE[OLD]))
    assert np.abs(moved(TABLE[OLD])).max() <= 1.0
    assert 0.01 < disagreement(patch, model, TABLE[HELD]) <= 0.04
    assert_allclose(moved(TABLE[TABLE["a"] > 2.5]), 0.25)
    assert_allclose(moved(TABLE.assign(c=0.0)), moved(TABLE), atol=1e-12)


def test_labels_turn_down_a_teacher_that_is_worse():
    worse = refit(np.where(LABELS == "yes", "no", "yes"))
    with pytest.warns(HeadKeptWarning, match="teacher"):
        patch = taught(trees(), worse).fit(X[NEW], LABELS[NEW])
    assert_array_equal(patch.predict_proba(X), trees().predict_proba(X))


@pytest.mark.parametrize("model", [trees, refit])
def test_a_model_learns_nothing_from_itself(model):
    with pytest.warns(HeadKeptWarning, match="teacher"):
        patch = taught(model(), model()).fit(X[NEW])
    assert_array_equal(patch.predict_proba(X), model().predict_proba(X))


def test_a_search_and_rounds_keep_the_teacher_fitted_and_the_result_lacks_it():
    scaler = StandardScaler().fit(X)
    last = LogisticRegression().fit(scaler.transform(X), LABELS)
    teacher = make_pipeline(scaler, FrozenEstimator(last))
    patch = LLBoostClassifier(FrozenEstimator(trees()), protect=X[OLD], teacher=teacher)
    search = GridSearchCV(patch, {"max_trees": [1, 20]}, cv=2, error_score="raise")
    assert search.fit(X[NEW], LABELS[NEW]).best_params_ == {"max_trees": 20}
    patch.set_params(max_trees=20).partial_fit(X[40:300]).partial_fit(X[300:600])
    assert disagreement(patch, teacher) < 0.7 * disagreement(trees(), teacher)
    assert b"LogisticRegression" not in pickle.dumps(patch.estimator_)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"teacher": refit()}, "wrap it in sklearn.frozen.FrozenEstimator"),
        ({"teacher": "refit"}, "teacher must be None or a fitted model"),
        ({"teacher": FrozenEstimator(Ridge().fit(X, VALUES))}, "must be a classifier"),
        ({"teacher": FrozenEstimator(refit(THREE))}, "teacher has the classes"),
        (
            {"teacher": FrozenEstimator(LogisticRegression().fit(X[:, :2], LABELS))},
            "teacher must take the same rows",
        ),
        ({"solver": "random"}, "does not support teacher"),
        ({"new_classes": "add"}, "model's own classes"),
        ({"teacher": None}, "requires y"),
    ],
)
def test_what_cannot_teach_is_refused_by_name(parameters, message):
    patch = taught(refit(), refit()).set_params(**parameters)
    with pytest.raises(ValueError, match=message):
        patch.fit(X[NEW])


def test_rows_to_fix_need_their_labels():
    with pytest.raises(ValueError, match="must_fix needs y"):
        taught(trees(), refit()).fit(X[NEW], must_fix=True)
