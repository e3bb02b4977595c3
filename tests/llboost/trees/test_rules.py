"""A fix changes its own neighbourhood only, and its rule says which rows that is."""

import operator
import pickle

import numpy as np
import pandas as pd
import pytest
import xgboost
from catboost import CatBoostRegressor
from lightgbm import LGBMClassifier, LGBMRegressor
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import (
    GradientBoostingRegressor,
    HistGradientBoostingRegressor,
    RandomForestRegressor,
)
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    MinMaxScaler,
    OneHotEncoder,
    OrdinalEncoder,
    StandardScaler,
)
from skrub import TableVectorizer
from xgboost import XGBRegressor

from skboost import LLBoostClassifier, LLBoostRegressor, add_rules
from skboost.exceptions import ConflictError

FEW = {"n_estimators": 8, "max_depth": 3, "n_jobs": 1}
LGB = FEW | {"verbose": -1, "min_child_samples": 5, "learning_rate": 0.3}
XGB = FEW | {"enable_categorical": True}
CAT = {"iterations": 8, "verbose": 0, "thread_count": 1, "allow_writing_files": False}
NUMBERS, JOBS = ["time", "debt", "score", "age"], ["fixed", "freelance", "other"]


def patch(model, protect, **parameters):
    kind = LLBoostClassifier if is_classifier(model) else LLBoostRegressor
    return kind(FrozenEstimator(model), protect=protect, trees=True, **parameters)


def passes(rule, X):
    """Apply a rule as its reader would."""
    tests = {
        "<=": operator.le,
        ">": operator.gt,
        "in": pd.Series.isin,
        "not in": lambda column, values: ~column.isin(values),
        "is": lambda column, _: column.isna(),
        "is not": lambda column, _: column.notna(),
    }
    each = [
        np.where(
            X[c.column].isna(), c.or_missing, tests[c.operator](X[c.column], c.value)
        )
        for c in rule.conditions
    ]
    return np.all(each, axis=0)


def applicants(rng, n_rows):
    """Return timestamps, zeros, sentinels, integers, words and missing values."""
    X = pd.DataFrame(
        {
            "time": 1.7e9 + rng.integers(0, 3600, n_rows),
            "debt": np.maximum(rng.normal(size=n_rows), 0),
            "score": np.where(rng.random(n_rows) < 0.2, -999, rng.normal(size=n_rows)),
            "age": rng.integers(18, 70, n_rows),
            "job": pd.Categorical(rng.choice(JOBS, n_rows), categories=JOBS),
        }
    )
    for name in "debt", "score", "job":
        X[name] = X[name].mask(rng.random(n_rows) < 0.15)
    return X


def encoded(encoder, *numeric_steps, **options):
    numbers = make_pipeline(*numeric_steps) if numeric_steps else "passthrough"
    return make_column_transformer((encoder, ["job"]), (numbers, NUMBERS), **options)


def neighbours(rule, row, rng):
    """Return rows that differ from one in a cell, at and beside each boundary."""
    cells = [("job", value) for value in (*JOBS, np.nan)]
    cells += [(name, v) for name in ("debt", "score") for v in (0.0, -999.0, np.nan)]
    for c in rule.conditions:
        if c.column == "age":
            cells += [("age", int(c.value) + step) for step in (-1, 0, 1)]
        elif c.operator in ("<=", ">"):
            near = [
                *np.nextafter(c.value, [-np.inf, np.inf]),
                *rng.normal(c.value, 1, 2),
            ]
            cells += [(c.column, value) for value in (c.value, *near)]
    rows = row.iloc[[0] * len(cells)].reset_index(drop=True)
    for place, (name, value) in enumerate(cells):
        rows.loc[place, name] = value
    return rows


