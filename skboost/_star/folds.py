"""Which rows each fold trains on, and which it holds out."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.model_selection import check_cv
from sklearn.utils import check_scalar

from skboost._star.hull import Array
from skboost._star.rows import Rows, parts
from skboost._warnings import warn

AUTO_FOLDS = 5
# With fewer distinct rows, a fold holds out too few to tell the members apart.
AUTO_MIN_ROWS = 25


@dataclass(frozen=True)
class Fold:
    """Positions of rows. Without ``cv`` there is one fold, and ``held`` is empty."""

    train: Array
    held: Array


def make_folds(
    cv: Any, X: Rows, y: Array, labels: Any, weight: Array, groups: Any, seed: int
) -> list[Fold]:
    """Return the folds of ``cv``; a splitter sees ``labels``, the user's own y.

    ``y`` holds class indices, or values in two dimensions.
    """
    if isinstance(cv, str | Integral):
        folds = _deal(cv, X, y, weight, groups, seed)
    elif cv is not None:
        splits = check_cv(cv).split(parts(X)[0], labels, groups)
        folds = [_checked(train, held, weight) for train, held in splits]
        if not any(weight[fold.held].any() for fold in folds):
            raise ValueError("cv holds out no row with a sample_weight above zero.")
    else:
        folds = []
    if not folds and groups is not None:
        warn("groups has no effect, since no rows are held out. Set cv to a number.")
    return folds or [Fold(np.arange(len(y)), np.arange(0))]


def number_distinct(*arrays: Array) -> Array:
    """Give equal rows one number, which does not depend on the order of the rows."""
    table = np.hstack([array.reshape(len(array), -1) for array in arrays])
    if table.dtype.kind == "f":
        table[np.isnan(table)] = np.inf  # NaN would not equal itself
    return np.unique(table, axis=0, return_inverse=True)[1].ravel()


def _deal(
    cv: Any, X: Rows, y: Array, weight: Array, groups: Array | None, seed: int
) -> list[Fold]:
    """Deal the groups to the folds at random, and evenly for each class.

    Without ``groups``, the rows with the same X are one. Were only those with the same
    y held out together, a fold would train on the other labels of that X alone.
    """
    if groups is None:
        group, what = number_distinct(*parts(X)), "distinct row(s)"
    else:
        group, what = np.unique(groups, return_inverse=True)[1], "group(s)"
    used = np.unique(group[weight > 0])
    if isinstance(cv, str):
        rows = group if groups is None else number_distinct(*parts(X))
        cv = min(AUTO_FOLDS, len(used))
        if cv < 2 or len(np.unique(rows[weight > 0])) < AUTO_MIN_ROWS:
            return []
    if check_scalar(cv, "cv", Integral, min_val=2) > len(used):
        raise ValueError(f"cv={cv}, but there are only {len(used)} {what}. Lower it.")
    used = np.random.default_rng(seed).permutation(used)
    if y.ndim == 1:
        label = np.zeros(group.max() + 1, dtype=y.dtype)
        np.maximum.at(label, group[weight > 0], y[weight > 0])
        used = used[np.argsort(label[used], kind="stable")]
    place = np.zeros(group.max() + 1, dtype=int)
    place[used] = np.arange(len(used)) % cv
    return [
        Fold(np.flatnonzero(place[group] != k), np.flatnonzero(place[group] == k))
        for k in range(cv)
    ]


def _checked(train: Any, held: Any, weight: Array) -> Fold:
    positions = np.arange(len(weight))
    try:
        fold = Fold(positions[np.asarray(train)], positions[np.asarray(held)])
    except IndexError as error:
        raise ValueError(
            "Each split of cv must be the positions in X of its training rows and of "
            f"its held-out rows: {error}."
        ) from error
    if not weight[fold.train].any() or not len(fold.held):
        raise ValueError(
            "Each split of cv needs training rows with a sample_weight above zero, and "
            "held-out rows."
        )
    if np.intersect1d(fold.train, fold.held).size:
        raise ValueError("A split of cv trains on rows that it holds out.")
    return fold
