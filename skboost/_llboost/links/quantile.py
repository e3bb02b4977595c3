"""Scores that are a quantile of the target."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.stats import norm

from skboost._llboost.arrays.backend import Array, HostArray
from skboost._llboost.links.base import Link
from skboost._llboost.links.sigmoid import softplus_and_sigmoid

# The share of the errors' spread over which the loss's corner is rounded.
ROUNDED = 0.05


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
