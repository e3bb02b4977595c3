"""One class among several: the one with the highest score."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from array_api_compat import array_namespace

from skboost._llboost.arrays.backend import Array, HostArray
from skboost._llboost.links.base import DecisionLink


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
