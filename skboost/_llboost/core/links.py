"""What scores mean: the loss on new rows, the cost of drift, and the decision.

A *link* pairs a function from scores to predictions with its loss, as in a generalised
linear model. Solvers see a model's objective only through one. Scores and targets have
the shape (..., n_outputs, n_rows), and losses (..., n_rows). ``xp`` is the array
namespace, so each runs on NumPy and on CuPy.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from array_api_compat import array_namespace
from scipy.optimize import minimize_scalar
from scipy.special import expit, logit
from scipy.stats import norm

from skboost._utils.backend import Array, HostArray

# The share of the errors' spread over which the loss's corner is rounded.
ROUNDED = 0.05

# A step that goes beyond this is rejected anyway, and must not overflow first.
LARGEST_EXPONENT = 50.0

Function = Callable[[HostArray], HostArray]

# From scores to predictions, and back. LightGBM's square keeps the sign.
_FUNCTIONS: dict[str, tuple[Function, Function]] = {
    "identity": (np.positive, np.positive),
    "exp": (lambda scores: np.exp(np.minimum(scores, 700.0)), np.log),
    "sigmoid": (expit, logit),
    "square": (lambda s: s * np.abs(s), lambda p: np.sign(p) * np.sqrt(np.abs(p))),
}


class Link(ABC):
    """A convex loss on the new rows, and a price for the drift of protected ones.

    The price is the loss against the row's own ``mean``, which is its divergence from
    its old output. Where the rows are not at hand, or ``needs_rows`` is false, it is
    ``drift_curvature / 2`` times the squared change of its scores.
    """

    #: What judges a step where the user gives no scorer. None is the loss itself.
    scoring: str | None = None
    #: The name of a scorer that falls and rises with the loss, if there is one.
    loss_scoring: str | None = None
    needs_rows = True
    #: Whether the loss has nearly a corner, where short steps prove no convergence.
    has_corner = False
    drift_curvature: float

    @abstractmethod
    def loss(self, scores: Array, targets: Array, xp: Any) -> tuple[Array, Array]:
        """Return each row's loss, and its gradient in the scores."""

    def curvature(self, scores: Array, xp: Any) -> Array:
        """Return each row's second derivative, averaged over the directions."""
        return xp.full_like(scores[0, :], self.drift_curvature)

    def coupling(self, scores: HostArray, weights: HostArray) -> HostArray | None:
        """Return the rows' mean Hessian over their mean curvature, or None for I."""
        return None

    def mean(self, scores: Array, xp: Any) -> Array:
        """Return the targets that these scores predict."""
        return scores

    def targets(self, encoded: HostArray, n_outputs: int) -> HostArray:
        """Lay out values, or indices of classes, with a column for each row."""
        return encoded.T


class DecisionLink(Link):
    """A classifier's link. Labels and targets have the shape (n_decisions, n_rows)."""

    #: What scores are divided by to give log-odds.
    temperature: float

    @abstractmethod
    def decide(self, scores: Array) -> Array:
        """Return the labels that these scores predict."""

    @abstractmethod
    def leads(self, scores: Array, labels: Array, xp: Any) -> Array:
        """Return by how much each decision is right: (n_decisions, n_rows)."""

    @abstractmethod
    def contrasts(
        self, scores: HostArray, labels: HostArray, decisions: HostArray
    ) -> tuple[HostArray, HostArray]:
        """Return the output that raises one lead of each row, and the one that cuts it.

        Either is -1 where there is none.
        """

    def slope(self, scores: Array, targets: Array, factor: float, xp: Any) -> Array:
        """Return the derivative of each row's loss at ``factor * scores``, in that."""
        return xp.sum(self.loss(factor * scores, targets, xp)[1] * scores, axis=0)


class Identity(Link):
    """Half the squared error. Its drift depends on the rows' Gram matrix alone."""

    scoring = loss_scoring = "neg_mean_squared_error"
    needs_rows = False
    drift_curvature = 1.0

    def loss(self, scores: Array, targets: Array, xp: Any) -> tuple[Array, Array]:
        errors = scores - targets
        return xp.sum(errors**2, axis=-2) / 2, errors


@dataclass
class Huber(Link):
    """Half the squared error up to ``corner``, and a straight line beyond."""

    corner: float
    needs_rows = False
    drift_curvature = 1.0

    def loss(self, scores: Array, targets: Array, xp: Any) -> tuple[Array, Array]:
        errors = scores - targets
        slopes = xp.clip(errors, -self.corner, self.corner)
        return xp.sum(slopes * (errors - slopes / 2), axis=-2), slopes


