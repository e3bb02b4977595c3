"""The link and the class weights that match what a model was trained for."""

from typing import Any

import numpy as np

from skboost._llboost.arrays.backend import HostArray
from skboost._llboost.links.base import DecisionLink, Link
from skboost._llboost.links.huber import Huber
from skboost._llboost.links.identity import Identity
from skboost._llboost.links.log import Log
from skboost._llboost.links.quantile import Quantile
from skboost._llboost.links.sigmoid import Sigmoid
from skboost._llboost.links.softmax import Softmax
from skboost._llboost.links.temperature import with_fitted_temperature


def _loss_of(model: Any) -> str:
    """Name the loss as scikit-learn's ensembles do, also for XGBoost and LightGBM."""
    by_class = {"Poisson", "Gamma", "Tweedie", "Quantile", "Huber"}
    for kind in type(model).__mro__:
        if (name := kind.__name__.removesuffix("Regressor")) in by_class:
            return name.lower()
    loss = getattr(model, "loss", None) or getattr(model, "objective", None)
    return loss.split(":")[-1].removesuffix("error") if isinstance(loss, str) else ""


def _first(model: Any, *names: str) -> Any:
    values = (getattr(model, name, None) for name in names)
    extra = (getattr(model, "kwargs", {}).get(name) for name in names)
    return next((value for value in (*values, *extra) if value is not None), None)


def tweedie_power(model: Any) -> float | None:
    """Return the power of a model that predicts through a log link, or None."""
    loss = _loss_of(model)
    if loss != "tweedie":
        return {"poisson": 1.0, "gamma": 2.0}.get(loss)
    power = _first(model, "power", "tweedie_variance_power")
    power, link = 1.5 if power is None else float(power), getattr(model, "link", "log")
    return power if link == "log" or (link == "auto" and power > 0) else None


def regressor_link(
    model: Any, scores: HostArray, y: HostArray, weights: HostArray
) -> Link:
    """Return the link of a regressor that gives these scores to the new rows."""
    if (power := tweedie_power(model)) is not None:
        return Log(power, scores)
    loss, errors = _loss_of(model), scores - y.T
    if loss not in ("quantile", "huber"):
        return Identity()

    def median(values: HostArray) -> float:
        shares = np.broadcast_to(weights, values.shape)
        return float(np.quantile(values, 0.5, weights=shares, method="inverted_cdf"))

    # That of normal errors with the same median deviation, which outliers leave alone.
    spread = (
        1.48 * median(np.abs(errors - median(errors))) or np.abs(errors).max() or 1.0
    )
    if loss == "quantile":
        level = _first(model, "quantile", "quantile_alpha", "alpha")
        return Quantile(
            np.asarray(0.9 if level is None else level).item(), float(spread)
        )
    # A head that fits its own rows too well has a scale_ far below its real errors'.
    return Huber(1.35 * float(spread))


def classifier_link(
    scores: HostArray,
    y: HostArray,
    weights: HostArray,
    *,
    logits: bool,
    threshold: float = 0.0,
) -> DecisionLink:
    """Return cross-entropy, at a fitted temperature unless the scores are logits.

    ``y`` holds indices of classes, or a column of 0 and 1 for each label.
    """
    link: Sigmoid | Softmax = Softmax()
    if y.ndim > 1 or threshold:
        link = Sigmoid(scoring=None, threshold=threshold)  # accuracy is not their aim
    elif len(scores) == 1:
        link = Sigmoid()
    if logits:
        link.loss_scoring = "neg_log_loss" if y.ndim == 1 else None
        return link
    return with_fitted_temperature(link, scores, link.targets(y, len(scores)), weights)


def class_weights(
    model: Any, classes: HostArray, y: HostArray, weights: HostArray
) -> HostArray | None:
    """Return the factor that the model's class weights give each new row, or None."""
    inner = getattr(model, "estimator", None)
    given = _first(model, "class_weight") or _first(inner, "class_weight")
    if given is None and _first(model, "scale_pos_weight") not in (None, 1):
        given = {classes.tolist()[-1]: _first(model, "scale_pos_weight")}
    if y.ndim > 1 or not isinstance(given, str | dict):
        return None
    if isinstance(given, str):  # "balanced", by shares that only the new rows now show
        factors = 1 / np.bincount(y, weights)[y]
    else:
        factors = np.array([given.get(label, 1.0) for label in classes.tolist()])[y]
    # A class of weight 0 still has to count as rows.
    factors = np.maximum(factors, 1e-12 * (factors.max() or 1.0))
    return factors / np.average(factors, weights=weights)
