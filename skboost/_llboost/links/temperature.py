"""Turning scores that are not logits, such as an SVM's, into logits."""

from dataclasses import replace

import numpy as np
from scipy.optimize import minimize_scalar

from skboost._llboost.arrays.backend import HostArray
from skboost._llboost.links.sigmoid import Sigmoid
from skboost._llboost.links.softmax import Softmax

Logistic = Sigmoid | Softmax


def with_fitted_temperature(
    link: Logistic, scores: HostArray, targets: HostArray, weights: HostArray
) -> Logistic:
    """Return the link with the temperature at which its loss on these rows is least."""
    # As in Platt scaling, softened targets keep the answer finite on separable rows.
    # Moving a share of each target to all classes adds a line to the loss.
    share, plain = 2 / (scores.shape[1] + 2), replace(link, temperature=1.0)
    rise = -share * plain.slope(scores, targets, 0.0, np) @ weights
    centre = scores.mean(axis=0) if isinstance(link, Softmax) else 0
    spread = np.sqrt(np.average((scores - centre) ** 2, 1, weights).mean()) or 1.0

    def sharpened(log_sharpness: float) -> Logistic:
        return replace(link, temperature=float(spread / np.exp(log_sharpness)))

    def loss(log_sharpness: float) -> float:
        each = sharpened(log_sharpness)
        return each.loss(scores, targets, np)[0] @ weights + rise / each.temperature

    best = minimize_scalar(loss, bounds=np.log([0.3, 100]), method="bounded")
    return sharpened(best.x)
