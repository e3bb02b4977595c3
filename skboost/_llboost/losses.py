"""The two convex losses, each with its minimiser under a ridge penalty.

The minimiser of a convex loss in a ball is the minimiser of that loss plus
``penalty / 2 * |A|^2``, for the penalty that puts it on the ball's surface.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np
from scipy.optimize import minimize_scalar

from skboost._llboost.barrier import LabelBarrier
from skboost._llboost.device import Array, Backend, HostArray, block_slices, cpu_backend
from skboost._llboost.metrics import log_partition
from skboost._llboost.newton import SoftmaxRegression

N_FOLDS = 5
PATH_TOLERANCE = 3e-2
MAX_ROUNDS = 25  # of the barrier
# With more terms in the logits than this, every digit of the optimum costs seconds.
LARGE_PROBLEM = 1e10


class Loss(ABC):
    """``sum_i weights[i] * loss(outputs[:, i] + A @ features[i], targets[:, i])``.

    The first ``targets.shape[1]`` rows are validation rows, and may be held out. Any
    others are protected rows, whose targets are their own outputs. Protected rows may
    instead be known by their Gram matrix, ``drift``, and then cost the most that their
    loss could rise.
    """

    #: Scales the evidence that a larger gamma needs. Squared error is the riskier.
    caution: float
    #: The path ends once the out-of-fold loss is this many times its best.
    hopeless: float
    #: The relative error of ``minimise``.
    accuracy = 1e-7

    def __init__(
        self,
        features: Array,
        outputs: HostArray,
        targets: HostArray,
        weights: HostArray,
        backend: Backend,
        drift: Array | None = None,
    ) -> None:
        self.backend, self.n_validation = backend, targets.shape[1]
        self.weights, self.outputs = backend.asarray(weights), backend.asarray(outputs)
        # In the eigenbasis squared error decouples, and cross-entropy nearly does.
        gram = weighted_gram(features, weights, backend)
        gram = gram if drift is None else gram + drift
        energy, self.rotation = backend.xp.linalg.eigh(gram)
        self.energy = backend.xp.abs(energy)
        self.features = features @ self.rotation
        self.targets = backend.asarray(targets)

    @property
    @abstractmethod
    def curvature(self) -> float:
        """A bound on the Hessian, and so the natural unit of a penalty."""

    @abstractmethod
    def row_losses(self, outputs: Array, targets: Array) -> Array:
        """Return each row's loss."""

    @abstractmethod
    def minimise(self, penalty: float) -> Array:
        """Return the penalised minimiser, of shape (n_outputs, n_directions)."""

    @abstractmethod
    def path(self) -> Iterator[tuple[float, Array, Array]]:
        """Yield falling penalties, each with its minimiser and out-of-fold outputs."""

    def constrain(self, penalty: float, coordinates: Array) -> Array:
        """Impose on a point of the path any constraint that the path leaves out."""
        return coordinates


class SquaredError(Loss):
    """Half the squared error, solved in closed form with every row held out in turn.

    It takes protected rows as ``drift``, which is exact for this loss.
    """

    caution = 1.0
    hopeless = 1.1

    @property
    def curvature(self) -> float:
        return float(self.energy[-1])

    def row_losses(self, outputs: Array, targets: Array) -> Array:
        return self.backend.xp.sum((outputs - targets) ** 2, axis=0) / 2

    def minimise(self, penalty: float) -> Array:
        pull = ((self.targets - self.outputs) * self.weights) @ self.features
        return (pull / (self.energy + penalty)) @ self.rotation.T

    def path(self) -> Iterator[tuple[float, Array, Array]]:
        features, targets = self.features, self.targets
        errors = self.outputs - targets
        # Protected rows start with no error, so they pull only through ``energy``.
        pull = -(errors * self.weights) @ features
        squares = features**2 * self.weights[:, None]
        least = max(float(self.energy[0]) / 100, 1e-10 * self.curvature)
        for penalty in 10 ** np.arange(
            np.log10(30 * self.curvature), np.log10(least), -0.25
        ):
            inverse = 1 / (self.energy + float(penalty))
            step = pull * inverse
            held_out_errors = (errors + step @ features.T) / (1 - squares @ inverse)
            yield float(penalty), step @ self.rotation.T, targets + held_out_errors


