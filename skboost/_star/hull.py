"""The exact best convex combination of fixed predictions, as in stacking.

Squared error is one non-negative least squares problem. Log loss takes damped Newton
steps, each of which is such a problem. ``procedure`` fits the ensemble's weights here,
``trees`` asks how much the trees help, and every member mixes its folds here.

``predictions`` have the shape (n_members, n_rows, n_outputs), and a classifier's are
log-probabilities. ``targets`` are values of the shape (n_rows, n_outputs), or class
indices of the shape (n_rows,). ``mix`` names what is averaged: "values", "logits" or
"probabilities".
"""

from collections.abc import Callable

import numpy as np
from scipy.optimize import nnls
from scipy.special import log_softmax, logsumexp

from skboost._star.rows import Array

MAX_NEWTON_STEPS = 100
# Stop when no point of the hull can be better than this, in mean log loss.
DUALITY_GAP_TOLERANCE = 1e-10


def mix_predictions(predictions: Array, weights: Array, mix: str) -> Array:
    """Return the mixture, of shape (n_rows, n_outputs), in the predictions' dtype."""
    weights = weights.astype(predictions.dtype)[:, None, None]
    if mix == "probabilities":
        # SciPy's logsumexp does the same, but would take much of predict's time.
        used = np.where(weights > 0, predictions, -np.inf)
        top = used.max(axis=0)
        return top + np.log(np.sum(weights * np.exp(used - top), axis=0))
    mean = np.sum(weights * predictions, axis=0)
    return log_softmax(mean, axis=1) if mix == "logits" else mean


def mix_equally(predictions: Array, mix: str) -> Array:
    """Combine the predictions with equal weights."""
    weights = np.full(len(predictions), 1 / len(predictions))
    return mix_predictions(predictions, weights, mix)


def risk(
    prediction: Array, targets: Array, mix: str, row_weights: Array | None = None
) -> float:
    """Return the mean squared error or log loss of (n_rows, n_outputs) predictions."""
    if mix == "values":
        losses = np.mean((prediction - targets) ** 2, axis=1)
    else:
        losses = -prediction[np.arange(len(targets)), targets]
    return float(np.average(losses, weights=row_weights))


def best_weights(
    predictions: Array, targets: Array, mix: str, row_weights: Array | None = None
) -> Array:
    """Return the weights on the simplex with the least risk, of shape (n_members,)."""
    n_members, n_rows = predictions.shape[:2]
    share = np.ones(n_rows) if row_weights is None else row_weights
    share = share / share.sum()
    if mix == "values":
        errors = (predictions - targets) * np.sqrt(share)[:, None]
        return _nearest_to_origin(errors.reshape(n_members, -1).T)
    own = predictions[:, np.arange(n_rows), targets]

    def loss(weights: Array) -> float:
        return risk(mix_predictions(predictions, weights, mix), targets, mix, share)

    def of_probabilities(weights: Array) -> tuple[Array, Array]:
        ratios = np.exp(own - logsumexp(own, axis=0, b=weights[:, None]))
        return -ratios @ share, (ratios * share) @ ratios.T

    def of_logits(weights: Array) -> tuple[Array, Array]:
        mixed = np.exp(mix_predictions(predictions, weights, mix))
        expected = np.sum(mixed * predictions, axis=2)
        spread = np.sqrt(mixed * share[:, None]) * (predictions - expected[:, :, None])
        spread = spread.reshape(n_members, -1)
        return (expected - own) @ share, spread @ spread.T

    derivatives = of_logits if mix == "logits" else of_probabilities
    return _newton(loss, derivatives, n_members)


def _nearest_to_origin(points: Array) -> Array:
    """Return the weights of the shortest convex combination of the columns.

    The minimiser of ``|points @ u|^2 + (sum(u) - 1)^2`` over u >= 0 is a multiple of
    them, so one non-negative least squares problem gives them exactly.
    """
    triangle = np.linalg.qr(points, mode="r")
    lengths = np.linalg.norm(triangle, axis=0)
    if lengths.min() == 0:
        return (lengths == 0) / np.sum(lengths == 0)
    # Unit columns keep one diverged member from hiding the differences of the others.
    scale = lengths.min() / lengths
    system = np.vstack([triangle / lengths, scale])
    goal = np.r_[np.zeros(len(triangle)), 1.0]
    weights = scale * nnls(system, goal, maxiter=100 * len(scale))[0]
    return weights / weights.sum()


def _newton(
    loss: Callable[[Array], float],
    derivatives: Callable[[Array], tuple[Array, Array]],
    size: int,
) -> Array:
    """Minimise a smooth convex loss by quadratic models, each solved on the simplex."""
    weights = np.full(size, 1 / size)
    value = loss(weights)
    for _ in range(MAX_NEWTON_STEPS):
        gradient, hessian = derivatives(weights)
        gradient = gradient - gradient @ weights
        if (duality_gap := -gradient.min()) <= DUALITY_GAP_TOLERANCE:
            break
        # Damping that fades near the optimum copes with identical members.
        damping = 1e-2 * duality_gap + 1e-12 * (np.diag(hessian) + 1)
        # Adding 1 everywhere conditions the model, and no step on the simplex feels it.
        root = np.linalg.cholesky(hessian + 1 + np.diag(damping)).T
        centre = root @ weights - np.linalg.solve(root.T, gradient)
        step = _nearest_to_origin(root - centre[:, None]) - weights
        for length in 0.5 ** np.arange(40):
            trial = loss(weights + length * step)
            if trial <= value + 1e-4 * length * (gradient @ step) + 1e-15 * value:
                weights, value = weights + length * step, trial
                break
        else:
            break
    return weights / weights.sum()