@dataclass
class Expectile(Link):
    """Squared error, weighted by ``level`` below the target and by the rest above."""

    level: float
    needs_rows = False
    drift_curvature = 1.0

    def loss(self, scores: Array, targets: Array, xp: Any) -> tuple[Array, Array]:
        errors = scores - targets
        slopes = 2 * xp.where(
            errors < 0, self.level * errors, (1 - self.level) * errors
        )
        return xp.sum(slopes * errors, axis=-2) / 2, slopes


def robust_spread(errors: HostArray, weights: HostArray) -> float:
    """Return the deviation of normal errors with the same median absolute deviation.

    ``errors`` is (n_outputs, n_rows). Outliers leave the result alone.
    """

    def median(values: HostArray) -> float:
        shares = np.broadcast_to(weights, values.shape)
        return float(np.quantile(values, 0.5, weights=shares, method="inverted_cdf"))

    centred = errors - np.array([[median(each)] for each in errors])
    return float(1.48 * median(np.abs(centred)) or np.abs(errors).max() or 1.0)


class Quantile(Link):
    """The pinball loss, made smooth, for errors whose standard deviation is ``spread``.

    ``levels`` has one quantile for all outputs, or one for each. Drift costs what it
    would add to that loss, were the errors normal.
    """

    needs_rows = False
    has_corner = True

    def __init__(self, levels: Sequence[float], spread: float) -> None:
        self.levels, self.width = [[level] for level in levels], ROUNDED * spread
        self.drift_curvature = float(norm.pdf(norm.ppf(levels)).mean()) / spread

    def loss(self, scores: Array, targets: Array, xp: Any) -> tuple[Array, Array]:
        errors = scores - targets
        levels = xp.asarray(self.levels, dtype=errors.dtype, device=errors.device)
        softplus, above = softplus_and_sigmoid(errors / self.width, xp)
        losses = self.width * softplus - levels * errors
        return xp.sum(losses, axis=-2), above - levels


class Log(Link):
    """Half the Tweedie deviance of that ``power``; ``scores`` are some typical ones."""

    def __init__(self, power: float, scores: HostArray) -> None:
        self.power = power
        self.drift_curvature = float(self.curvature(scores, np).mean())

    def loss(self, scores: Array, targets: Array, xp: Any) -> tuple[Array, Array]:
        # The deviance is the rise from the score at which the target is the mean.
        positive = targets > 0
        own = xp.log(xp.where(positive, targets, 1.0))
        (low, pull), (high, push) = (
            _integral(self.power - shift, scores, xp) for shift in (1, 2)
        )
        (own_low, _), (own_high, _) = (
            _integral(self.power - shift, own, xp) for shift in (1, 2)
        )
        losses = high - xp.where(positive, own_high, 0.0) - targets * (low - own_low)
        return xp.sum(losses, axis=-2), push - targets * pull

    def curvature(self, scores: Array, xp: Any) -> Array:
        return xp.mean(_integral(self.power - 2, scores, xp)[1], axis=0)

    def mean(self, scores: Array, xp: Any) -> Array:
        return xp.exp(scores)

    def targets(self, encoded: HostArray, n_outputs: int) -> HostArray:
        if encoded.min() < 0 or (self.power >= 2 and encoded.min() == 0):
            allowed = "positive" if self.power >= 2 else "0 or more"
            raise ValueError(
                f"The head has a log link and the power {self.power:g}, so targets "
                f"must be {allowed}, but one is {encoded.min():g}."
            )
        return encoded.T


def _integral(decay: float, scores: Array, xp: Any) -> tuple[Array, Array]:
    """Return an integral of ``exp(-decay * scores)``, and that function itself."""
    values = xp.exp(xp.minimum(-decay * scores, LARGEST_EXPONENT))
    return (scores if decay == 0 else values / -decay), values


