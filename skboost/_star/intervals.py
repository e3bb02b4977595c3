"""Prediction intervals from the out-of-fold errors.

The method is normalised conformal prediction, on the errors of cross-validation. Small
boosted trees learn how large an error to expect of each row. A held-out row's *score*
is its error over that size, and an interval reaches the size times a quantile of the
scores. The regressor calls ``Intervals.fit`` at the end of a fit with folds.
"""

from dataclasses import dataclass, replace
from numbers import Real
from typing import Self

import numpy as np
from sklearn.utils import check_scalar

from skboost._migrations import MigratesOnLoad
from skboost._star.folds import Fold, MergedRows, effective_size
from skboost._star.members import Coding
from skboost._star.plan import StarData
from skboost._star.rows import Array, RowArrays, take_rows
from skboost._star.trees import FoldBooster, TreesMember

# With fewer distinct rows in a fold, sizes that vary would be mostly noise.
MIN_ROWS = 200
# So small a model has no use for more.
MAX_ROWS = 16_000
# The trees learn the square root of an error over the mean error. The error itself
# would give outliers too much say, and its logarithm the errors near 0.
LEAST_ROOT = 0.2
ROUNDS, SIZE_TREES = 20, {"min_samples_leaf": 30, "learning_rate": 0.2}


@dataclass(frozen=True)
class Intervals(MigratesOnLoad):
    """The sorted ``scores``, and the ``shares`` of all weight up to each of them.

    Both have the shape (n_rows, n_outputs). Without ``trees``, every size is 1.
    The rows are worth ``n_effective`` independent ones of equal weight.
    """

    trees: TreesMember | None
    scores: Array
    shares: Array
    n_effective: float

    @classmethod
    def fit(cls, data: StarData, out_of_fold: Array, seed: int) -> Self:
        """Score each held-out row by a size that was learned without it.

        ``out_of_fold`` has the shape (n_rows, n_outputs), with NaN if never held out.
        """
        rows = np.flatnonzero(~np.isnan(out_of_fold[:, 0]) & (data.weight > 0))
        predicted, weight = out_of_fold[rows], data.weight[rows]
        X, y = _columns(take_rows(data.X, rows), predicted), data.y[rows]
        held = [np.isin(rows, fold.held) for fold in data.folds]
        folds = [Fold(np.flatnonzero(~mask), np.flatnonzero(mask)) for mask in held]
        everything = Fold(np.arange(len(rows)), np.arange(0))
        groups = None if data.groups is None else data.groups[rows]
        # Only copies that the same folds hold out share an error. They are found by
        # X if it is a table, since rounding may make their predictions differ.
        known = X[:, : -y.shape[1]] if X.shape[1] > y.shape[1] else X
        key = np.column_stack([known, *held])
        sample = MergedRows.find(key, y, weight, [*folds, everything], groups)
        errors, total = np.abs(y - predicted)[sample.rows], sample.weight[-1]
        sample = replace(sample, X=X[sample.rows], weight=sample.weight[:-1])
        trees, sizes = _fit_sizes(replace(sample, y=errors), data.coding, seed)
        scores = errors / sizes
        shares = total[scores.argsort(axis=0)].cumsum(axis=0)
        n_effective = effective_size(take_rows(data.X, rows), y, weight, groups)
        return cls(trees, np.sort(scores, axis=0), shares / shares[-1], n_effective)

    def factor(self, coverage: float) -> Array:
        """Return how many times its size an interval reaches: (n_outputs,)."""
        if not 0 < check_scalar(coverage, "coverage", Real) < 1:
            raise ValueError(f"coverage must lie between 0 and 1, got {coverage}.")
        # As in conformal prediction, the new row counts as one more, of unknown score.
        level = coverage * (1 + 1 / self.n_effective) - 1e-12
        if level > 1:
            needed = np.ceil(coverage / (1 - coverage) - 1e-6)
            raise ValueError(
                f"coverage={coverage} needs {needed:.0f} independent held-out rows, "
                f"and the fit's are worth {self.n_effective:.1f}. A group counts "
                "once, so does a row with its copies, and uneven weights count less. "
                "Lower coverage, or fit on more. If equal rows are independent, pass "
                "groups=np.arange(len(X))."
            )
        places = np.argmax(self.shares >= level, axis=0)
        return self.scores[places, np.arange(len(places))]

    def error_size(self, X: RowArrays, predicted: Array) -> Array:
        """Return the size of error to expect, in the shape (n_rows, n_outputs)."""
        if self.trees is None:
            return np.ones(predicted.shape)
        return _as_size(self.trees.run(_columns(X, predicted)))


def _fit_sizes(
    sample: MergedRows, coding: Coding, seed: int
) -> tuple[TreesMember | None, Array]:
    """Return trees for the size of the errors, ``sample.y``, and sizes out of fold."""
    errors, held = sample.y, sample.weight == 0
    n_rows = np.sum(~held, axis=1).min()
    if n_rows < MIN_ROWS:
        return None, np.ones_like(errors)
    share = np.random.default_rng(seed).random(len(errors)) < MAX_ROWS / n_rows
    mean = np.average(errors, axis=0, weights=sample.weight.max(axis=0))
    roots = np.sqrt(errors / np.where(mean > 0, mean, 1))
    n_leaves = int(np.clip(np.sqrt(n_rows) / 8, 3, 16))
    settings = SIZE_TREES | {"max_leaf_nodes": n_leaves, "random_state": seed}
    sample = replace(sample, y=roots, weight=sample.weight * share)
    booster = FoldBooster(sample, coding, "values", **settings)
    booster.grow(ROUNDS)
    binned, roots = booster.bins.apply(sample.X), np.zeros_like(errors)
    for fold in np.flatnonzero(held.any(axis=1)):
        roots[held[fold]] += booster.run_fold(fold, binned[held[fold]])
    return booster.finish(), _as_size(roots / held.sum(axis=0)[:, None])


def _as_size(roots: Array) -> Array:
    return np.maximum(roots, LEAST_ROOT) ** 2


def _columns(X: RowArrays, predicted: Array) -> Array:
    """Return the predictions, after the columns of X if it is a table."""
    if isinstance(X, dict) or X.ndim != 2:
        return predicted.astype(np.float64)
    return np.hstack([X, predicted], dtype=np.float64)
