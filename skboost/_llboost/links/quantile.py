"""Scores that are a quantile of the target."""

from typing import Any

from scipy.stats import norm

from skboost._llboost.arrays.backend import Array
from skboost._llboost.links.base import Link
from skboost._llboost.links.sigmoid import softplus_and_sigmoid

# The share of the errors' spread over which the loss's corner is rounded.
ROUNDED = 0.05


class Quantile(Link):
    """The pinball loss, made smooth, for errors whose standard deviation is ``spread``.

    Drift costs what it would add to that loss, were the errors normal.
    """

    needs_rows = False

    def __init__(self, level: float, spread: float) -> None:
        self.level, self.width = level, ROUNDED * spread
        self.drift_curvature = float(norm.pdf(norm.ppf(level))) / spread

    def loss(self, scores: Array, targets: Array, xp: Any) -> tuple[Array, Array]:
        errors = scores - targets
        softplus, above = softplus_and_sigmoid(errors / self.width, xp)
        losses = self.width * softplus - self.level * errors
        return xp.sum(losses, axis=-2), above - self.level