@dataclass
class Sigmoid(DecisionLink):
    """Cross-entropy of the sigmoid of ``scores / temperature``.

    The answer is yes for a score above ``threshold``.
    """

    temperature: float = 1.0
    loss_scoring: str | None = None
    scoring: str | None = "accuracy"
    threshold: float = 0.0

    def __post_init__(self) -> None:
        self.drift_curvature = 0.25 / self.temperature**2

    def loss(self, scores: Array, targets: Array, xp: Any) -> tuple[Array, Array]:
        logits = scores / self.temperature
        softplus, probabilities = softplus_and_sigmoid(logits, xp)
        losses = xp.sum(softplus - targets * logits, axis=-2)
        return losses, (probabilities - targets) / self.temperature

    def curvature(self, scores: Array, xp: Any) -> Array:
        p = self.mean(scores, xp)
        return xp.mean(p * (1 - p), axis=0) / self.temperature**2

    def mean(self, scores: Array, xp: Any) -> Array:
        return softplus_and_sigmoid(scores / self.temperature, xp)[1]

    def targets(self, encoded: HostArray, n_outputs: int) -> HostArray:
        return encoded.reshape(-1, n_outputs).T == 1

    def decide(self, scores: Array) -> Array:
        return scores > self.threshold

    def leads(self, scores: Array, labels: Array, xp: Any) -> Array:
        return xp.where(labels, scores - self.threshold, self.threshold - scores)

    def contrasts(
        self, scores: HostArray, labels: HostArray, decisions: HostArray
    ) -> tuple[HostArray, HostArray]:
        yes = labels[decisions, np.arange(len(decisions))]
        return np.where(yes, decisions, -1), np.where(yes, -1, decisions)


def softplus_and_sigmoid(logits: Array, xp: Any) -> tuple[Array, Array]:
    """Return log(1 + e^x) and its derivative, from one exponential."""
    tail = xp.exp(-xp.minimum(xp.abs(logits), 50.0))
    softplus = xp.maximum(logits, 0.0) + xp.log1p(tail)
    return softplus, xp.where(logits > 0, 1.0, tail) / (1 + tail)


@dataclass
class Softmax(DecisionLink):
    """Cross-entropy of the softmax of ``scores / temperature``.

    A label is the index of a class. Targets are labels, or each class's probability.
    """

    temperature: float = 1.0
    loss_scoring: str | None = None
    scoring: str | None = "accuracy"

    def __post_init__(self) -> None:
        # Böhning (1992): a softmax's Hessian is at most 1/2.
        self.drift_curvature = 0.5 / self.temperature**2

    def loss(self, scores: Array, targets: Array, xp: Any) -> tuple[Array, Array]:
        logits, gradient, partition = self._normalise(scores, xp)
        if targets.shape[0] == 1:
            targets = xp.astype(_marks(targets, scores, xp), scores.dtype)
        gradient -= targets
        if self.temperature != 1:
            gradient /= self.temperature
        logits *= targets
        return xp.log(partition[..., 0, :]) - xp.sum(logits, axis=-2), gradient

    def curvature(self, scores: Array, xp: Any) -> Array:
        p = self.mean(scores, xp)
        return xp.sum(p * (1 - p), axis=0) / (scores.shape[0] - 1) / self.temperature**2

    def coupling(self, scores: HostArray, weights: HostArray) -> HostArray | None:
        p = self.mean(scores, np)
        hessian = -(p * weights) @ p.T
        np.fill_diagonal(hessian, 0)
        np.fill_diagonal(hessian, -hessian.sum(axis=1))
        return hessian * (len(p) - 1) / np.trace(hessian)

    def mean(self, scores: Array, xp: Any) -> Array:
        return self._normalise(scores, xp)[1]

    def targets(self, encoded: HostArray, n_outputs: int) -> HostArray:
        return encoded[None, :]

    def decide(self, scores: Array) -> Array:
        return array_namespace(scores).argmax(scores, axis=0, keepdims=True)

    def leads(self, scores: Array, labels: Array, xp: Any) -> Array:
        rivals = xp.where(_marks(labels, scores, xp), -xp.inf, scores)
        return xp.take_along_axis(scores, labels, axis=0) - xp.max(rivals, axis=0)

    def contrasts(
        self, scores: HostArray, labels: HostArray, decisions: HostArray
    ) -> tuple[HostArray, HostArray]:
        rivals = np.where(_marks(labels, scores, np), -np.inf, scores)
        return labels[0], rivals.argmax(axis=0)

    def _normalise(self, scores: Array, xp: Any) -> tuple[Array, Array, Array]:
        """Return logits whose largest is 0, their softmax, and its denominator."""
        logits = scores - xp.max(scores, axis=-2, keepdims=True)
        if self.temperature != 1:
            logits /= self.temperature
        # Lower still, and float32 would make denormal numbers, which are very slow.
        probabilities = xp.exp(xp.maximum(logits, -50.0))
        partition = xp.sum(probabilities, axis=-2, keepdims=True)
        probabilities /= partition
        return logits, probabilities, partition


