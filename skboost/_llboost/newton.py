"""Newton's method with conjugate gradients, on a batch of softmax regressions."""

from collections.abc import Callable

from skboost._llboost.barrier import LabelBarrier
from skboost._llboost.device import Array, Backend
from skboost._llboost.metrics import log_partition

MAX_NEWTON_STEPS = 200
MAX_CONJUGATE_STEPS = 200
MAX_HALVINGS = 50
SINGLE_PRECISION_ENTRIES = 2**18


class SoftmaxRegression:
    """The cross-entropy of ``offsets + A @ features.T``, plus a ridge penalty on A.

    ``features`` has the shape (n_rows, n_directions), and orthogonal columns converge
    fastest. ``offsets`` and the probabilities to match, ``targets``, have the shape
    (n_outputs, n_rows).
    """

    def __init__(
        self, features: Array, offsets: Array, targets: Array, backend: Backend
    ) -> None:
        self.features, self.offsets, self.targets = features, offsets, targets
        self.backend, xp = backend, backend.xp
        # Curvature only steers the steps, so on a large problem float32 will do.
        large = features.shape[0] * features.shape[1] > SINGLE_PRECISION_ENTRIES
        self._unit = float(xp.linalg.vector_norm(features[:, -1])) or 1.0
        self._rough = xp.astype(
            features / self._unit, xp.float32 if large else xp.float64
        )
        self._squares = self._rough**2

    def logits(self, points: Array) -> Array:
        """Return the logits for a batch of A: (n_problems, n_outputs, n_rows)."""
        return self.offsets + self._times(points, self.features.T)

    def minimise(
        self,
        start: Array,
        weights: Array,
        penalty: float,
        tolerance: float,
        barrier: LabelBarrier | None = None,
    ) -> Array:
        """Solve one problem per row of ``weights``, to about that relative error."""
        backend, xp, weights = self.backend, self.backend.xp, weights[:, None, :]

        def evaluate(point: Array, logits: Array) -> tuple[Array, Array, Array]:
            partition = log_partition(logits, backend)
            losses = partition - xp.sum(self.targets * logits, axis=1, keepdims=True)
            value = _dot(weights, losses, backend) + penalty / 2 * _dot(
                point, point, backend
            )
            pressure = None
            if barrier:
                pressure = barrier.pressure(logits)
                value += _dot(weights, pressure**2, backend) / (2 * barrier.stiffness)
            return value, xp.exp(logits - partition), pressure

        point, logits = start, self.logits(start)
        value, probabilities, pressure = evaluate(point, logits)
        for _ in range(MAX_NEWTON_STEPS):
            pull = self.targets - probabilities
            pull = pull + barrier.force(pressure) if barrier else pull
            descent = self._times(weights * pull, self.features) - penalty * point
            hessian_times, diagonal = self._curvature(
                probabilities, weights, penalty, barrier, pressure
            )
            error = _dot(descent, descent / diagonal, backend)
            size = penalty**2 * _dot(point, point / diagonal, backend)
            if bool(xp.all(error <= tolerance**2 * size)):
                break
            step = _conjugate_gradients(hessian_times, descent, diagonal, backend)
            shift, slope = (
                self._times(step, self.features.T),
                _dot(step, descent, backend),
            )
            length = xp.ones_like(value)
            rounding = 1e-15 * (value + _dot(weights, 1 + xp.abs(logits), backend))
            for _ in range(MAX_HALVINGS):
                trial = point + length * step, logits + length * shift
                new_value, probabilities, pressure = evaluate(*trial)
                enough = new_value <= value - 1e-4 * length * slope + rounding
                if bool(xp.all(enough)):
                    break
                length = xp.where(enough, length, length / 2)
            (point, logits), value = trial, new_value
            if bool(xp.all(slope <= rounding)):
                break  # float64 cannot tell a better point from this one
        return point

    def _curvature(
        self,
        probabilities: Array,
        weights: Array,
        penalty: float,
        barrier: LabelBarrier | None,
        pressure: Array,
    ) -> tuple[Callable[[Array], Array], Array]:
        """Return the product with the Hessian, and a diagonal that resembles it."""
        xp, rough = self.backend.xp, self._rough
        heaviest = float(xp.max(weights))
        scale = self._unit**2 * heaviest
        weights = xp.astype(weights / heaviest, rough.dtype)
        probabilities = xp.astype(probabilities, rough.dtype)
        spread = probabilities * (1 - probabilities)
        if barrier:
            stiffness = barrier.stiffness * xp.astype(pressure > 0, xp.float64)

        def hessian_times(direction: Array) -> Array:
            size = xp.sqrt(_dot(direction, direction, self.backend)) + 1e-300
            shift = self._times(xp.astype(direction / size, rough.dtype), rough.T)
            change = probabilities * shift
            change -= probabilities * xp.sum(change, axis=1, keepdims=True)
            if barrier:
                push = barrier.force(stiffness * barrier.margins(shift))
                change += xp.astype(push, rough.dtype)
            return (
                scale * size * self._times(weights * change, rough)
                + penalty * direction
            )

        # One diagonal for all classes keeps every step's sum over the classes at 0.
        spread = weights * xp.mean(spread, axis=1, keepdims=True)
        diagonal = xp.astype(self._times(spread, self._squares), xp.float64)
        return hessian_times, scale * diagonal + penalty

    def _times(self, batch: Array, matrix: Array) -> Array:
        # One large product is faster than a stack of small ones.
        flat = self.backend.xp.reshape(batch, (-1, batch.shape[2])) @ matrix
        return self.backend.xp.reshape(flat, (*batch.shape[:2], -1))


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