MODELS = {
    "LightGBM": LGBMRegressor(**LGB),
    "zero_as_missing": LGBMRegressor(**LGB, zero_as_missing=True),
    "use_missing": LGBMRegressor(**LGB, use_missing=False),
    "ordered": LGBMRegressor(**LGB),
    "XGBoost": XGBRegressor(**XGB),
    "missing=-999": XGBRegressor(**XGB, missing=-999),
    "bins": HistGradientBoostingRegressor(max_iter=5),
    "sparse flags": make_pipeline(
        encoded(OneHotEncoder(), sparse_threshold=1), XGBRegressor(**FEW)
    ),
    "ordinal codes": make_pipeline(
        encoded(OrdinalEncoder(), SimpleImputer(add_indicator=True)),
        LGBMRegressor(**LGB),
    ),
    "codes as categories": make_pipeline(
        encoded(OrdinalEncoder()),
        HistGradientBoostingRegressor(max_iter=5, categorical_features=[0]),
    ),
    "dropped flag": make_pipeline(
        encoded(OneHotEncoder(drop="first"), SimpleImputer(), MinMaxScaler()),
        GradientBoostingRegressor(n_estimators=5),
    ),
    "scaled flags": make_pipeline(
        encoded(
            make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder()),
            SimpleImputer(strategy="median"),
        ),
        StandardScaler(),
        Ridge(),
    ),
    "imputed words": make_pipeline(
        encoded(SimpleImputer(strategy="most_frequent")).set_output(transform="pandas"),
        CatBoostRegressor(**CAT),
    ),
    "skrub": make_pipeline(TableVectorizer(), RandomForestRegressor(**FEW)),
}


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize(("seed", "name"), list(enumerate(MODELS)))
def test_a_row_gets_a_rules_change_exactly_if_it_passes_its_conditions(seed, name):
    rng, model = np.random.default_rng(seed), clone(MODELS[name])
    X = applicants(rng, 1000)
    if name == "ordered":
        X["job"] = X["job"].cat.as_ordered()
    if name == "imputed words":
        model[-1].set_params(cat_features=[0])
    model.fit(X[:200], rng.normal(size=200))
    fixes = X[200:212]
    patched = patch(model, X[:200]).fit(fixes, 10.0 + np.arange(12), must_fix=True)
    rules = pickle.loads(pickle.dumps(patched.rules_))

    near = (neighbours(rule, fixes[k : k + 1], rng) for k, rule in enumerate(rules))
    rows = pd.concat([X, *near])
    # Before 3.1, XGBoost knows a category only by its position.
    coded = "transformed job" in str(rules)
    assert coded == (isinstance(model, XGBRegressor) and xgboost.__version__ < "3.1")
    codes = rows["job"].cat.codes.where(rows["job"].notna())
    read = rows.assign(**{"transformed job": codes})
    if coded:
        assert_array_equal(add_rules(model, rules).predict(rows), patched.predict(rows))
    covered = np.array([passes(rule, read) for rule in rules])
    said = [rule.change for rule in rules] @ covered
    assert_allclose(patched.predict(rows) - model.predict(rows), said, atol=1e-4)
    assert covered.sum(axis=0).max() == 1
    assert_array_equal(covered[:, :212], np.eye(12, 212, 200))
    assert len(str(rules).splitlines()) == 12
    assert coded or "job == '" in str(rules)


def test_a_column_that_does_not_map_back_is_not_taken_for_the_users():
    X = pd.DataFrame(
        np.random.default_rng(0).uniform(1, 9, (200, 2)), columns=["a", "b"]
    )
    for step, names in (
        (FunctionTransformer(np.log), {"transformed a", "transformed b"}),
        (PCA(), {"pca0", "pca1"}),
    ):
        model = make_pipeline(step, Ridge()).fit(X, X["a"])
        (rule,) = patch(model, X[1:]).fit(X[:1], [20.0], must_fix=True).rules_
        assert {condition.column for condition in rule.conditions} == names


