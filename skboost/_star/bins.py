"""What trees see of a table."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from skboost._star.distinct import Distinct
from skboost._star.hull import Array
from skboost._star.level_means import LevelMeans, readable

MAX_BINS = 255


@dataclass(frozen=True)
class Bins:
    """The bin of each number, and of each category's mean target in each fold.

    scikit-learn's trees would find bins too, but again at each call of ``fit``, and
    slowly where rows have weights. ``columns`` has those that each fold reads.
    """

    numeric: Array
    level_means: LevelMeans
    edges: list[Array]
    columns: Array

    @classmethod
    def fit(cls, sample: Distinct, categorical: Array) -> tuple[Self, Array]:
        """Return the bins, and the table to train on."""
        means, encoded = LevelMeans.fit(sample, np.flatnonzero(categorical))
        table = np.hstack([sample.X[:, ~categorical], encoded])
        folds = np.r_[np.full(np.sum(~categorical), -1), means.folds]
        edges = [_find_edges(column) for column in table.T]
        bins = cls(~categorical, means, edges, readable(folds, len(sample.weight)))
        return bins, bins._cut(table)

    def apply(self, X: Array) -> Array:
        """Return the bins of these rows, with NaN for gaps."""
        return self._cut(np.hstack([X[:, self.numeric], self.level_means.apply(X)]))

    def _cut(self, table: Array) -> Array:
        bins = np.column_stack([*map(np.searchsorted, self.edges, table.T)])
        return np.where(np.isnan(table), np.nan, bins)


def _find_edges(column: Array) -> Array:
    values, counts = np.unique(column[~np.isnan(column)], return_counts=True)
    below = np.arange(len(values) - 1)
    if len(values) > MAX_BINS:
        ranks = np.linspace(0, counts.sum(), MAX_BINS + 1)[1:-1]
        below = np.unique(np.searchsorted(counts.cumsum(), ranks).clip(max=below[-1]))
    # A whole number may lie just halfway, where rounding would choose its side.
    return 0.501 * values[below] + 0.499 * values[below + 1]
