"""What a fitted model was trained for, as a plain record, and the link that matches.

Each file of ``models`` fills an ``Objective`` from its library's model. Heads then get
their link and their class weights here.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from skboost._llboost.core import links
from skboost._migrations import MigratesOnLoad
from skboost._utils.backend import HostArray

# The fields of an Objective that the libraries have in common.
MEDIAN: dict[str, Any] = {"loss": "quantile", "levels": (0.5,)}
HUBER: dict[str, Any] = {"loss": "huber"}
TWEEDIE: dict[str, Any] = {"loss": "tweedie", "response": "exp"}
POISSON: dict[str, Any] = TWEEDIE | {"power": 1.0}
GAMMA: dict[str, Any] = TWEEDIE | {"power": 2.0}
SIGMOID: dict[str, Any] = {"loss": "log_loss", "response": "sigmoid"}
SOFTMAX: dict[str, Any] = {"loss": "log_loss", "response": "softmax"}
ONE_VS_REST: dict[str, Any] = {"loss": "log_loss", "response": "one_vs_rest"}
OTHER_LOSS: dict[str, Any] = {"loss": "unknown"}
MAPE: dict[str, Any] = MEDIAN | {"relative": 1}
RANKING: dict[str, Any] = {"refusal": "it ranks rows within groups"}
SURVIVAL: dict[str, Any] = {"refusal": "its targets are censored times"}
UNKNOWN: dict[str, Any] = {
    "refusal": "it is not known how its predictions follow from its scores"
}


@dataclass(frozen=True)
class Layout(MigratesOnLoad):
    """How a model reads its columns.

    Attributes
    ----------
    names : tuple of str or None
        The columns in the model's order, if it picks them by name.
    monotone : tuple of int
        The columns in which it is declared to rise, or to fall.
    rising, falling : tuple of int
        Those of them whose direction is known.
    ignored : tuple of int
        The columns that it was told not to use.
    interactions : tuple of tuples of int
        The only sets of columns that may act together, if it has such constraints.
    hint : str
        What an error says of constraints that were inferred, and not declared.
    categorical : tuple of int or None
        The columns that it splits as categories. None if it does not say.
    categories : tuple of tuples
        The values that it holds, for each column that came as a table's categories.
    takes_codes : bool
        Whether a plain number in such a column is a position among them.
    as_text : bool
        Whether it compares categories as text, so that 10 is "10".
    missing : float
        A number that stands for a missing value.
    missing_as : float
        The number that a missing value stands for.
    absent_is_missing : bool
        Whether a cell that a sparse matrix leaves out is a missing value, and not 0.
    float32 : bool
        Whether it rounds numbers to float32 first.
    unknown_is_missing : bool
        Whether it reads a category that it has no code for as a missing value.
    """

    names: tuple[str, ...] | None = None
    monotone: tuple[int, ...] = ()
    categorical: tuple[int, ...] | None = None
    categories: tuple[tuple[Any, ...], ...] = ()
    takes_codes: bool = False
    as_text: bool = False
    missing: float = math.nan
    missing_as: float = math.nan
    absent_is_missing: bool = False
    float32: bool = False
    ignored: tuple[int, ...] = ()
    interactions: tuple[tuple[int, ...], ...] = ()
    hint: str = ""
    rising: tuple[int, ...] = ()
    falling: tuple[int, ...] = ()
    unknown_is_missing: bool = False


def directions(signs: dict[int, float]) -> dict[str, Any]:
    """Return the fields of a ``Layout`` for each column's monotone sign, or 0."""
    rising, falling = (tuple(j for j in signs if s * signs[j] > 0) for s in (1, -1))
    return {
        "monotone": tuple(sorted(rising + falling)),
        "rising": rising,
        "falling": falling,
    }


