"""Fixes among very many classes, against the solver that may move all of them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from problems import peak_of, set_everywhere

from skboost import LLBoostClassifier, make_head
from skboost._llboost.linear.convex import solver
from skboost.exceptions import ConflictError


def problem(n_classes, n_features, n_old):
    rng = np.random.default_rng(0)
    coef = rng.standard_normal((n_classes, n_features), np.float32)
    head = make_head(coef, 0.0, np.char.add("c", np.arange(n_classes).astype(str)))
    old, X = np.split(rng.standard_normal((n_old + 2, n_features), np.float32), [-2])
    return head, old, X, head.classes_[np.argsort(head.decision_function(X))[:, -30]]


@pytest.mark.parametrize("per_fixed", [2, 64])  # too few at first, and enough
@pytest.mark.parametrize(
    ("n_old", "parameters"), [(5, {}), (30, {}), (30, {"max_drift": 2.0, "gamma": 9})]
)
def test_the_step_is_that_of_the_whole_head(n_old, parameters, per_fixed, monkeypatch):
    head, old, X, y = problem(400, 12, n_old)
    monkeypatch.setattr(solver, "PER_FIXED", per_fixed)
    model = LLBoostClassifier(head, protect=old, **parameters)
    step = model.fit(X, y, must_fix=True).perturbation_
    assert_array_equal(model.predict(np.r_[old, X]), np.r_[head.predict(old), y])

    monkeypatch.setattr(solver, "PER_FIXED", 400)
    assert_allclose(step, model.fit(X, y, must_fix=True).perturbation_, atol=1e-4)


def test_a_conflict_names_the_users_rows():
    head, old, X, y = problem(400, 12, 30)
    old[7] = X[1]
    with pytest.raises(ConflictError) as error:
        LLBoostClassifier(head, protect=old).fit(X, y, must_fix=True)
    assert (list(error.value.rows), list(error.value.protected_rows)) == ([1], [7])


def test_a_fix_needs_few_copies_of_the_weights(monkeypatch):
    set_everywhere(monkeypatch, "BLOCK_ENTRIES", 2**17)
    head, old, X, y = problem(6000, 256, 270)
    model = LLBoostClassifier(head, protect=old.astype(float))
    assert peak_of(lambda: model.fit(X, y, must_fix=True)) < 6 * head.coef_.nbytes
    assert model.preserve_ == "labels"
    assert_allclose(
        head.decision_function(X.astype(float)), X @ head.coef_.T, atol=1e-4
    )