def _marks(labels: Array, scores: Array, xp: Any) -> Array:
    """Mark each row's label among its scores."""
    classes = xp.arange(scores.shape[-2], dtype=labels.dtype, device=labels.device)
    # Marks that lie in memory as the scores do combine with them much faster.
    if getattr(getattr(scores, "flags", None), "f_contiguous", False):
        return (classes == labels.T).T
    return classes[:, None] == labels


class Share(Link):
    """Cross-entropy of the sigmoid of ``scale * scores``, which decides nothing."""

    def __init__(self, scale: float) -> None:
        self._sigmoid = Sigmoid(1 / scale)
        self.drift_curvature = self._sigmoid.drift_curvature

    def loss(self, scores: Array, targets: Array, xp: Any) -> tuple[Array, Array]:
        return self._sigmoid.loss(scores, targets, xp)

    def curvature(self, scores: Array, xp: Any) -> Array:
        return self._sigmoid.curvature(scores, xp)

    def mean(self, scores: Array, xp: Any) -> Array:
        return self._sigmoid.mean(scores, xp)

    def targets(self, encoded: HostArray, n_outputs: int) -> HostArray:
        if len(outside := encoded[(encoded < 0) | (encoded > 1)]):
            raise ValueError(
                "The model predicts a share, so targets must be between 0 and 1, but "
                f"one is {outside[0]:g}."
            )
        return encoded.T


Logistic = Sigmoid | Softmax


def with_fitted_temperature(
    link: Logistic, scores: HostArray, targets: HostArray, weights: HostArray
) -> Logistic:
    """Return the link with the temperature at which its loss on these rows is least."""
    # As in Platt scaling, softened targets keep the answer finite on separable rows.
    # Moving a share of each target to all classes adds a line to the loss.
    share, plain = 2 / (scores.shape[1] + 2), replace(link, temperature=1.0)
    rise = -share * plain.slope(scores, targets, 0.0, np) @ weights
    centre = scores.mean(axis=0) if isinstance(link, Softmax) else 0
    spread = np.sqrt(np.average((scores - centre) ** 2, 1, weights).mean()) or 1.0

    def sharpened(log_sharpness: float) -> Logistic:
        return replace(link, temperature=float(spread / np.exp(log_sharpness)))

    def loss(log_sharpness: float) -> float:
        each = sharpened(log_sharpness)
        return each.loss(scores, targets, np)[0] @ weights + rise / each.temperature

    best = minimize_scalar(loss, bounds=np.log([0.3, 100]), method="bounded")
    return sharpened(best.x)


@dataclass(frozen=True)
class Response:
    """A function of ``scale * scores``, then the inverses of some ``transformers``.

    Arrays have the shape (n_outputs, n_rows).
    """

    name: str
    scale: float = 1.0
    transformers: Sequence[Any] = ()

    def predict(self, scores: HostArray) -> HostArray:
        """Return the predictions at these scores."""
        values = _FUNCTIONS[self.name][0](self.scale * scores)
        with np.errstate(all="ignore"):
            for transformer in reversed(self.transformers):
                values = np.asarray(transformer.inverse_transform(values.T)).T
        return values

    def transform(self, targets: HostArray) -> HostArray:
        """Return targets as the model inside the transformers was given them."""
        with np.errstate(all="ignore"):
            for transformer in self.transformers:
                targets = np.asarray(transformer.transform(targets.T)).T
        return targets

    def scores(self, predictions: HostArray) -> HostArray:
        """Return the scores that give these predictions; not finite if none do."""
        with np.errstate(all="ignore"):
            return _FUNCTIONS[self.name][1](self.transform(predictions)) / self.scale

    def room(self, scores: HostArray, limit: float, sign: int) -> HostArray:
        """Return how far scores may fall or rise until predictions move by ``limit``.

        This bisects, because a transformer may refuse a value that no score gives.
        """
        old = self.predict(scores)

        def within(steps: HostArray) -> HostArray:
            return np.abs(self.predict(scores + sign * steps) - old) <= limit

        low = np.zeros_like(scores)
        high = low + max(np.abs(scores).max(), 1.0) / 1024
        for _ in range(16):
            fits = within(high)
            low, high = np.where(fits, high, low), np.where(fits, 2 * high, high)
        for _ in range(32):
            fits = within(middle := (low + high) / 2)
            low, high = np.where(fits, middle, low), np.where(fits, high, middle)
        return np.maximum(low, np.finfo(float).tiny)
