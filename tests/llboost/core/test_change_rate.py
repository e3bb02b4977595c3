"""holdout and max_change_rate: what a patch does to rows that nobody listed."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from numpy.testing import assert_allclose, assert_array_equal
from problems import booster_for, drifted_classes, mapped
from scipy import sparse, stats
from sklearn.base import clone
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from xgboost import XGBClassifier

from skboost import FeatureSubspace, LLBoostClassifier, compare_models, make_head
from skboost._llboost.core import change_rate
from skboost._llboost.core.change_rate import most_changes, rate_bound
from skboost._utils import blocks
from skboost.exceptions import ConflictError, HeadKeptWarning

BEFORE, AFTER = np.array([1.0, 0, 0, 0]), np.array([1.0, 1, 0, 0])


def population(seed, n_holdout=400, classify=True):
    """Return a head, protected and holdout rows, and new rows that overlap them."""
    rng = np.random.default_rng(seed)
    old, holdout, X = (rng.normal(size=(n, 4)) for n in (12, n_holdout, 60))
    head = make_head(BEFORE, classes=[False, True] if classify else None)
    return head, old, holdout, (X, X @ AFTER > 0 if classify else X @ AFTER)


def true_rate(model):
    """Return the share of standard normal rows that a linear patch changes."""
    step = model.perturbation_[0]
    if model.max_drift is not None:
        return 2 * stats.norm.sf(model.max_drift / (np.linalg.norm(step) or 1e-300))
    return np.arccos(min(1, (1 + step[0]) / np.linalg.norm(BEFORE + step))) / np.pi


@pytest.mark.parametrize("parameters", [{"preserve": "labels"}, {"max_drift": 0.5}])
def test_the_true_rate_seldom_exceeds_the_limit_and_comes_near_it(parameters):
    rates = []
    for seed in range(40):
        head, old, holdout, new = population(seed, classify="preserve" in parameters)
        model = booster_for(head, protect=old[:5], holdout=holdout, **parameters)
        rates.append(true_rate(model.set_params(max_change_rate=0.04).fit(*new)))
    assert np.sum(np.array(rates) > 0.04) <= stats.binom.ppf(0.99, 40, 0.05)
    assert np.median(rates) > 0.02


@pytest.mark.parametrize("limit", [None, 0.03])
@pytest.mark.parametrize("kind", [{}, {"kernel": "laplacian"}, {"trees": True}])
def test_the_rate_is_that_of_the_returned_model(limit, kind):
    head, old, holdout, new = population(0)
    plain = LLBoostClassifier(head, protect=old, random_state=1, **kind).fit(*new)
    model = clone(plain).set_params(holdout=holdout, max_change_rate=limit).fit(*new)
    report = compare_models(head, model, holdout)
    assert (plain.change_rate_, plain.change_rate_bound_) == (None, None)
    assert model.change_rate_ == report.change_rate > 0
    assert model.change_rate_bound_ == (limit or report.change_rate_bound)
    assert_array_equal(model.predict(old), head.predict(old))
    if limit:
        assert len(report.changed) == most_changes(400, limit)
    else:  # and so holdout played no part
        assert_array_equal(model.perturbation_, plain.perturbation_)


def test_a_limit_that_does_not_bind_changes_nothing():
    head, old, holdout, new = population(0)
    plain = LLBoostClassifier(head, protect=old).fit(*new)
    model = clone(plain).set_params(holdout=holdout, max_change_rate=0.6).fit(*new)
    assert_array_equal(model.perturbation_, plain.perturbation_)


@pytest.mark.parametrize(("n_rows", "limit"), [(59, 0.05), (2000, 0.01), (10**6, 0.2)])
def test_the_count_allowed_is_the_last_whose_bound_is_within_the_limit(n_rows, limit):
    most = most_changes(n_rows, limit)
    assert rate_bound(most, n_rows) <= limit < rate_bound(most + 1, n_rows)


def test_the_walk_stops_where_a_test_of_every_point_would(monkeypatch):
    monkeypatch.setattr(change_rate, "N_POINTS", 1024)
    rng, shares = np.random.default_rng(0), np.arange(1, 1025) / 1024
    for _ in range(30):
        start, end = rng.normal(1, 1, size=(2, 100))
        most = np.sum(start < 0) + rng.integers(3)
        passes = (start + shares[:, None] * (end - start) < 0).sum(axis=1) <= most
        walked = change_rate._walk(lambda scores: scores < 0, start, end, most)
        assert walked == np.cumprod(passes).sum()


def test_fixes_hold_within_the_limit_or_are_a_conflict():
    head, old, holdout, (X, y) = population(1, 2000)
    wrong = np.flatnonzero(head.predict(X) != y)
    near = np.arange(60) == wrong[np.argmin(np.abs(X[wrong, 0] / X[wrong, 1]))]
    model = LLBoostClassifier(head, protect=old, holdout=holdout, max_change_rate=0.05)
    model.set_params(margin=0.001).partial_fit(X, y, must_fix=near)
    assert model.score(X[near], y[near]) == 1
    assert 0.03 < compare_models(head, model, holdout).change_rate < 0.05
    model.partial_fit(*population(2)[3])
    assert model.score(X[near], y[near]) == 1
    assert compare_models(head, model, holdout).change_rate < 0.05
    with pytest.raises(ConflictError, match=r"least step .* allows 0\.") as caught:
        model.set_params(max_change_rate=0.002).fit(X, y, must_fix=near)
    assert_array_equal(caught.value.rows, np.flatnonzero(near))


@pytest.mark.parametrize("library", [LGBMClassifier, XGBClassifier])
def test_a_native_model_keeps_the_limit_beside_its_fixes(library):
    head, old, holdout, (X, y) = population(0, 1000)
    quiet = {"verbose": -1} if library is LGBMClassifier else {}
    trees = library(n_estimators=10, n_jobs=1, **quiet)
    trees.fit(holdout[600:], head.predict(holdout[600:]) * 1)
    wrong = np.arange(60) == np.argmax(trees.predict(X) != y)
    model = LLBoostClassifier(FrozenEstimator(trees), protect=old, random_state=0)
    model.set_params(holdout=holdout[:600], max_change_rate=0.1)
    native = model.fit(X, y * 1, must_fix=wrong).estimator_
    assert type(native) is library
    assert 0.06 < compare_models(trees, native, holdout[:600]).change_rate < 0.08
    assert native.score(X[wrong], y[wrong]) == len(model.rules_) == 1
    assert_array_equal(native.predict_proba(old), trees.predict_proba(old))


def test_a_regressor_that_may_not_move_is_kept_and_told_of_max_drift():
    head, old, holdout, new = population(0, classify=False)
    model = booster_for(head, protect=old[:2], holdout=holdout, max_change_rate=0.05)
    with pytest.warns(HeadKeptWarning, match="max_change_rate=0.05.*max_drift"):
        model.fit(*new)
    assert (model.status_, model.change_rate_) == ("change_rate", 0)
    assert not model.perturbation_.any()


def test_rows_that_are_read_in_passes_keep_their_labels(monkeypatch):
    monkeypatch.setattr(blocks, "MANY_SCORES", 1)
    head, old, new, (holdout, _) = drifted_classes(5, 2000)
    model = LLBoostClassifier(head, protect=old, holdout=holdout, max_change_rate=0.1)
    assert 0.08 < model.fit(*new).change_rate_ < 0.1
    assert_array_equal(model.predict(old), head.predict(old))


@pytest.mark.parametrize("container", ["list", "sparse", "file", "dask"])
def test_holdout_may_come_in_any_container(container, tmp_path):
    head, old, holdout, new = population(0)
    model = LLBoostClassifier(head, protect=old, holdout=holdout, max_change_rate=0.05)
    expected = model.fit(*new).perturbation_
    hold = {
        "list": np.ndarray.tolist,
        "sparse": sparse.csr_array,
        "file": lambda X: mapped(tmp_path, X),
        "dask": lambda X: da.from_array(X, chunks=(150, 2)),
    }[container]
    twin = clone(model.set_params(holdout=hold(holdout)))
    assert_allclose(twin.fit(*new).perturbation_, expected)
    assert (twin.holdout is model.holdout) == (container in ("file", "dask"))
    with pytest.raises(ValueError, match="All 12 rows of holdout are protected"):
        model.set_params(holdout=hold(old), max_change_rate=None).fit(*new)


def test_holdout_passes_through_the_pipeline():
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(list("abcdefghij"), 8)) for _ in range(500)]
    words = CountVectorizer(token_pattern=r"\w")
    head = make_pipeline(words, LogisticRegression())
    head.fit(texts[:30], ["a" in text for text in texts[:30]])
    model = LLBoostClassifier(FrozenEstimator(head), protect=texts[:30])
    model.set_params(holdout=texts[200:], max_change_rate=0.1)
    model.fit(texts[30:200], ["b" in text for text in texts[30:200]])
    assert (
        model.change_rate_ == compare_models(head, model, texts[200:]).change_rate > 0
    )


def test_copies_by_chance_are_counted_and_others_are_left_out():
    head, old, holdout, (X, y) = population(0)
    flags = pd.DataFrame(np.sign(holdout))
    model = LLBoostClassifier(head, protect=flags[:200], holdout=flags[200:]).fit(X, y)
    assert model.change_rate_ == compare_models(head, model, flags[200:]).change_rate
    model = LLBoostClassifier(head, protect=old, holdout=np.r_[old, holdout, X[:50]])
    report = compare_models(head, model.fit(X, y), holdout)
    assert model.change_rate_bound_ == report.change_rate_bound > report.change_rate > 0
    with pytest.raises(ValueError, match="holdout are protected or new rows"):
        LLBoostClassifier(head, protect=old, holdout=X).fit(X, y)
    with pytest.raises(ValueError, match="holdout is on another scale"):
        LLBoostClassifier(head, protect=old, holdout=100 * holdout).fit(X, y)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"holdout": None}, "needs holdout"),
        ({"max_change_rate": 0.005}, "at least 598 rows"),
        ({"max_change_rate": 2}, "max_change_rate must be"),
        ({"solver": "random"}, 'max_change_rate. Use solver="convex"'),
        ({"holdout": np.ones((400, 3))}, "holdout must have the columns of X"),
        ({"holdout": np.full((400, 4), np.nan)}, "holdout contains NaN"),
        ({"holdout": (np.ones((9, 4)), np.ones(9))}, "holdout takes the rows alone"),
        ({"holdout": FeatureSubspace.from_array(np.eye(4))}, "holdout to the rows"),
    ],
)
def test_what_cannot_give_a_bound_is_refused(parameters, message):
    head, old, holdout, new = population(0)
    model = LLBoostClassifier(head, protect=old, holdout=holdout, max_change_rate=0.05)
    with pytest.raises(ValueError, match=message):
        model.set_params(**parameters).fit(*new)
