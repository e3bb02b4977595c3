"""Which rows belong together, and the folds of cross-validation that respect them.

A number of folds is stratified group k-fold. The estimators call ``make_folds`` once,
and the nets, the trees and the intervals all use those folds.

``X`` holds numbers. ``y`` is values of the shape (n_rows, n_outputs), or class indices
of the shape (n_rows,). ``weight`` and ``groups`` have the shape (n_rows,).
"""

from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.model_selection import check_cv
from sklearn.utils import check_scalar

from skboost._star.rows import Array, RowArrays, number_distinct, parts
from skboost.exceptions import warn

AUTO_FOLDS = 5
# With fewer distinct rows, a fold holds out too few to tell the members apart.
AUTO_MIN_ROWS = 25
# An X is repeated if it occurs so many times.
REPEATS = 5
# A table is discrete if this share of its rows have a repeated X with several targets,
# or this share have a repeated X of whole numbers, as the codes of categories are.
SHARE_WITH_NOISE, SHARE_WHOLE = 0.25, 0.9
# A row with so many times the usual number of copies is a common case, such as a row of
# zeros, and was not made by oversampling.
COMMON_ROW = 10


@dataclass(frozen=True)
class Fold:
    """Positions of rows. Without ``cv`` there is one fold, and ``held`` is empty."""

    train: Array
    held: Array


@dataclass(frozen=True)
class MergedRows:
    """The training rows of a table with their copies merged, in sorted order.

    So neither the order of X matters to a model that trains on them, nor whether a row
    is repeated or weighted. ``X`` has the shape (n_merged, n_columns). ``weight`` has
    the shape (n_folds, n_merged), and is 0 where a fold does not train. ``rows`` has a
    position of each among the user's rows, and ``groups`` numbers any groups.
    """

    X: Array
    y: Array
    weight: Array
    rows: Array
    groups: Array | None

    @classmethod
    def find(
        cls, X: Array, y: Array, weight: Array, folds: list[Fold], groups: Array | None
    ) -> Self:
        """Merge the rows that agree in ``X`` and ``y``, and add up their weights."""
        number = number_distinct(X, y)
        rows = np.unique(number, return_index=True)[1]
        total = np.array(
            [np.bincount(number[f.train], weight[f.train], len(rows)) for f in folds]
        )
        used = total.any(axis=0)
        rows = rows[used]
        if groups is not None:
            groups = np.unique(groups[rows], return_inverse=True)[1]
        return cls(X[rows], y[rows], total[:, used], rows, groups)


def make_folds(
    cv: Any, X: RowArrays, y: Array, labels: Any, weight: Array, groups: Any, seed: int
) -> list[Fold]:
    """Return the folds of ``cv``. A splitter sees ``labels``, the user's own y."""
    if isinstance(cv, str | Integral):
        folds = _random_folds(cv, X, y, weight, groups, seed)
    elif cv is not None:
        splits = check_cv(cv).split(parts(X)[0], labels, groups)
        folds = [_checked(train, held, weight, groups) for train, held in splits]
        if not any(weight[fold.held].any() for fold in folds):
            raise ValueError("cv holds out no row with a sample_weight above zero.")
    else:
        folds = []
    if not folds and groups is not None:
        warn("groups has no effect, since no rows are held out. Set cv to a number.")
    return folds or [Fold(np.arange(len(y)), np.arange(0))]


def effective_size(
    X: RowArrays, y: Array, weight: Array, groups: Array | None
) -> float:
    """Return how many independent rows of equal weight these rows are worth.

    This is Kish's effective sample size, ``sum(w)**2 / sum(w**2)``, over the total
    weights of the independent units. A unit is a group. Without groups it is a row
    with its copies, unless the copies arose by chance. All weights are above zero.
    """
    if groups is None:
        same_x = number_distinct(*parts(X))
        groups = number_distinct(same_x, y)
        copies = np.bincount(groups)
        # A contingency table has each row once, and pairs each X with several targets
        # and each target with several X. Whole weights on it are counts of rows.
        n_margin = max(same_x.max(), number_distinct(y).max()) + 1
        crossed = len(y) == len(copies) >= (1 + SHARE_WITH_NOISE) * n_margin
        if crossed and not np.any(weight % 1):
            return float(weight.sum())
        common = copies[groups] > COMMON_ROW * np.median(copies)
        by_chance = common | _is_discrete(X, same_x, y)
        groups = np.where(by_chance, len(copies) + np.arange(len(y)), groups)
    totals = np.bincount(np.unique(groups, return_inverse=True)[1], weight)
    return float(1 / np.sum((totals / totals.sum()) ** 2))


def _is_discrete(X: RowArrays, same_x: Array, y: Array) -> bool:
    """Tell whether equal rows arise by chance, because X takes few values.

    ``same_x`` numbers the distinct X. Copies that oversampling made have one target,
    and they are only a part of the table or have fractions in X.
    """
    first = np.unique(number_distinct(same_x, y), return_index=True)[1]
    repeated = np.bincount(same_x)[same_x] >= REPEATS
    with_noise = repeated & (np.bincount(same_x[first])[same_x] > 1)
    if with_noise.mean() >= SHARE_WITH_NOISE:
        return True
    mostly_repeated = bool(repeated.mean() >= SHARE_WHOLE)
    return mostly_repeated and not any(np.any(part % 1 > 0) for part in parts(X))


def _random_folds(
    cv: Any, X: RowArrays, y: Array, weight: Array, groups: Array | None, seed: int
) -> list[Fold]:
    """Assign the groups to the folds at random, and evenly for each class.

    Without ``groups``, the rows with the same X are one, so that no copy leaks. But in
    a discrete table each row is its own group: new rows will have the same X there, so
    every fold must learn it.
    """
    group, what = number_distinct(*parts(X)), "distinct row(s)"
    if _is_discrete(X, group[weight > 0], y[weight > 0]):
        # The rank of a row, unlike its position, is the same in any order of the rows.
        group = np.argsort(np.argsort(number_distinct(group, y, weight)))
    n_rows = len(np.unique(group[weight > 0]))
    if groups is not None:
        group, what = np.unique(groups, return_inverse=True)[1], "group(s)"
    used = np.unique(group[weight > 0])
    if isinstance(cv, str):
        cv = min(AUTO_FOLDS, len(used))
        if cv < 2 or max(n_rows, len(used)) < AUTO_MIN_ROWS:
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


def _checked(train: Any, held: Any, weight: Array, groups: Array | None) -> Fold:
    """Return one of the user's splits as a fold, or say what is wrong with it."""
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
    if groups is not None and np.isin(groups[fold.held], groups[fold.train]).any():
        raise ValueError(
            "A split of cv trains on groups that it holds out, so its errors would be "
            "too small. Use a number of folds or GroupKFold, or leave groups out."
        )
    return fold