class CrossEntropy(Loss):
    """Cross-entropy of the softmax of ``outputs / temperature``, in five folds."""

    caution = 0.5
    hopeless = 1.02  # every step costs more than the last

    def __init__(
        self,
        features: Array,
        outputs: HostArray,
        targets: HostArray,
        weights: HostArray,
        backend: Backend,
        drift: Array | None = None,
        *,
        logits: bool,
        keep_labels: bool = False,
    ) -> None:
        n = targets.shape[1]
        self.temperature = (
            1.0 if logits else fit_temperature(outputs[:, :n], targets, weights[:n])
        )
        super().__init__(features, outputs, targets, weights, backend, drift)
        offsets = self.outputs if logits else self.outputs / self.temperature
        if len(weights) > n:
            old = backend.xp.exp(
                offsets[:, n:] - log_partition(offsets[:, n:], backend)
            )
            self.targets = backend.xp.concat([self.targets, old], axis=1)
        if drift is not None:
            # Böhning (1992): a softmax's Hessian is at most 1/2, a sigmoid's 1/4.
            bound = 0.25 if len(outputs) == 1 else 0.5
            drift = bound * self.rotation.T @ drift @ self.rotation
        self._regression = SoftmaxRegression(
            self.features, offsets, self.targets, drift, backend
        )
        self._barrier = LabelBarrier(offsets, n, backend) if keep_labels else None
        if keep_labels or outputs.size * features.shape[1] > LARGE_PROBLEM:
            self.accuracy = 1e-3
        self._start = backend.zeros(1, outputs.shape[0], features.shape[1])
        # Deal the rows of each class to the folds in turn.
        by_class = np.lexsort(targets)
        self._folds = np.full(len(weights), -1)
        self._folds[by_class] = np.arange(n) % N_FOLDS

    @property
    def curvature(self) -> float:
        return float(self.energy[-1]) / 2 / self.temperature**2

    def row_losses(self, outputs: Array, targets: Array) -> Array:
        xp, losses = self.backend.xp, []
        for rows in block_slices(outputs.shape[1], outputs.shape[0]):
            logits = outputs[:, rows] / self.temperature
            fit = xp.sum(targets[:, rows] * logits, axis=0)
            losses.append(log_partition(logits, self.backend)[0, :] - fit)
        return xp.concat(losses)

    def minimise(self, penalty: float) -> Array:
        self._start = self._settle(self._start, penalty, self.accuracy)
        return self._coordinates(self._start)

    def path(self) -> Iterator[tuple[float, Array, Array]]:
        backend, n = self.backend, self.n_validation
        # One batch solves the folds, and last of all the problem on every row.
        held_out = backend.asarray(np.arange(N_FOLDS + 1)[:, None] == self._folds)
        weights = self.weights * (1 - held_out)
        steps = backend.zeros(N_FOLDS + 1, *self._start.shape[1:])
        for penalty in map(float, self.curvature * 10 ** np.arange(0, -8.1, -0.5)):
            start, ridge = steps, penalty * self.temperature**2
            steps = self._regression.minimise(start, weights, ridge, PATH_TOLERANCE)
            if steps is start and penalty < self.curvature:
                return  # the price of drift, and no longer the ridge, holds the step
            logits = []
            for rows in block_slices(n, steps.shape[0] * steps.shape[1]):
                each = self._regression.logits(steps, rows) * held_out[:, None, rows]
                logits.append(self.temperature * backend.xp.sum(each, axis=0))
            yield penalty, self._coordinates(steps), backend.xp.concat(logits, axis=1)

    def constrain(self, penalty: float, coordinates: Array) -> Array:
        start = (coordinates @ self.rotation)[None, ...] / self.temperature
        return self._coordinates(self._settle(start, penalty, PATH_TOLERANCE))

    def _settle(self, point: Array, penalty: float, tolerance: float) -> Array:
        """Minimise on every row, until the barrier, if there is one, holds."""
        weights, barrier = self.weights[None, :], self._barrier
        for _ in range(MAX_ROUNDS):
            point = self._regression.minimise(
                point, weights, penalty * self.temperature**2, tolerance, barrier
            )
            if barrier is None or barrier.tighten(self._regression.logits(point)):
                break
        return point

    def _coordinates(self, points: Array) -> Array:
        return self.temperature * points[-1, ...] @ self.rotation.T


def weighted_gram(features: Array, weights: HostArray, backend: Backend) -> Array:
    """Return ``features.T @ diag(weights) @ features``."""
    scale = backend.asarray(np.sqrt(weights)[:, None])
    blocks = (
        features[rows, :] * scale[rows, :] for rows in block_slices(*features.shape)
    )
    return sum(block.T @ block for block in blocks)


def fit_temperature(
    outputs: HostArray, targets: HostArray, weights: HostArray
) -> float:
    """Return the divisor that best turns scores, such as an SVM's, into logits."""
    n_outputs, n_rows = outputs.shape
    # As in Platt scaling, softened targets keep the answer finite on separable rows.
    softened = (n_rows * targets + 2 / max(2, n_outputs)) / (n_rows + 2)
    centre = outputs.mean(axis=0) if n_outputs > 1 else 0
    spread = np.sqrt(np.average((outputs - centre) ** 2, 1, weights).mean()) or 1.0
    host = cpu_backend(seed=0)

    def loss(log_sharpness: float) -> float:
        logits = outputs * np.exp(log_sharpness) / spread
        fit = np.sum(softened * logits, axis=0)
        return (log_partition(logits, host)[0] - fit) @ weights

    best = minimize_scalar(loss, bounds=np.log([0.3, 100]), method="bounded").x
    return float(spread / np.exp(best))
