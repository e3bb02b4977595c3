"""Scores that are the logarithm of a mean, as in Poisson and Gamma regression."""

from typing import Any

import numpy as np

from skboost._llboost.arrays.backend import Array, HostArray
from skboost._llboost.links.base import Link

# A step that goes beyond this is rejected anyway, and must not overflow first.
LARGEST_EXPONENT = 50.0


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
