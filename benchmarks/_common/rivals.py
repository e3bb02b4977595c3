"""The plain alternatives to a patch of a linear model, each at its best."""

import copy

import numpy as np
from scipy import sparse
from scipy.optimize import linprog
from scipy.special import softmax
from sklearn.base import clone
from sklearn.model_selection import train_test_split

from benchmarks._common.tables import joined

PENALTIES = {"C": (0.01, 0.1, 1.0, 10.0), "alpha": np.logspace(-6, 4, 11)}
MARGINS = 0.1, 0.002  # LLBoost's, for a fixed and for a protected row


def tuned_refit(head, old, new):
    """Return an unfitted head, with the best penalty for a third of the new rows.

    A head with no such parameter, as RidgeCV, tunes itself.
    """
    names = head.get_params()
    if not (name := next((n for n in names if n.split("__")[-1] in PENALTIES), None)):
        return clone(head)
    X, X_held, y, y_held = train_test_split(*new, test_size=1 / 3, random_state=0)
    model, rows, values = (
        clone(head),
        joined(old, (X, y)),
        PENALTIES[name.split("__")[-1]],
    )
    model.set_params(**{n: True for n in names if n.endswith("warm_start")})
    scores = [
        model.set_params(**{name: v}).fit(*rows).score(X_held, y_held) for v in values
    ]
    return clone(head).set_params(**{name: values[np.argmax(scores)]})


def changed(model, head, X):
    """Return the share of the rows, in %, whose label is not the head's."""
    return 100 * np.mean(model.predict(X) != head.predict(X))


def weighted_refit(head, old, errors):
    """Refit with the errors weighted ever more, until they are right."""
    model = copy.deepcopy(head).set_params(warm_start=True)
    for weight in 4.0 ** np.arange(8):
        weights = np.r_[np.ones(len(old[1])), np.full(len(errors[1]), weight)]
        if model.fit(*joined(old, errors), weights).score(*errors) == 1:
            break
    return model


def gradient_steps(head, _, errors):
    """Take small steps on the errors' cross-entropy, until they are right."""
    model, (X, y) = copy.deepcopy(head), errors
    rate = 0.5 / np.mean(np.sum(X**2, axis=1))
    while model.score(X, y) < 1:
        residuals = softmax(model.decision_function(X), axis=1) - np.eye(10)[y]
        model.coef_ -= rate * residuals.T @ X / len(y)
    return model


def linear_programme(head, old, errors):
    """Find the least change in L1 that fixes the errors and keeps the old labels.

    HiGHS gets only the inequalities that some solution so far has broken.
    """
    X, y = joined(errors, (old[0], head.predict(old[0])))
    X, everyone = np.c_[X, np.ones(len(X))], np.arange(len(X))
    weights = np.c_[head.coef_, head.intercept_].astype(float)
    before = X @ weights.T
    leads = before[everyone, y][:, None] - before
    fixed = everyone[:, None] < len(errors[1])
    needed = np.where(fixed, MARGINS[0], np.minimum(leads, MARGINS[1])) - leads
    needed[everyone, y] = -np.inf
    eye, step, held = (
        np.eye(len(weights)),
        np.zeros_like(weights),
        np.zeros_like(leads, bool),
    )
    while True:
        change = X @ step.T
        misses = needed - (change[everyone, y][:, None] - change)
        if not (broken := (misses > 1e-6) & ~held).any():
            break
        held |= broken & (misses == misses.max(axis=1, keepdims=True))
        rows, rivals = held.nonzero()
        pairs = zip(eye[y[rows]] - eye[rivals], X[rows], strict=True)
        A = sparse.vstack([sparse.csr_array(np.kron(*pair)[None]) for pair in pairs])
        found = linprog(np.ones(2 * step.size), sparse.hstack([-A, A]), -needed[held])
        step = np.subtract(*found.x.reshape(2, *step.shape))
    model = copy.deepcopy(head)
    model.coef_, model.intercept_ = (weights + step)[:, :-1], (weights + step)[:, -1]
    return model