@dataclass(frozen=True)
class Objective:
    """A model's loss, and how its predictions follow from its raw scores.

    Attributes
    ----------
    library : {"xgboost", "lightgbm", "catboost", ""}
    name : str
        The library's own word for it.
    loss : str
        What a patch minimises: "squared", "quantile", "expectile", "huber", "tweedie",
        "log_loss" or "hinge", or else "unknown". ``levels`` has each output's quantile
        or expectile, and ``power`` is Tweedie's.
    relative : int
        A row's loss is divided by this power of its target's size, if that is above 1.
    response : str
        The function of ``scale * raw`` that gives predictions or probabilities:
        "identity", "exp", "square", "sigmoid", "softmax", "one_vs_rest" or "step".
    threshold : float
        The raw score above which the model itself predicts the second of two classes.
    class_weights : dict, tuple, "balanced" or None
        By label, or by position among the classes. ``positive_weight`` is a further
        factor for the second of two.
    refusal : str or None
        Why it cannot be patched.
    has_offset : bool
        Whether it was trained on top of an offset that each row brought along.
    """

    library: str = ""
    name: str = ""
    loss: str = "squared"
    levels: tuple[float, ...] = ()
    power: float = 0.0
    response: str = "identity"
    scale: float = 1.0
    threshold: float = 0.0
    class_weights: Any = None
    positive_weight: float = 1.0
    layout: Layout = Layout()
    refusal: str | None = None
    relative: int = 0
    has_offset: bool = False

    def check(self, classifier: bool) -> None:
        """Refuse an objective that a patch cannot follow."""
        refusal = self.refusal
        if self.library and not refusal:
            if classifier and self.response in ("identity", "exp", "square"):
                refusal = "it gives a classifier no probabilities"
            elif not classifier and self.response in ("softmax", "one_vs_rest", "step"):
                refusal = "it is a classifier's, and this model is a regressor"
        if refusal:
            raise ValueError(
                f"LLBoost cannot patch a model with the objective {self.name!r}: "
                f"{refusal}."
            )

    def check_rows(self, *, learns: bool, has_scorer: bool, has_weights: bool) -> None:
        """Refuse new rows from which the model would learn the wrong thing."""
        if self.loss == "unknown" and learns and not has_scorer:
            raise ValueError(
                f"LLBoost cannot minimise the objective {self.name!r}, and squared "
                "error in its place could make it worse. Fix rows with must_fix=True. "
                "Or give your own measure as scoring: the patch then minimises squared "
                "error, and is kept only if that measure improves."
            )
        if self.has_offset and not has_weights:
            raise ValueError(
                "The model was trained with an init_score, which its predict leaves "
                "out, so a patch would learn that offset a second time. Give y without "
                "it, and pass sample_weight to say so. For counts, y is the rate and "
                "sample_weight the exposure. Otherwise use sample_weight=1."
            )


def regressor_link(
    objective: Objective, scores: HostArray, y: HostArray, weights: HostArray
) -> links.Link:
    """Return the link of a regressor that gives these scores to the new rows."""
    if objective.loss == "tweedie":
        return links.Log(objective.power, scores)
    if objective.loss == "log_loss":
        return links.Share(objective.scale)
    if objective.loss == "expectile":
        return links.Expectile(objective.levels[0])
    if objective.loss in ("squared", "unknown"):
        return links.Identity()
    spread = links.robust_spread(scores - y.T, weights)
    if objective.loss == "quantile":
        return links.Quantile(objective.levels, spread)
    # A head that fits its own rows too well has a scale_ far below its real errors'.
    return links.Huber(1.35 * spread)


def classifier_link(
    scores: HostArray,
    y: HostArray,
    weights: HostArray,
    temperature: float | None,
    threshold: float = 0.0,
) -> links.DecisionLink:
    """Return cross-entropy, at a fitted temperature unless the model has its own.

    ``y`` holds indices of classes, or a column of 0 and 1 for each label.
    """
    link: links.Sigmoid | links.Softmax = links.Softmax(temperature or 1.0)
    if y.ndim > 1 or threshold:  # accuracy is not their aim
        link = links.Sigmoid(temperature or 1.0, scoring=None, threshold=threshold)
    elif len(scores) == 1:
        link = links.Sigmoid(temperature or 1.0)
    if temperature:
        link.loss_scoring = "neg_log_loss" if y.ndim == 1 else None
        return link
    return links.with_fitted_temperature(
        link, scores, link.targets(y, len(scores)), weights
    )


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
