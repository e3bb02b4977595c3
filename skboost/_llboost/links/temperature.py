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
    n_outputs, n_rows = scores.shape
    rivals = isinstance(link, Softmax)
    # As in Platt scaling, softened targets keep the answer finite on separable rows.
    softened = (n_rows * targets + 2 / (n_outputs if rivals else 2)) / (n_rows + 2)
    centre = scores.mean(axis=0) if rivals else 0
    spread = np.sqrt(np.average((scores - centre) ** 2, 1, weights).mean()) or 1.0

    def sharpened(log_sharpness: float) -> Logistic:
        return replace(link, temperature=float(spread / np.exp(log_sharpness)))

    best = minimize_scalar(
        lambda x: sharpened(x).loss(scores, softened, np)[0] @ weights,
        bounds=np.log([0.3, 100]),
        method="bounded",
    )
    return sharpened(best.x)
