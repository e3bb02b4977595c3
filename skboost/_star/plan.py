"""The checked parameters and data of one fit, and what training hands back.

The estimators check their parameters and resolve each "auto" here. ``procedure`` and
the modules that train members then read only these records, and never the estimator.
"""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
from sklearn.base import BaseEstimator, is_classifier, is_regressor
from sklearn.frozen import FrozenEstimator
from sklearn.utils import check_scalar

from skboost._star.folds import Fold
from skboost._star.members import Coding
from skboost._star.rows import Array, RowArrays

# One record for each epoch, as in ``history_``.
History: TypeAlias = list[dict[str, Any]]
# Called with a number of epochs that are done.
Progress: TypeAlias = Callable[[int], object]


@dataclass(frozen=True)
class StarData:
    """The checked rows of a fit, as numbers.

    ``y`` is values of the shape (n_rows, n_outputs), or class indices of the shape
    (n_rows,). ``weight`` and ``groups`` have the shape (n_rows,). ``frozen`` holds the
    outputs of frozen members, in the shape (n_frozen, n_rows, n_outputs).
    """

    coding: Coding
    X: RowArrays
    y: Array
    weight: Array
    groups: Array | None
    folds: list[Fold]
    frozen: Array

    @property
    def holds_out(self) -> bool:
        """Whether the ensemble's weights come from held-out rows."""
        return len(self.folds[0].held) > 0

    @property
    def scored_rows(self) -> list[Array]:
        """Each fold's rows on which the ensemble's weights are fitted."""
        return [fold.held if self.holds_out else fold.train for fold in self.folds]


@dataclass(frozen=True)
class StarPlan:
    """The parameters that steer a fit, with the meanings that the estimators give them.

    ``n_nets`` counts the nets to train before the star net, and is 0 if the members
    are frozen. With ``trees``, boosted trees come after those nets. ``mix`` is "values"
    in regression.
    """

    n_nets: int
    snapshots: bool
    trees: bool
    weights: str
    mix: str
    epochs_per_member: int | None
    star_epochs: int | None
    n_outputs_param: str | None
    n_jobs: int | None
    verbose: int
    seed: int


@dataclass(frozen=True)
class TrainedMembers:
    """The trained members, and their ``outputs`` for the ``rows`` that set the weights.

    Those are each fold's held-out rows in turn, or without folds the training rows.
    Each member's outputs have the shape (len(rows), n_outputs). ``weights`` were
    learned with the star net, and include those of any frozen members.
    """

    members: list[Any]
    rows: Array
    outputs: list[Array]
    weights: Array
    history: History


def resolve_cv(star: Any) -> Any:
    """Return the estimator's ``cv``. It stays "auto" if the rows are to decide."""
    if not isinstance(star.cv, str):
        return star.cv
    is_default = star.estimator is None and isinstance(star.members, str)
    asks_for_trees = not isinstance(star.trees, str) and star.trees
    wants_folds = (is_default and star.weights == "learned") or asks_for_trees
    return "auto" if wants_folds else None


def make_plan(star: Any, data: StarData, mix: str, seed: int) -> StarPlan:
    """Return the plan of the estimator ``star`` for these data."""
    n_trained, trees = 0 if len(data.frozen) else star.n_members, star.trees
    if isinstance(trees, str):
        trees = n_trained > 1 and star.estimator is None and data.holds_out
    if trees and n_trained < 2:
        raise ValueError(
            "trees=True makes one of the trained members trees, so it needs "
            "n_members of at least 2, and members='snapshot' or 'independent'."
        )
    if trees and isinstance(data.X, dict):
        raise ValueError("trees=True needs X as one array or table, not as a dict.")
    return StarPlan(
        n_nets=n_trained - bool(trees),
        snapshots=star.members == "snapshot",
        trees=bool(trees),
        weights=star.weights,
        mix=mix,
        epochs_per_member=star.epochs_per_member,
        star_epochs=star.star_epochs,
        n_outputs_param=star.n_outputs_param,
        n_jobs=star.n_jobs,
        verbose=star.verbose,
        seed=seed,
    )


def check_parameters(star: Any) -> None:
    """Raise unless the parameters of the estimator ``star`` are valid."""
    check_scalar(star.n_members, "n_members", Integral, min_val=1)
    check_scalar(star.verbose, "verbose", Integral, min_val=0)
    for name, least in ("epochs_per_member", 1), ("star_epochs", 0), ("n_jobs", None):
        if getattr(star, name) is not None:
            check_scalar(getattr(star, name), name, Integral, min_val=least)
    check_option(star.weights, "weights", ("learned", "exact", "uniform"))
    if isinstance(star.cv, str):
        check_option(star.cv, "cv, as a string,", ("auto",))
    if not isinstance(star.trees, bool | np.bool_):
        check_option(star.trees, "trees, unless True or False,", ("auto",))
    if star.n_outputs_param is not None:
        check_scalar(star.n_outputs_param, "n_outputs_param", str)
        if star.estimator is None or "__" not in star.n_outputs_param:
            raise ValueError(
                "n_outputs_param names a parameter of your own net, such as "
                "'module__n_outputs'. The default net sizes itself."
            )
    frozen = star.members if isinstance(star.members, list | tuple) else []
    if isinstance(star.members, str):
        check_option(star.members, "members", ("snapshot", "independent"))
    elif not frozen or not all(isinstance(m, FrozenEstimator) for m in frozen):
        raise ValueError(
            "members must be 'snapshot', 'independent' or a list of fitted models, "
            "each wrapped in sklearn.frozen.FrozenEstimator."
        )
    wrong = is_classifier if is_regressor(star) else is_regressor
    if any(
        isinstance(m, BaseEstimator) and wrong(m) for m in (star.estimator, *frozen)
    ):
        raise ValueError(
            f"{type(star).__name__} was given a net or a member of the other kind. "
            "Classifiers and regressors each have their own Star ensemble."
        )


def check_option(value: Any, name: str, options: tuple[str, ...]) -> None:
    """Raise unless ``value`` is one of the ``options``."""
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {options}, got {value!r}.")
