"""How a regressor's predictions follow from its scores, where they are not equal."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit, logit

from skboost._llboost.arrays.backend import HostArray

Function = Callable[[HostArray], HostArray]

# From scores to predictions, and back. LightGBM's square keeps the sign.
_FUNCTIONS: dict[str, tuple[Function, Function]] = {
    "identity": (np.positive, np.positive),
    "exp": (lambda scores: np.exp(np.minimum(scores, 700.0)), np.log),
    "sigmoid": (expit, logit),
    "square": (lambda s: s * np.abs(s), lambda p: np.sign(p) * np.sqrt(np.abs(p))),
}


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
