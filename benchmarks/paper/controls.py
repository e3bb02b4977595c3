"""The LLBoost paper's controls: standard-normal noise on a linear head's weights."""

from copy import deepcopy

import numpy as np
from sklearn.utils import gen_batches

BATCH = 100


def with_ones(X):
    """Append the column that the intercept multiplies."""
    return np.column_stack([X, np.ones(len(X))])


def leading_directions(X, rank):
    """Return ``rank`` right singular vectors as rows, or all of them for None."""
    return np.linalg.svd(with_ones(X), full_matrices=False).Vh[:rank]


def best_normal_draw(head, X_val, y_val, n_draws, seed, held=None):
    """Return the head plus the draw with the best validation accuracy.

    Draws are made orthogonal to the orthonormal rows of ``held``. Unlike in LLBoost,
    the head itself is no candidate: the paper's controls can fall below it.
    """
    rng = np.random.default_rng(seed)
    rows = with_ones(X_val)
    if held is not None:
        rows -= rows @ held.T @ held  # the same scores as projecting every draw
    rows = rows.astype(np.float32)
    scores = head.decision_function(X_val).reshape(len(rows), 1, -1)
    n_outputs, truth = scores.shape[2], np.searchsorted(head.classes_, y_val)

    best, most = None, -1
    for batch in gen_batches(n_draws, BATCH):
        shape = (batch.stop - batch.start, n_outputs, rows.shape[1])
        draws = rng.standard_normal(shape, dtype=np.float32)
        change = rows @ draws.reshape(-1, rows.shape[1]).T
        moved = scores + change.reshape(len(rows), -1, n_outputs)
        predicted = moved[..., 0] > 0 if n_outputs == 1 else moved.argmax(axis=2)
        n_right = (predicted == truth[:, None]).sum(axis=0)
        if n_right.max() > most:
            best, most = draws[n_right.argmax()], n_right.max()

    if held is not None:
        best = best - best @ held.T @ held
    control = deepcopy(head)
    control.coef_ = head.coef_ + best[:, :-1].reshape(head.coef_.shape)
    control.intercept_ = head.intercept_ + best[:, -1]
    return control
