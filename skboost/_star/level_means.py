"""Target encoding within the folds: a category becomes the mean target of its rows.

scikit-learn's TargetEncoder takes no weights, and merged copies of a row need them.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from skboost._star.distinct import Distinct
from skboost._star.folds import number_distinct
from skboost._star.hull import Array

N_PARTS = 10
# So few means hardly overfit, and cross-fitting would blur which level a row has.
FEW_LEVELS = 16
# The codes of levels start at 0, and these two come before them in a table.
MISSING, UNSEEN = -2, -1


@dataclass(frozen=True)
class LevelMeans:
    """Shrunken means of the standardised targets, from each fold's training rows.

    Each of the ``columns`` has a table of the shape (n_codes, n_folds, n_targets).
    """

    columns: Array
    tables: list[Array]

    @classmethod
    def fit(cls, sample: Distinct, columns: Array) -> tuple[Self, Array]:
        """Return the means, and the sample's encoding, which is cross-fitted.

        A model that trained on ``apply``'s would trust a rare level's mean too much.
        """
        tables, encoded = [], [np.empty((len(sample.X), 0))]
        targets, parts = _standardise(sample.y), None
        for column in columns:
            level = _positions(sample.X[:, column])
            many = len(np.unique(level)) > FEW_LEVELS
            parts = parts or (_Parts.deal(sample) if many else None)
            folds = [
                _fit_fold(level, targets, weight, parts if many else None)
                for weight in sample.weight
            ]
            tables.append(np.stack([table for table, _ in folds], axis=1))
            encoded += [values for _, values in folds]
        return cls(columns, tables), np.hstack(encoded)

    @property
    def folds(self) -> Array:
        """The fold that each column of the encoding belongs to."""
        each = [np.indices(table.shape[1:])[0].ravel() for table in self.tables]
        return np.concatenate([np.arange(0), *each])

    def apply(self, X: Array) -> Array:
        """Return every fold's encoding, side by side. An unseen level gets 0."""
        encoded = [np.empty((len(X), 0))]
        for column, table in zip(self.columns, self.tables, strict=True):
            level = _positions(X[:, column])
            level[level >= len(table)] = UNSEEN - MISSING
            encoded.append(table[level].reshape(len(X), -1))
        return np.hstack(encoded)


def readable(folds: Array, n_folds: int) -> Array:
    """Return which columns each fold may read: its own, and those of fold -1.

    Another fold's means hold the targets of the rows that this one holds out.
    """
    return (folds < 0) | (folds == np.arange(n_folds)[:, None])


@dataclass(frozen=True)
class _Parts:
    """The ``part`` of each row, which its ``group`` shares.

    A row's mean comes from the other parts, and from the share ``kept`` of its group.
    """

    part: Array
    group: Array
    kept: Array

    @classmethod
    def deal(cls, sample: Distinct) -> Self:
        if sample.groups is not None:
            group, kept = sample.groups, np.zeros(len(sample.X))
        else:
            # Apart, the rows of one X would each be told the labels that they lack.
            # But they may be all that their level has, so only one row's share goes.
            group = number_distinct(sample.X)
            kept = 1 - 1 / np.bincount(group)[group]
        part = np.random.default_rng(0).permutation(group.max() + 1) % N_PARTS
        return cls(part[group], group, kept[:, None])


def _fit_fold(
    level: Array, targets: Array, weight: Array, parts: _Parts | None
) -> tuple[Array, Array]:
    """Return one fold's table, and its encoding of these rows."""
    n_rows = np.count_nonzero(weight)
    weight = weight * (n_rows / weight.sum())
    targets = targets - weight @ targets / n_rows
    terms = weight[:, None] * np.c_[np.ones(len(level)), targets]
    totals = _sum_by(level, terms)
    # Empirical Bayes: shrink by the variance within levels over that between them.
    seen = totals[totals[:, 0] > 0]
    explained = np.sum(seen[:, 1:] ** 2 / seen[:, :1], axis=0)
    total = weight @ targets**2
    within = (total - explained + total / n_rows) / (n_rows - len(seen) + 1)
    between = np.maximum(explained - len(seen) * within, 0) / n_rows
    prior = (within + 1e-9) / (between + 1e-3 * within + 1e-9)

    def means(sums: Array) -> Array:
        return sums[:, 1:] / (sums[:, :1] + prior)

    if parts is None:
        return means(totals), means(totals)[level]
    cell = level * N_PARTS + parts.part
    others = totals[level] - _sum_by(cell, terms)[cell]
    return means(totals), means(
        others + parts.kept * _sum_by(parts.group, terms)[parts.group]
    )


def _sum_by(index: Array, terms: Array) -> Array:
    return np.column_stack([np.bincount(index, term, -MISSING) for term in terms.T])


def _positions(codes: Array) -> Array:
    return np.nan_to_num(codes, nan=MISSING).astype(int) - MISSING


def _standardise(y: Array) -> Array:
    """Return values, or a flag for each class (one for two), with variance 1."""
    if y.ndim == 1:
        classes = np.unique(y)
        y = 1.0 * (y[:, None] == (classes if len(classes) > 2 else classes[:1]))
    spread = y.std(axis=0)
    return (y - y.mean(axis=0)) / np.where(spread > 0, spread, 1)
