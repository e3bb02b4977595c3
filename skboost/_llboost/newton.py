"""Newton's method with conjugate gradients, on a batch of softmax regressions."""

from collections.abc import Callable
from dataclasses import dataclass

from skboost._llboost.barrier import LabelBarrier
from skboost._llboost.device import Array, Backend, block_slices
from skboost._llboost.metrics import log_partition

MAX_NEWTON_STEPS = 200
MAX_CONJUGATE_STEPS = 200
MAX_HALVINGS = 50
SINGLE_PRECISION_ENTRIES = 2**18
# However many classes there are, a block has rows enough to keep BLAS busy.
MAX_ENTRIES_PER_ROW = 2048


@dataclass(frozen=True)
class _Block:
    """What the Hessian needs of some rows: with a barrier, the margins it holds."""

    rows: slice
    probabilities: Array
    barrier: LabelBarrier | None
    pressed: Array


@dataclass(frozen=True)
class _Evaluation:
    """Each problem's objective at a point, its rounding, and the way down."""

    value: Array
    rounding: Array
    descent: Array
    blocks: list[_Block]


class SoftmaxRegression:
    """The cross-entropy of ``offsets + A @ features.T``, plus a quadratic penalty on A.

    ``features`` has the shape (n_rows, n_directions), and orthogonal columns converge
    fastest. ``offsets`` and the probabilities to match, ``targets``, have the shape
    (n_outputs, n_rows). The penalty is a ridge, plus any ``tr(A @ drift @ A.T) / 2``.
    Logits are formed a block of rows at a time.
    """

    def __init__(
        self,
        features: Array,
        offsets: Array,
        targets: Array,
        drift: Array | None,
        backend: Backend,
    ) -> None:
        self.features, self.offsets, self.targets = features, offsets, targets
        self.drift, self.backend, xp = drift, backend, backend.xp
        # Curvature only steers the steps, so on a large problem float32 will do.
        large = features.shape[0] * features.shape[1] > SINGLE_PRECISION_ENTRIES
        self._unit = float(xp.linalg.vector_norm(features[:, -1])) or 1.0
        self._rough = xp.astype(
            features / self._unit, xp.float32 if large else xp.float64
        )
        self._squares = self._rough**2

    def logits(self, points: Array, rows: slice = slice(None)) -> Array:
        """Return the logits for a batch of A: (n_problems, n_outputs, n_rows)."""
        return self.offsets[:, rows] + self.backend.times(
            points, self.features[rows, :].T
        )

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
        point, here = start, self._evaluate(start, weights, penalty, barrier)
        for _ in range(MAX_NEWTON_STEPS):
            hessian_times, diagonal = self._curvature(here.blocks, weights, penalty)
            value, rounding, descent = here.value, here.rounding, here.descent
            tension = self._tension(point, penalty)
            error = _dot(descent, descent / diagonal, backend)
            size = _dot(tension, tension / diagonal, backend)
            if bool(xp.all(error <= tolerance**2 * size)):
                break
            step = _conjugate_gradients(hessian_times, descent, diagonal, backend)
            slope, length = _dot(step, descent, backend), xp.ones_like(value)
            del hessian_times
            for _ in range(MAX_HALVINGS):
                del here  # its probabilities are the largest thing held
                trial = point + length * step
                here = self._evaluate(trial, weights, penalty, barrier)
                enough = here.value <= value - 1e-4 * length * slope + rounding
                if bool(xp.all(enough)):
                    break
                length = xp.where(enough, length, length / 2)
            point = trial
            if bool(xp.all(slope <= rounding)):
                break  # float64 cannot tell a better point from this one
        return point

    def _evaluate(
        self, point: Array, weights: Array, penalty: float, barrier: LabelBarrier | None
    ) -> _Evaluation:
        backend, xp = self.backend, self.backend.xp
        tension = self._tension(point, penalty)
        value, descent = _dot(point, tension, backend) / 2, -tension
        magnitude, blocks = xp.zeros_like(value), []
        per_row = min(point.shape[0] * point.shape[1], MAX_ENTRIES_PER_ROW)
        for rows in block_slices(self.features.shape[0], per_row):
            logits, targets = self.logits(point, rows), self.targets[:, rows]
            shares, partition = weights[..., rows], log_partition(logits, backend)
            losses = partition - xp.sum(targets * logits, axis=1, keepdims=True)
            value += _dot(shares, losses, backend)
            magnitude += _dot(shares, 1 + xp.abs(logits), backend)
            probabilities = xp.exp(logits - partition)
            pull, part, pressed = targets - probabilities, None, None
            if barrier:
                part = barrier.on(rows)
                pressure = part.pressure(logits)
                value += _dot(shares, pressure**2, backend) / (2 * part.stiffness)
                pull, pressed = pull + part.force(pressure), pressure > 0
            descent += self.backend.times(shares * pull, self.features[rows, :])
            rough = xp.astype(probabilities, self._rough.dtype, copy=False)
            blocks.append(_Block(rows, rough, part, pressed))
        return _Evaluation(value, 1e-15 * (value + magnitude), descent, blocks)

    def _curvature(
        self, blocks: list[_Block], weights: Array, penalty: float
    ) -> tuple[Callable[[Array], Array], Array]:
        """Return the product with the Hessian, and a diagonal that resembles it."""
        xp, rough = self.backend.xp, self._rough
        heaviest = float(xp.max(weights))
        scale = self._unit**2 * heaviest
        weights = xp.astype(weights / heaviest, rough.dtype)

        def block_times(block: _Block, direction: Array) -> Array:
            shift = self.backend.times(direction, rough[block.rows, :].T)
            change = block.probabilities * shift
            change -= block.probabilities * xp.sum(change, axis=1, keepdims=True)
            if barrier := block.barrier:
                squeeze = xp.astype(block.pressed, xp.float64) * barrier.margins(shift)
                push = barrier.stiffness * barrier.force(squeeze)
                change += xp.astype(push, rough.dtype)
            return self.backend.times(
                weights[..., block.rows] * change, rough[block.rows, :]
            )

        def hessian_times(direction: Array) -> Array:
            size = xp.sqrt(_dot(direction, direction, self.backend)) + 1e-300
            unit = xp.astype(direction / size, rough.dtype)
            image = sum(block_times(block, unit) for block in blocks)
            return scale * size * image + self._tension(direction, penalty)

        # One diagonal for all classes keeps every step's sum over the classes at 0.
        spreads = [
            xp.mean(b.probabilities * (1 - b.probabilities), axis=1, keepdims=True)
            for b in blocks
        ]
        diagonal = self.backend.times(
            weights * xp.concat(spreads, axis=2), self._squares
        )
        diagonal = scale * xp.astype(diagonal, xp.float64) + penalty
        if self.drift is not None:
            diagonal += xp.abs(xp.linalg.diagonal(self.drift))
        return hessian_times, diagonal

    def _tension(self, points: Array, penalty: float) -> Array:
        """Return the gradient of the quadratic penalty."""
        ridge = penalty * points
        return (
            ridge
            if self.drift is None
            else ridge + self.backend.times(points, self.drift)
        )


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
