"""Scores that are an expectile of the target."""

from dataclasses import dataclass
from typing import Any

from skboost._llboost.arrays.backend import Array
from skboost._llboost.links.base import Link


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
