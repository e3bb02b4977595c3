"""Scores that are predictions, under squared error."""

from typing import Any

from skboost._llboost.arrays.backend import Array
from skboost._llboost.links.base import Link


class Identity(Link):
    """Half the squared error. Its drift depends on the rows' Gram matrix alone."""

    scoring = loss_scoring = "neg_mean_squared_error"
    needs_rows = False
    drift_curvature = 1.0

    def loss(self, scores: Array, targets: Array, xp: Any) -> tuple[Array, Array]:
        errors = scores - targets
        return xp.sum(errors**2, axis=-2) / 2, errors
