"""Newton's method with conjugate gradients, on a batch of softmax regressions."""

from collections.abc import Callable

from skboost._llboost.device import Array, Backend
from skboost._llboost.metrics import log_partition

MAX_NEWTON_STEPS = 200
MAX_CONJUGATE_STEPS = 200
MAX_HALVINGS = 50


def minimise_cross_entropy(
    start: Array,
    features: Array,
    offsets: Array,
    targets: Array,
    weights: Array,
    penalty: float,
    tolerance: float,
    backend: Backend,
) -> Array:
    """Minimise the cross-entropy of ``offsets + A @ features.T``, plus a ridge penalty.

    Parameters
    ----------
    start : array of shape (n_problems, n_outputs, n_directions)
        Where each problem's ``A`` starts.
    features : array of shape (n_rows, n_directions)
        Shared by the problems. Orthogonal columns converge fastest.
    offsets, targets : array of shape (n_outputs, n_rows)
        The logits at ``A = 0``, and the probabilities to match.
    weights : array of shape (n_problems, n_rows)
        The problems differ only in these.
    penalty : float
        The coefficient of ``|A|^2 / 2``.
    tolerance : float
        The relative error of ``A`` at which to stop, as the next step estimates it.
    backend : Backend
        Where the arrays live.
    """
    xp, weights = backend.xp, weights[:, None, :]
    squares = features**2

    def times(batch: Array, matrix: Array) -> Array:
        # One large product is faster than a stack of small ones.
        flat = xp.reshape(batch, (-1, batch.shape[2])) @ matrix
        return xp.reshape(flat, (*batch.shape[:2], -1))

    def evaluate(point: Array, logits: Array) -> tuple[Array, Array]:
        partition = log_partition(logits, backend)
        losses = partition - xp.sum(targets * logits, axis=1, keepdims=True)
        value = _dot(weights, losses, backend) + penalty / 2 * _dot(
            point, point, backend
        )
        return value, xp.exp(logits - partition)

    def hessian_times(direction: Array) -> Array:
        change = probabilities * times(direction, features.T)
        change = change - probabilities * xp.sum(change, axis=1, keepdims=True)
        return times(weights * change, features) + penalty * direction

    point, logits = start, offsets + times(start, features.T)
    value, probabilities = evaluate(point, logits)
    for _ in range(MAX_NEWTON_STEPS):
        descent = times(weights * (targets - probabilities), features) - penalty * point
        # One diagonal for all classes keeps every step's sum over the classes at 0.
        spread = xp.mean(probabilities * (1 - probabilities), axis=1, keepdims=True)
        diagonal = times(weights * spread, squares) + penalty
        size = penalty**2 * _dot(point, point / diagonal, backend)
        if bool(
            xp.all(_dot(descent, descent / diagonal, backend) <= tolerance**2 * size)
        ):
            break
        step = _conjugate_gradients(hessian_times, descent, diagonal, backend)
        shift, slope = times(step, features.T), _dot(step, descent, backend)
        length = xp.ones_like(value)
        rounding = 1e-15 * (value + _dot(weights, 1 + xp.abs(logits), backend))
        for _ in range(MAX_HALVINGS):
            new_value, probabilities = evaluate(
                point + length * step, logits + length * shift
            )
            enough = new_value <= value - 1e-4 * length * slope + rounding
            if bool(xp.all(enough)):
                break
            length = xp.where(enough, length, length / 2)
        point, logits, value = point + length * step, logits + length * shift, new_value
        if bool(xp.all(slope <= rounding)):
            break  # float64 cannot tell a better point from this one
    return point


def _conjugate_gradients(
    matrix_times: Callable[[Array], Array],
    right_side: Array,
    diagonal: Array,
    backend: Backend,
) -> Array:
    """Solve each system roughly: Newton's next step corrects what is left."""
    xp, tiny = backend.xp, 1e-300
    solution, residual = xp.zeros_like(right_side), right_side
    direction = residual / diagonal
    error = first_error = _dot(residual, direction, backend)
    for _ in range(MAX_CONJUGATE_STEPS):
        image = matrix_times(direction)
        length = error / (_dot(direction, image, backend) + tiny)
        solution, residual = solution + length * direction, residual - length * image
        scaled = residual / diagonal
        error, last_error = _dot(residual, scaled, backend), error
        if bool(xp.all(error <= 0.01 * first_error)):
            break
        direction = scaled + error / (last_error + tiny) * direction
    return solution


def _dot(left: Array, right: Array, backend: Backend) -> Array:
    """Return each problem's inner product, shaped to scale that problem's arrays."""
    return backend.xp.sum(left * right, axis=(1, 2), keepdims=True)
