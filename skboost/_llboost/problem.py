"""What a solver is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass

from skboost._llboost.device import Array, Backend, HostArray
from skboost._llboost.metrics import Metric
from skboost._llboost.search_space import SearchSpace


@dataclass(frozen=True)
class Protected:
    """Protected rows that a perturbation can move: their outputs, and their weights.

    Rows without outputs only stand for the real ones, whose squared drift they share.
    """

    outputs: HostArray | None
    weights: HostArray


@dataclass(frozen=True)
class Problem:
    """Validation rows in the coordinates of a search space.

    Attributes
    ----------
    space : SearchSpace
        Its features are the validation rows', then those of any ``protected``.
    outputs : ndarray of shape (n_outputs, n_rows)
        The head's outputs on the validation rows.
    targets : ndarray of shape (n_outputs, n_rows)
        Regression targets, or class indicators.
    weights : ndarray of shape (n_rows,)
        Positive weights.
    groups : ndarray of shape (n_rows,)
        Counts up from 0, and is shared by rows with the same features.
    protected : Protected or None
        The convex solver charges for their drift, and the random one keeps their
        labels. None if neither is needed.
    metric : callable or None
        The scorer in batched form, if it has one.
    score_outputs : callable
        Scores outputs of the validation rows; NaN if the scorer needs a model.
    score_perturbation : callable
        Scores the head plus a perturbation of shape (n_outputs, n_features).
    progress : callable
        Takes the number of steps done since its last call.
    backend : Backend
        Where to compute.
    """

    space: SearchSpace
    outputs: HostArray
    targets: HostArray
    weights: HostArray
    groups: HostArray
    protected: Protected | None
    metric: Metric | None
    score_outputs: Callable[[Array], float]
    score_perturbation: Callable[[Array], float]
    progress: Callable[[int], object]
    backend: Backend


@dataclass(frozen=True)
class Solution:
    """A solver's choice (None keeps the head), and a table of all that it tried."""

    gamma: float
    perturbation: Array | None
    table: dict[str, list[float]]
