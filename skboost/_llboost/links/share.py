"""Scores whose sigmoid is a regressor's prediction, between 0 and 1."""

from typing import Any

from skboost._llboost.arrays.backend import Array, HostArray
from skboost._llboost.links.base import Link
from skboost._llboost.links.sigmoid import Sigmoid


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
