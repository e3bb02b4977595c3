"""must_fix is honest both ways: it refuses only what cannot be, and warns of harm."""

import re
from contextlib import nullcontext

import numpy as np
import pytest
from problems import with_ones
from scipy.optimize import linprog
from sklearn.datasets import load_breast_cancer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skboost import LLBoostClassifier, LLBoostRegressor, make_head
from skboost.exceptions import ConflictError

N_CASES = 30


def separable(Z, labels, n_classes):
    """Tell by a linear programme whether some weights give the rows these labels."""
    eye, rows = np.eye(n_classes), with_ones(Z)
    leads = [
        np.kron(eye[rival] - eye[own], row)
        for row, own in zip(rows, labels, strict=True)
        for rival in set(range(n_classes)) - {own}
    ]
    free = {"c": np.zeros(len(leads[0])), "bounds": (None, None)}
    return linprog(A_ub=leads, b_ub=-np.ones(len(leads)), **free).status == 0


@pytest.mark.parametrize("n_classes", [2, 3])
def test_a_conflict_is_raised_exactly_where_no_weights_exist(n_classes):
    rng, outcomes = np.random.default_rng(n_classes), []
    for _ in range(N_CASES):
        width, n_old, n_new = (
            rng.integers(2, 7),
            rng.integers(15, 70),
            rng.integers(1, 4),
        )
        Z = rng.normal(size=(n_old + n_new, width))
        scales = 10 ** (rng.uniform(-5, 6, width) * (rng.random(width) < 0.5))
        offsets = scales * 10 ** rng.uniform(-1, 4, width) * (rng.random(width) < 0.4)
        X, coef = (
            Z * scales + offsets,
            rng.normal(size=(n_classes**2 // 3, width)) / scales,
        )
        head = make_head(coef, -coef @ offsets, np.arange(n_classes))
        labels = head.predict(X)
        labels[-1] = (labels[-1] + 1) % n_classes
        margin = rng.choice(["auto", 0.5, 0.01])
        model = LLBoostClassifier(head, protect=X[:n_old])
        model.set_params(margin="auto" if margin == "auto" else float(margin))
        outcomes.append(separable(Z, labels, n_classes))
        if outcomes[-1]:
            # A limit that never binds accepts a step that changes many other rows.
            unseen = (Z[:9] + Z[1:10]) / 2 * scales + offsets
            model.set_params(holdout=unseen, max_change_rate=1 - 1e-9)
            model.fit(X[n_old:], labels[n_old:], must_fix=True)
            assert model.score(X, labels) == 1
            continue
        with pytest.raises(ConflictError, match="No model fixes") as caught:
            model.fit(X[n_old:], labels[n_old:], must_fix=True)
        named = np.r_[caught.value.protected_rows, n_old + caught.value.rows]
        assert not separable(Z[named], labels[named], n_classes)
    assert 0.2 < np.mean(outcomes) < 0.8


def test_a_margin_that_binds_many_rows_is_kept_to_the_last_digit():
    X = np.random.default_rng(3).normal(size=(200, 12))
    head = make_head(np.full(12, 0.1), 0.0, [0, 1])
    far = 3 * X[:1] - 3.01 * X[0].mean()  # across the boundary, and very near it
    model = LLBoostClassifier(head, protect=X[1:], margin=0.5)
    assert model.fit(far, 1 - head.predict(far), must_fix=True).status_ == "boosted"
    old, new = (np.abs(m.decision_function(X[1:])) for m in (head, model))
    assert (new > np.minimum(old, 0.5) - 1e-7).all()


def test_a_fix_that_exists_but_is_absurdly_large_says_so():
    old = np.array([[-2.0], [-1.0], [1.0], [2.0]])
    model = LLBoostClassifier(make_head([1.0], 0.0, [0, 1]), protect=old)
    with pytest.raises(ConflictError, match=r"absurdly large.*trees=True") as caught:
        model.fit([[1 - 1e-6]], [0], must_fix=True)
    assert caught.value.protected_rows.tolist() == [2]
    with pytest.raises(ConflictError, match="No model fixes"):
        model.fit([[1.5]], [0], must_fix=True)


@pytest.mark.parametrize("seed", range(4))
def test_auto_does_not_fix_a_row_in_a_null_space_that_is_too_small(seed):
    X, y = load_breast_cancer(return_X_y=True)
    old, rest = np.split(np.random.default_rng(seed).permutation(len(y)), [30])
    head = make_pipeline(StandardScaler(), LogisticRegression()).fit(X[old], y[old])
    wrong = rest[head.predict(X[rest]) != y[rest]][:1]
    model = LLBoostClassifier(FrozenEstimator(head), protect=X[old])
    model.fit(X[wrong], y[wrong], must_fix=True)
    assert model.score(X[rest], y[rest]) > head.score(X[rest], y[rest]) - 0.07


@pytest.mark.parametrize(("n_fixed", "ruinous"), [(3, False), (38, True)])
def test_a_step_that_would_ruin_other_rows_is_refused_with_its_size(n_fixed, ruinous):
    rng = np.random.default_rng(0)
    X, head = rng.normal(size=(2000, 80)), make_head(np.full(80, 0.1))
    y = head.predict(X) + rng.normal(0, 0.5, 2000)
    fixes = X[40 : 40 + n_fixed], y[40 : 40 + n_fixed]
    model = LLBoostRegressor(head, protect=X[:40], gamma=1e3).fit(*fixes, must_fix=True)
    drift = np.std(model.predict(X[100:]) - head.predict(X[100:]))
    assert ruinous == (drift > 0.5)
    with pytest.raises(ConflictError) if ruinous else nullcontext() as caught:
        model.set_params(gamma="auto").fit(*fixes, must_fix=True)
    if ruinous:
        told = float(re.search(r"by about (\S+),", str(caught.value))[1])
        assert told == pytest.approx(drift, rel=0.3)


def test_labels_that_a_fix_would_ruin_are_refused_with_their_share():
    rng = np.random.default_rng(0)
    X, head = rng.normal(size=(2000, 40)), make_head(np.full(40, 0.1), classes=[0, 1])
    model = LLBoostClassifier(head, protect=X[:30], preserve="outputs")
    fixes = X[30:38], 1 - head.predict(X[30:38])
    with pytest.raises(ConflictError, match=r"labels of about.*gamma") as caught:
        model.fit(*fixes, must_fix=True)
    told = int(re.search(r"(\d+)%", str(caught.value))[1]) / 100
    model.set_params(gamma=1e3).fit(*fixes, must_fix=True)
    assert told == pytest.approx(1 - model.score(X, head.predict(X)), abs=0.1)


def test_a_smooth_kernel_narrows_until_a_row_can_be_fixed():
    X = np.random.default_rng(0).uniform(size=(401, 3))
    model = LLBoostRegressor(make_head(np.ones(3)), protect=X[:400], kernel="rbf")
    assert model.fit(X[400:], [2.0], must_fix=True).predict(X[400:]) == pytest.approx(2)
    with pytest.raises(ConflictError, match="smaller length_scale"):
        model.set_params(length_scale=5.0).fit(X[400:], [2.0], must_fix=True)
