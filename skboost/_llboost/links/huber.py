"""Scores that are predictions, with little heed for outliers."""

from dataclasses import dataclass
from typing import Any

from skboost._llboost.arrays.backend import Array
from skboost._llboost.links.base import Link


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