@pytest.mark.parametrize("shifted", [[3], [2, 3], [0, 1, 2, 3]])
@pytest.mark.parametrize("in_rounds", [False, True])
def test_fixes_of_rows_beyond_the_protected_ones_stay_small(shifted, in_rounds):
    X = np.random.default_rng(0).normal(size=(8000, 4))
    X[:2000, 3], X[2000:, shifted] = X[:2000, 3].round(), X[2000:, shifted] + 6
    X[2000:, 3] = 9  # a month, say
    model = LGBMRegressor(**LGB).fit(X[:2000], X[:2000, 0])
    patched = patch(model, X[:2000])
    for rows in np.split(X[2000:2010], 1 + in_rounds):
        patched.partial_fit(rows, model.predict(rows) + 1, must_fix=True)
    moves = patched.predict(X[2010:]) - model.predict(X[2010:])
    assert np.mean(moves > 0) < 0.01 * len(shifted)
    assert moves.max() < 1.001


def test_boxes_of_crowded_rows_are_disjoint():
    rng = np.random.default_rng(0)
    X, crowd = rng.normal(size=(50, 3)), 3 + 0.1 * rng.normal(size=(20_000, 3))
    model = Ridge().fit(X, X[:, 0])
    fixes = np.r_[crowd[:60], crowd[:1]]
    patched = patch(model, X).fit(fixes, model.predict(fixes) + 1, must_fix=True)
    moves = patched.predict(crowd) - model.predict(crowd)
    assert 0.05 < moves.mean() < moves.max() < 1.001


def test_rules_get_narrower_under_a_limit_until_only_copies_change():
    rng = np.random.default_rng(0)
    X = rng.integers(0, 9, size=(3300, 6)) * [1, 1, 1, 0.1, 0.1, 1e-3]
    y = X[:, 0] + rng.normal(0, 3, 3300) > 4
    model = LGBMClassifier(**LGB).fit(X[:100], y[:100])
    wrong = 100 + np.flatnonzero(model.predict(X[100:300]) != y[100:300])[:40]
    free = patch(model, X[:100], holdout=X[300:]).fit(X[wrong], y[wrong], must_fix=True)
    limited = clone(free).set_params(max_change_rate=0.002)
    limited.fit(X[wrong], y[wrong], must_fix=True)
    assert limited.change_rate_ < 0.001 < free.change_rate_
    assert limited.score(X[wrong], y[wrong]) == 1
    assert_array_equal(limited.predict_proba(X[:100]), model.predict_proba(X[:100]))


def test_a_limit_that_copies_of_the_fixed_row_exceed_is_a_conflict():
    X = np.random.default_rng(0).integers(0, 3, (2000, 2)).astype(float)
    old = X[:100][X[:100].any(axis=1)]
    model = Ridge().fit(old, old[:, 0])
    patched = patch(model, old, holdout=X[100:], max_change_rate=0.05)
    n_copies = np.sum(~X[100:].any(axis=1))
    with pytest.raises(ConflictError, match=f"changes {n_copies - 1} of"):
        patched.fit([[0.0, 0.0]], [5.0], must_fix=True)


def test_a_rare_category_among_thousands_is_fixed_and_the_others_are_not_named():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"client": [f"c{k}" for k in range(3000)], "x": 1.0})
    X = X.astype({"client": "category"})
    model = LGBMRegressor(**LGB).fit(X[:-1], rng.normal(size=2999))
    patched = patch(model, X[:-1]).fit(X[-1:], [9.0], must_fix=True)
    assert patched.predict(X[-1:]) == pytest.approx(9)
    assert [c.value for c in patched.rules_[0].conditions] == [("c2999",)]


@pytest.mark.parametrize(
    "model",
    [
        LGBMRegressor(**LGB),
        XGBRegressor(**FEW),
        GradientBoostingRegressor(n_estimators=8),
    ],
)
def test_fixes_leave_the_importances_as_they_were(model):
    X = np.random.default_rng(0).normal(size=(320, 5))
    model = clone(model).fit(X[:300], X[:300] @ [3, 2, 1, 0, 0])
    patched = patch(model, X[:300]).fit(X[300:], np.full(20, 50), must_fix=True)
    assert_allclose(
        patched.estimator_.feature_importances_, model.feature_importances_, atol=1e-5
    )
