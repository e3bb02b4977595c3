"""One yes or no for each score: two classes, or several labels a row."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from skboost._llboost.arrays.backend import Array, HostArray
from skboost._llboost.links.base import DecisionLink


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
