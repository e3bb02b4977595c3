"""The link and the class weights that match what a model was trained for."""

import numpy as np

from skboost._llboost.arrays.backend import HostArray
from skboost._llboost.heads.objectives.record import Objective
from skboost._llboost.links.base import DecisionLink, Link
from skboost._llboost.links.expectile import Expectile
from skboost._llboost.links.huber import Huber
from skboost._llboost.links.identity import Identity
from skboost._llboost.links.log import Log
from skboost._llboost.links.quantile import Quantile, robust_spread
from skboost._llboost.links.share import Share
from skboost._llboost.links.sigmoid import Sigmoid
from skboost._llboost.links.softmax import Softmax
from skboost._llboost.links.temperature import with_fitted_temperature


def regressor_link(
    objective: Objective, scores: HostArray, y: HostArray, weights: HostArray
) -> Link:
    """Return the link of a regressor that gives these scores to the new rows."""
    if objective.loss == "tweedie":
        return Log(objective.power, scores)
    if objective.loss == "log_loss":
        return Share(objective.scale)
    if objective.loss == "expectile":
        return Expectile(objective.levels[0])
    if objective.loss in ("squared", "unknown"):
        return Identity()
    spread = robust_spread(scores - y.T, weights)
    if objective.loss == "quantile":
        return Quantile(objective.levels, spread)
    # A head that fits its own rows too well has a scale_ far below its real errors'.
    return Huber(1.35 * spread)


def classifier_link(
    scores: HostArray,
    y: HostArray,
    weights: HostArray,
    *,
    temperature: float | None,
    threshold: float = 0.0,
) -> DecisionLink:
    """Return cross-entropy, at a fitted temperature unless the model has its own.

    ``y`` holds indices of classes, or a column of 0 and 1 for each label.
    """
    link: Sigmoid | Softmax = Softmax(temperature or 1.0)
    if y.ndim > 1 or threshold:  # accuracy is not their aim
        link = Sigmoid(temperature or 1.0, scoring=None, threshold=threshold)
    elif len(scores) == 1:
        link = Sigmoid(temperature or 1.0)
    if temperature:
        link.loss_scoring = "neg_log_loss" if y.ndim == 1 else None
        return link
    return with_fitted_temperature(link, scores, link.targets(y, len(scores)), weights)


def class_weights(
    objective: Objective, classes: HostArray | None, y: HostArray, weights: HostArray
) -> HostArray | None:
    """Return the factor that the model's own weighting gives each new row, or None."""
    if classes is None:
        if not objective.relative:
            return None
        factors = np.maximum(np.abs(y).mean(axis=1), 1.0) ** -objective.relative
        return factors / np.average(factors, weights=weights)
    given = objective.class_weights
    if y.ndim > 1 or (not given and objective.positive_weight == 1):
        return None
    if isinstance(given, str):  # "balanced", by shares that only the new rows now show
        factors = 1 / np.bincount(y, weights)[y]
    elif isinstance(given, tuple):
        factors = np.array(given, dtype=float)[y]
    else:
        factors = np.array([(given or {}).get(c, 1.0) for c in classes.tolist()])[y]
    if len(classes) == 2:
        factors = factors * np.where(y == 1, objective.positive_weight, 1.0)
    # A class of weight 0 still has to count as rows.
    factors = np.maximum(factors, 1e-12 * (factors.max() or 1.0))
    return factors / np.average(factors, weights=weights)
